"""Every window of each episode."""

from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.chain.bases import Expand
from episodepipes.chain.link import Place
from episodepipes.chain.placement import Pad, PerStep, Placement
from episodepipes.chain.segmenting import Segmenter
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode, Segment, expect_episode


@dataclass(eq=False)
class segment(Expand[Episode, Segment]):
    """Cut each episode into windows of `length` steps, in order. Nothing is read.

    - `stride` is the distance between starts; by default windows do not overlap.
    - `pad` lets windows hang over the "start", the "end" or "both", while `min_steps` of their steps are real.
    - Without it, where the stride would miss an episode's last steps, one more window ends with them, and overlaps
      the one before. `drop_last` leaves those steps out instead.
    - `margin=(before, after)` keeps windows that far from the ends, which leaves room for a `Field`'s offsets.
    - `length=None` gives single steps, whose batches have no time axis.
    - `where` keeps only the windows at whose first step it is true. It names a column, or is a function from the
      episode to one flag a step. Only that is read, once.

    Episodes too short for a window are reported by a warning, and by an error if all are.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": range(7)})])
    >>> [window.start for window in episodes | ep.segment(3)]
    [0, 3, 4]
    >>> [window.start for window in episodes | ep.segment(3, pad="start")]
    [-2, 1, 4]
    """

    length: int | None
    stride: int | None = None
    _: KW_ONLY
    pad: Pad = None
    min_steps: int = 1
    margin: tuple[int, int] = (0, 0)
    where: PerStep | None = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        self._placement = Placement(self.length, self.stride, self.pad, self.min_steps, self.margin, self.drop_last)

    def count(self, item: Episode) -> int:
        return int(self._placement.count_windows(len(expect_episode(item, self))))

    def pick(self, item: Episode, k: int) -> Segment:
        return Segment(item, int(self._placement.find_starts(item.length, k)), self.length)

    def _traits_(self, upstream: Traits) -> Traits:
        traits = super()._traits_(upstream)
        return replace(traits, catalogue=False, windows=traits.indexable, tables=upstream.tables_of_windows())

    def _open_(self, place: Place, start: int) -> View:
        count = None if type(self).count is segment.count else self.count
        pick = None if type(self).pick is segment.pick else self.pick
        return Segmenter(self._placement, self.where, count, pick).open(place).resumed(start)
