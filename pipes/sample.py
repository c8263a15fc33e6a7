"""Random windows, without end."""

from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.base.errors import at_least, one_of
from episodepipes.chain.link import Place
from episodepipes.chain.lottery import EpisodeWeights, Start
from episodepipes.chain.placement import Pad, PerStep, Placement
from episodepipes.chain.sampling import SampleRule
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode, Segment
from episodepipes.replay.feed import check_stages
from episodepipes.replay.source import sample_buffer
from episodepipes.replay.weights import StepWeights


@dataclass(eq=False)
class sample(Stage[Episode, Segment]):
    """Draw windows of `length` steps for ever, with replacement: an episode by `weights`, then a start in it.

    - `weights` makes all "windows" equally likely, or all "episodes", or episodes as likely as they have "steps".
      It may also be one number for each episode, or a function from the array of their lengths to such numbers.
      A `ReplayBuffer` also offers `recency()`, `priorities()` and `newest_first()`.
    - Starts are uniform among those of `segment(length, stride=1, pad=, min_steps=, margin=)`. For another rule,
      `start(lengths, below)` gives an array of starts for episodes of those lengths; each call of `below(n)` draws
      an array of whole numbers in [0, n).
    - With `where`, each window is as likely as the flag or weight at its first step. It names a column, or is a
      function from the episode to one number a step, and takes the place of `weights` and `start`.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": range(7)})])
    >>> sorted({window.start for window in episodes | ep.sample(5) | ep.take(50)})
    [0, 1, 2]
    """

    length: int | None
    weights: EpisodeWeights | StepWeights = "windows"
    _: KW_ONLY
    start: Start | None = None
    pad: Pad = None
    min_steps: int = 1
    margin: tuple[int, int] = (0, 0)
    seed: int = 0
    where: PerStep | None = None

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        if isinstance(self.weights, str):
            one_of(("windows", "steps", "episodes"), weights=self.weights)
        if self.where is not None and (self.start or not isinstance(self.weights, str) or self.weights != "windows"):
            raise ValueError("where= takes the place of weights= and start=.")
        placement = Placement(self.length, 1, self.pad, self.min_steps, self.margin, drop_last=False)
        of_episodes = "windows" if isinstance(self.weights, StepWeights) else self.weights
        self._rule = SampleRule(placement, of_episodes, self.start, self.where, self.seed)

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index(self._name_)
        if upstream.live is not None:
            check_stages(upstream.live)
        if isinstance(self.weights, StepWeights):
            if not upstream.live or upstream.live.ring is not self.weights.ring:
                raise TypeError("These weights belong to a ReplayBuffer that is not this pipe's source.")
            if not self._rule.is_uniform:
                raise TypeError('A buffer\'s weights choose the start, so start= and pad="start" cannot go with them.')
        # As a stream, a live pipe is asked for one batch at a time.
        forward_only = "a ReplayBuffer" if upstream.live else None
        endless = replace(upstream, sized=False, endless=True, fixed=False, workers=None, forward_only=forward_only)
        tables = replace(upstream, catalogue=True).tables_of_windows()  # it goes through whatever it is given
        drawn = endless.as_drawn("sample")
        return replace(drawn, catalogue=False, windows=False, scattered=True, span=self.length, tables=tables)

    def _open_(self, place: Place, start: int) -> View:
        if (live := place.link.incoming.live) is None:
            return self._rule.open(place).resumed(start)
        of_steps = self.weights if isinstance(self.weights, StepWeights) else None
        return sample_buffer(self._rule, of_steps, live, place).resumed(start)
