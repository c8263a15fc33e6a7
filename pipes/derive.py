"""A column that is computed from others."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from episodepipes.base.errors import at_least, functions, none_or_at_least
from episodepipes.base.names import as_names
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.episode import Episode, missing_key
from episodepipes.core.inference import next_keys
from episodepipes.core.renaming import add_columns, forget_keys
from episodepipes.core.schema import Meaning, Schema
from episodepipes.reading.derived import Calling, Derivation, derive_column


@dataclass(eq=False)
class derive(EpisodeMap):
    """Add the column `key`, computed as `function(*inputs)` from whole columns or meta values.

    It is computed when first read, and cached like any decoded block. The result needs one row for each step of
    the shortest per-step input. With `overwrite=False`, an episode that has such a column already keeps its own.
    `overwrite` may also be a function that says of each episode whether to compute the column.

    With `per_step=True` the function treats each step alone. It then gets only the steps that are read, and the
    stage can follow a live `ReplayBuffer`. For a model, whose results `sidecar` keeps:

    - `batch` gives the function at most that many steps at a time. It must carry nothing from call to call.
    - `device` gives it tensors there, with gradients off.
    - With `every=k` it gives a row for each k steps. Row j stands at step jk, and each step reads the latest row.
      A last group that is short is filled up with the last step.
    - With `causal` too, it turns 1 + nk steps into 1 + n rows, so row j is of the k steps that end at step jk.
      A later call starts with the last step of the one before, and its first row is dropped.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"reward": [1, 2, 3]})
    >>> (ep.source([episode]) | ep.derive("total", lambda reward: reward.cumsum(), ["reward"])).peek()["total"][:]
    array([1, 3, 6])
    """

    key: str
    function: Callable[..., Any]
    inputs: str | Sequence[str]
    _: KW_ONLY
    overwrite: bool | Callable[[Episode], bool] = True
    per_step: bool = False
    every: int = 1
    causal: bool = False
    batch: int | None = None
    device: Any = None

    def __post_init__(self) -> None:
        functions(function=self.function)
        at_least(1, every=self.every)
        none_or_at_least(self.every + self.causal, batch=self.batch)
        if self.causal and self.every == 1:
            raise ValueError("causal=True has a meaning only with every=.")
        if self.per_step and self.every > 1:
            raise ValueError("A function with every= does not treat each step alone; leave out per_step.")
        self.stepwise = self.per_step and self.batch is None and not callable(self.overwrite)
        self._token = uuid.uuid4().hex

    def edit(self, episode: Episode) -> Episode:
        if not (self.overwrite(episode) if callable(self.overwrite) else self.overwrite or self.key not in episode):
            return episode
        inputs = as_names(self.inputs)
        for name in inputs:
            if name not in episode and name not in episode.meta_columns:
                raise missing_key(episode, name)
        calling = Calling(self.function, self._token, self.per_step, self.every, self.causal, self.batch, self.device)
        column = derive_column(Derivation(episode, self.key, inputs, calling))
        meta = {key: value for key, value in episode.meta_columns.items() if key != self.key}
        columns = add_columns(episode.columns, {self.key: column})
        return replace(episode, columns=columns, meta_columns=meta, schema=self._describe(episode, inputs))

    def _describe(self, episode: Episode, inputs: Sequence[str]) -> Schema:
        """A function of keys whose next values are recorded has next values too, which zeros must not pass for."""
        schema, pairs = forget_keys(episode.schema, [self.key]), next_keys(episode.schema, episode.keys())
        per_step = [name for name in inputs if name in episode]
        if per_step and all(name in pairs for name in per_step):
            return schema.amend({self.key: Meaning(following="")})
        return schema
