"""An episode's rows, in a Parquet file that other episodes may share and that is opened on first use."""

from collections.abc import Mapping

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column, Needs
from episodepipes.core.errors import DataError
from episodepipes.formats.lerobot.depth import FromMetres
from episodepipes.formats.lerobot.features import Feature
from episodepipes.formats.pictures import Pictures
from episodepipes.formats.tables.row_groups import RowGroups, Rows
from episodepipes.storage.file import File
from episodepipes.storage.lazy import Lazy


class DataFile:
    def __init__(self, file: File, features: Mapping[str, Feature], shared: bool) -> None:
        self.file, self._features, self._shared, self._opened = file, features, shared, Lazy(self._open)

    def _open(self) -> tuple[RowGroups, dict[int, range]]:
        """Each row names its episode, which is surer than the ranges in the metadata."""
        source = RowGroups(self.file)
        if self._shared and "episode_index" not in source.table.names:
            raise DataError(f'{self.file}: has no column "episode_index".')
        return source, source.runs("episode_index") if self._shared else {}

    def has(self, name: str) -> bool:
        return name in self._opened()[0].table.names

    def column(self, index: int, length: int, name: str) -> Column:
        source, runs = self._opened()
        rows = runs.get(index, range(0)) if self._shared else range(source.table.length)
        if len(rows) != length:
            raise DataError(
                f"{self.file}: has {len(rows)} rows of episode {index}, where the metadata lists {length}; "
                "leave it out of episodes=."
            )
        feature = self._features.get(name)
        if feature is None or feature.kind != "image":
            return Rows(source, name, rows)
        label = f'{self.file}: "{name}" of episode {index}'
        pictures = Pictures(Rows(source, f"{name}/bytes", rows), label, grey=(1,) if feature.one_channel else (3,))
        return FromMetres(pictures) if feature.in_metres else pictures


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
