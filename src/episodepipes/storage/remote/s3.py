"""S3, whose answers name their version, and whose writes can be conditional."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from episodepipes.base.errors import ChangedError, StorageError, UnsafeStoreError
from episodepipes.storage.remote.store import ByteSpan, Store, StoreEntry, changed
from episodepipes.storage.remote.waiting import Deadline, await_answer, start_in_background

LARGEST_WRITE = 5 * 2**30 - 1  # that one request can hold; s3fs drops the condition of an upload in parts
_ATTEMPTS = 6
_SLOWEST_UPLOAD = 100_000  # bytes a second, by which a write has longer than the timeout


class S3Store(Store):
    """A store that speaks S3, through s3fs."""

    _safe = False

    def _driver_arguments(self) -> tuple[str, dict[str, Any]]:
        config = {"max_pool_connections": 64, **(self._options.get("config_kwargs") or {})}
        return self._url, self._options | {"config_kwargs": config, "use_listings_cache": False}

    def _list_files(self, root: str, depth: int | None, deadline: Deadline) -> list[Mapping[str, Any]]:
        """List files, and renew the deadline at each page. s3fs gives a listing only whole, but its client tells."""

        def renew_deadline(**_: Any) -> None:
            deadline.renew()

        events = self.filesystem.s3.meta.events
        events.register("after-call.s3.ListObjectsV2", renew_deadline)
        try:
            return super()._list_files(root, depth, deadline)
        finally:
            events.unregister("after-call.s3.ListObjectsV2", renew_deadline)

    def _fetch(self, file: StoreEntry, ranges: Sequence[ByteSpan]) -> list[bytes]:
        from s3fs.core import _error_wrapper  # s3fs's retries, which also cover a body that breaks off

        filesystem = self.filesystem
        bucket, key, _ = filesystem.split_path(file.path)

        async def attempt(start: int, stop: int) -> bytes:
            request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **filesystem.req_kw}
            client = await filesystem.set_session() and await filesystem.get_s3(bucket)
            merged = filesystem._get_s3_method_kwargs  # noqa: SLF001  # only it knows the user's extra arguments
            arguments = merged(client.get_object, filesystem.kwargs, **request)
            answer = await client.get_object(**arguments)
            try:
                self.check(file, answer)
                data: bytes = await answer["Body"].read()
                return data
            finally:
                answer["Body"].close()

        try:
            return self._run_requests(
                file.path, lambda span: _error_wrapper(attempt, args=span, retries=filesystem.retries), ranges
            )
        except OSError as error:
            if _error_code(error) == "InvalidRange":
                raise changed(self.url(file.path)) from None
            raise

    def put(self, path: str, data: bytes, *, over: str | None = None, new: bool = False) -> None:
        """Write in one step: only `over` that version, or only if the file is `new`, or else whatever is there."""
        if len(data) > LARGEST_WRITE:
            raise StorageError(f"{self.url(path)}: its {len(data):,} bytes are past the 5 GiB of one write to S3.")
        condition = {"IfMatch": over.removeprefix("ETag=")} if over else {"IfNoneMatch": "*"} if new else {}
        mark = {"writer": uuid.uuid4().hex}
        write = partial(self.filesystem.pipe_file, path, data, chunksize=LARGEST_WRITE, Metadata=mark, **condition)
        with self.errors(self.url(path), "written"):
            try:
                _retry_conflicts(partial(self._change, path, write, len(data)))
            except OSError as error:
                if _error_code(error) != "PreconditionFailed" and not (over and _error_code(error) == "NoSuchKey"):
                    raise
                with suppress(FileNotFoundError):  # if a reply was lost, the driver's second try met its own first
                    if self._call_driver(path, partial(self.filesystem.metadata, path, refresh=True)) == mark:
                        return
                raise ChangedError(f"{self.url(path)}: another writer came first, so it was left as it is.") from None

    def remove(self, path: str) -> None:
        with self.errors(self.url(path), "deleted"):
            self._change(path, partial(self.filesystem.rm_file, path))  # rm would take brackets for a pattern

    def _change(self, path: str, call: Callable[[], object], size: int = 0) -> None:
        """Write or delete an object. A pipe that stops still waits for that, or a claim could be left behind."""
        await_answer(start_in_background(call), self.url(path), Deadline(size / _SLOWEST_UPLOAD), stoppable=False)

    def check_conditions(self, folder: str) -> None:
        """Refuse a store that ignores or rejects conditions, as some that speak S3 do. It writes one empty object."""
        if self._safe:
            return
        probe = self.below(folder, f".episodepipes-{uuid.uuid4().hex}")
        self.put(probe, b"")
        try:
            held = 0
            for write in (partial(self.put, new=True), partial(self.put, over=f'"{"0" * 32}"')):
                try:
                    write(probe, b"")
                except ChangedError:
                    held += 1
                except StorageError as error:
                    if "implemented" not in str(error).lower():
                        raise
        finally:
            with suppress(StorageError):
                self.remove(probe)
        if held < 2:
            raise UnsafeStoreError(
                f"{self.url(folder)}: this store does not honour conditional writes (If-Match, If-None-Match), so "
                "one writer could undo another's work. Copy the files to a disk, or to a store that does."
            )
        self._safe = True


def _retry_conflicts(write: Callable[[], object]) -> None:
    """Write, and again after a 409, which says only that another write was under way. That may have failed."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            write()
            return
        except OSError as error:
            if _error_code(error) != "ConditionalRequestConflict" or attempt == _ATTEMPTS:
                raise
        time.sleep(0.05 * 2**attempt)


def _error_code(error: BaseException) -> str:
    code: str = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code", "")
    return code
