"""The iterator over one epoch."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, TypeVar

from episodepipes.base.errors import NotReadyError
from episodepipes.base.memory import Memory, return_freed_memory
from episodepipes.base.meter import BETWEEN, ITEMS, STARTING, WAITED, Meter
from episodepipes.chain.cursor import Cursor
from episodepipes.chain.link import Link
from episodepipes.chain.migrations import chain_of_era
from episodepipes.chain.state import write_fingerprint
from episodepipes.runtime.run import Resting, Run

T = TypeVar("T")


class Driver(Iterator[T]):
    """Delivers an epoch and moves the cursor as the consumer receives items. Dropping it early stops its workers."""

    def __init__(self, link: Link, cursor: Cursor, memory: Memory, gpu: int | None, resting: Resting | None) -> None:
        self._cursor, self._start = (
            cursor,
            partial(_epoch, link, cursor, partial(Run, memory, gpu=gpu, resting=resting)),
        )
        self._stopped: str | None = None
        self._delivered: float | None = None
        self._owner = [threading.get_ident()]
        self._begin()

    def _begin(self) -> None:
        """Start delivering from the cursor's position."""
        self._runs: list[Run] = []
        self._items = self._start(self._runs)
        self._finalizer = weakref.finalize(self, _abandon, self._items, self._owner, os.getpid())

    def __next__(self) -> T:
        if self._stopped:
            raise RuntimeError(
                f"This iterator {self._stopped}. A new one starts the next epoch; to go on with this one, "
                "first call pipe.load_state_dict(pipe.state_dict())."
            )
        self._owner[0] = threading.get_ident()
        began = time.perf_counter()
        try:
            item: T = next(self._items)
        except StopIteration:
            raise
        except NotReadyError:
            self._finalizer.detach()
            self._begin()
            raise
        except BaseException:
            self._stopped = "raised an error"  # going on would look like the end of the epoch
            raise
        last, self._delivered = self._delivered, time.perf_counter()
        waited = self._cursor.waited = self._delivered - began
        self._cursor.meter.add(
            {ITEMS: 1, STARTING: waited} if last is None else {ITEMS: 1, WAITED: waited, BETWEEN: began - last}
        )
        return item

    def close(self) -> None:
        self._stopped = "was closed or replaced"
        if self._items.gi_running and self._owner[0] != threading.get_ident():  # type: ignore[attr-defined]
            for run in self._runs:
                run.interrupt()  # the thread that waits in it gets an error, and cleans up
        else:
            self._items.close()


def _epoch(link: Link, cursor: Cursor, new_run: Callable[[Meter], Run], runs: list[Run]) -> Generator[Any, None, None]:
    epoch, start, era = cursor.epoch, cursor.position, cursor.eras.get(cursor.epoch, 0)
    with new_run(cursor.meter) as run:
        runs.append(run)
        cursor.skipped = run.skipped
        run.choices, run.release_caches = cursor.choices, partial(release_caches, chain := chain_of_era(link, era))
        view = chain.open(run, epoch, start)
        cursor.fingerprints = {epoch: write_fingerprint(link, view, era)}
        values = link.values(view, run)
        count, size = 0, view.size
        try:
            for value in values:
                cursor.advance(view.reached(count := count + 1))  # enumerate would hold on to the last item
                yield value
                del value  # if the consumer is done with it, its memory serves the next
            size = count
        finally:
            if count == size:  # a trainer that knows the length does not ask for more
                run.finish()
            else:
                run.interrupt()
            values.close()
            runs.clear()
        if start == 0:
            for check in run.at_end:
                check()
    cursor.move(epoch + 1, 0)


def release_caches(*chains: Link) -> None:
    """Let go of what stages keep in this process only for speed."""
    if releases := [link.release for chain in chains for link in chain.walk() if link.release is not None]:
        for release in releases:
            release()
        return_freed_memory()


def _abandon(items: Generator[Any, None, None], owner: list[int], pid: int) -> None:
    if os.getpid() != pid:
        _inherited.append(items)  # its threads are the parent's, so closing it would wait for ever
    elif threading.get_ident() in (owner[0], threading.main_thread().ident):
        if not items.gi_running:  # type: ignore[attr-defined]
            items.close()
    else:  # the garbage collector may be running on one of the very threads that closing waits for
        threading.Thread(target=items.close).start()


_inherited: list[Generator[Any, None, None]] = []
