"""Columns whose files are opened only when a step is wanted, as metadata gives the lengths."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from episodepipes.core.column import Column, Needs
from episodepipes.core.encoded import plain
from episodepipes.core.rows import Rows
from episodepipes.storage.file import File


class LazyColumn(Rows):
    """The column of `length` steps that `make()` gives on first use, by opening `file`.

    `identity` tells it from the file's other columns, as for `EncodedColumn`.
    """

    def __init__(self, file: File, length: int, make: Callable[[], Column], *, identity: object) -> None:
        self.index, self.trimmed, self._width, self._stable_ = range(length), False, 0, True
        self._key = file.identity, length, plain(identity)
        self._identity_, self._remote, self._make = (file, identity), file.remote, make
        self._made: Column | None = None

    @property
    def base(self) -> Column:
        if self._made is None:
            self._made = self._make()
        return self._made

    def _needs_(self, start: int, stop: int) -> Needs:
        if not self._remote:
            return [], True
        return ([_OnceOpen(self, start, stop)], False) if self._made is None else self._made._needs_(start, stop)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None}


@dataclass(frozen=True)
class _OnceOpen:
    """Finds what to download for some steps, by opening the column's file."""

    column: LazyColumn
    start: int
    stop: int

    def __call__(self) -> Iterable[Any]:
        return self.column.base._needs_(self.start, self.stop)[0]
