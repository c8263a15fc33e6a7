"""Random windows, without end."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.bases import summary
from episodepipes.core.draws import below, draw, fraction
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.errors import at_least, one_of
from episodepipes.core.link import Place, Traits
from episodepipes.core.stage import Stage
from episodepipes.core.view import View, digest
from episodepipes.pipes.segment import Pad, checked_lengths, segment

Weights = Literal["windows", "steps", "episodes"] | Sequence[float] | Array | Callable[[Ints], Any]
Start = Callable[[Ints, Callable[[int | Ints], Ints]], Ints]


@dataclass(eq=False)
class sample(Stage[Episode, Segment]):
    """Draw windows of `length` steps for ever, with replacement: an episode by `weights`, then a start in it.

    - `weights` makes all "windows" equally likely, or all "episodes", or episodes as likely as they have "steps".
      It may also be one number for each episode, or a function from the array of their lengths to such numbers.
    - Starts are uniform among those of `segment(length, stride=1, pad=, min_steps=, margin=)`. For another rule,
      `start(lengths, below)` gives an array of starts for episodes of those lengths; each call of `below(n)` draws
      an array of whole numbers in [0, n).

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": range(7)})])
    >>> sorted({window.start for window in episodes | ep.sample(5) | ep.take(50)})
    [0, 1, 2]
    """

    length: int | None
    weights: Weights = "windows"
    _: KW_ONLY
    start: Start | None = None
    pad: Pad = None
    min_steps: int = 1
    margin: tuple[int, int] = (0, 0)
    seed: int = 0

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        if isinstance(self.weights, str):
            one_of(("windows", "steps", "episodes"), weights=self.weights)
        self._windows = segment(self.length, 1, pad=self.pad, min_steps=self.min_steps, margin=self.margin)

    def _traits(self, upstream: Traits, depth: int) -> Traits:
        self._need_index(upstream)
        endless = replace(upstream, sized=False, endless=True, fixed=False, crew=None)
        return replace(endless, catalogue=False, windows=False, scattered=True)

    def _index(self, items: list[Any]) -> tuple[list[Episode], Ints, Ints, Array, str]:
        episodes = list(checked_lengths(iter(items), self._windows._shortest, self))
        lengths = np.array([len(episode) for episode in episodes], np.int64)
        counts = np.array([self._windows.count(episode) for episode in episodes], np.int64)
        if isinstance(self.weights, str):
            given = {"windows": counts, "steps": lengths, "episodes": np.ones_like(counts)}[self.weights]
        else:
            given = np.asarray(self.weights(lengths.copy()) if callable(self.weights) else self.weights)
        if given.shape != counts.shape:
            raise ValueError(f"weights has shape {list(given.shape)}, but there are {len(counts)} episodes.")
        cumulative = np.cumsum(given * (counts > 0), dtype=np.float64)
        if (given < 0).any() or not 0 < cumulative[-1] < np.inf:
            raise ValueError("weights must be finite, not negative, and not zero for all episodes that have a window.")
        cumulative /= cumulative[-1]
        weights = digest((cumulative * 2**32).round().astype(np.int64))
        mark = f"sample(seed={self.seed}, weights={weights}) from {self._windows._mark()} of {summary(items, counts)}"
        return episodes, lengths, counts, cumulative, mark

    def _view(self, upstream: View, place: Place) -> View:
        episodes, lengths, counts, cumulative, mark = place.once(lambda: self._index(list(place.values(upstream))))
        place.run.share(place.link, episodes)

        def get(positions: Ints) -> list[Segment]:
            keys = draw(place.key, positions * upstream.world_size + upstream.rank)
            draws = (draw(keys, np.array([turn])) for turn in itertools.count())
            chosen = cumulative.searchsorted(fraction(next(draws)), "right")
            if self.start is None:
                starts = self._windows._first + below(next(draws), counts[chosen])
            else:
                starts = np.asarray(self.start(lengths[chosen], lambda limit: below(next(draws), _positive(limit))))
                if starts.shape != chosen.shape or starts.dtype.kind not in "iu":
                    raise ValueError("start must give one whole number for each length that it is given.")
            pairs = zip(chosen.tolist(), starts.tolist(), strict=True)
            return [Segment(episodes[number], start, self.length) for number, start in pairs]

        return upstream.renumbered(mark, get, None)


def _positive(limit: int | Ints) -> int | Ints:
    at_least(1, n=int(np.min(limit)))
    return limit
