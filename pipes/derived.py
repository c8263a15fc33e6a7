"""The columns that `derive` adds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, PipeError
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, as_array, layout_of
from episodepipes.core.column import Column, Needs
from episodepipes.core.episode import Episode
from episodepipes.reading.encoded import FromColumns
from episodepipes.tensors.autocast import without_autocast


class Derivation:
    def __init__(self, episode: Episode, name: str, function: Callable[..., Any], inputs: list[str]) -> None:
        self._where, self._function = f'{episode.location}: deriving "{name}"', function
        self._inputs = [(key in episode, episode._all_columns_[key]) for key in inputs]
        self.sources = [column for _, column in self._inputs]
        self.per_step = [column for per_step, column in self._inputs if per_step]
        self.length = min(map(len, self.per_step), default=len(episode))

    def of(self, steps: Ints | None) -> Array:
        """The function's result for these steps, or for whole columns."""
        count, chosen = (self.length, slice(None)) if steps is None else (len(steps), steps)
        inputs = [column[chosen if per_step else 0] for per_step, column in self._inputs]
        try:
            with without_autocast():
                result = as_array(self._function(*inputs))
        except (PipeError, OSError):
            raise
        except Exception as error:
            raise DataError(f"{self._where} raised {error!r}.") from error
        if result.shape[:1] != (count,):
            raise DataError(f"{self._where} gave shape {list(result.shape)}, where {count} rows are needed.")
        return result

    def unlike(self, layout: Layout, other: Layout) -> DataError:
        return DataError(f"{self._where} gave steps of {layout} for some inputs, and of {other} for others.")


class DerivedColumn(FromColumns):
    def __init__(self, derivation: Derivation, token: str) -> None:
        self._derivation, self._sources = derivation, derivation.sources
        super().__init__(derivation.length, identity=(token, derivation.length, self._sources))  # alike in every epoch

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        result = self._derivation.of(None)
        # A view would keep all of its base alive, uncounted by the cache.
        return result if result.flags.owndata and result.flags.c_contiguous else result.copy()


class DerivedSteps(Column):
    """Its layout is that of the first step that is asked about."""

    def __init__(self, derivation: Derivation, token: str) -> None:
        self._derivation, self._length_ = derivation, derivation.length
        self._key_ = token, derivation.length, *(column._key_ for column in derivation.sources)
        self._stable_ = all(column._stable_ for column in derivation.sources)
        self._found: Layout | None = None

    def _layout_(self) -> Layout:
        return self._layout_near_(0)

    def _layout_near_(self, step: int) -> Layout:
        self._found = self._found or layout_of(self._derivation.of(np.arange(step, min(step + 1, self._length_))))
        return self._found

    def _needs_(self, start: int, stop: int) -> Needs:
        needs = [column._needs_(start, stop) for column in self._derivation.per_step]
        return [download for downloads, _ in needs for download in downloads], all(whole for _, whole in needs)

    def read(self, steps: Ints, out: Array) -> None:
        result = self._derivation.of(steps)
        if layout_of(result) != layout_of(out):
            raise self._derivation.unlike(layout_of(result), layout_of(out))
        out[...] = result
