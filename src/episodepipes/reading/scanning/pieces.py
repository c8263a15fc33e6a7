"""The episodes that the results of `scan` make: with the new columns, and cut where a function failed."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, layout_of
from episodepipes.core.column import Column, ConstantColumn
from episodepipes.core.computed import Computed
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.episode import Episode
from episodepipes.core.slices import piece
from episodepipes.reading.scanning.results import Functions, Results


@dataclass(frozen=True)
class PieceMaker:
    """Keeps `keep_bytes` of results, and lets `max_errors` steps fail."""

    functions: Functions
    max_errors: int
    keep_bytes: int

    def make_pieces(self, items: Iterator[Results], skip: Callable[[DataError], None]) -> Iterator[Episode]:
        room, lost, left, first = self.keep_bytes, 0, 0, None
        for results in items:
            for error, count in _list_errors(results):
                lost, first = lost + count, first or error
                if lost > self.max_errors:
                    raise DataError(f"More than max_errors={self.max_errors} steps failed. {error}") from error
                skip(error)
            size = sum(array.nbytes * (8 if array.dtype.hasobject else 1) for array in results.arrays.values())
            room -= size
            for part in _cut_at_failures(self._add_results(results, keep=room >= 0), results):
                left += len(part)
                yield part
        if first and not left:
            raise DataError(f"Every step failed. {first}") from first

    def _add_results(self, results: Results, *, keep: bool) -> Episode:
        episode, again = results.episode, _Rerun(self.functions, results)
        added: dict[str, Column] = {
            key: ConstantColumn(array) if keep else _RerunColumn(again, key, array)
            for key, array in results.arrays.items()
        }
        if results.fresh is not None:
            added = {key: _mark_stale(added[key], array, results.fresh) for key, array in results.arrays.items()}
        meta = {key: column for key, column in episode.meta_columns.items() if key not in added}
        return replace(episode, columns={**episode.columns, **added}, meta_columns=meta)


def _mark_stale(column: Column, array: Array, fresh: Array) -> Column:
    """A NaN is stale too, since a function with state carries one on from an earlier step."""
    fresh = fresh[: len(array)]
    if array.dtype.kind == "f":
        fresh = fresh & ~np.isnan(array).any(tuple(range(1, array.ndim)))
    return Computed([column], np.asarray, layout=layout_of(array), fresh=ConstantColumn(fresh))


def _list_errors(results: Results) -> Iterator[tuple[DataError, int]]:
    for start, stop, message, cause in results.failures:
        first, last = results.episode.first_step + start, results.episode.first_step + stop - 1
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        error = DataError(f"{results.episode.location}: {steps}: {message}.")
        error.__cause__ = cause
        yield error, stop - start


def _cut_at_failures(episode: Episode, results: Results) -> Iterator[Episode]:
    start = 0
    for failure in results.failures:
        if failure.start > start:
            yield piece(episode, start, failure.start - start, extra=False)
        start = failure.stop
    if start < len(episode):
        yield piece(episode, start, len(episode) - start, extra=True)


class _Rerun:
    """The means to make an episode's results once more."""

    def __init__(self, functions: Functions, results: Results) -> None:
        self._functions, self._episode, self._outline = functions, results.episode, self._outline_results(results)
        self.token = uuid.uuid4().hex

    @staticmethod
    def _outline_results(results: Results) -> tuple[Any, ...]:
        layouts = {key: layout_of(array) for key, array in results.arrays.items()}
        return layouts, [failure[:2] for failure in results.failures]

    def arrays(self) -> dict[str, Array]:
        results = self._functions.run(self._episode)
        if self._outline_results(results) != self._outline:
            raise DataError(
                f"{self._episode.location}: scan's functions gave other results or errors when run again; "
                "keep their state in objects, which are copied, or raise keep_bytes=."
            )
        return results.arrays


class _RerunColumn(EncodedColumn):
    def __init__(self, again: _Rerun, name: str, array: Array) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype, identity=(again.token, name))
        self._again, self._name = again, name

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        return session.once(self._again, self._again.arrays)[self._name]
