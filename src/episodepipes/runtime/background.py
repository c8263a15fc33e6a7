"""Making items on a background thread, some time before the consumer asks for them."""

from collections import deque
from collections.abc import Generator, Hashable
from contextlib import closing
from typing import Any

from episodepipes.base.thread_pool import ThreadPool
from episodepipes.runtime.run import Run
from episodepipes.tensors.devices import DeviceCopier
from episodepipes.tensors.jax_devices import JaxCopier

_END = object()


def read_in_background(
    items: Generator[Any, None, None], depth: int, copier: DeviceCopier | JaxCopier, run: Run, token: Hashable
) -> Generator[Any, None, None]:
    """Give `items` in order, with `depth` of them made and copied ahead. The copies are timed under `token`."""

    def fetch_item() -> Any:
        with copier.select_gpu():
            item = next(items, _END)
            return _END if item is _END else run.meter.timed(token, copier, item)

    with closing(items), ThreadPool(1, "episodepipes-prefetch") as thread:
        try:
            coming = deque(thread.submit(fetch_item) for _ in range(depth))
            while (hand_over := run.meter.timed(None, coming.popleft().result)) is not _END:
                run.attend()
                coming.append(thread.submit(fetch_item))
                yield hand_over()
        except KeyboardInterrupt:
            run.interrupt()  # or the thread would be waited for
            raise
