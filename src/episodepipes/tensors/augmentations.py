"""Random changes to pictures that treat a whole batch at once, on its device, with one draw for each row."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from episodepipes.base.errors import at_least
from episodepipes.libraries import torch
from episodepipes.tensors.autocast import without_autocast

_CPU_ELEMENTS = 2**18  # with more at once, a CPU waits for memory


class RowWise(ABC):
    """A random change that `augment` makes to all rows at once. A call treats `[..., C, H, W]` as one row."""

    @abstractmethod
    def _draw(self, height: int, width: int, generator: torch.Generator | None) -> Sequence[float]: ...

    @abstractmethod
    def _apply(self, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """`rows` is `[B, ..., H, W]`, and `draws` is `[B, N]` on the CPU."""

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        height, width = images.shape[-2:]
        with without_autocast():
            return self._apply(images[None], torch.tensor([self._draw(height, width, None)], device="cpu"))[0]

    def change_rows(self, rows: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
        (height, width), generator = rows.shape[-2:], torch.Generator()
        draws = [self._draw(height, width, generator.manual_seed(seed)) for seed in seeds]
        return self._apply(rows, torch.tensor(draws, device="cpu"))


def _draw_uniform(count: int, generator: torch.Generator | None) -> list[float]:
    return torch.rand(count, generator=generator, device="cpu").tolist()


def _has_channels_last(rows: torch.Tensor) -> bool:
    return rows.ndim > 3 and rows.stride(-3) == 1 < rows.shape[-3]


def _crop_rows(rows: torch.Tensor, corners: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Crop each row from its own corner on. Channels that lie last in memory stay there."""
    if _has_channels_last(rows):
        lines = rows.movedim(-3, -1).flatten(-2)
        channels = rows.shape[-3]
        places = corners * torch.tensor([1, channels], device="cpu")
        lines = _cut_windows(lines, places, height, width * channels)
        return lines.reshape(*lines.shape[:-1], width, channels).movedim(-1, -3)
    return _cut_windows(rows, corners, height, width)


def _cut_windows(rows: torch.Tensor, corners: torch.Tensor, height: int, width: int) -> torch.Tensor:
    if rows.is_cpu:  # where copying lines beats indexing elements
        places = zip(rows, corners.tolist(), strict=True)
        return torch.stack([row[..., top : top + height, left : left + width] for row, (top, left) in places])
    return _index_windows(rows, corners.to(rows.device), height, width)


def _index_windows(rows: torch.Tensor, corners: torch.Tensor, height: int, width: int) -> torch.Tensor:
    every = rows.unfold(-2, height, 1).unfold(-2, width, 1).movedim((-4, -3), (1, 2))
    return every[torch.arange(len(rows), device=rows.device), corners[:, 0], corners[:, 1]]


