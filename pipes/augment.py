"""Random changes to the pictures of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

from episodepipes.base.errors import at_least, one_of
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context, Site
from episodepipes.core.origins import change_entries
from episodepipes.libraries import torch
from episodepipes.tensors.autocast import without_autocast


@dataclass(eq=False)
class augment(Map[dict[str, Any], dict[str, Any]]):
    """Apply a torchvision v2 transform to each row of a batch, with one draw for all its steps and all `keys`.

    `transform` may be any function of `[..., C, H, W]` that draws from torch. Pictures stored as `[..., H, W, C]` are
    turned for it, and back. Draws depend only on `seed`, the epoch and the row's position, so they are the same after
    a resume, also at another batch or world size, and torch's own generator is left alone. It runs where the batch is:
    on `collate`'s workers, or after `prefetch` on the device. `time_first` is for batches not from `collate`.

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
        from episodepipes.tensors.augmenting import Augmenter  # which imports torch

        self._augmenter = partial(Augmenter, in_range=set())

    def apply(self, item: dict[str, Any], context: Context) -> dict[str, Any]:
        augmenter = self._augmenter(self.transform, self.time_first, self.channels)
        augment = partial(augmenter.augment, Site.of(context).draw_row_seeds)
        with without_autocast():
            return change_entries(item, {key: partial(augment, key) for key in self.keys}, "augment")
