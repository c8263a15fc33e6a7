"""Reading ahead, and copying to a device."""

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from episodepipes.base.errors import at_least
from episodepipes.base.thread_pool import ThreadPool
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.view import Forward, View
from episodepipes.runtime.devices import DeviceCopier

_END = object()


@dataclass(eq=False)
class prefetch(Passthrough):
    """Keep `depth` items ready on a background thread, with their tensors on `device` if one is given.

    On CUDA, tensors are pinned and copied on a side stream, and the consumer's stream waits for each copy before it
    uses the batch. To any other device, the consumer's thread copies each batch as it takes it. Tensors are found
    inside dicts, lists and tuples. A saved state counts only what was received.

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
        forward_only = upstream.forward_only or "prefetch"
        bare_cuda = upstream.bare_cuda or self._device == torch.device("cuda")
        return replace(upstream, forward_only=forward_only, windows=False, bare_cuda=bare_cuda, workers=None)

    def _view_(self, upstream: View, place: Place) -> View:
        items = self._ahead(upstream, place)
        return replace(upstream, get=Forward(items).get, close=items.close, groups=None)

    def _ahead(self, upstream: View, place: Place) -> Generator[Any, None, None]:
        cuda = self._device is not None and self._device.type == "cuda"
        if cuda and not torch.cuda.is_available():
            raise RuntimeError(f'prefetch("{self._device}") needs CUDA, and torch finds no GPU; pass "cpu".')
        place.run.pool(place.link.incoming.workers)  # workers are forked from this thread, before ours exists
        bare = self._device == torch.device("cuda")
        send = DeviceCopier(torch.device("cuda", place.run.gpu or 0) if bare else self._device)
        meter = place.run.meter
        with closing(place.values(upstream)) as items:

            def fetch() -> Any:
                with send.select_gpu():
                    item = next(items, _END)
                    return _END if item is _END else meter.timed(place.link.token, send, item)

            thread = ThreadPool(1, "episodepipes-prefetch")
            try:
                coming = deque(thread.submit(fetch) for _ in range(self.depth))
                while (hand_over := meter.timed(None, coming.popleft().result)) is not _END:
                    coming.append(thread.submit(fetch))
                    yield hand_over()
            except KeyboardInterrupt:
                place.run.interrupt()  # or the thread would be waited for
                raise
            finally:
                thread.close()
