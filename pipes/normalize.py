"""Scaling by a dataset's statistics, and back."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.bases import Context, Map
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.errors import DataError, one_of
from episodepipes.core.mapped import Mapped
from episodepipes.core.pictures import channel_axis, is_picture
from episodepipes.core.pipe import Pipe
from episodepipes.core.view import digest
from episodepipes.pipes.entries import changed
from episodepipes.pipes.statistics.saved import Stats, Summary

T = TypeVar("T")
Values = TypeVar("Values", Array, torch.Tensor)
By = Literal["std", "range", "quantiles"]


class normalize(Map[Any, Any]):
    """Scale keys of episodes or of batches by their `stats`, into float32. Nothing is clipped.

    `by` is "std" for mean 0 and deviation 1, "range" to take the least and greatest value to -1 and 1, or "quantiles"
    to take the outermost two there. It applies to every key of `stats`, or is a mapping from some of them.
    A constant channel becomes 0, and one that is constant only between its quantiles is scaled by its range.

    Put it before `segment`, so that padding stays 0 and each source of a `mix` has its own. After `prefetch` it runs on
    the device. `forward` and `inverse` serve a deployed policy.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [10, 15, 20]})])
    >>> scaled = ep.normalize(ep.stats(episodes, ["action"]), "range")
    >>> (episodes | scaled).peek()["action"][:], scaled.inverse("action", torch.tensor([0.5]))
    (array([-1.,  0.,  1.], dtype=float32), tensor([17.5000]))
    """

    constant = True
    _any_thread_ = True

    def __init__(self, stats: Stats, by: By | Mapping[str, By] = "std") -> None:
        if not isinstance(stats, Stats):
            raise TypeError(f"normalize takes what stats() or Stats.load() gives, not {type(stats).__name__}.")
        methods = by if isinstance(by, Mapping) else dict.fromkeys(stats, by)
        self._scalings = {key: _Scaling(key, stats[key], method) for key, method in methods.items()}
        self.stats, self.by = Stats({key: stats[key] for key in methods}), by

    def __ror__(self, pipe: Pipe[T]) -> Pipe[T]:
        return super().__ror__(pipe)

    def forward(self, key: str, values: Values) -> Values:
        """Any steps of `key`, as an array or a tensor on any device."""
        scaled: Values = self._scaling(key).forward(values)
        return scaled

    def inverse(self, key: str, values: Values) -> Values:
        """Back to the dataset's units."""
        restored: Values = self._scaling(key).inverse(values)
        return restored

    def _scaling(self, key: str) -> "_Scaling":
        _ = self.stats[key]  # says which keys there are
        return self._scalings[key]

    def apply(self, item: Any, context: Context) -> Any:
        if not isinstance(item, Episode):
            return changed(item, {key: partial(self.forward, key) for key in self._scalings}, "normalize")
        scaled = {key: _Scaled(item[key], scaling) for key, scaling in self._scalings.items()}
        return replace(item, columns={**item.columns, **scaled})


class _Scaling:
    def __init__(self, key: str, summary: Summary, by: str) -> None:
        one_of(("std", "range", "quantiles"), by=by)
        if by == "quantiles" and len(summary.quantiles) < 2:
            raise ValueError(f'by="quantiles" needs two quantiles of "{key}", and its statistics have fewer.')
        low, high = summary.min, summary.max
        if by == "quantiles":
            inner = summary.quantiles[min(summary.quantiles)], summary.quantiles[max(summary.quantiles)]
            low, high = np.where(inner[0] < inner[1], inner, (low, high))
        centre, spread = (summary.mean, summary.std) if by == "std" else ((low + high) / 2, (high - low) / 2)
        rounding = np.finfo(np.float32).eps * np.abs(centre)  # a spread below this is noise, and must not be magnified
        self._key, self._terms = key, np.stack([centre, np.where(spread > rounding, spread, 1)])
        self.token = digest(self._terms.view(np.int64))

    def _like(self, values: Any) -> tuple[Any, Any]:
        """The centre and spread, on the values' device and with a picture's channels where they have them."""
        terms, shape = self._terms, tuple(values.shape)
        if is_picture(terms.shape[1:]) and len(shape) >= 3:
            terms = terms.reshape((2, 1, 1, -1) if channel_axis(shape) == -1 else (2, -1, 1, 1))
        own, pictures = terms.shape[1:], terms.ndim > 2
        ends = shape[max(len(shape) - len(own), 0) :]
        if len(ends) < len(own) or any(a != b and not (pictures and a == 1) for a, b in zip(own, ends, strict=True)):
            raise DataError(f'"{self._key}" has shape {list(shape)}, but its statistics are for steps of {list(own)}.')
        if isinstance(values, torch.Tensor):
            dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
            centre, spread = torch.tensor(terms, dtype=dtype, device=values.device)
        else:
            centre, spread = terms.astype(np.result_type(values.dtype, np.float32))
        return centre, spread

    def forward(self, values: Any) -> Any:
        centre, spread = self._like(values := _numbers(values))
        scaled = (values - centre) / spread
        return scaled.float() if isinstance(scaled, torch.Tensor) else scaled.astype(np.float32, copy=False)

    def inverse(self, values: Any) -> Any:
        centre, spread = self._like(values := _numbers(values))
        return values * spread + centre


def _numbers(values: Any) -> Any:
    return values if isinstance(values, torch.Tensor) else np.asarray(values)


class _Scaled(Mapped):
    def __init__(self, column: Column, scaling: _Scaling) -> None:
        super().__init__(column, scaling.token)
        self._scaling = scaling

    def _layout_(self) -> Layout:
        return Layout(self._column.step_shape, np.dtype(np.float32))

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = self._scaling.forward(self._column._take_(steps))
