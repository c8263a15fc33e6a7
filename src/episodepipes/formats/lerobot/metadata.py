"""What a dataset's `meta` folder says, and which of its files that means."""

import hashlib
import json
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from episodepipes.extending import DataError, File, Meaning, quoted
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.whole import content
from episodepipes.formats.lerobot.features import Feature
from episodepipes.formats.lerobot.further import FurtherColumns, is_further
from episodepipes.formats.tables.json_table import from_json_lines
from episodepipes.formats.tables.parquet_table import ParquetTable

INFO, STATISTICS = "meta/info.json", "meta/stats.json"
TASKS, SUBTASKS = "meta/tasks.parquet", "meta/subtasks.parquet"
NOTES = "meta/episodepipes.json"
"""What our writer has no place for in LeRobot's files: the meanings of "keys", and the meta that is "json"."""
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_DESCRIBING = re.compile(r"meta/(info\.|tasks\.|episodes[./])")
_NEEDED = re.compile(r"episode_index|length|tasks|(data|videos)/.*")
_FIELD = re.compile(r"\{(\w+)(?::(0?[0-9]{0,2}d))?\}")  # str.format would follow attributes, and pad to any width


class Clip(NamedTuple):
    path: str
    time: float | None
    """Of its first frame, in a file that episodes share."""


class Listed(NamedTuple):
    """One episode, as the metadata has it."""

    index: int  # type: ignore[assignment]
    length: int
    tasks: list[str]
    rows: str
    clips: dict[str, Clip]


