"""An episode's columns, in files that other episodes may share and that are opened on first use."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column, Needs
from episodepipes.core.errors import DataError
from episodepipes.core.slices import Slice
from episodepipes.formats.pictures import Pictures
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.formats.video.index import listed_times, open_video
from episodepipes.storage.file import File
from episodepipes.storage.lazy import Lazy

if TYPE_CHECKING:
    from episodepipes.formats.tables.row_groups import RowGroups


class DataFile:
    def __init__(self, file: File, kinds: Mapping[str, str], shared: bool) -> None:
        self.file, self._kinds, self._shared, self._opened = file, kinds, shared, Lazy(self._open)

    def _open(self) -> "tuple[RowGroups, dict[int, range]]":
        """Each row names its episode, which is surer than the ranges in the metadata."""
        from episodepipes.formats.tables.row_groups import RowGroups  # pyarrow is slow to import

        source = RowGroups(self.file)
        if self._shared and "episode_index" not in source.table.names:
            raise DataError(f'{self.file}: has no column "episode_index".')
        return source, source.runs("episode_index") if self._shared else {}

    def column(self, index: int, length: int, name: str) -> Column:
        from episodepipes.formats.tables.row_groups import Rows

        source, runs = self._opened()
        rows = runs.get(index, range(0)) if self._shared else range(source.table.length)
        if len(rows) != length:
            raise DataError(
                f"{self.file}: has {len(rows)} rows of episode {index}, where the metadata lists {length}; "
                "leave it out of episodes=."
            )
        if self._kinds.get(name) != "image":
            return Rows(source, name, rows)
        return Pictures(Rows(source, f"{name}/bytes", rows), f'{self.file}: "{name}" of episode {index}')


class VideoFile:
    def __init__(self, file: File, fps: float) -> None:
        self.file, self._fps, self._opened = file, fps, Lazy(self._open)
        self.times: list[float] = []
        """When its episodes start, if they share it. All are added before it is opened."""

    def _open(self) -> tuple[FramesColumn, dict[float, int], list[int]]:
        video, starts = open_video(self.file, 0), {}
        shown = listed_times(video) if self.times else np.empty(0)
        for time in self.times:
            near = np.clip(shown.searchsorted(time) + np.arange(-1, 1), 0, len(shown) - 1)
            if abs(shown[step := int(near[abs(shown[near] - time).argmin()])] - time) < 0.5 / self._fps:
                starts[time] = step
        return FramesColumn(video), starts, [*sorted(set(starts.values())), video.length]

    def column(self, index: int, length: int, time: float | None, name: str) -> Column:
        frames, starts, bounds = self._opened()
        start = 0 if time is None else starts.get(time)
        there = 0 if start is None else bounds[bisect_right(bounds, start)] - start
        if there < length:
            raise DataError(
                f"{self.file}: has {there} frames of episode {index}{f' from {time} s on' if time else ''}, which has "
                f'{length} steps; leave it out of episodes=, or "{name}" out of keys=.'
            )
        return Slice(frames, start or 0, length)


class TaskText(Column):
    def __init__(self, indexes: Column, tasks: Mapping[int, str], root: str) -> None:
        super().__init__(len(indexes), (), object)
        self._indexes, self._tasks, self._root = indexes, tasks, root

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._indexes._needs_(start, stop)

    def read(self, steps: Ints, out: Array) -> None:
        indexes = self._indexes._take_(steps).reshape(-1).tolist()
        if unknown := set(indexes) - self._tasks.keys():
            raise DataError(
                f'{self._root}: task_index {min(unknown)} is not in the table of tasks; leave "task" out of keys=.'
            )
        out[:] = [self._tasks[index] for index in indexes]
