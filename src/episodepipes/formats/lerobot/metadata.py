"""What a dataset's `meta` folder says, and which of its files that means."""

import hashlib
import json
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from episodepipes.extending import DataError, File, quoted
from episodepipes.formats.common.whole import content, parsing, understanding
from episodepipes.formats.lerobot.features import Feature
from episodepipes.formats.tables.json_table import from_json_lines
from episodepipes.formats.tables.parquet_table import ParquetTable

INFO = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_DESCRIBING = re.compile(r"meta/(info\.|tasks\.|episodes[./])")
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
            self.names = {key: names for key, entry in self._info["features"].items() if (names := _names(entry))}
            self.videos = [key for key, feature in self.features.items() if feature.kind == "video"]
            self.fps, self.robot = float(self._info["fps"]), self._info.get("robot_type") or ""
            if not self.fps > 0:
                raise DataError(f"its fps is {self.fps}")

    @contextmanager
    def _reading(self, path: str) -> Iterator[File]:
        if path not in self._files:
            raise DataError(f"{self.root}: has no {path}, so it is not a whole LeRobot dataset.")
        with parsing(file := self._files[path]), understanding("LeRobot"):
            yield file

    def tasks(self) -> dict[int, str]:
        with self._reading("meta/tasks.parquet" if self.shared else "meta/tasks.jsonl") as file:
            rows = _records(file, ("task_index", "task", "__index_level_0__"))
            return {int(row["task_index"]): row["task" if "task" in row else "__index_level_0__"] for row in rows}

    def episodes(self, cameras: Sequence[str]) -> list[Listed]:
        pattern = r"meta/episodes/.*\.parquet" if self.shared else r"meta/episodes\.jsonl"
        found: dict[int, Listed] = {}
        for path in [id for id in self._files if re.fullmatch(pattern, id)] or [
            f"meta/episodes{'/' if self.shared else '.jsonl'}"
        ]:
            with self._reading(path) as file:
                for row in _records(file, ("episode_index", "length", "tasks", "data/", "videos/")):
                    episode = self._listed(row, cameras)
                    if found.setdefault(episode.index, episode) != episode:
                        raise DataError(f"it lists episode {episode.index} twice")
        return [found[index] for index in sorted(found)]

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


def _names(feature: dict[str, Any]) -> list[str]:
    """Of a vector's dimensions. Older sets put them under a heading, as in {"motors": [...]}."""
    names = feature.get("names") or []
    names = next(iter(names.values())) if isinstance(names, dict) and len(names) == 1 else names
    return list(map(str, names)) if isinstance(names, list) and feature.get("shape") == [len(names)] else []


def _text(file: File) -> str:
    return content(file).decode("utf-8-sig")


def _records(file: File, starts: tuple[str, ...]) -> Iterable[dict[str, Any]]:
    if file.name.endswith(".jsonl"):
        return from_json_lines(_text(file)).records()
    table = ParquetTable(file)
    return table.each_record([name for name in table.names if name.startswith(starts)])