class Metadata:
    """The dataset at `root`, which has these `files`. Only `info.json` and the notes are read at once."""

    def __init__(self, root: str, files: Sequence[File]) -> None:
        self.root, self._files = root, {file.id: file for file in files}
        self._named: defaultdict[str, list[File]] = defaultdict(list)
        for file in files:
            self._named[file.name].append(file)
        with self._reading(INFO) as file:
            self._info = json.loads(_text(file))
            if (version := self._info["codebase_version"]) not in _VERSIONS:
                raise DataError(f"it is of version {version}, and those that are read are {quoted(_VERSIONS)}")
            self.shared = version == "v3.0"
            self.features = {key: Feature.declared(entry) for key, entry in self._info["features"].items()}
            self.meanings = {key: feature.meaning() for key, feature in self.features.items()}
            self.videos = [key for key, feature in self.features.items() if feature.kind == "video"]
            self.fps, self.robot = float(self._info["fps"]), self._info.get("robot_type") or ""
            if not self.fps > 0:
                raise DataError(f"its fps is {self.fps}")
        self._tasks_path = TASKS if self.shared else "meta/tasks.jsonl"
        self.has_tasks = self._tasks_path in self._files
        self._further: dict[int, tuple[FurtherColumns | Sequence[Mapping[str, Any]], int]] = {}
        self.noted: dict[str, Meaning] = {}
        self._as_json: list[str] = []
        if NOTES in self._files:
            with self._reading(NOTES) as file:
                notes = json.loads(_text(file))
                self.noted = {key: _parse_meaning(note) for key, note in notes["keys"].items()}
                self._as_json = list(notes["json"])

    @contextmanager
    def _reading(self, path: str) -> Iterator[File]:
        if path not in self._files:
            raise DataError(f"{self.root}: has no {path}, so it is not a whole LeRobot dataset.")
        with naming(file := self._files[path]), understanding("LeRobot"):
            yield file

    @cached_property
    def tasks(self) -> dict[int, str]:
        return self._read_texts(self._tasks_path, "task")

    def read_subtasks(self) -> dict[int, str] | None:
        paths = [path for path in (SUBTASKS, "meta/subtasks.jsonl") if path in self._files]
        return self._read_texts(paths[0], "subtask") if paths else None

    def _read_texts(self, path: str, column: str) -> dict[int, str]:
        """The text is in `column`, or is the unnamed index of a pandas table."""
        with self._reading(path) as file:
            rows = _records(file, (column, "__index_level_0__"))
            return {int(row[f"{column}_index"]): row[column if column in row else "__index_level_0__"] for row in rows}

    def episodes(self, cameras: Sequence[str]) -> list[Listed]:
        pattern = r"meta/episodes/.*\.parquet" if self.shared else r"meta/episodes\.jsonl"
        found: dict[int, Listed] = {}
        for path in [id for id in self._files if re.fullmatch(pattern, id)] or [
            f"meta/episodes{'/' if self.shared else '.jsonl'}"
        ]:
            with self._reading(path) as file:
                rows, further = _read_episodes(file)
                for place, row in enumerate(rows):
                    episode = self._listed(row, cameras)
                    if further is not None:
                        self._further[episode.index] = further, place
                    if found.setdefault(episode.index, episode) != episode:
                        raise DataError(f"it lists episode {episode.index} twice")
        return [found[index] for index in sorted(found)]

    def check_list_is_whole(self, listed: Sequence[Listed]) -> None:
        """Refuse an `episodes.jsonl` that was cut at the end of a line. The total alone is too often wrong to tell."""
        total = self._info.get("total_episodes")
        if self.shared or not isinstance(total, int) or total <= len(listed):
            return
        with self._reading(INFO):
            following = self._listed({"episode_index": listed[-1].index + 1 if listed else 0, "length": 0}, ())
        if following.index < total and following.rows in self._files:
            raise DataError(
                f"{self.root}: meta/episodes.jsonl ends before episode {following.index} of {total}, whose data is "
                "there, so it may be cut short. To read only those that it lists, pass episodes=."
            )

    def further_values(self, index: int) -> dict[str, Any]:
        """What an episode has in the further columns of the table of episodes, which `episodes` must have listed."""
        if index not in self._further:
            return {}
        rows, place = self._further[index]
        values = {name: value for name, value in rows[place].items() if value is not None and is_further(name)}
        with naming(f"{self.root}, episode {index}"), understanding("write_lerobot"):
            return values | {name: json.loads(values[name]) for name in self._as_json if name in values}

    def _listed(self, row: dict[str, Any], cameras: Sequence[str]) -> Listed:
        index, length = int(row["episode_index"]), int(row["length"])
        if not (0 <= index < 2**32 and 0 <= length < 2**40):
            raise DataError(f"it gives episode {index} the length {length}")

        def path(template: str, group: str, **names: Any) -> str:
            if self.shared:
                names |= {name: row[f"{group}/{name}"] for name in ("chunk_index", "file_index")}
            else:
                names |= {"episode_index": index, "episode_chunk": index // self._info.get("chunks_size", 1000)}
            return sys.intern(_FIELD.sub(lambda field: format(names[field[1]], field[2] or ""), self._info[template]))

        clips = {}
        for key in cameras if self._info.get("video_path") else ():
            time = row.get(f"videos/{key}/from_timestamp")
            if time is not None or not self.shared:
                clips[key] = Clip(path("video_path", f"videos/{key}", video_key=key), time)
        return Listed(index, length, row.get("tasks") or [], path("data_path", "data"), clips)

    @cached_property
    def shared_files(self) -> list[File]:
        """The data files, if episodes share them."""
        return [file for id, file in self._files.items() if self.shared and re.fullmatch(r"data/.*\.parquet", id)]

    @cached_property
    def stamp(self) -> str:
        """Names the versions of the files that any episode's steps may depend on, beside its own data file and videos.

        All shared data files count, as an episode is looked for in each if the metadata names the wrong one.
        """
        files = [file for id, file in self._files.items() if _DESCRIBING.match(id)] + self.shared_files
        return hashlib.blake2b(ascii(sorted(file.identity for file in files)).encode(), digest_size=16).hexdigest()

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
    plain = ("kind", "role", "following", "mask", "unit", "rotations", "scale", "mixed")
    return Meaning(texts=texts, **{name: note.get(name) for name in plain})


def _read_episodes(file: File) -> tuple[Iterable[dict[str, Any]], FurtherColumns | list[Any] | None]:
    """The rows of a table of episodes, and if it has further columns, what gives them by row."""
    if file.name.endswith(".jsonl"):
        rows = from_json_lines(_text(file)).records()
        return rows, rows if any(map(is_further, set().union(*rows))) else None
    table = ParquetTable(file)
    needed = [name for name in table.names if _NEEDED.fullmatch(name)]
    return table.each_record(needed), FurtherColumns(file) if any(map(is_further, table.names)) else None


def _text(file: File) -> str:
    return content(file).decode("utf-8-sig")


def _records(file: File, starts: tuple[str, ...]) -> Iterable[dict[str, Any]]:
    if file.name.endswith(".jsonl"):
        return from_json_lines(_text(file)).records()
    table = ParquetTable(file)
    return table.each_record([name for name in table.names if name.startswith(starts)])
