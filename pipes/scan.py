"""Columns from functions of each step."""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from episodepipes.base.errors import DataError, at_least, quoted
from episodepipes.base.session import Session
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.link import Helper
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sieve import Skip
from episodepipes.core.arrays import Array, Ints, layout_of
from episodepipes.core.column import Column, ConstantColumn
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.slices import piece
from episodepipes.pipes.pieces import Cutter
from episodepipes.pipes.scanning.results import Functions, Results


@dataclass(eq=False)
class scan(Cutter[Any]):
    """Add a column for each of `functions`, which are called on each step's record, once a step and in order.

    A record is a mapping of the step's values, nested at "/" and read only when asked for. It also has the entries of
    the dicts in the column `records`. A function may be an object with state, of which each episode gets a deep copy.
    One that gives dicts adds a column for each of their keys.

    - Up to `max_errors` steps on which a function raises are cut out, and reported. The parts on either side become
      episodes of their own, so no window spans them. All episodes are scanned up front for this, on `workers`.
    - `keep_bytes` of results are kept. The rest are made again when read, by new copies, and must come out the same.
    - The functions named in `final` also get an episode's final row, if it has one.
    - Those named in `optional` are left out of an episode in which they raise `NotImplementedError`.

    >>> import episodepipes as ep
    >>> class Total:
    ...     total = 0
    ...     def __call__(self, record):
    ...         self.total += record["reward"]
    ...         return self.total
    >>> episodes = ep.source([ep.Episode.from_arrays({"reward": [1, 2, 3]})] * 2)
    >>> [episode["total"][:].tolist() for episode in episodes | ep.scan({"total": Total()})]
    [[1, 3, 6], [1, 3, 6]]
    """

    functions: Mapping[str, Callable[[Any], Any]]
    _: KW_ONLY
    records: str | None = None
    final: Collection[str] = ()
    optional: Collection[str] = ()
    max_errors: int = 0
    keep_bytes: int = 256 * 2**20
    workers: int | None = 0
    executor: Executor = "processes"

    def __post_init__(self) -> None:
        at_least(0, max_errors=self.max_errors, keep_bytes=self.keep_bytes)
        if not isinstance(self.functions, Mapping) or not all(map(callable, self.functions.values())):
            raise TypeError("functions must be a mapping from names to functions of one step's record.")
        if unknown := [name for name in (*self.final, *self.optional) if name not in self.functions]:
            raise ValueError(f"final and optional are lists of functions' names, and {quoted(unknown)} is not one.")
        self._functions = Functions(dict(self.functions), self.records, self.final, self.optional)

    def __ror__(self, pipe: Pipe[Episode]) -> Pipe[Episode]:
        return super().__ror__(pipe | _ScanEach(self._functions, self.workers, self.executor))

    def _pieces(self, items: Iterator[Results], skip: Skip) -> Iterator[Episode]:
        room, lost, left, first = self.keep_bytes, 0, 0, None
        for results in items:
            for error, count in _errors(results):
                lost, first = lost + count, first or error
                if lost > self.max_errors:
                    raise DataError(f"More than max_errors={self.max_errors} steps failed. {error}") from error
                skip(error)
            size = sum(array.nbytes * (8 if array.dtype.hasobject else 1) for array in results.arrays.values())
            room -= size
            for part in _between_failures(self._extended(results, keep=room >= 0), results):
                left += len(part)
                yield part
        if first and not left:
            raise DataError(f"Every step failed. {first}") from first

    def _extended(self, results: Results, *, keep: bool) -> Episode:
        episode, again = results.episode, _Again(self._functions, results)
        added: dict[str, Column] = {
            key: ConstantColumn(array) if keep else _Remade(again, key, array) for key, array in results.arrays.items()
        }
        meta = {key: column for key, column in episode.meta_columns.items() if key not in added}
        return replace(episode, columns={**episode.columns, **added}, meta_columns=meta)


@dataclass(eq=False)
class _ScanEach(Helper, Map[Episode, Results]):
    functions: Functions
    workers: int | None
    executor: Executor

    constant = True
    _name_ = "scan"

    def apply(self, item: Episode, context: Context) -> Results:
        return self.functions.run(expect_episode(item, self))


def _errors(results: Results) -> Iterator[tuple[DataError, int]]:
    for start, stop, message, cause in results.failures:
        first, last = results.episode.first_step + start, results.episode.first_step + stop - 1
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        error = DataError(f"{results.episode.location}: {steps}: {message}.")
        error.__cause__ = cause
        yield error, stop - start


def _between_failures(episode: Episode, results: Results) -> Iterator[Episode]:
    start = 0
    for failure in results.failures:
        if failure.start > start:
            yield piece(episode, start, failure.start - start, extra=False)
        start = failure.stop
    if start < len(episode):
        yield piece(episode, start, len(episode) - start, extra=True)


class _Again:
    """The means to make an episode's results once more."""

    def __init__(self, functions: Functions, results: Results) -> None:
        self._functions, self._episode, self._outline = functions, results.episode, self._outlined(results)
        self.token = uuid.uuid4().hex

    @staticmethod
    def _outlined(results: Results) -> tuple[Any, ...]:
        layouts = {key: layout_of(array) for key, array in results.arrays.items()}
        return layouts, [failure[:2] for failure in results.failures]

    def arrays(self) -> dict[str, Array]:
        results = self._functions.run(self._episode)
        if self._outlined(results) != self._outline:
            raise DataError(
                f"{self._episode.location}: scan's functions gave other results or errors when run again; "
                "keep their state in objects, which are copied, or raise keep_bytes=."
            )
        return results.arrays


class _Remade(EncodedColumn):
    def __init__(self, again: _Again, name: str, array: Array) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype, identity=(again.token, name))
        self._again, self._name = again, name

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        return session.once(self._again, self._again.arrays)[self._name]
