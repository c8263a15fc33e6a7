"""An episode's rows, in a Parquet file that other episodes may share and that is opened on first use."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    Column,
    Computed,
    DataError,
    EncodedColumn,
    File,
    Ints,
    Layout,
    LazyColumn,
    Rows,
    Session,
    Slice,
)
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.common.pictures import Pictures
from episodepipes.formats.lerobot.depth import in_millimetres
from episodepipes.formats.lerobot.features import Feature
from episodepipes.formats.lerobot.further import append_final_row
from episodepipes.formats.tables.row_groups import RowGroups


class DataFile:
    """A Parquet file of steps. If it is `shared`, it holds several episodes."""

    def __init__(self, file: File, features: Mapping[str, Feature], shared: bool, others: Sequence["DataFile"]) -> None:
        """`others` are searched for an episode that is not here, as the metadata can name the wrong file."""
        self._others = others
        self.file, self._features, self._shared, self._opened = file, features, shared, Lazy(self._open)

    def _open(self) -> RowGroups:
        source = RowGroups(self.file)
        if self._shared and "episode_index" not in source.table.names:
            raise DataError(f'{self.file}: has no column "episode_index".')
        return source

    def find_rows(self, index: int) -> range | None:
        """An episode's rows. In a shared file each names its episode, which is surer than the metadata's ranges."""
        source = self._opened()
        return source.rows_with("episode_index", index) if self._shared else range(source.table.length)

    def has(self, name: str) -> bool:
        return name in self._opened().table.names

    def column(self, index: int, length: int, name: str, final: Any = None) -> Column:
        """The rows of the episode `index`, followed by its `final` row if it has one."""
        source, rows = self._opened(), self.find_rows(index) or range(0)
        if self._shared and length and not rows:
            holders = [other for other in self._others if other.find_rows(index)]
            if len(holders) == 1:
                return holders[0].column(index, length, name, final)
        if len(rows) != length:
            raise DataError(
                f"{self.file}: has {len(rows)} rows of episode {index}, where the metadata lists {length}; "
                "leave it out of episodes=."
            )
        feature, label = self._features.get(name), f'{self.file}: "{name}" of episode {index}'
        if feature is None or feature.kind != "image":
            return append_final_row(Slice(source.column(name), rows.start, length), final, label)
        stored = append_final_row(Slice(source.cells(f"{name}/bytes"), rows.start, length), final, label)
        pictures = Pictures(stored, label, grey=(1,) if feature.one_channel else (3,))
        return in_millimetres(pictures, None) if feature.in_metres else pictures


def task_texts(indexes: Column, tasks: Mapping[int, str], root: str) -> Column:
    """The text of each row's task, by its index in the table of tasks."""
    return Computed([indexes], partial(_look_up_tasks, tasks, root), token=root, layout=Layout((), np.dtype(object)))


def _look_up_tasks(tasks: Mapping[int, str], root: str, indexes: Array) -> Array:
    listed = indexes.reshape(-1).tolist()
    if unknown := set(listed) - tasks.keys():
        raise DataError(f'{root}: task_index {min(unknown)} is not in the table of tasks; leave "task" out of keys=.')
    return np.array([tasks[index] for index in listed], object)


class Absent(EncodedColumn):
    """A key that is declared and has no data, which is an error only for whoever wants it."""

    def __init__(self, length: int, message: str) -> None:
        super().__init__(length, identity=message)
        self.message = message

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> None:
        raise DataError(self.message)


def is_absent(column: Column) -> bool:
    """Whether a column is `Absent`, or some rows of one that is. No file is opened."""
    while isinstance(column, Rows) and not isinstance(column, LazyColumn):
        column = column.base
    return isinstance(column, Absent)
