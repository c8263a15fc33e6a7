"""One key's centre and spread, applied alike to arrays and to tensors on any device."""

# ruff: noqa: SLF001  # a scaling makes others of its class

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, one_of, quoted
from episodepipes.base.per_process import PerProcess
from episodepipes.core.arrays import Array
from episodepipes.core.inference import channel_axis
from episodepipes.core.origins import OVER_WINDOW, Form
from episodepipes.core.schema import Meaning, Scale, is_permuted
from episodepipes.libraries import jax, torch
from episodepipes.statistics.saved import Summary, find_precision
from episodepipes.tensors.values import is_jax_array, is_tensor

_FEWEST_LEVELS = 1024  # that float32 must tell apart within a spread, or `inverse` gives float64


class Sources(NamedTuple):
    """The source of each of a batch's rows, which lie along `axis`; or of each step of packed rows."""

    numbers: Any
    axis: int


class Scaling:
    def __init__(self, key: str, summary: Summary, by: str, unscaled: Sequence[int], max_scaled: float) -> None:
        precision = find_precision(summary)
        one_of(("std", "range", "quantiles"), by=by)
        centre, spread = _centre_and_spread(key, summary, by, precision, max_scaled)
        alone = np.zeros(np.shape(centre), bool)
        if len(unscaled):
            size = summary.size or (centre.shape[-1] if centre.ndim else 0)
            if not all(-size <= place < size for place in unscaled):
                raise ValueError(f'unscaled has {list(unscaled)} for "{key}", whose steps are {list(alone.shape)}.')
            alone[..., [place % size for place in unscaled]] = True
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
        self.key, self._summary, self._stacked = key, summary, 0
        self._counts_from_end = summary.size is None and any(place < 0 for place in unscaled)
        self._set_terms(centre, spread)

    def stack(self, others: Sequence["Scaling"]) -> "Scaling":
        """One scaling for the sources of a batch, of which this is the first. Its terms have an axis for them."""
        each, stacked = [self, *others], copy.copy(self)
        size = max((size for one in each for size in one.scale.centre.shape[-1:]), default=0)
        scales = [one.scale.widen(size) if size else one.scale for one in each]
        if len({scale.centre.shape for scale in scales}) > 1 or len({one._summary.form for one in each} - {None}) > 1:
            raise ValueError(f'The statistics of "{self.key}" are of different fields; give every stats() the same.')
        stacked._stacked, stacked._summary = 1, self._summary._replace(names=None)
        stacked._counts_from_end = False
        stacked._needs_float64 = any(one._needs_float64 for one in each)
        stacked._set_terms(np.stack([one.centre for one in scales]), np.stack([one.spread for one in scales]))
        return stacked

    @property
    def _shape(self) -> tuple[int, ...]:
        """That of one source's terms."""
        return self._terms.shape[1 + self._stacked :]

    def _set_terms(self, centre: Array, spread: Array) -> None:
        self._terms = np.stack([centre, spread])
        self._on_devices: PerProcess[dict[tuple[Any, Any], Any]] = PerProcess(dict)
        self._variants: dict[object, Scaling] = {}
        self.scale = Scale.of(centre, spread)

    def _vary(self, name: object, centre: Array, spread: Array) -> "Scaling":
        variant = copy.copy(self)
        variant._set_terms(centre, spread)
        return self._variants.setdefault(name, variant)

    def for_pixels(self, pixels: tuple[float, float] | None) -> "Scaling":
        """The scaling for a picture whose bytes have become floats in this range, if the statistics are of bytes."""
        if pixels is None or not self._reaches_beyond(1.5 * max(map(abs, pixels))):
            return self
        low, step = pixels[0], (pixels[1] - pixels[0]) / 255
        return self._variants.get(pixels) or self._vary(pixels, self._terms[0] * step + low, self._terms[1] * step)

    def check_source(self, name: str, form: Form | None, names: Sequence[str] | None) -> None:
        """Refuse values that are known to be another quantity, or in another order, than those that were measured."""
        measured = self._summary
        if form == OVER_WINDOW and measured.form:
            raise DataError(
                f'all steps of a window of "{name}" are relative to its first, and stats() measures each step from its '
                "own state. Use segment(None), and give the Field offsets, such as range(16)."
            )
        if form and measured.form and form != measured.form:
            raise DataError(
                f'the values of "{name}" are {form}, and its statistics are of {measured.form} ones. Give stats() the '
                "same fields as collate(), and put normalize after that."
            )
        if names and measured.names and is_permuted(names, measured.names):
            raise DataError(
                f'the elements of "{name}" are {list(names)}, and its statistics are of {list(measured.names)}. '
                "Normalise it after the merge() that puts them in one order, or by statistics of its own."
            )

    def check_pixels(self, name: str, values: Any) -> None:
        """Refuse floats of unknown origin that lie within 1, where the statistics are those of a picture's bytes."""
        if not _by_channel(self._shape) or "float" not in str(getattr(values, "dtype", "")):
            return
        if self._reaches_beyond(2) and 0 < float(abs(values).max()) <= 1:
            raise DataError(
                f'"{name}" lies within 1, and its statistics are those of bytes. Say which floats are black and white, '
                f'as with ep.declare("{name}", pixels=(0, 1)) before normalize.'
            )

    def _reaches_beyond(self, limit: float) -> bool:
        return bool((self._summary.max > limit).any() or (self._summary.mean > limit).any())

    def describe(self, meaning: Meaning) -> Meaning:
        """A key's meaning once it is scaled. Its unit stays that of the values that `inverse` gives."""
        return replace(meaning, pixels=None, scale=meaning.scale.then(self.scale) if meaning.scale else self.scale)

    def widen(self, size: int) -> "Scaling":
        """The scaling of a vector that `conform` has padded to `size`, perhaps after it was measured."""
        if self._shape[-1:] >= (size,) or self._shape[1:][-1:] == (1,) or not self._shape:  # these broadcast
            return self
        wide = self.scale.widen(size)
        return self._variants.get(size) or self._vary(size, wide.centre, wide.spread)

    def forward(self, values: Any, channels: str | None = None, sources: Sources | None = None) -> Any:
        values, centre, spread = self._cast_operands(values, channels, sources, wide=False)
        scaled = (values - centre) / spread
        return scaled.float() if is_tensor(scaled) else scaled.astype(np.float32, copy=False)

    def forward_padded(
        self, values: Any, real: Any, channels: str | None = None, sources: Sources | None = None
    ) -> Any:
        """`forward` where the mask, which has all axes of the values, is true, and 0 elsewhere."""
        if real.shape[-1] != values.shape[-1]:
            return self.forward(values, channels, sources) * real
        is_wide = self._shape[-1:] == tuple(values.shape[-1:])
        if self._counts_from_end and is_wide and bool((real[..., 0] & ~real[..., -1]).any()):
            raise DataError(
                f'conform has padded "{self.key}" in several ways, so a negative place in unscaled= would name its '
                "padding. Give each robot statistics of its own, or count from the start."
            )
        return self.widen(values.shape[-1]).forward(values, channels, sources) * real

    def inverse(self, values: Any, sources: Sources | None = None) -> Any:
        values, centre, spread = self._cast_operands(values, None, sources, wide=self._needs_float64)
        return values * spread + centre

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the statistics are those of the steps in an array of this shape."""
        return self._fit_terms(tuple(shape), None) is not None

    def shape_terms(self, shape: Sequence[int], channels: str | None) -> tuple[int, ...]:
        """The shape in which the terms broadcast against values of this one."""
        if (fitted := self._fit_terms(tuple(shape), channels)) is None:
            raise DataError(
                f'"{self.key}" has shape {list(shape)}, but its statistics are for steps of {list(self._shape)}.'
            )
        return fitted

    def _cast_operands(
        self, values: Any, channels: str | None, sources: Sources | None, *, wide: bool
    ) -> tuple[Any, Any, Any]:
        """The values, centre and spread, in the float that holds the values, or in float64 if `wide`."""
        terms: Any
        if is_tensor(values):
            narrow = values.dtype.itemsize <= (4 if values.is_floating_point() else 2)
            single = (narrow and not wide) or values.is_mps  # Apple's GPUs have no float64
            values = values.to(torch.float32 if single else torch.float64)
            terms = self._terms_on(values.device, values.dtype)
        elif is_jax_array(values):
            dtype = jax.dtypes.canonicalize_dtype(np.result_type(values.dtype, np.float64 if wide else np.float32))
            values, terms = values.astype(dtype), jax.numpy.asarray(self._terms, dtype)
        else:
            values = np.asarray(values)
            dtype = np.result_type(values.dtype, np.float64 if wide else np.float32)
            values, terms = values.astype(dtype, copy=False), self._terms.astype(dtype)
        shape = self.shape_terms(values.shape, channels)
        if sources is not None:
            rows, lead = np.shape(sources.numbers), tuple(values.shape[: values.ndim - len(shape)])
            lead = lead[sources.axis :] if len(rows) == 1 < len(lead) else lead
            if lead[: len(rows)] != rows:
                raise DataError(
                    f'"{self.key}" has shape {list(values.shape)}, and not a row for each of {rows[0]} sources.'
                )
            terms, shape = terms[:, sources.numbers], (*rows, *[1] * (len(lead) - len(rows)), *shape)
        centre, spread = terms.reshape(2, *shape)
        return values, centre, spread

    def _terms_on(self, device: Any, dtype: Any) -> Any:
        """The terms are kept on each device, since a copy to a GPU waits for all that is queued there."""
        known = self._on_devices.get()
        if (device, dtype) not in known:
            with torch.inference_mode(False):  # or, once made while validating, it could not serve in training
                known[device, dtype] = torch.tensor(self._terms, dtype=dtype, device=device)
        return known[device, dtype]

    def _fit_terms(self, shape: tuple[int, ...], channels: str | None) -> tuple[int, ...] | None:
        """The terms' shape, with a picture's channels where values of this shape have them. None if they do not fit."""
        own = self._shape
        ends = shape[max(len(shape) - len(own), 0) :]
        if own == ends:
            return own
        if len(ends) == 3 and _by_channel(own):
            own = (1, 1, max(own)) if channel_axis(shape, channels) == -1 else (max(own), 1, 1)
        if len(own) < 2 or len(ends) < len(own) or any(a not in (b, 1) for a, b in zip(own, ends, strict=True)):
            return None
        return own


def _by_channel(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and (1, 1) in (shape[:2], shape[1:])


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
