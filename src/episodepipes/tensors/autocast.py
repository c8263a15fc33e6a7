"""Keeping a training loop's `torch.autocast` out of the data."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from episodepipes.libraries import is_imported, torch

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def without_autocast() -> AbstractContextManager[None]:
    """Turn off this thread's autocast, which would round data that is made here, but not data from worker threads."""
    if not is_imported("torch"):
        return nullcontext()
    enabled = list(filter(torch.is_autocast_enabled, _DEVICE_TYPES))
    return _disable(enabled) if enabled else nullcontext()


@contextmanager
def _disable(device_types: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in device_types:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
