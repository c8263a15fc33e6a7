"""What opening a remote file read, kept on disk under its size and version so that it is downloaded only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from episodepipes.storage import index
from episodepipes.storage.remote.stream import Reads

_recording: ContextVar[tuple[str, Reads | None]] = ContextVar("recording", default=("", None))


@contextmanager
def headers_kept(stamp: str) -> Iterator[None]:
    """Serve this thread's reads of the file from the index, and add those that it lacks.

    The index then holds a format's own headers, which its reader checks as it would in the file, for any keys.
    """
    reads: Reads = {}
    if (kept := index.recall((stamp, "headers"))) is not None:
        parts = np.split(kept["bytes"], kept["places"][:, 1].cumsum())
        reads = dict(zip(map(tuple, kept["places"].tolist()), map(bytes, parts), strict=False))
    count, token = len(reads), _recording.set((stamp, reads))
    try:
        yield
    finally:
        _recording.reset(token)
    if len(reads) > count:
        data = np.frombuffer(b"".join(reads.values()), np.uint8)
        index.keep((stamp, "headers"), {"places": np.array(list(reads), np.int64), "bytes": data})


def find_headers(stamp: str) -> Reads | None:
    """The reads that the index has of a file, if this thread is within `headers_kept` for it."""
    recorded, reads = _recording.get()
    return reads if recorded == stamp else None
