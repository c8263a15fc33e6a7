"""Random changes to the pictures of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

from episodepipes.base.errors import at_least, one_of, quoted
from episodepipes.chain.bases import Context, Map
from episodepipes.core.pictures import channel_axis
from episodepipes.libraries import torch
from episodepipes.pipes.entries import changed
from episodepipes.tensors.autocast import without_autocast
from episodepipes.tensors.values import is_tensor

_MOST_CHANNELS = 12  # of four stacked frames


@dataclass(eq=False)
class augment(Map[dict[str, Any], dict[str, Any]]):
    """Apply a torchvision v2 transform to each row of a batch, with one draw for all its steps and all `keys`.

    `transform` may be any function of `[..., C, H, W]` that draws from torch. Pictures stored as `[..., H, W, C]` are
    turned for it, and back. Draws depend only on `seed`, the epoch and the row's position, so they are the same after
    a resume, also at another batch or world size, and torch's own generator is left alone. It runs where the batch is:
    on `collate`'s workers, or after `prefetch` on the device. Set `time_first` if `collate` has it.

    `transforms` has a crop, a shift, a resized crop and a colour jitter that treat all rows at once.

    `channels` says where they are, if the shape leaves that in doubt. Frames that have no such axis count as "first".

    >>> import torch, episodepipes as ep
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
        from episodepipes.tensors.augmenting import augment_rows  # which imports torch

        self._augment_rows = augment_rows

    def apply(self, item: dict[str, Any], context: Context) -> dict[str, Any]:
        with without_autocast():
            return changed(item, {key: partial(self._augmented, key, item, context) for key in self.keys}, "augment")

    def _augmented(self, key: str, batch: dict[str, Any], context: Context, pictures: Any) -> torch.Tensor:
        if not is_tensor(pictures) or pictures.ndim < 4 + self.time_first:
            raise ValueError(f'augment needs "{key}" to be a batch of pictures, each with three axes.')
        axis = self._channel_axis(key, pictures.shape, batch.get("mask"))
        row_axis = int(self.time_first)
        seeds = context._row_seeds_(pictures.shape[row_axis]).tolist()
        return self._augment_rows(self.transform, pictures, seeds, row_axis, axis)

    def _channel_axis(self, key: str, shape: torch.Size, mask: Any) -> int:
        """Long windows of frames with no channel axis, `[B, T, H, W]`, look like pictures with W channels."""
        if self.channels is not None:
            return -3 if self.channels == "first" else -1
        if channel_axis(shape) == -3 or shape[-1] <= 4:
            return channel_axis(shape)
        if len(shape) == 4 and is_tensor(mask) and mask.shape == shape[:2]:
            return -3
        if shape[-1] > _MOST_CHANNELS and (shape[-3] != shape[-2] or (len(shape) == 4 and mask is None)):
            raise ValueError(
                f"augment cannot tell whether {quoted([key])}, of shape {list(shape)}, ends in channels or in its "
                'width; pass channels="last", or "first" if it ends in height and width.'
            )
        return -1
