"""One key's centre and spread, applied alike to arrays and to tensors on any device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from episodepipes.base.errors import DataError, one_of, quoted
from episodepipes.base.names import digest
from episodepipes.base.per_process import PerProcess
from episodepipes.core.arrays import Array
from episodepipes.core.pictures import channel_axis
from episodepipes.statistics.saved import Summary

_FEWEST_LEVELS = 1024  # that float32 must tell apart within a spread, or `inverse` gives float64
_NARROW = {torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16}  # whose values float32 holds


class Scaling:
    def __init__(
        self, key: str, summary: Summary, precision: str, by: str, unscaled: Sequence[int], max_scaled: float
    ) -> None:
        one_of(("std", "range", "quantiles"), by=by)
        centre, spread = _centre_and_spread(key, summary, by, precision, max_scaled)
        alone = np.zeros(np.shape(centre), bool)
        if len(unscaled):
            size = centre.shape[-1] if centre.ndim else 0
            if not all(-size <= place < size for place in unscaled):
                raise ValueError(f'unscaled has {list(unscaled)} for "{key}", whose steps are {list(alone.shape)}.')
            alone[..., list(unscaled)] = True
        centre, spread = np.where(alone, 0, centre), np.where(alone, 1, spread)
        if np.isnan([centre, spread]).any():
            raise ValueError(
                f'The statistics of "{key}" lack what by="{by}" needs, or are not finite. Compute them with stats(), '
                'or name only the other keys, as in by={"action": "std"}.'
            )
        moves = spread > np.finfo(precision).eps * np.abs(centre)  # any less is rounding, and must not be magnified
        spread = np.where(moves, spread, 1)
        if by == "quantiles":
            _check_extremes(key, _reach(summary, centre) / spread * ~alone, max_scaled)
        coarse = moves & (spread < _FEWEST_LEVELS * np.finfo(np.float32).eps * np.abs(centre))
        self._needs_float64 = precision == "float64" and bool(coarse.any())
        self._key, self._terms = key, np.stack([centre, spread])
        self._on_devices: PerProcess[dict[tuple[torch.device, torch.dtype], torch.Tensor]] = PerProcess(dict)
        self.token = digest(self._terms.view(np.int64))

    def forward(self, values: Any) -> Any:
        values, centre, spread = self._operands(values, wide=False)
        scaled = (values - centre) / spread
        return scaled.float() if isinstance(scaled, torch.Tensor) else scaled.astype(np.float32, copy=False)

    def inverse(self, values: Any) -> Any:
        values, centre, spread = self._operands(values, wide=self._needs_float64)
        return values * spread + centre

    def _operands(self, values: Any, *, wide: bool) -> tuple[Any, Any, Any]:
        """The values, centre and spread, in the float that holds the values, or in float64 if `wide`."""
        terms: Any
        if isinstance(values, torch.Tensor):
            narrow = values.dtype in _NARROW or (values.is_floating_point() and values.dtype != torch.float64)
            single = (narrow and not wide) or values.is_mps  # Apple's GPUs have no float64
            values = values.to(torch.float32 if single else torch.float64)
            terms = self._on(values.device, values.dtype)
        else:
            values = np.asarray(values)
            dtype = np.result_type(values.dtype, np.float64 if wide else np.float32)
            values, terms = values.astype(dtype, copy=False), self._terms.astype(dtype)
        centre, spread = terms.reshape(2, *self._shape_against(tuple(values.shape)))
        return values, centre, spread

    def _on(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Kept, since a copy to a GPU waits for all that is queued there."""
        known = self._on_devices.get()
        if (device, dtype) not in known:
            with torch.inference_mode(False):  # or, once made while validating, it could not serve in training
                known[device, dtype] = torch.tensor(self._terms, dtype=dtype, device=device)
        return known[device, dtype]

    def _shape_against(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of the terms, with a picture's channels where values of this shape have them."""
        own = self._terms.shape[1:]
        ends = shape[max(len(shape) - len(own), 0) :]
        if own == ends:
            return own
        if len(own) == len(ends) == 3 and (own[:2] == (1, 1) or own[1:] == (1, 1)):
            own = (1, 1, max(own)) if channel_axis(shape) == -1 else (max(own), 1, 1)
        if len(own) < 2 or len(ends) < len(own) or any(a not in (b, 1) for a, b in zip(own, ends, strict=True)):
            raise DataError(f'"{self._key}" has shape {list(shape)}, but its statistics are for steps of {list(own)}.')
        return own


def _centre_and_spread(key: str, summary: Summary, by: str, precision: str, max_scaled: float) -> tuple[Array, Array]:
    if by == "std":
        return summary.mean, summary.std
    low, high = summary.min, summary.max
    if by == "quantiles":
        if len(summary.quantiles) < 2:
            raise ValueError(f'by="quantiles" needs two quantiles of {quoted([key])}, and its statistics have fewer.')
        lower, upper = summary.quantiles[min(summary.quantiles)], summary.quantiles[max(summary.quantiles)]
        centre, spread = (lower + upper) / 2, (upper - lower) / 2
        reach = _reach(summary, centre)
        # The reach counts only up to 1, or beside one wild value all real movement would pass for rounding.
        rounding = spread <= np.finfo(precision).eps * np.maximum(np.abs(centre), np.minimum(reach, 1))
        idle = (spread <= 0) | (rounding & (reach / max_scaled > spread))
        low, high = np.where(idle & ~np.isnan(low), (low, high), (lower, upper))
    return (low + high) / 2, (high - low) / 2


def _reach(summary: Summary, centre: Array) -> Array:
    """How far from `centre` the farthest value is."""
    return np.asarray(np.maximum(summary.max - centre, centre - summary.min))


def _check_extremes(key: str, extremes: Array, max_scaled: float) -> None:
    if len(far := np.flatnonzero(extremes > max_scaled)):
        raise DataError(
            f'Element {far[0]} of "{key}" moves so little between its quantiles that its extremes would be scaled to '
            f'{np.ravel(extremes)[far[0]]:.3g}. If it is mostly idle, use by="range" for this key, or unscaled=. '
            "If those are outliers that you clip, pass max_scaled=math.inf."
        )
