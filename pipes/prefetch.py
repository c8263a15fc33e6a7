"""Reading ahead, and copying to a device."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from episodepipes.base.errors import at_least
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import Forward, View
from episodepipes.libraries import jax, torch
from episodepipes.runtime.background import read_in_background
from episodepipes.tensors.devices import DeviceCopier, check_device, is_bare_cuda, parse_device
from episodepipes.tensors.jax_devices import JaxCopier, is_jax_place


@dataclass(eq=False)
class prefetch(Passthrough):
    """Keep `depth` items ready on a background thread, with their tensors on `device` if one is given.

    On CUDA, tensors are pinned and copied on a side stream, and the consumer's stream waits for each copy before it
    uses the batch. To any other device, the consumer's thread copies each batch as it takes it. Tensors are found
    inside dicts, lists and tuples. A saved state counts only what was received.

    With a device or a sharding of JAX, arrays become JAX's. Each process gives its own rows of a sharding over several.

    >>> import torch, episodepipes as ep
    >>> list(ep.source([{"x": torch.ones(1)}]) | ep.prefetch("cpu"))
    [{'x': tensor([1.])}]
    """

    device: torch.device | str | int | jax.Device | jax.sharding.Sharding | None = None
    depth: int = 2

    def __post_init__(self) -> None:
        at_least(1, depth=self.depth)
        self._device = None if is_jax_place(self.device) else parse_device(self.device)

    def _traits_(self, upstream: Traits) -> Traits:
        forward_only = upstream.forward_only or "prefetch"
        bare_cuda = upstream.bare_cuda or is_bare_cuda(self._device)
        return replace(upstream, forward_only=forward_only, windows=False, bare_cuda=bare_cuda, workers=None)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(start, rows=place.rows)
        items = self._read_ahead(upstream, place)
        return replace(upstream, get=Forward(items).get, close=items.close, groups=None)

    def _read_ahead(self, upstream: View, place: Place) -> Generator[Any, None, None]:
        check_device(self._device)
        for link in place.link.walk():  # workers are forked from this thread, before ours exists
            if link is place.link or (link.traits.workers is None and not link.incoming.listable):
                place.run.pool(link.incoming.workers)
        copier = JaxCopier(self.device) if is_jax_place(self.device) else DeviceCopier(self._device, place.run.gpu)
        yield from read_in_background(place.values(upstream), self.depth, copier, place.run, place.link.token)
