"""A dataset's table of episodes, as arrays that are kept in the index."""

import json
import math
import re
from array import array
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, DataError, File, Ints, SavedTable, SlowProgress, Texts
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.lerobot.further import is_further, read_further
from episodepipes.formats.lerobot.metadata import INFO, Metadata, read_json_lines
from episodepipes.formats.tables.parquet_table import ParquetTable

_NEEDED = re.compile(r"episode_index|length|tasks|(data|videos)/.*")
_NO_CLIP = -1


class Clip(NamedTuple):
    path: int
    """A place in `EpisodeList.paths`."""
    time: float | None
    """Of its first frame, in a file that episodes share."""


class Listed(NamedTuple):
    """One episode, as the metadata has it."""

    index: int  # type: ignore[assignment]
    length: int
    tasks: list[str]
    rows: str
    clips: dict[str, Clip]


class EpisodeList:
    """The episodes in the order of their `indexes`.

    `data` has the place in `paths` of each one's data file, and `clips` for each camera that of its video, or -1.
    """

    def __init__(self, dataset: Metadata, cameras: Sequence[str]) -> None:
        self._dataset, self._cameras = dataset, cameras
        self._names = dataset.find_episode_tables()
        title = f"lerobot {dataset.description_stamp} {self._names} {cameras}"
        self._table = table = dataset.require(INFO).index(title, self._read)
        self.indexes: Ints = table["indexes"]
        self.lengths: Ints = table["lengths"]
        self.paths: Texts = table["paths"]
        self.data: Ints = table["data"]
        self.clips: dict[str, Ints] = dict(zip(cameras, table["clips"], strict=True))
        self._further = [Lazy(partial(read_further, dataset.require(name))) for name in self._names]

    def __getitem__(self, place: int) -> Listed:
        table, clips = self._table, {}
        for (key, paths), time in zip(self.clips.items(), table["times"][:, place].tolist(), strict=True):
            if (path := int(paths[place])) != _NO_CLIP:
                clips[key] = Clip(path, None if math.isnan(time) and not self._dataset.shared else time)
        tasks = json.loads(table["task lists"][table["tasks"][place]])
        return Listed(int(self.indexes[place]), int(self.lengths[place]), tasks, self.paths[self.data[place]], clips)

    def each_task(self) -> Iterator[str]:
        """The tasks in the order in which the episodes first name them."""
        numbers, firsts = np.unique(self._table["tasks"], return_index=True)
        for number in numbers[firsts.argsort()].tolist():
            yield from json.loads(self._table["task lists"][number])

    def starts_in(self, path: int) -> Array:
        """When the episodes that share a video start, in order."""
        first, stop = self._table["first starts"][path : path + 2]
        starts: Array = self._table["starts"][first:stop]
        return starts

    def further_values(self, place: int) -> dict[str, Any]:
        """What an episode has in the further columns of the table."""
        number, row = self._table["further"][place].tolist()
        if number < 0:
            return {}
        values = {name: cells[row] for name, cells in self._further[number]().items() if cells[row] is not None}
        with naming(f"{self._dataset.root}, episode {self.indexes[place]}"), understanding("write_lerobot"):
            values |= {name: json.loads(values[name]) for name in self._dataset.as_json if name in values}
            for name in values.keys() & self._dataset.dtypes.keys():
                dtype = self._dataset.dtypes[name]
                values[name] = b64decode(values[name]) if dtype == "base64" else np.array(values[name], dtype)[()]
            return values

    def _read(self) -> SavedTable:
        paths, tasks = dict[str, int](), dict[str, int]()
        numbers, seconds, places = array("q"), array("d"), array("q")
        with SlowProgress("Indexing", None, "episode") as progress:
            for number, name in enumerate(self._names):
                with self._dataset.reading(name) as file:
                    rows, has_further = _read_rows(file)
                    for place, row in enumerate(progress.over(rows)):
                        self._note_row(row, paths, tasks, numbers.extend, seconds.append)
                        places.extend((number, place if has_further else -1))
        count, cameras = len(places) // 2, len(self._cameras)
        found = np.array(numbers, np.int64).reshape(count, 4 + cameras)
        times = np.array(seconds, np.float64).reshape(count, cameras)
        origins = np.array(places, np.int64).reshape(count, 2)
        kept = self._order_rows(found, times, origins[:, 0])
        (indexes, lengths, task_lists, data), clips, times = found[kept, :4].T, found[kept, 4:].T, times[kept].T
        timed = (clips != _NO_CLIP) & ~np.isnan(times) & (lengths > 0)
        order = np.lexsort((times[timed], clips[timed]))
        return {
            "indexes": indexes,
            "lengths": lengths,
            "tasks": task_lists,
            "data": data,
            "clips": clips,
            "paths": Texts.of(paths),
            "task lists": Texts.of(tasks),
            "times": times,
            "starts": times[timed][order],
            "first starts": clips[timed][order].searchsorted(np.arange(len(paths) + 1)).astype(np.int64),
            "further": np.where(origins[kept, 1:] < 0, -1, origins[kept]),
        }

    def _note_row(
        self,
        row: Mapping[str, Any],
        paths: dict[str, int],
        tasks: dict[str, int],
        note_numbers: Callable[[Iterable[int]], None],
        note_time: Callable[[float], None],
    ) -> None:
        dataset, index, length = self._dataset, int(row["episode_index"]), int(row["length"])
        if not (0 <= index < 2**32 and 0 <= length < 2**40):
            raise DataError(f"it gives episode {index} the length {length}")
        clips = []
        for key in self._cameras:
            time = row.get(f"videos/{key}/from_timestamp")
            has_clip = dataset.has_video_paths and (time is not None or not dataset.shared)
            clips.append(paths.setdefault(dataset.path_of(row, key), len(paths)) if has_clip else _NO_CLIP)
            note_time(math.nan if time is None else time)
        own_tasks = tasks.setdefault(json.dumps(row.get("tasks") or []), len(tasks))
        note_numbers((index, length, own_tasks, paths.setdefault(dataset.path_of(row), len(paths)), *clips))

    def _order_rows(self, found: Ints, times: Array, files: Ints) -> Ints:
        """The rows by their episodes' indexes. Of those that list one episode, which must agree, the last is kept."""
        order = found[:, 0].argsort(kind="stable")
        again = np.flatnonzero(np.diff(found[order, 0]) == 0)
        for one, other in zip(order[again].tolist(), order[again + 1].tolist(), strict=True):
            if (found[one] != found[other]).any() or not np.array_equal(times[one], times[other], equal_nan=True):
                with self._dataset.reading(self._names[files[other]]):
                    raise DataError(f"it lists episode {found[one, 0]} twice")
        return np.delete(order, again)


def _read_rows(file: File) -> tuple[Iterable[dict[str, Any]], bool]:
    """The rows of a table of episodes, and whether it has further columns."""
    if file.name.endswith(".jsonl"):
        rows = read_json_lines(file)
        return rows, any(map(is_further, set().union(*rows)))
    table = ParquetTable(file)
    needed = [name for name in table.names if _NEEDED.fullmatch(name)]
    return table.each_record(needed), any(map(is_further, table.names))
