"""Returns over several steps."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from episodepipes.base.errors import none_or_at_least, one_of
from episodepipes.base.names import as_names
from episodepipes.chain.tables import TableStage
from episodepipes.chain.traits import Traits
from episodepipes.core.returns import TO_THE_END, ReturnRule
from episodepipes.core.table import EpisodeTable
from episodepipes.replay.spans import Spans


@dataclass(eq=False)
class n_step(TableStage):
    """Make each step a transition over k steps: `n`, or as many as its episode has left.

    It adds "n_step/return", the float32 sum of those rewards discounted by `gamma`; "n_step/discount", which is
    `gamma ** k`, or 0 if they end in termination; and "n_step/done", true if they end the episode in any way. The
    observation to bootstrap from is `Field(key, n, pad="edge")`. A last row that starts no transition stops being
    a step, and stays within that offset's reach.

    `n=None` gives the return to go, of all rewards up to the end. Of a `ReplayBuffer` it takes only finished episodes.

    - `offset` is 0 where a row's `reward` and flags result from the action taken at its observation (Gymnasium's
      order, DIAMOND, Minari), and 1 where they came with its observation (Dreamer, GenRL, DrQ-v2).
    - `terminal` names the flags of termination, or is None if every end is a time limit. `truncated` names those of
      time limits. A flag before the last row cuts the episode there, so no return, stack or offset crosses it.
    - `observation` names the keys that have a final row, or their next values in a key such as "next_observations".
    - `name` replaces "n_step" in the new keys.

    A reward of shape `[1]` gives a scalar return.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"reward": [1, 2, 4], "end": [0, 0, 1]})
    >>> steps = (ep.source([episode]) | ep.n_step(2, 0.5, offset=0, terminal="end")).peek()
    >>> [steps[f"n_step/{key}"][:].tolist() for key in ("return", "discount", "done")]
    [[2.0, 4.0, 4.0], [0.25, 0.0, 0.0], [False, True, True]]
    """

    n: int | None
    gamma: float
    _: KW_ONLY
    offset: Literal[0, 1]
    terminal: str | None
    truncated: str | None = None
    reward: str = "reward"
    observation: str | Sequence[str] = ()
    name: str = "n_step"

    separable = stepwise = True

    def __post_init__(self) -> None:
        none_or_at_least(1, n=self.n)
        one_of((0, 1), offset=self.offset)
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {self.gamma}.")
        observation = tuple(as_names(self.observation))
        n = TO_THE_END if self.n is None else self.n
        self._rule = ReturnRule(
            n, float(self.gamma), self.offset, self.terminal, self.truncated, self.reward, observation, self.name
        )

    def transform(self, table: EpisodeTable) -> EpisodeTable:
        return table.add_returns(self._rule) if isinstance(table, Spans) else self._rule.cut_table(table)

    def _traits_(self, upstream: Traits) -> Traits:
        traits = replace(super()._traits_(upstream), finished=upstream.finished or self.n is None)
        if upstream.live is None or not upstream.joined:
            return traits
        refusal = "n_step cannot follow a ReplayBuffer's concat, whose windows cross the ends of episodes."
        return replace(traits, live=replace(upstream.live, refusal=refusal))
