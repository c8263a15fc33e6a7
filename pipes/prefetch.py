"""Reading ahead, and copying to a device."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from episodepipes.core.errors import at_least
from episodepipes.core.link import Place, Traits
from episodepipes.core.stage import Passthrough
from episodepipes.core.view import Forward, View

_END = object()


@dataclass(eq=False)
class prefetch(Passthrough):
    """Keep `depth` items ready on a background thread, with their tensors on `device` if one is given.

    On CUDA, tensors are pinned and copied on a side stream, and the consumer's stream waits for each copy before it
    uses the batch. Tensors are found inside dicts, lists and tuples. A saved state counts only what was received.

    >>> import torch, episodepipes as ep
    >>> list(ep.source([{"x": torch.ones(1)}]) | ep.prefetch("cpu"))
    [{'x': tensor([1.])}]
    """

    device: torch.device | str | int | None = None
    depth: int = 2

    _keeps_position_ = True

    def __post_init__(self) -> None:
        at_least(1, depth=self.depth)
        self._device = None if self.device is None else torch.device(self.device)

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        return replace(upstream, forward_only=upstream.forward_only or "prefetch", windows=False, crew=None)

    def _view_(self, upstream: View, place: Place) -> View:
        items = self._ahead(upstream, place)
        return replace(upstream, get=Forward(items).get, close=items.close, groups=None)

    def _ahead(self, upstream: View, place: Place) -> Generator[Any, None, None]:
        cuda = self._device is not None and self._device.type == "cuda"
        if cuda and not torch.cuda.is_available():
            raise RuntimeError(f'prefetch("{self._device}") needs CUDA, and torch finds no GPU; pass "cpu".')
        place.run.pool(place.link.incoming.crew)  # workers are forked from this thread, before ours exists
        send = _CudaSender(self._device) if cuda and self._device else self._send
        meter = place.run.meter
        with closing(place.values(upstream)) as items:

            def fetch() -> Any:
                item = next(items, _END)
                return _END if item is _END else meter.timed(place.link.token, send, item)

            thread = ThreadPoolExecutor(1, "episodepipes-prefetch")
            try:
                coming = deque(thread.submit(fetch) for _ in range(self.depth))
                while (hand_over := meter.timed(None, coming.popleft().result)) is not _END:
                    coming.append(thread.submit(fetch))
                    yield hand_over()
            finally:
                thread.shutdown(cancel_futures=True)

    def _send(self, item: Any) -> Callable[[], Any]:
        moved = item if self._device is None else tree_map_only(torch.Tensor, lambda t: t.to(self._device), item)
        return lambda: moved


class _CudaSender:
    """Made on the consumer's thread, whose current device is the one that a bare "cuda" means."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = torch.cuda.Stream(self._device)

    def __call__(self, item: Any) -> Callable[[], Any]:
        """Start the copy. The result, called on the consumer's thread, gives the item once that is safe to use."""
        copies: list[torch.Tensor] = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            # torch keeps a pinned block from reuse until the copy that reads it is done.
            copies.append((tensor.pin_memory() if tensor.is_cpu else tensor).to(self._device, non_blocking=True))
            return copies[-1]

        # Without the device, pinning would make a context on GPU 0 from every rank.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            moved = tree_map_only(torch.Tensor, copy, item)
            copied = self._stream.record_event()

        def hand_over() -> Any:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)  # not wait_stream, which would also wait for the batches behind this one
            for tensor in copies:
                tensor.record_stream(stream)  # or the side stream could reuse its memory while the consumer reads
            return moved

        return hand_over
