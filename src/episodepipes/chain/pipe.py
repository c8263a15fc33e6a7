"""The pipe: a chain of stages, and a cursor."""

import operator
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, overload

from episodepipes.base.errors import DataError, at_least
from episodepipes.base.memory import Memory
from episodepipes.base.per_process import PerProcess
from episodepipes.chain.adapters import EpochItems
from episodepipes.chain.cursor import Cursor
from episodepipes.chain.drain import drain
from episodepipes.chain.driver import Driver, release_caches
from episodepipes.chain.lightning import Sampler, find_fetcher, holds_batch
from episodepipes.chain.link import Link, Operation
from episodepipes.chain.migrations import chain_of_era
from episodepipes.chain.profile import Profile, profile_of
from episodepipes.chain.reordering import Sliced
from episodepipes.chain.report import Report
from episodepipes.chain.sidecars import keep_all, list_keepers, share_all
from episodepipes.chain.state import State, write_fingerprint, write_state
from episodepipes.chain.view import View
from episodepipes.runtime.run import Resting, Run
from episodepipes.tensors.devices import find_current_gpu, is_cuda_started
from episodepipes.tensors.ranks import count_ungrouped_ranks, find_process_group, in_loader_worker

if TYPE_CHECKING:
    from episodepipes.tensors.dataset import PipeDataset
    from episodepipes.tensors.node import PipeNode

T = TypeVar("T", covariant=True)

_NOT_A_DATASET = "A pipe takes the place of a DataLoader. To put it inside one, use pipe.dataset()."


