"""Applying any random transform to each row of a batch, with that row's own seed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from episodepipes.core.draws import Bits
from episodepipes.core.inference import channel_axis, infer_channels
from episodepipes.core.origins import copy_note, origin_of
from episodepipes.tensors.augmentations import RowWise
from episodepipes.tensors.values import is_jax_array, is_tensor, to_tensor

_FILLS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "multinomial", "poisson", *_FILLS),
    *("normal", "bernoulli", "normal_", "bernoulli_", "uniform_", "random_", "exponential_", "log_normal_"),
    *("cauchy_", "geometric_", "binomial", "_sample_dirichlet", "_standard_gamma"),
}
_OF_COLOURS = {"color_jitter", "ColorJitter", "RandomPhotometricDistort", "RandAugment", "AutoAugment", "AugMix"}
_OVERSHOOT = 0.25  # beyond black and white, which a bicubic resize of floats can give


@dataclass
class Augmenter:
    """The arguments of `augment`, for one batch. It refuses what the transform would spoil."""

    transform: Callable[[torch.Tensor], torch.Tensor]
    time_first: bool
    channels: str | None
    in_range: set[str]
    """The keys whose floats were found to lie from 0 to 1, in this batch or an earlier one."""

    def augment(self, draw_seeds: Callable[[int], Bits], key: str, pictures: Any) -> Any:
        if isinstance(pictures, np.ndarray) and not pictures.dtype.hasobject:
            changed = self.augment(draw_seeds, key, copy_note(to_tensor(pictures), pictures))
            return copy_note(changed.numpy(), changed)
        if is_jax_array(pictures):
            raise TypeError(f'"{key}" is an array of JAX, and augment runs in torch; put it before prefetch.')
        origin = origin_of(key, pictures)
        row_axis = int(self.time_first or origin.time_first)
        if not is_tensor(pictures) or pictures.ndim < 4 + row_axis:
            raise ValueError(f'augment needs "{key}" to be a batch of pictures, each with three axes.')
        if origin.kind == "depth" and _changes_colours(self.transform):
            raise ValueError(
                f'"{key}" is depth, which a change of colours would spoil. Leave it out of this augment, or, if it is '
                f'a picture, add ep.declare("{key}", kind="picture").'
            )
        if pictures.is_floating_point() and key not in self.in_range and _changes_colours(self.transform):
            self._check_range(key, origin.pixels or (float(pictures.min()), float(pictures.max())))
        channels = self.channels or origin.channels or infer_channels(pictures.shape, origin.step_axes)
        if channels is None:
            raise ValueError(
                f'augment cannot tell whether "{key}", of shape {list(pictures.shape)}, ends in channels or in its '
                f'width. Add ep.declare("{key}", channels="last"), or "first" if it ends in height and width.'
            )
        axis = channel_axis(pictures.shape, channels)
        seeds = draw_seeds(pictures.shape[row_axis]).tolist()
        return copy_note(_augment_rows(self.transform, pictures, seeds, row_axis, axis), pictures)

    def _check_range(self, key: str, ends: tuple[float, float]) -> None:
        """A key is looked at until it has shown some light, and no longer, since looking waits for a GPU."""
        if min(ends) < -_OVERSHOOT or max(ends) > 1 + _OVERSHOOT:
            raise ValueError(
                f'"{key}" has floats from {ends[0]:.3g} to {ends[1]:.3g}, which a change of colours would clip to 0 '
                "and 1. Augment bytes or floats from 0 to 1, and put normalize after it."
            )
        if max(ends) > 0:
            self.in_range.add(key)


def _changes_colours(transform: object) -> bool:
    inner = getattr(transform, "transforms", ())
    return type(transform).__name__ in _OF_COLOURS or any(map(_changes_colours, inner))


def _augment_rows(
    transform: Callable[[torch.Tensor], torch.Tensor],
    pictures: torch.Tensor,
    seeds: Sequence[int],
    row_axis: int,
    channels: int,
) -> torch.Tensor:
    """Transform each row of `pictures` as `[..., C, H, W]`, and put the axes back. A row's seed decides its draws."""
    pictures = pictures.movedim(channels, -3)
    if isinstance(transform, RowWise):
        changed = transform.change_rows(pictures.movedim(row_axis, 0), seeds)
        return changed.movedim(0, row_axis).movedim(-3, channels).contiguous()
    # Draws are made on the CPU whatever the default device, so that they are the same everywhere.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    rows = []
    with on_cpu, _SeededDraws() as draws:
        for row, seed in zip(pictures.unbind(row_axis), seeds, strict=True):
            draws.restart(seed)
            rows.append(transform(row).movedim(-3, channels))
    return torch.stack(rows, row_axis)


class _SeededDraws(TorchFunctionMode):
    """Gives this thread's draws a generator of their own. Seeding the global one would race with other threads."""

    def restart(self, seed: int) -> None:
        self._seed, self._generators = seed, dict[torch.device, torch.Generator]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _DRAWS and kwargs.get("generator") is None:
            own = next((value.device for value in args if isinstance(value, torch.Tensor)), "cpu")
            if (device := torch.device(kwargs.get("device") or own)) not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = {**kwargs, "generator": self._generators[device]}
            if func.__name__ in _FILLS:
                return _draw_like(_FILLS[func.__name__], *args, **kwargs)
        return func(*args, **kwargs)


def _draw_like(
    fill: str,
    input: torch.Tensor,
    *bounds: Any,
    generator: torch.Generator,
    requires_grad: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Do what `rand_like` and its kin do, which take a generator only from torch 2.10 on."""
    bounds += tuple(options.pop(name) for name in ("low", "high") if name in options)
    values = torch.empty_like(input, **options)
    getattr(values, fill)(*map(int, bounds), generator=generator)
    return values.requires_grad_(requires_grad)
