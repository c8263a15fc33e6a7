"""The episodes of arrays that have an axis for them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from episodepipes.chain.indexing import Divider
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.common.known_format import write_recipe
from episodepipes.reshaping.unstacking import UnstackRule


@dataclass(eq=False)
class unstack(Divider):
    """Make an episode of each row of arrays that are `[episodes, T, ...]`. One with T + 1 has final rows.

    - `lengths` names the key with each one's length, or with a mask of its real steps or of its padding. `ends`
      names flags instead, after the first of which all is padding. With neither, all have T steps.
    - Arrays with no second axis become meta, and so do those whose second axis is not T or T + 1.
    - With `time_first`, the arrays are `[T, environments, ...]`, and each environment is an episode. All of them get an
      array that lacks that axis.
    - Rows that are lists of different lengths are episodes of those lengths.

    >>> import episodepipes as ep
    >>> padded = ep.source([ep.Episode.from_arrays({"x": [[1, 2, 0], [3, 4, 5]], "n": [2, 3]})])
    >>> [episode["x"][:].tolist() for episode in padded | ep.unstack("n")]
    [[1, 2], [3, 4, 5]]
    """

    lengths: str | None = None
    _: KW_ONLY
    ends: str | Sequence[str] | None = None
    time_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lengths is not None and self.ends is not None:
            raise TypeError("unstack takes lengths= or ends=, not both.")

    def _recipe(self) -> str | None:
        return write_recipe(self) if type(self) is unstack else None

    def _table(self, episode: Episode) -> EpisodeTable:
        return UnstackRule(self.lengths, self.ends, self.time_first).divide(episode)
