"""Applying any random transform to each row of a batch, with that row's own seed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from episodepipes.tensors.augmentations import RowWise

_FILLS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "multinomial", "poisson", *_FILLS),
    *("normal", "bernoulli", "normal_", "bernoulli_", "uniform_", "random_", "exponential_", "log_normal_"),
    *("cauchy_", "geometric_", "binomial", "_sample_dirichlet", "_standard_gamma"),
}


def augment_rows(
    transform: Callable[[torch.Tensor], torch.Tensor],
    pictures: torch.Tensor,
    seeds: Sequence[int],
    row_axis: int,
    channel_axis: int,
) -> torch.Tensor:
    """Transform each row of `pictures` as `[..., C, H, W]`, and put the axes back. A row's seed decides its draws."""
    pictures = pictures.movedim(channel_axis, -3)
    if isinstance(transform, RowWise):
        changed = transform.change_rows(pictures.movedim(row_axis, 0), seeds)
        return changed.movedim(0, row_axis).movedim(-3, channel_axis).contiguous()
    # Draws are made on the CPU whatever the default device, so that they are the same everywhere.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    rows = []
    with on_cpu, _SeededDraws() as draws:
        for row, seed in zip(pictures.unbind(row_axis), seeds, strict=True):
            draws.restart(seed)
            rows.append(transform(row).movedim(-3, channel_axis))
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
