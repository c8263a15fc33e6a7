"""Windows that go on from batch to batch."""

from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.base.errors import at_least
from episodepipes.chain.dealing import RowDealer
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode, Segment


@dataclass(eq=False)
class consecutive(Stage[Episode | Segment, Segment]):
    """Cut into windows of `length` steps, so that row i of each batch goes on where row i of the last one ended.

    It takes episodes, or windows whose length is a multiple of `length`, as `sample` draws from files or a buffer.
    A row that has finished one takes the next, and `collate` gives "is_first", true at the step where it does. An
    episode's last window is padded, and rows that have run out at the end of an epoch are masked. What `concat` has
    joined is cut into equal stretches, one for each row. After `repeat` of episodes, no row ever runs out.

    With `overlap`, a window begins with so many steps of the one before it, for burn-in or for next frames.

    The rows are those of the `batch` and `shard` that follow. A state resumes where batch size times ranks is the same.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": x}) for x in ([1, 2, 3, 4], [5, 6], [7])])
    >>> for batch in episodes | ep.consecutive(2) | ep.batch(2) | ep.collate(["x"]):
    ...     print(batch["x"].tolist(), batch["is_first"][:, 0].tolist())
    [[1, 2], [5, 6]] [True, True]
    [[3, 4], [7, 0]] [False, True]
    """

    length: int
    _: KW_ONLY
    overlap: int = 0

    def __post_init__(self) -> None:
        at_least(1, length=self.length)
        at_least(0, overlap=self.overlap)
        if self.overlap >= self.length:
            raise ValueError(f"overlap must be less than length={self.length}, not {self.overlap}.")
        self._dealer = RowDealer(int(self.length), int(self.overlap))

    def _traits_(self, upstream: Traits) -> Traits:
        if not upstream.endless:
            upstream.check_index(self._name_)
            tables = upstream.tables_of_windows() if upstream.catalogue else upstream.tables
            upstream = replace(upstream.as_recounted(self._name_), tables=tables)
        elif upstream.span is not None:
            self._dealer.check_multiples([upstream.span])
        elif upstream.catalogue:
            upstream = replace(upstream.as_stream(self._name_), endless=True, tables="none")
        else:
            raise TypeError(
                "consecutive takes a pipe that ends, episodes, or the windows that sample(length) draws; "
                "move it before repeat, or straight after sample."
            )
        return replace(upstream, catalogue=False, scattered=False, span=None, carried=True)

    def _open_(self, place: Place, start: int) -> View:
        return self._dealer.open(place, start)
