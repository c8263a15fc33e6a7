"""Working on files under their locks, for `locked`."""

import traceback
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from episodepipes.base.errors import ChangedError, DataError, PipeError, StorageError, UnsafeStoreError
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Helper, Link, Operation, Place
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.chain.report import Outcome
from episodepipes.chain.sources import ListSource
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.runtime.job import Job
from episodepipes.storage.file import File, Location, file_at, place_of, store_of
from episodepipes.storage.writing import target


@dataclass(frozen=True)
class LockedWork:
    """Runs a stage on one file while holding its lock."""

    stage: Stage[File, Any]
    storage_options: Mapping[str, Any] | None = field(repr=False)
    wait: float
    writer: type
    """The one kind of `Map` that needs no pipe around it though it is not constant."""

    def attempt(self, item: File | Location, context: Context, last_try: bool = False) -> Outcome:
        store, within = place_of(item, self.storage_options)
        place, listed = target(store, within), (item.id, item.number) if isinstance(item, File) else ()
        path = place.url
        try:
            with place.claim(last_try=last_try, seconds=self.wait) as mine:
                results = self._run_on_latest(partial(file_at, store, within, *listed), context) if mine else None
            if results is None and mine and last_try:
                raise ChangedError(f"{path}: other writers keep replacing it; run the job again when they are done.")
            if results is None:
                return Outcome("busy", path)
        except UnsafeStoreError:
            raise
        except PipeError as error:
            return _note_failure(path, error)
        except Exception as error:
            named = (StorageError if isinstance(error, OSError) else DataError)(f"{path}: raised {error!r}.")
            named.__cause__ = error
            return _note_failure(path, named)
        wrote = any(isinstance(result, Outcome) and result.status == "written" for result in results)
        return Outcome("written" if wrote else "skipped", path)

    def _run_on_latest(self, latest: Callable[[], File], context: Context) -> list[Any] | None:
        """The stage's results, or None if other writers on S3 keep coming first."""
        for _ in range(3):
            try:
                return self._run_stage(file := latest(), context)
            except ChangedError:
                if store_of(file) is None:
                    raise
        return None

    @cached_property
    def _parts(self) -> tuple[Operation, ...]:
        return (_start_from([]) | self.stage)._link_.stages[1:]

    def _run_stage(self, file: File, context: Context) -> list[Any]:
        parts = self._parts
        if not all(isinstance(part, Map) and (part.constant or isinstance(part, self.writer)) for part in parts):
            return list(walk(_start_from([file]) | self.stage))
        item: Any = file
        for part in parts:  # a pipe for each file would cost a third as much again, when all are finished
            item = part.apply(item, context)  # type: ignore[attr-defined]
        return [item]


def _start_from(files: list[File]) -> Pipe[File]:
    return Pipe(Link(ListSource(files), None))


def _note_failure(path: str, error: Exception) -> Outcome:
    cause: BaseException | None = error
    while cause is not None:  # a report must not keep every failed episode's arrays alive
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__
    return Outcome("failed", path, error)


class Busy(NamedTuple):
    """A file whose lock was taken at the first try."""

    item: File | Location
    context: Context


def _try_again(busy: Busy, attempt: Callable[..., Outcome]) -> Outcome:
    return attempt(*busy, last_try=True)


@dataclass(eq=False)
class BusyLast(Helper, Stage[Any, Outcome]):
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
                    if isinstance(result, Busy):
                        waiting.append(result)
                    else:
                        yield result
            again = (Job(_try_again, busy, (self.attempt,)) for busy in waiting)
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
