"""Whole episodes in rows of one length."""

from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.base.errors import at_least
from episodepipes.chain.link import Place
from episodepipes.chain.packing import pack_view
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode
from episodepipes.core.packs import Pack


@dataclass(eq=False)
class pack(Stage[Episode, Pack]):
    """Fill rows of `length` steps with whole episodes, and leave as little padding as a best fit does.

    `collate` then gives "is_first", true where each episode begins, and a `segment_id` of `[B, T, 2]`, with each step's
    episode and position. A `Field` keeps to its step's own episode, and meta comes for each step.

    An episode that is longer than a row is refused, unless `split` cuts it into rows and packs the rest.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": x}) for x in ([1, 2, 3], [4, 5], [6])])
    >>> batch = (episodes | ep.pack(4) | ep.batch(2) | ep.collate(["x"])).peek()
    >>> batch["x"].tolist(), batch["is_first"].int().tolist()
    ([[1, 2, 3, 6], [4, 5, 0, 0]], [[1, 0, 0, 1], [1, 0, 0, 0]])
    """

    length: int
    _: KW_ONLY
    split: bool = False

    def __post_init__(self) -> None:
        at_least(1, length=self.length)

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index(self._name_)
        if not upstream.catalogue:
            raise TypeError("pack takes episodes, and takes the place of segment or sample.")
        traits = upstream.as_recounted(self._name_)
        return replace(traits, catalogue=False, scattered=False, tables=upstream.tables_of_windows())

    def _open_(self, place: Place, start: int) -> View:
        return pack_view(place, int(self.length), self.split).resumed(start)
