"""Scaling by a dataset's statistics, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from episodepipes.base.errors import quoted
from episodepipes.chain.bases import Context, Map
from episodepipes.chain.pipe import Pipe
from episodepipes.core.arrays import Array
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed, float32_layout
from episodepipes.core.episode import Episode
from episodepipes.pipes.entries import changed
from episodepipes.statistics.saved import Stats
from episodepipes.statistics.scaling import Scaling

T = TypeVar("T")
Values = TypeVar("Values", Array, torch.Tensor)
By = Literal["std", "range", "quantiles"]


class normalize(Map[Any, Any]):
    """Scale keys of episodes or of batches by their `stats`, into float32. Nothing is clipped.

    `by` is "std" for mean 0 and deviation 1, "range" to take the least and greatest value to -1 and 1, or "quantiles"
    to take the outermost two there. It applies to every key of `stats`, or is a mapping from some of them.
    A constant channel becomes 0, and one that is constant only between its quantiles is scaled by its range. It is an
    error if quantiles would take an extreme beyond `max_scaled`, as they do for a gripper that mostly jitters.

    `unscaled` lists, by key, places on the last axis that stay as they are, such as a gripper's. `stats` may also be a
    dict like LeRobot's or openpi's, as in `{"action": {"mean": ..., "std": ...}}`.

    Put it before `segment`, so that padding stays 0 and each source of a `mix` has its own. After `prefetch` it runs on
    the device. `forward` and `inverse` serve a deployed policy.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [10, 15, 20]})])
    >>> scaled = ep.normalize(ep.stats(episodes, ["action"]), "range")
    >>> (episodes | scaled).peek()["action"][:], scaled.inverse("action", torch.tensor([0.5]))
    (array([-1.,  0.,  1.], dtype=float32), tensor([17.5000]))
    """

    constant = True
    _any_thread_ = _stepwise_ = True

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
            stats = Stats._of_(stats)
        methods, alone = by if isinstance(by, Mapping) else dict.fromkeys(stats, by), unscaled or {}
        if others := [key for key in alone if key not in methods]:
            raise ValueError(f"unscaled names {quoted(others)}, but the keys that are scaled are {quoted(methods)}.")
        self._scalings = {
            key: Scaling(key, stats[key], stats._precision_(key), method, alone.get(key, ()), max_scaled)
            for key, method in methods.items()
        }
        self.stats, self.by, self.unscaled = stats._renamed_({key: key for key in methods}), by, unscaled
        self.max_scaled = max_scaled

    def __ror__(self, pipe: Pipe[T]) -> Pipe[T]:
        return super().__ror__(pipe)

    def forward(self, key: str, values: Values) -> Values:
        """Any steps of `key`, as an array or a tensor on any device."""
        scaled: Values = self._scaling(key).forward(values)
        return scaled

    def inverse(self, key: str, values: Values) -> Values:
        """Back to the dataset's units, in float64 if float32 is too coarse for the key, as for Unix times."""
        restored: Values = self._scaling(key).inverse(values)
        return restored

    def _scaling(self, key: str) -> Scaling:
        _ = self.stats[key]  # says which keys there are
        return self._scalings[key]

    def apply(self, item: Any, context: Context) -> Any:
        if not isinstance(item, Episode):
            return changed(item, {key: partial(self.forward, key) for key in self._scalings}, "normalize")
        scaled = {key: _scale_column(item[key], scaling) for key, scaling in self._scalings.items()}
        return replace(item, columns={**item.columns, **scaled})


def _scale_column(column: Column, scaling: Scaling) -> Column:
    return Computed([column], scaling.forward, token=scaling.token, layout=partial(float32_layout, column))
