"""Random changes to the pictures of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

from episodepipes.base.errors import at_least, one_of
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context, Site
from episodepipes.core.inference import channel_axis, infer_channels
from episodepipes.core.origins import change_entries, copy_note, origin_of
from episodepipes.libraries import torch
from episodepipes.tensors.autocast import without_autocast
from episodepipes.tensors.values import is_tensor

_OF_COLOURS = {"color_jitter", "ColorJitter", "RandomPhotometricDistort", "RandAugment", "AutoAugment", "AugMix"}
_OVERSHOOT = 0.25  # beyond black and white, which a bicubic resize of floats can give


@dataclass(eq=False)
class augment(Map[dict[str, Any], dict[str, Any]]):
    """Apply a torchvision v2 transform to each row of a batch, with one draw for all its steps and all `keys`.

    `transform` may be any function of `[..., C, H, W]` that draws from torch. Pictures stored as `[..., H, W, C]` are
    turned for it, and back. Draws depend only on `seed`, the epoch and the row's position, so they are the same after
    a resume, also at another batch or world size, and torch's own generator is left alone. It runs where the batch is:
    on `collate`'s workers, or after `prefetch` on the device. Set `time_first` if `collate` has it.

    `transforms` has a crop, a shift, a resized crop and a colour jitter that treat all rows at once.

    `channels` overrules the schema on where they are. Frames that have no such axis count as "first".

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

        self._augment_rows, self._in_range = augment_rows, set[str]()

    def apply(self, item: dict[str, Any], context: Context) -> dict[str, Any]:
        with without_autocast():
            return change_entries(item, {key: partial(self._augment, key, context) for key in self.keys}, "augment")

    def _augment(self, key: str, context: Context, pictures: Any) -> torch.Tensor:
        if not is_tensor(pictures) or pictures.ndim < 4 + self.time_first:
            raise ValueError(f'augment needs "{key}" to be a batch of pictures, each with three axes.')
        origin = origin_of(key, pictures)
        if origin.kind == "depth" and _changes_colours(self.transform):
            raise ValueError(
                f'"{key}" is depth, which a change of colours would spoil. Leave it out of this augment, or, if it is '
                f'a picture, add ep.declare("{key}", kind="picture").'
            )
        if pictures.is_floating_point() and key not in self._in_range and _changes_colours(self.transform):
            self._check_range(key, origin.pixels or (float(pictures.min()), float(pictures.max())))
        channels = self.channels or origin.channels or infer_channels(pictures.shape, origin.step_axes)
        if channels is None:
            raise ValueError(
                f'augment cannot tell whether "{key}", of shape {list(pictures.shape)}, ends in channels or in its '
                f'width. Add ep.declare("{key}", channels="last"), or "first" if it ends in height and width.'
            )
        row_axis, axis = int(self.time_first), channel_axis(pictures.shape, channels)
        seeds = Site.of(context).draw_row_seeds(pictures.shape[row_axis]).tolist()
        return copy_note(self._augment_rows(self.transform, pictures, seeds, row_axis, axis), pictures)

    def _check_range(self, key: str, ends: tuple[float, float]) -> None:
        """A key is looked at until it has shown some light, and no longer, since looking waits for a GPU."""
        if min(ends) < -_OVERSHOOT or max(ends) > 1 + _OVERSHOOT:
            raise ValueError(
                f'"{key}" has floats from {ends[0]:.3g} to {ends[1]:.3g}, which a change of colours would clip to 0 '
                "and 1. Augment bytes or floats from 0 to 1, and put normalize after it."
            )
        if max(ends) > 0:
            self._in_range.add(key)


def _changes_colours(transform: object) -> bool:
    inner = getattr(transform, "transforms", ())
    return type(transform).__name__ in _OF_COLOURS or any(map(_changes_colours, inner))
