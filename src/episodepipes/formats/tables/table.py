"""What every kind of table offers, and how loosely typed cells become an array."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from episodepipes.extending import Array, ByteRanges, DataError

EXACT = 2**53  # float64 holds every whole number below this


class Table(ABC):
    """A parsed file. Its errors leave the file's name to the caller."""

    length: int
    names: Sequence[str]
    meta: Mapping[str, Any] = {}

    @abstractmethod
    def cells(self, name: str) -> list[Any]:
        """A column as Python values, with None where one is missing."""

    @abstractmethod
    def records(self) -> list[Any]: ...

    @abstractmethod
    def where(self, row: int) -> str:
        """A row, as its author would find it."""

    def byte_ranges(self, names: Sequence[str]) -> ByteRanges:
        """Where these columns lie in a remote file, if they can be read without the others."""
        return []

    def refuse_short_rows(self, gaps_allowed: bool) -> None:  # noqa: B027
        """Raise if values may stand under the wrong names, as they can only where places name them."""

    def text(self, name: str) -> Array:
        return objects(["" if cell is None else str(cell) for cell in self.cells(name)])

    def array(self, name: str, missing: float | None) -> Array:
        """A column's numbers as float64, whatever they look like: a dtype that depended on the values would differ
        between files. Whole numbers that float64 would round stay int64, and true and false stay bool.
        """
        cells = self.cells(name)
        kinds = set(map(type, cells)) - {type(None)}
        if kinds == {str}:
            return self.text(name)
        if kinds == {list} and (vectors := self._vectors(name, cells, missing)) is not None:
            return vectors
        if not kinds <= {bool, int, float}:
            self._refuse_mixture(name, cells)
            return objects(cells)
        if None in cells:
            filler = self._filler(name, cells.index(None), missing)
            if kinds == {int} and max(abs(cell or 0) for cell in cells) >= EXACT:
                if not float(filler).is_integer():
                    raise DataError(f'"{name}" has gaps, and numbers that float64 would round; pass a whole missing=')
                filler = int(filler)
            cells = [filler if cell is None else cell for cell in cells]
            kinds.add(type(filler))
        if kinds == {bool}:
            return np.array(cells, bool)
        try:
            return np.array(cells, np.int64 if kinds == {int} and max(map(abs, cells)) >= EXACT else np.float64)
        except OverflowError:
            raise DataError(f'"{name}" holds a number past 64 bits; pass dtypes={{"{name}": str}}') from None

    def _filler(self, name: str, row: int, missing: float | None) -> float:
        if missing is None:
            raise DataError(
                f'{self.where(row)} has no value for "{name}"; pass missing= to fill such gaps, '
                "or leave it out of columns="
            )
        return missing

    def _vectors(self, name: str, cells: list[Any], missing: float | None) -> Array | None:
        """Stack a column's lists, or give None unless all have one shape and hold only numbers."""
        present = [row for row, cell in enumerate(cells) if cell is not None]
        found = None
        with suppress(ValueError):
            found = np.array([cells[row] for row in present], object)
        kinds = set() if found is None else set(map(type, found.flat))
        if found is None or not kinds & {bool, int, float} or not kinds <= {bool, int, float, type(None)}:
            return None
        vectors = np.full((len(cells), *found.shape[1:]), None)
        vectors[present] = found
        if (gaps := np.equal(vectors, None)).any():  # type: ignore[call-overload]
            vectors[gaps] = self._filler(name, int(np.argwhere(gaps)[0, 0]), missing)
        return vectors.astype(bool if kinds == {bool} and not gaps.any() else np.float64)

    def _refuse_mixture(self, name: str, cells: list[Any]) -> None:
        numbers = [row for row, cell in enumerate(cells) if isinstance(cell, int | float)]
        others = [row for row, cell in enumerate(cells) if not isinstance(cell, int | float | None)]
        if numbers and others:
            odd, rest = (others[0], "numbers") if len(others) <= len(numbers) else (numbers[0], "no numbers")
            raise DataError(
                f'{self.where(odd)} has {cells[odd]!r} for "{name}", where other rows have {rest}; correct it, '
                f'or pass dtypes={{"{name}": str}} to read the column as text'
            )


def objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))