@dataclass(frozen=True)
class random_crop(RowWise):
    """For `augment`: cut `height` by `width` pixels out of pictures `[..., H, W]`, anywhere.

    >>> random_crop(2, 3)(torch.zeros(3, 8, 8)).shape
    torch.Size([3, 2, 3])
    """

    height: int
    width: int

    def __post_init__(self) -> None:
        at_least(1, height=self.height, width=self.width)

    def _draw(self, height: int, width: int, generator: torch.Generator | None) -> Sequence[float]:
        if height < self.height or width < self.width:
            raise ValueError(f"{self} does not fit pictures of {height} by {width}.")
        down, across = _draw_uniform(2, generator)
        return int(down * (height - self.height + 1)), int(across * (width - self.width + 1))

    def _apply(self, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        return _crop_rows(rows, draws, self.height, self.width)


@dataclass(frozen=True)
class random_shift(RowWise):
    """For `augment`: move pictures `[..., H, W]` by up to `pad` whole pixels each way, repeating their edge.

    This is DrQ's and GR-1's shift, in any dtype.

    >>> random_shift(1)(torch.ones(2, 2)).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    pad: int = 4

    def __post_init__(self) -> None:
        at_least(0, pad=self.pad)

    def _draw(self, height: int, width: int, generator: torch.Generator | None) -> Sequence[float]:
        return torch.randint(-self.pad, self.pad + 1, (2,), generator=generator, device="cpu").tolist()

    def _apply(self, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        (height, width), pad = rows.shape[-2:], self.pad
        if _has_channels_last(rows):
            padded = rows.new_empty(*rows.shape[:-3], height + 2 * pad, width + 2 * pad, rows.shape[-3]).movedim(-1, -3)
        else:
            padded = rows.new_empty(*rows.shape[:-2], height + 2 * pad, width + 2 * pad)
        middle = padded[..., pad : pad + height, :]
        middle[..., pad : pad + width] = rows
        middle[..., :pad], middle[..., pad + width :] = rows[..., :1], rows[..., -1:]
        padded[..., :pad, :], padded[..., pad + height :, :] = middle[..., :1, :], middle[..., -1:, :]
        return _crop_rows(padded, draws + pad, height, width)


@dataclass(frozen=True)
class random_resized_crop(RowWise):
    """For `augment`: cut a box out of pictures `[..., C, H, W]`, and resize it to `height` by `width`, antialiased.

    The box covers a share of the area drawn from `scale`, and its width over its height is drawn from `ratio`. A side
    that would not fit is cut down to the picture's.

    >>> random_resized_crop(2, 3, scale=(0.5, 1))(torch.zeros(3, 8, 8)).shape
    torch.Size([3, 2, 3])
    """

    height: int
    width: int
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        at_least(1, height=self.height, width=self.width)
        if not (0 < self.scale[0] <= self.scale[1] <= 1 and 0 < self.ratio[0] <= self.ratio[1]):
            raise ValueError("scale and ratio are each (least, most), above 0, and scale is at most 1.")

    def _draw(self, height: int, width: int, generator: torch.Generator | None) -> Sequence[float]:
        size, shape, down, across = _draw_uniform(4, generator)
        area = height * width * (self.scale[0] + size * (self.scale[1] - self.scale[0]))
        ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** shape
        tall = min(max(round(math.sqrt(area / ratio)), 1), height)
        wide = min(max(round(math.sqrt(area * ratio)), 1), width)
        return int(down * (height - tall + 1)), int(across * (width - wide + 1)), tall, wide

    def _apply(self, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        flat = rows.reshape(len(rows), -1, *rows.shape[-3:])
        native = rows.is_cpu and rows.dtype in (torch.uint8, torch.float32, torch.float64)
        resized = self._resize_each(flat, draws) if native else self._resize_by_matrices(flat, draws.to(rows.device))
        return resized.reshape(*rows.shape[:-2], self.height, self.width)

    def _resize_each(self, rows: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Resize row by row. A CPU has a quick resize, and pays little for each call."""
        size, resize = [self.height, self.width], torch.nn.functional.interpolate
        places = zip(rows, boxes.tolist(), strict=True)
        crops = (row[..., top : top + tall, left : left + wide] for row, (top, left, tall, wide) in places)
        return torch.stack([resize(crop, size, mode="bilinear", antialias=True) for crop in crops])

    def _resize_by_matrices(self, rows: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        down = _filter_weights(boxes[:, 0], boxes[:, 2], rows.shape[-2], self.height)
        across = _filter_weights(boxes[:, 1], boxes[:, 3], rows.shape[-1], self.width)
        resized = torch.einsum("byh,btchw,bxw->btcyx", down.float(), rows.float(), across.float())
        if not rows.is_floating_point() and rows.dtype != torch.bool:  # TF32 can round past the range, which would wrap
            resized.clamp_(torch.iinfo(rows.dtype).min, torch.iinfo(rows.dtype).max)
        return _round_to(resized, rows.dtype)


def _filter_weights(first: torch.Tensor, length: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """`[B, after, before]`: how much each old pixel of a line gives to each new one, by a triangle filter."""
    first, length = first[:, None, None], length[:, None, None]
    old = torch.arange(before, device=first.device) + 0.5 - first
    centres = (torch.arange(after, device=first.device)[:, None] + 0.5) * (step := length / after)
    weights = (1 - (old - centres).abs() / step.clamp(min=1)).clamp(min=0) * ((old > 0) & (old < length))
    shares: torch.Tensor = weights / weights.sum(-1, keepdim=True)
    return shares


def _round_to(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (values if dtype.is_floating_point else values.round_()).to(dtype)


@dataclass(frozen=True)
class color_jitter(RowWise):
    """For `augment`: change the colours of RGB pictures `[..., 3, H, W]`, as uint8 or as floats from 0 to 1.

    Brightness, contrast and saturation are each multiplied by a factor within that much of 1, and then the hue is
    turned by up to `hue` of a full turn. Unlike torchvision's, the order is always this one.

    >>> color_jitter(hue=0.5)(torch.ones(3, 1, 1)).flatten().tolist()
    [1.0, 1.0, 1.0]
    """

    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    hue: float = 0

    def __post_init__(self) -> None:
        if not (min(self.brightness, self.contrast, self.saturation) >= 0 and 0 <= self.hue <= 0.5):
            raise ValueError("brightness, contrast and saturation are at least 0, and hue is from 0 to 0.5.")

    def _draw(self, height: int, width: int, generator: torch.Generator | None) -> Sequence[float]:
        ranges = [(max(1 - most, 0), 1 + most) for most in (self.brightness, self.contrast, self.saturation)]
        shares = zip([*ranges, (-self.hue, self.hue)], _draw_uniform(4, generator), strict=True)
        return [least + share * (most - least) for (least, most), share in shares]

    def _apply(self, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        if rows.ndim < 4 or rows.shape[-3] != 3 or not (rows.is_floating_point() or rows.dtype == torch.uint8):
            raise ValueError(f"color_jitter takes [..., 3, H, W] of uint8 or floats, not {rows.dtype} {rows.shape[1:]}")
        factors, out = draws.to(rows.device).reshape(*draws.shape, *[1] * (rows.ndim - 1)), torch.empty_like(rows)
        count = max(_CPU_ELEMENTS // max(rows[0].numel(), 1), 1) if rows.is_cpu else len(rows)
        for first in range(0, len(rows), count):
            some = slice(first, first + count)
            out[some] = self._jitter_rows(rows[some], *factors[some].unbind(1))
        return out

    def _jitter_rows(
        self,
        rows: torch.Tensor,
        brightness: torch.Tensor,
        contrast: torch.Tensor,
        saturation: torch.Tensor,
        hue: torch.Tensor,
    ) -> torch.Tensor:
        white = 255 if rows.dtype == torch.uint8 else 1
        values = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if self.brightness:
            values.mul_(brightness).clamp_(0, white)
        if self.contrast:
            mean = _to_grey(values).mean((-2, -1), keepdim=True)
            values.mul_(contrast).add_(mean * (1 - contrast)).clamp_(0, white)
        if self.saturation:
            grey = _to_grey(values).mul_(1 - saturation)
            values.mul_(saturation).add_(grey).clamp_(0, white)
        return _round_to(_turn_hue(values, hue) if self.hue else values, rows.dtype)


def _to_grey(values: torch.Tensor) -> torch.Tensor:
    red, green, blue = values.split(1, -3)
    grey: torch.Tensor = (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return grey


def _turn_hue(values: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    """Turn the hue, and keep each pixel's largest and smallest channel. Angles are in sixths of a turn."""
    red, green, blue = values.split(1, -3)
    most = values.amax(-3, keepdim=True)
    chroma = most - values.amin(-3, keepdim=True)
    hue = torch.where(most == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(most == red, green - blue, hue).div_(chroma.clamp(min=1e-12)).add_(6 * turn)
    away = hue + torch.tensor([5.0, 3.0, 1.0], device=values.device)[:, None, None]
    away.sub_((away / 6).floor_(), alpha=6)
    return most - torch.minimum(away, 4 - away).clamp_(0, 1).mul_(chroma)
