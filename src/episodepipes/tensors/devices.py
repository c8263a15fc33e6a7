"""Moving an item's tensors on one thread, for use on another."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from episodepipes.core.origins import copy_note
from episodepipes.libraries import is_imported, torch
from episodepipes.tensors.values import is_tensor

_SERIAL = 2**15  # elements, up to which torch copies on one core
_BITS_BY_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def parse_device(device: Any) -> torch.device | None:
    """A device as torch names it, or None for none."""
    return None if device is None else torch.device(device)


def is_bare_cuda(device: torch.device | None) -> bool:
    """Whether a device is "cuda" with no index, which means the consumer's current GPU."""
    return device is not None and device.type == "cuda" and device.index is None


def find_current_gpu() -> int | None:
    """This thread's current GPU, or None if torch finds no GPU. Asking starts CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def is_cuda_started() -> bool:
    """Whether the program has used CUDA."""
    return is_imported("torch") and torch.cuda.is_initialized()


def check_device(device: torch.device | None) -> None:
    """Refuse a GPU on a machine that has none."""
    if device is not None and device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f'prefetch("{device}") needs CUDA, and torch finds no GPU; pass "cpu".')


class DeviceCopier:
    """Moves items' tensors to `device`, or with None leaves them where they are. Make it on the consumer's thread.

    Copies to CUDA go through pinned memory, on a side stream. Other copies wait for the hand-over, since MPS can abort
    the process when two threads use it. A bare "cuda" means `gpu`.
    """

    def __init__(self, device: torch.device | None, gpu: int | None) -> None:
        if is_bare_cuda(device):
            device = torch.device("cuda", gpu or 0)
        self._device, self._stream, self._gpu = device, None, None
        if device is not None and device.type == "cuda":
            self._stream, self._gpu = _side_stream(device), device.index
        elif is_cuda_started():
            self._gpu = torch.cuda.current_device()

    def select_gpu(self) -> AbstractContextManager[None]:
        """Give the background thread the rank's GPU, for making items and for copying them.

        A new thread is on GPU 0. Pinning would make a context there from every rank, and so would leaving
        `torch.cuda.stream`, which sets the earlier device again. Leaving `torch.cuda.device` makes none.
        """
        return torch.cuda.device(self._gpu) if self._gpu else nullcontext()

    def __call__(self, item: Any) -> Callable[[], Any]:
        """Start the copies. The result, called on the consumer's thread, gives the item once that is safe to use."""
        if not is_imported("torch"):
            return lambda: item
        pytree = torch.utils._pytree  # noqa: SLF001  # torch has no public walk over containers
        written: dict[Any, list[torch.Tensor]] = {}  # by the stream that writes them

        def note_stream(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:  # the work that makes it is queued on this thread's own stream
                written.setdefault(torch.cuda.current_stream(tensor.device), []).append(tensor)
            return tensor

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                return note_stream(tensor.to(self._device))
            with torch.cuda.stream(self._stream):
                # torch keeps a pinned block from reuse until the copy that reads it is done.
                tensor = _pin_tensor(tensor).to(self._device, non_blocking=True)
            written.setdefault(self._stream, []).append(tensor)
            return tensor

        if self._stream is None:
            for leaf in pytree.tree_leaves(item):  # the item itself is passed on, not a copy of its containers
                if is_tensor(leaf):
                    note_stream(leaf)
        else:
            item = pytree.tree_map_only(torch.Tensor, lambda tensor: copy_note(move(tensor), tensor), item)
        events = {stream: stream.record_event() for stream in written}

        def hand_over() -> Any:
            for stream, tensors in written.items():
                own = torch.cuda.current_stream(self._device if stream is self._stream else stream.device)
                own.wait_event(events[stream])  # not wait_stream, which would also wait for the batches behind this
                for tensor in tensors:
                    tensor.record_stream(own)  # or the other stream could reuse its memory while the consumer reads
            if self._device is None or self._stream is not None:
                return item
            return pytree.tree_map_only(torch.Tensor, lambda tensor: copy_note(tensor.to(self._device), tensor), item)

        return hand_over


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Give the device's one stream for copies. torch reuses freed memory only on the stream that allocated it."""
    return torch.cuda.Stream(device)


def _pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a tensor. `pin_memory` copies a large one on the workers' cores too, and fails on an expanded one."""
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not plain or tensor.requires_grad or tensor.is_complex() or tensor.numel() <= _SERIAL:
        return (tensor.contiguous() if plain and 0 in tensor.stride() else tensor).pin_memory()
    if tensor.is_pinned():
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    bits = getattr(torch, _BITS_BY_SIZE[tensor.element_size()])  # NumPy lacks bfloat16
    np.copyto(pinned.view(bits).numpy(), tensor.resolve_neg().view(bits).numpy())
    return pinned
