"""Scaling by a dataset's statistics, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from episodepipes.base.errors import quoted
from episodepipes.chain.context import Context
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode
from episodepipes.libraries import torch
from episodepipes.statistics.applying import scale_batch, scale_episode
from episodepipes.statistics.saved import Stats, parse_foreign_stats
from episodepipes.statistics.scaling import Scaling

T = TypeVar("T")
Values = TypeVar("Values", Array, "torch.Tensor")
By = Literal["std", "range", "quantiles"]


class normalize(EpisodeMap):
    """Scale keys of episodes or of batches by their `stats`, into float32. Nothing is clipped.

    `by` is "std" for mean 0 and deviation 1, "range" to take the least and greatest value to -1 and 1, or "quantiles"
    to take the outermost two there. It applies to every key of `stats`, or is a mapping from some of them.
    A constant channel becomes 0, and one that is constant only between its quantiles is scaled by its range. It is an
    error if quantiles would take an extreme beyond `max_scaled`, as they do for a gripper that mostly jitters.

    `unscaled` lists, by key, places on the last axis that stay as they are, such as a gripper's. `stats` may also be a
    dict like LeRobot's or openpi's, as in `{"action": {"mean": ..., "std": ...}}`.

    Unless they have statistics of their own, a key's next values and all entries that a batch has read from the key are
    scaled with it. A picture's statistics follow `scale_pixels`, and what `conform` has padded stays 0.

    Put it before `segment`, so that padding stays 0 and each source of a `mix` has its own. After `prefetch` it runs on
    the device. `forward` and `inverse` serve a deployed policy.

    >>> import torch, episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [10, 15, 20]})])
    >>> scaled = ep.normalize(ep.stats(episodes, ["action"]), "range")
    >>> (episodes | scaled).peek()["action"][:], scaled.inverse("action", torch.tensor([0.5]))
    (array([-1.,  0.,  1.], dtype=float32), tensor([17.5000]))
    """

    stepwise = True

    def __init__(
        self,
        stats: Stats | Mapping[str, Mapping[str, Any]],
        by: By | Mapping[str, By] = "std",
        *,
        unscaled: Mapping[str, Sequence[int]] | None = None,
        max_scaled: float = 100,
    ) -> None:
        if not max_scaled >= 1:
            raise ValueError(f"max_scaled must be at least 1, not {max_scaled}.")
        if not isinstance(stats, Stats):
            if (
                not isinstance(stats, Mapping)
                or not stats
                or not all(isinstance(one, Mapping) for one in stats.values())
            ):
                raise TypeError(
                    f"normalize takes what stats() or Stats.load() gives, or dicts, not {type(stats).__name__}."
                )
            stats = parse_foreign_stats(stats)
        methods, alone = by if isinstance(by, Mapping) else dict.fromkeys(stats, by), unscaled or {}
        if others := [key for key in alone if key not in methods]:
            raise ValueError(f"unscaled names {quoted(others)}, but the keys that are scaled are {quoted(methods)}.")
        self._scalings = {
            key: Scaling(key, stats[key], method, alone.get(key, ()), max_scaled) for key, method in methods.items()
        }
        self.stats, self.by, self.unscaled = Stats({key: stats[key] for key in methods}), by, unscaled
        self.max_scaled = max_scaled

    def __ror__(self, pipe: Pipe[T]) -> Pipe[T]:
        return super().__ror__(pipe)  # type: ignore[operator, return-value]

    def forward(self, key: str, values: Values) -> Values:
        """Any steps of `key`, as an array or a tensor on any device."""
        scaled: Values = self._find_scaling(key).forward(values)
        return scaled

    def inverse(self, key: str, values: Values) -> Values:
        """Back to the dataset's units, in float64 if float32 is too coarse for the key, as for Unix times."""
        restored: Values = self._find_scaling(key).inverse(values)
        return restored

    def _find_scaling(self, key: str) -> Scaling:
        _ = self.stats[key]  # says which keys there are
        return self._scalings[key]

    def edit(self, episode: Episode) -> Episode:
        return scale_episode(episode, self._scalings)

    def apply(self, item: Any, context: Context) -> Any:
        return self.edit(item) if isinstance(item, Episode) else scale_batch(item, self._scalings)
