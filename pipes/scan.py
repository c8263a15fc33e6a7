"""Columns from functions of each step."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from episodepipes.base.errors import at_least, quoted
from episodepipes.chain.bases import Executor
from episodepipes.chain.link import Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.scanning import ScanEach, open_pieces
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode
from episodepipes.reading.scanning.pieces import PieceMaker
from episodepipes.reading.scanning.results import Functions


@dataclass(eq=False)
class scan(Stage[Episode, Episode]):
    """Add a column for each of `functions`, which are called on each step's record, once a step and in order.

    A record is a mapping of the step's values, nested at "/" and read only when asked for. It also has the entries of
    the dicts in the column `records`. A function may be an object with state, of which each episode gets a deep copy.
    One that gives dicts adds a column for each of their keys.

    - Up to `max_errors` steps on which a function raises are cut out, and reported. The parts on either side become
      episodes of their own, so no window spans them. All episodes are scanned up front for this, on `workers`.
    - `keep_bytes` of results are kept. The rest are made again when read, by new copies, and must come out the same.
    - The functions named in `final` also get an episode's final row, if it has one.
    - Those named in `optional` are left out of an episode in which they raise `NotImplementedError`.
    - At a step where any function reads a stale value, all results are stale.

    The other functions still see a step that is cut out. The scan up front is done once, unless a `shuffle` comes
    before it. A deep copy has an object's state, but not a closure's or a global.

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
        results: Pipe[Any] = pipe | ScanEach(self._functions, self.workers, self.executor)
        return super().__ror__(results)

    def _traits_(self, upstream: Traits) -> Traits:
        return upstream.as_indexed(self._name_)

    def _open_(self, place: Place, start: int) -> View:
        return open_pieces(PieceMaker(self._functions, self.max_errors, self.keep_bytes), place).resumed(start)
