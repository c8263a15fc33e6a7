"""Many episodes as one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.tables import EpisodeMap, TableStage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.joining import Offsets, join_episodes
from episodepipes.core.table import EpisodeTable
from episodepipes.replay.feed import Feed
from episodepipes.replay.spans import Spans


@dataclass(eq=False)
class concat(TableStage):
    """Join all episodes into one, with "is_first" true where each began, so that windows cross from one to the next.

    A `ReplayBuffer` gives one for each environment. Meta and final rows are left behind, and a `Field`'s offsets
    cross too. `shifted` adds keys that do not: `{"next": ("obs", 1)}` is each step's next observation in its own
    episode, which needs a final row, and `{"stack": ("obs", [-2, -1, 0])}` a frame stack that repeats the first frame.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": x}) for x in ([1, 2], [7, 8])])
    >>> whole = (episodes | ep.concat({"before": ("x", -1)})).peek()
    >>> [whole[key][:].tolist() for key in ("x", "before", "is_first")]
    [[1, 2, 7, 8], [1, 1, 7, 7], [True, False, True, False]]
    """

    shifted: Mapping[str, tuple[str, Offsets]] = field(default_factory=dict)

    stepwise = True

    def __post_init__(self) -> None:
        for name, pair in self.shifted.items():
            if isinstance(pair, str) or len(pair) != 2 or np.asarray(pair[1]).dtype.kind != "i" or np.max(pair[1]) > 1:
                raise ValueError(f'shifted["{name}"] must be a key, and an offset or a list of offsets of at most 1.')

    def transform(self, table: EpisodeTable) -> EpisodeTable:
        if isinstance(table, Spans):
            return table.join_lanes(self.shifted)
        return EpisodeTable.of([join_episodes(table, self.shifted)])

    def _traits_(self, upstream: Traits) -> Traits:
        traits = replace(super()._traits_(upstream), joined=True)
        if (live := upstream.live) is None or all(isinstance(one, EpisodeMap) and one.stepwise for one in live.stages):
            return traits
        refusal = (
            "To be sampled, a ReplayBuffer's concat needs all its steps; put only stages that edit keys before it."
        )
        return replace(traits, live=replace(live, refusal=refusal))

    def _open_(self, place: Place, start: int) -> View:
        if (live := place.link.traits.live) is None or live.refusal is not None:
            return super()._open_(place, start)
        return NOTHING.listing(mark_of("concat"), Feed(live, place).list_episodes()).resumed(start)
