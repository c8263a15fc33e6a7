"""Working on a file while holding its lock."""

import math
import traceback
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from episodepipes.base.errors import ChangedError, DataError, PipeError, StorageError, UnsafeStoreError, at_least
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Helper, Operation, Place
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.chain.report import Outcome
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.pipes.source import source
from episodepipes.pipes.write_npz import write_npz
from episodepipes.runtime.job import Job
from episodepipes.storage.file import File, Location, file_at, place_of, store_of
from episodepipes.storage.writing import target


@dataclass(eq=False)
class locked(Map[File | Location, Outcome]):
    """Run `stage` on each file while holding the lock `<file>.lck`, and give its `status`, `file` and `error`.

    The file is opened inside the lock, so the stage sees what the last holder wrote. `workers` files are in hand at
    once, so that reading, computing and writing overlap.

    - A file whose lock is taken comes after all others, and then waits for the holder. It is "busy" if it has waited
      `wait` seconds, or if the holder is this very process.
    - A file on which the stage raises is "failed", and the rest go on. If more than `max_errors` fail, `run()` ends
      with a `JobError`.

    S3 has no locks. There `<file>.lck` only spares others the work, and the second try goes ahead despite it;
    `write_npz` replaces only the version that it read, and a file on which it loses that race is done anew.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez(folder / "0.npz", reward=np.ones(3))
    >>> add = ep.read_npz() | ep.derive("total", np.cumsum, "reward", overwrite=False) | ep.write_npz()
    >>> job = ep.list_files(folder, "*.npz") | ep.locked(add)
    >>> print(job.run(), job.run(), sep="\\n")
    1 written, 0 skipped, 0 busy, 0 failed
    0 written, 1 skipped, 0 busy, 0 failed
    """

    stage: Stage[File, Any]
    _: KW_ONLY
    workers: int | None = 3
    executor: Executor = "threads"
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    max_errors: int = 0
    wait: float = math.inf

    def __post_init__(self) -> None:
        if not isinstance(self.stage, Stage):
            raise TypeError(f"locked takes a stage, such as read_npz() | ... | write_npz(), not {self.stage!r}.")
        at_least(0, max_errors=self.max_errors)
        if not self.wait >= 0:
            raise ValueError(f"wait is 0 or more seconds, not {self.wait}.")
        self.workers = 0 if (self.workers, self.executor) == (1, "threads") else self.workers  # one needs no thread

    def __ror__(self, pipe: Pipe[File | Location]) -> Pipe[Outcome]:
        return super().__ror__(pipe) | _BusyLast(self.max_errors, self._attempt)

    def apply(self, item: File | Location, context: Context) -> Outcome:
        outcome = self._attempt(item, context)
        return _Busy(item, context) if outcome.status == "busy" else outcome  # type: ignore[return-value]  # for _BusyLast

    def _attempt(self, item: File | Location, context: Context, last_try: bool = False) -> Outcome:
        store, within = place_of(item, self.storage_options)
        place, listed = target(store, within), (item.id, item.number) if isinstance(item, File) else ()
        path = place.url
        try:
            with place.claimed(last_try=last_try, seconds=self.wait) as mine:
                results = self._winning(partial(file_at, store, within, *listed), context) if mine else None
            if results is None and mine and last_try:
                raise ChangedError(f"{path}: other writers keep replacing it; run the job again when they are done.")
            if results is None:
                return Outcome("busy", path)
        except UnsafeStoreError:
            raise
        except PipeError as error:
            return _failed(path, error)
        except Exception as error:
            named = (StorageError if isinstance(error, OSError) else DataError)(f"{path}: raised {error!r}.")
            named.__cause__ = error
            return _failed(path, named)
        wrote = any(isinstance(result, Outcome) and result.status == "written" for result in results)
        return Outcome("written" if wrote else "skipped", path)

    def _winning(self, latest: Callable[[], File], context: Context) -> list[Any] | None:
        """The stage's results, or None if other writers on S3 keep coming first."""
        for _ in range(3):
            try:
                return self._through(file := latest(), context)
            except ChangedError:
                if store_of(file) is None:
                    raise
        return None

    @cached_property
    def _parts(self) -> tuple[Operation, ...]:
        no_files: list[File] = []
        return (source(no_files) | self.stage)._link_.stages[1:]

    def _through(self, file: File, context: Context) -> list[Any]:
        parts = self._parts
        if not all(isinstance(part, Map) and (part.constant or isinstance(part, write_npz)) for part in parts):
            return list(walk(source([file]) | self.stage))
        item: Any = file
        for part in parts:  # a pipe for each file would cost a third as much again, when all are finished
            item = part.apply(item, context)  # type: ignore[attr-defined]
        return [item]


def _failed(path: str, error: Exception) -> Outcome:
    cause: BaseException | None = error
    while cause is not None:  # a report must not keep every failed episode's arrays alive
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__
    return Outcome("failed", path, error)


class _Busy(NamedTuple):
    item: File | Location
    context: Context


def _last_try(busy: _Busy, attempt: Callable[..., Outcome]) -> Outcome:
    return attempt(*busy, last_try=True)


@dataclass(eq=False)
class _BusyLast(Helper, Stage[Any, Outcome]):
    """Tries the busy files again at the end, and notes the failures that are allowed."""

    max_errors: int
    attempt: Callable[..., Outcome]

    _name_ = "locked"

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream.as_stream("locked"), sized=upstream.sized)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream()

        def outcomes() -> Generator[Outcome, None, None]:
            waiting = []
            with closing(place.values(upstream)) as results:
                for result in results:
                    if isinstance(result, _Busy):
                        waiting.append(result)
                    else:
                        yield result
            again = (Job(_last_try, busy, (self.attempt,)) for busy in waiting)
            yield from place.run.deliver(again, place.link.incoming.workers, live=True, blocking=True)

        def within_budget() -> Generator[Outcome, None, None]:
            left = self.max_errors
            with closing(outcomes()) as each:
                for outcome in each:
                    if outcome.error is not None and left:
                        left -= 1
                        place.run.skip(outcome.error)  # type: ignore[arg-type]  # a job may skip any error
                    yield outcome

        return replace(upstream.streamed(mark_of(self._name_), within_budget()), size=upstream.size).resumed(start)
