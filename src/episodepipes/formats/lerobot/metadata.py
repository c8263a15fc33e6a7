"""What a dataset's `meta` folder says, and which of its files that means."""

import hashlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from episodepipes.extending import DataError, File, Ints, Meaning, quoted
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.whole import content
from episodepipes.formats.lerobot.features import Feature
from episodepipes.formats.tables.json_table import from_json_lines
from episodepipes.formats.tables.parquet_table import ParquetTable

INFO, STATISTICS = "meta/info.json", "meta/stats.json"
TASKS, SUBTASKS = "meta/tasks.parquet", "meta/subtasks.parquet"
NOTES = "meta/episodepipes.json"
"""What our writer has no place for in LeRobot's files: the meanings of "keys", the meta that is "json", and the
"dtypes" of the meta in JSON lines."""
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_DESCRIBING = re.compile(r"meta/(info\.|tasks\.|episodes[./])")
_FIELD = re.compile(r"\{(\w+)(?::(0?[0-9]{0,2}d))?\}")  # str.format would follow attributes, and pad to any width


class Metadata:
    """The dataset at `root`, which has these `files`. Only `info.json` and the notes are read at once."""

    def __init__(self, root: str, files: Sequence[File]) -> None:
        self.root, self._files = root, {file.id: file for file in files}
        self._named: defaultdict[str, list[File]] = defaultdict(list)
        for file in files:
            self._named[file.name].append(file)
        with self.reading(INFO) as file:
            self._info = json.loads(_text(file))
            if (version := self._info["codebase_version"]) not in _VERSIONS:
                raise DataError(f"it is of version {version}, and those that are read are {quoted(_VERSIONS)}")
            self.shared = version == "v3.0"
            self.features = {key: Feature.parse(entry) for key, entry in self._info["features"].items()}
            self.meanings = {key: feature.meaning() for key, feature in self.features.items()}
            self.videos = [key for key, feature in self.features.items() if feature.kind == "video"]
            self.fps, self.robot = float(self._info["fps"]), self._info.get("robot_type") or ""
            if not self.fps > 0:
                raise DataError(f"its fps is {self.fps}")
        self._tasks_path = TASKS if self.shared else "meta/tasks.jsonl"
        self.has_tasks = self._tasks_path in self._files
        self.has_video_paths = bool(self._info.get("video_path"))
        self.noted: dict[str, Meaning] = {}
        self.as_json: list[str] = []
        self.dtypes: dict[str, str] = {}
        if NOTES in self._files:
            with self.reading(NOTES) as file:
                notes = json.loads(_text(file))
                self.noted = {key: _parse_meaning(note) for key, note in notes["keys"].items()}
                self.as_json, self.dtypes = list(notes["json"]), dict(notes.get("dtypes", {}))

    def require(self, path: str) -> File:
        if path not in self._files:
            raise DataError(f"{self.root}: has no {path}, so it is not a whole LeRobot dataset.")
        return self._files[path]

    @contextmanager
    def reading(self, path: str) -> Iterator[File]:
        with naming(file := self.require(path)), understanding("LeRobot"):
            yield file

    @cached_property
    def tasks(self) -> dict[int, str]:
        return self._read_texts(self._tasks_path, "task")

    def read_subtasks(self) -> dict[int, str] | None:
        paths = [path for path in (SUBTASKS, "meta/subtasks.jsonl") if path in self._files]
        return self._read_texts(paths[0], "subtask") if paths else None

    def _read_texts(self, path: str, column: str) -> dict[int, str]:
        """The text is in `column`, or is the unnamed index of a pandas table."""
        with self.reading(path) as file:
            rows = _records(file, (column, "__index_level_0__"))
            return {int(row[f"{column}_index"]): row[column if column in row else "__index_level_0__"] for row in rows}

    def find_episode_tables(self) -> list[str]:
        """The paths of the files that list the episodes, or else where they are expected."""
        pattern = re.compile(r"meta/episodes/.*\.parquet" if self.shared else r"meta/episodes\.jsonl")
        expected = "meta/episodes/" if self.shared else "meta/episodes.jsonl"
        return sorted(filter(pattern.fullmatch, self._files)) or [expected]

    def check_list_is_whole(self, indexes: Ints) -> None:
        """Refuse an `episodes.jsonl` that was cut at the end of a line. The total alone is too often wrong to tell."""
        total = self._info.get("total_episodes")
        if self.shared or not isinstance(total, int) or total <= len(indexes):
            return
        following = int(indexes[-1]) + 1 if len(indexes) else 0
        with self.reading(INFO):
            path = self.path_of({"episode_index": following})
        if following < total and path in self._files:
            raise DataError(
                f"{self.root}: meta/episodes.jsonl ends before episode {following} of {total}, whose data is "
                "there, so it may be cut short. To read only those that it lists, pass episodes=."
            )

    def path_of(self, row: Mapping[str, Any], camera: str | None = None) -> str:
        """Where a row of the table of episodes puts a camera's video, or else the data file."""
        template, group = ("data_path", "data") if camera is None else ("video_path", f"videos/{camera}")
        if self.shared:
            numbers = ("chunk_index", row[f"{group}/chunk_index"]), ("file_index", row[f"{group}/file_index"])
        else:
            index = int(row["episode_index"])
            numbers = ("episode_index", index), ("episode_chunk", index // self._info.get("chunks_size", 1000))
        return _fill_template(self._info[template], numbers if camera is None else (*numbers, ("video_key", camera)))

    @cached_property
    def description_stamp(self) -> str:
        """Names the versions of the files that list the episodes and say where they lie."""
        return _stamp(file for id, file in self._files.items() if _DESCRIBING.match(id))

    @cached_property
    def shared_files(self) -> list[File]:
        """The data files, if episodes share them."""
        return [file for id, file in self._files.items() if self.shared and re.fullmatch(r"data/.*\.parquet", id)]

    @cached_property
    def stamp(self) -> str:
        """Names the versions of the files that any episode's steps may depend on, beside its own data file and videos.

        All shared data files count, as an episode is looked for in each if the metadata names the wrong one.
        """
        return _stamp([file for id, file in self._files.items() if _DESCRIBING.match(id)] + self.shared_files)

    def own_file(self, path: str) -> File | None:
        """The file at just this path."""
        return self._files.get(path)

    def file(self, path: str, camera: str | None = None) -> File | None:
        """Folders may depart from the template, so failing that, the one file of that name that can be meant."""
        if path in self._files:
            return self._files[path]
        *folders, name = path.split("/")
        wanted = [] if camera is None else [{camera, camera.rpartition(".")[2]}]
        wanted += [{folder} for folder in folders if self.shared and folder.startswith("chunk-")]
        found = [file for file in self._named.get(name, ()) if not file.id.startswith("meta/")]
        found = [file for file in found if all(names & set(posixpath.dirname(file.id).split("/")) for names in wanted)]
        return found[0] if len(found) == 1 else None


def _parse_meaning(note: Mapping[str, Any]) -> Meaning:
    texts = {int(index): text for index, text in note["texts"].items()} if "texts" in note else None
    plain = ("kind", "role", "following", "mask", "unit", "rotations", "poses", "scale", "mixed")
    return Meaning(texts=texts, **{name: note.get(name) for name in plain})


def _stamp(files: Iterable[File]) -> str:
    return hashlib.blake2b(ascii(sorted(file.identity for file in files)).encode(), digest_size=16).hexdigest()


@lru_cache(64)  # neighbouring episodes share their files
def _fill_template(template: str, values: tuple[tuple[str, Any], ...]) -> str:
    return _FIELD.sub(lambda field: format(dict(values)[field[1]], field[2] or ""), template)


def read_json_lines(file: File) -> list[Any]:
    return from_json_lines(_text(file)).records()


def _text(file: File) -> str:
    return content(file).decode("utf-8-sig")


def _records(file: File, starts: tuple[str, ...]) -> Iterable[dict[str, Any]]:
    if file.name.endswith(".jsonl"):
        return read_json_lines(file)
    table = ParquetTable(file)
    return table.each_record([name for name in table.names if name.startswith(starts)])
