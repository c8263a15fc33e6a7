"""Columns whose files are opened only when a step is wanted, as metadata gives the lengths."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs
from episodepipes.reading.encoded import plain
from episodepipes.storage.file import File


class LazyColumn(Column):
    """The column of `length` steps that `make()` gives on first use, by opening `file`.

    `identity` tells it from the file's other columns, as for `EncodedColumn`.
    """

    _stable_ = True

    def __init__(self, file: File, length: int, make: Callable[[], Column], *, identity: object) -> None:
        self._remote, self._length_, self._make = file.remote, length, make
        self._key_ = file.identity, length, plain(identity)
        self._made: Column | None = None

    def _opened_(self) -> Column:
        if self._made is None:
            self._made = self._make()
        return self._made

    def _layout_(self) -> Layout:
        return self._opened_()._layout_()

    def _base_(self) -> tuple[Column, int]:
        return self._opened_()._base_()

    def _block_of_(self, step: int) -> range:
        return self._opened_()._block_of_(step)

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        return self._opened_()._walk_(start, stop)

    def _needs_(self, start: int, stop: int) -> Needs:
        if not self._remote:
            return [], True
        return ([_OnceOpen(self, start, stop)], False) if self._made is None else self._made._needs_(start, stop)

    def read(self, steps: Ints, out: Array) -> None:
        self._opened_()._fill_(steps, out)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None}


@dataclass(frozen=True)
class _OnceOpen:
    column: LazyColumn
    start: int
    stop: int

    def __call__(self) -> Iterable[Any]:
        return self.column._opened_()._needs_(self.start, self.stop)[0]
