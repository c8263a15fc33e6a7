"""One key's centre and spread, applied alike to arrays and to tensors on any device."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from episodepipes.base.errors import DataError, DataWarning, one_of, quoted
from episodepipes.base.names import digest
from episodepipes.base.per_process import PerProcess
from episodepipes.core.arrays import Array
from episodepipes.core.pictures import channel_axis
from episodepipes.pipes.statistics.saved import Summary

_FARTHEST = 100  # that an extreme may be scaled to without a warning
_FEWEST_LEVELS = 1024  # that float32 must tell apart within a spread, or `inverse` gives float64
_NARROW = {torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16}  # whose values float32 holds


class Scaling:
    def __init__(self, key: str, summary: Summary, precision: str, by: str, unscaled: Sequence[int] = ()) -> None:
        one_of(("std", "range", "quantiles"), by=by)
        centre, spread = _centre_and_spread(key, summary, by)
        if np.isnan([centre, spread]).any():
            raise ValueError(f'The statistics of "{key}" lack what by="{by}" needs.')
        alone = np.zeros(np.shape(centre), bool)
        if len(unscaled):
            size = centre.shape[-1] if centre.ndim else 0
            if not all(-size <= place < size for place in unscaled):
                raise ValueError(f'unscaled has {list(unscaled)} for "{key}", whose steps are {list(alone.shape)}.')
            alone[..., list(unscaled)] = True
        centre, spread = np.where(alone, 0, centre), np.where(alone, 1, spread)
        moves = spread > np.finfo(precision).eps * np.abs(centre)  # any less is rounding, and must not be magnified
        spread = np.where(moves, spread, 1)
        if by == "quantiles":
            _warn_if_idle(key, np.maximum(summary.max - centre, centre - summary.min) / spread * ~alone)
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


def _centre_and_spread(key: str, summary: Summary, by: str) -> tuple[Array, Array]:
    if by == "std":
        return summary.mean, summary.std
    low, high = summary.min, summary.max
    if by == "quantiles":
        if len(summary.quantiles) < 2:
            raise ValueError(f'by="quantiles" needs two quantiles of {quoted([key])}, and its statistics have fewer.')
        inner = summary.quantiles[min(summary.quantiles)], summary.quantiles[max(summary.quantiles)]
        low, high = np.where((inner[0] < inner[1]) | np.isnan(low), inner, (low, high))
    return (low + high) / 2, (high - low) / 2


def _warn_if_idle(key: str, extremes: Array) -> None:
    if len(idle := np.flatnonzero(extremes > _FARTHEST)):
        warnings.warn(
            f'Element {idle[0]} of "{key}" hardly moves between its quantiles, so its extremes are scaled to '
            f'{extremes.max():.3g}. Use by="range" or "std" for this key, or take wider quantiles.',
            DataWarning,
            stacklevel=1,
        )
