"""Random changes to the pictures of a batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from episodepipes.base.errors import at_least, one_of, quoted
from episodepipes.chain.bases import Context, Map
from episodepipes.core.augmentations import RowWise
from episodepipes.core.autocast import without_autocast
from episodepipes.core.pictures import channel_axis
from episodepipes.pipes.entries import changed

_MOST_CHANNELS = 12  # of four stacked frames
_FILLS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "multinomial", "poisson", *_FILLS),
    *("normal", "bernoulli", "normal_", "bernoulli_", "uniform_", "random_", "exponential_", "log_normal_"),
    *("cauchy_", "geometric_", "binomial", "_sample_dirichlet", "_standard_gamma"),
}


@dataclass(eq=False)
class augment(Map[dict[str, Any], dict[str, Any]]):
    """Apply a torchvision v2 transform to each row of a batch, with one draw for all its steps and all `keys`.

    `transform` may be any function of `[..., C, H, W]` that draws from torch. Pictures stored as `[..., H, W, C]` are
    turned for it, and back. Draws depend only on `seed`, the epoch and the row's position, so they are the same after
    a resume, also at another batch or world size, and torch's own generator is left alone. It runs where the batch is:
    on `collate`'s workers, or after `prefetch` on the device. Set `time_first` if `collate` has it.

    `transforms` has a crop, a shift, a resized crop and a colour jitter that treat all rows at once.

    `channels` says where they are, if the shape leaves that in doubt. Frames that have no such axis count as "first".

    >>> import episodepipes as ep
    >>> from torchvision.transforms import v2
    >>> frames = torch.arange(2.0).expand(50, 4, 1, 2, 2)  # 50 rows of 4 steps
    >>> flipped = (ep.source([{"rgb": frames}]) | ep.augment(v2.RandomHorizontalFlip(), ["rgb"])).peek()["rgb"]
    >>> sorted({tuple(row[:, 0, 0, 0].tolist()) for row in flipped})
    [(0.0, 0.0, 0.0, 0.0), (1.0, 1.0, 1.0, 1.0)]
    """

    transform: Callable[[torch.Tensor], torch.Tensor]
    keys: Sequence[str]
    _: KW_ONLY
    seed: int = 0
    time_first: bool = False
    channels: Literal["first", "last"] | None = None

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        one_of((None, "first", "last"), channels=self.channels)
        if isinstance(self.keys, str) or not callable(self.transform):
            raise TypeError("augment takes a transform, and then a list of keys.")

    def apply(self, item: dict[str, Any], context: Context) -> dict[str, Any]:
        with without_autocast():
            return changed(item, {key: partial(self._augmented, key, item, context) for key in self.keys}, "augment")

    def _augmented(self, key: str, batch: dict[str, Any], context: Context, pictures: Any) -> torch.Tensor:
        if not isinstance(pictures, torch.Tensor) or pictures.ndim < 4 + self.time_first:
            raise ValueError(f'augment needs "{key}" to be a batch of pictures, each with three axes.')
        axis, rows = self._channel_axis(key, pictures.shape, batch.get("mask")), []
        if isinstance(self.transform, RowWise):
            whole = pictures.movedim(axis, -3).movedim(int(self.time_first), 0)
            whole = self.transform._of_rows_(whole, context._row_seeds_(len(whole)).tolist())
            return whole.movedim(0, int(self.time_first)).movedim(-3, axis).contiguous()
        # Draws are made on the CPU whatever the default device, so that they are the same everywhere.
        on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with on_cpu, _Seeded() as draws:
            each = pictures.movedim(axis, -3).unbind(int(self.time_first))
            for row, seed in zip(each, context._row_seeds_(len(each)).tolist(), strict=True):
                draws.restart(seed)
                rows.append(self.transform(row).movedim(-3, axis))
        return torch.stack(rows, int(self.time_first))

    def _channel_axis(self, key: str, shape: torch.Size, mask: Any) -> int:
        """Long windows of frames with no channel axis, `[B, T, H, W]`, look like pictures with W channels."""
        if self.channels is not None:
            return -3 if self.channels == "first" else -1
        if channel_axis(shape) == -3 or shape[-1] <= 4:
            return channel_axis(shape)
        if len(shape) == 4 and isinstance(mask, torch.Tensor) and mask.shape == shape[:2]:
            return -3
        if shape[-1] > _MOST_CHANNELS and (shape[-3] != shape[-2] or (len(shape) == 4 and mask is None)):
            raise ValueError(
                f"augment cannot tell whether {quoted([key])}, of shape {list(shape)}, ends in channels or in its "
                'width; pass channels="last", or "first" if it ends in height and width.'
            )
        return -1


class _Seeded(TorchFunctionMode):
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