class Pipe(Generic[T]):
    """A re-iterable, resumable stream of items. Start one with `list_files` or `source`, and extend it with `|`.

    Each iteration is one epoch, which ends when it is exhausted or when a new iterator replaces one that has yielded.

    >>> import episodepipes as ep
    >>> pipe = ep.source(range(5)) | ep.batch(2)
    >>> next(iter(pipe))
    [0, 1]
    >>> resumed = ep.source(range(5)) | ep.batch(3)
    >>> resumed.load_state_dict(pipe.state_dict())
    >>> list(resumed), resumed.epoch
    ([[2, 3, 4]], 1)
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._cursor = Cursor()
        self._memory = PerProcess(Memory)  # outlives an epoch, so that the next starts on warm pages
        self._resting: PerProcess[Resting] = PerProcess(dict)
        self._driver: weakref.ref[Driver[T]] | None = None

    @property
    def _link_(self) -> Link:
        return self._link

    def __iter__(self) -> Iterator[T]:
        if in_loader_worker():
            raise RuntimeError(f"Every DataLoader worker would read the whole pipe. {_NOT_A_DATASET}")
        self._check_sharded()
        return self._start(find_fetcher(), self._resting.get())

    def _start(self, fetcher: Any = None, resting: Resting | None = None) -> Iterator[T]:
        self._stop()
        self._cursor.move(*self._cursor.upcoming())
        self._cursor.fetcher = None if fetcher is None else weakref.ref(fetcher)
        driver: Driver[T] = Driver(self._link, self._cursor, self._memory.get(), self._find_gpu(), resting)
        self._driver = weakref.ref(driver)
        return driver

    def _find_gpu(self) -> int | None:
        """Each thread has a current device of its own, and only this one's is sure to be the rank's."""
        return find_current_gpu() if self._link.traits.bare_cuda else None

    def _check_sharded(self) -> None:
        traits = self._link.traits
        if traits.sharded and (ranks := count_ungrouped_ranks()) > 1 and any(map(_asks_group, self._link.walk())):
            raise RuntimeError(
                f"WORLD_SIZE is {ranks}, but there is no process group, so shard() would give every rank all items. "
                "Call torch.distributed.init_process_group before the loop, or pass rank= and world_size= to shard."
            )
        if traits.sharded or not traits.drawn:
            return
        if (ranks := find_process_group().world_size) > 1:
            raise TypeError(
                f"This pipe is shuffled or sampled but has no shard(), so all {ranks} ranks would train on the same "
                "items. Put ep.shard() before batch; or, to give every rank all the data, "
                "ep.shard(rank=0, world_size=1)."
            )

    def __len__(self) -> int:
        """The number of items in a whole epoch, on this rank."""
        traits = self._link.traits
        if not traits.sized:
            why = "it is endless" if traits.endless else f"after {traits.forward_only} it is a stream"
            raise TypeError(f"This pipe has no length: {why}.")
        size = _look(self._chain(self.epoch), self.epoch).size
        assert size is not None
        return size

    if not TYPE_CHECKING:  # the types of a chain flow through Stage.__ror__

        def __or__(self, other):
            if isinstance(other, Operation):
                return NotImplemented
            hint = f"call it, as in {other.__name__}()" if hasattr(other, "_open_") else "a function goes in map()"
            raise TypeError(f"Only a stage can follow a pipe, not {other!r}; {hint}.")

    def __bool__(self) -> bool:
        return True  # rather than asking for a length

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "Pipe[T]": ...

    def __getitem__(self, index: int | slice) -> "T | Pipe[T]":
        """Of a pipe that can seek, in its current epoch: an item, or a pipe of some. Moves nothing."""
        if not isinstance(index, slice):
            if not -(size := len(self)) <= operator.index(index) < size:
                raise IndexError(f"The pipe has {size} items, and so no item {index}.")
            return self[index % size : index % size + 1].peek()
        some: Pipe[T] = Pipe(Link(Sliced(index), self._link))
        some.set_epoch(self.epoch)
        return some

    def __getitems__(self, indices: object) -> NoReturn:
        """What a DataLoader calls."""
        raise TypeError(_NOT_A_DATASET)

    def peek(self) -> T:
        """The item that a new iterator would give first. Moves nothing."""
        epoch, start = self._cursor.upcoming()
        with Run(inline=True, gpu=self._find_gpu()) as run:
            view = self._chain(epoch).open(run, epoch, start)
            with closing(self._link.values(view, run)) as values:
                for value in values:
                    first: T = value
                    return first
        raise IndexError("There is nothing to peek at: the rest of this epoch is empty.")

    def run(self, *, progress: bool | None = None) -> Report:
        """Go through one epoch for its effects, and report what became of each file. Failures raise a `JobError`.

        Episodes that come from `cache` or `sidecar` are stored there.
        A progress bar shows on a terminal and in a notebook, or as `progress` says.
        """
        if self._link.traits.endless:
            raise TypeError("This pipe is endless, so run() would never return; add take().")
        if keepers := list_keepers(self._link):
            if self._link.traits.sharded:
                self._check_sharded()
            if self._link.traits.balanced and self._link.traits.catalogue:
                return Pipe[Any](share_all(self._link)).run(progress=progress)
            outcomes = [keeper._begin_job_(link) for keeper, link in keepers][-1]
            if outcomes is not None and keepers[-1][1] is self._link:
                return drain(iter(outcomes), list, None, progress=False)
        try:
            with closing(keep_all(walk(self))) if keepers else nullcontext(walk(self)) as items:
                return drain(items, lambda: self.skipped, len(self) if self._link.traits.sized else None, progress)
        finally:
            self._stop()

    def profile(self) -> Profile:
        """Where the time of all iterations so far has gone, and what to change. Print it."""
        return profile_of(self._link, self._cursor.meter.totals(), self._cursor.choices)

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def waited(self) -> float:
        """The seconds that the consumer waited for the latest item."""
        return self._cursor.waited

    @property
    def skipped(self) -> list[DataError]:
        """The errors that `max_errors=` let pass in the latest iteration."""
        return list(self._cursor.skipped.values())

    @property
    def sampler(self) -> Sampler:
        """Where Lightning looks for `set_epoch`."""
        return Sampler(self._cursor)

    @property
    def batch_sampler(self) -> None:
        """Lightning asks this of any loader that has a `sampler`."""

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch. A position that was loaded for the same epoch is kept."""
        at_least(0, epoch=epoch)
        self._stop()
        if epoch != self.epoch or self._cursor.yielded:
            self._cursor.move(int(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says what the consumer has received. It is the same on all ranks."""
        cursor = self._cursor
        epoch, era = cursor.epoch, cursor.eras.get(cursor.epoch, 0)
        if epoch not in cursor.fingerprints:
            cursor.fingerprints = {epoch: write_fingerprint(self._link, _look(self._chain(epoch), epoch), era)}
        position = cursor.previous if holds_batch(cursor) else cursor.position
        return write_state(cursor.fingerprints[epoch], era, epoch, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`. One saved from other data or another order is refused."""
        saved = State.parse(state)
        era = saved.find_era(self._link, lambda link: _look(link, saved.epoch))
        _look(chain_of_era(self._link, era), saved.epoch, saved.position)  # refuses a position past the end
        self._stop()
        self._cursor.move(saved.epoch, saved.position)
        self._cursor.eras, self._cursor.fingerprints = {saved.epoch: era}, {}

    def node(self) -> "PipeNode[T]":
        """This pipe as a `torchdata.nodes.BaseNode`, for their `Loader` and nodes. It moves this pipe's cursor."""
        from episodepipes.tensors.node import PipeNode  # which imports torchdata

        return PipeNode(self, self._find_gpu() if is_cuda_started() else None)

    def dataset(self, *, rows: bool = False) -> "PipeDataset[T]":
        """This pipe's current epoch as a map-style `Dataset`, which builds any item by position, without workers.

        With `rows`, the items are the single rows of its batches, for a `DataLoader` that does the batching.
        """
        if (stage := self._link.traits.forward_only) is not None:
            raise TypeError(f"After {stage} a pipe only reads forwards, so it has no dataset(); call it earlier.")
        from episodepipes.tensors.dataset import PipeDataset  # which imports torch

        return PipeDataset(EpochItems(self._link, self.epoch, self._cursor.eras.get(self.epoch, 0), rows))

    def close(self) -> None:
        """Stop the running iteration, if any, and release its threads, processes, handles, cache and spare memory."""
        self._stop()
        while resting := self._resting.get():
            resting.popitem()[1].close()
        self._memory = PerProcess(Memory)
        release_caches(*(chain_of_era(self._link, era) for era in {0, *self._cursor.eras.values()}))

    def _stop(self) -> None:
        if self._driver is not None and (driver := self._driver()) is not None:
            driver.close()
        self._driver = None

    def _chain(self, epoch: int) -> Link:
        return chain_of_era(self._link, self._cursor.eras.get(epoch, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cursor": replace(self._cursor, fetcher=None), "_driver": None}

    def __repr__(self) -> str:
        return str(self._link)


def walk(pipe: Pipe[T]) -> Iterator[T]:
    """The library's own `iter`, for going through files or episodes whole: on every rank, in any process, and once."""
    return pipe._start()  # noqa: SLF001


def _asks_group(link: Link) -> bool:
    """Whether the link is a `shard` that was given no rank."""
    return link.traits.sharded and not link.incoming.sharded and getattr(link.stage, "rank", 0) is None


def _look(link: Link, epoch: int, start: int = 0) -> View:
    """An epoch's view, only for its size and its marks."""
    with Run() as run:
        return link.open(run, epoch, start)
