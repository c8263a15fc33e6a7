"""What opening a remote file found, kept on disk under its size and version so that it is found only once."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from episodepipes.libraries import deflate
from episodepipes.storage.disk_cache import disk_cache
from episodepipes.storage.remote.stream import Reads

_READ = struct.Struct("<QI")  # offset and size
LARGEST = 8 * 2**20

_recording: ContextVar[tuple[str, Reads | None]] = ContextVar("recording", default=("", None))


def recall(stamp: str, name: str) -> bytes | None:
    cache = disk_cache()
    if (entry := cache.open(cache.path("index", (stamp, name)))) is None:
        return None
    with entry:
        checksum, data = entry.read(4), entry.read(LARGEST)
    return data if data and checksum == _checksum(data) else None


def keep(stamp: str, name: str, data: bytes) -> None:
    cache = disk_cache()
    path = cache.path("index", (stamp, name))
    try:
        if len(data) <= min(LARGEST, cache.capacity // 16):
            with cache.writing(path):
                cache.store(path, 4 + len(data), lambda entry: entry.write(_checksum(data) + data), sync=False)
    except OSError as error:
        cache.unusable(error, "files are downloaded again for each use")


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", deflate.crc32(data))


@contextmanager
def headers_kept(stamp: str) -> Iterator[None]:
    """Serve this thread's reads of the file from the index, and add those that it lacks.

    The index then holds a format's own headers, which its reader checks as it would in the file. So it needs no
    second format and no pickle, and serves any choice of keys.
    """
    reads = _unpack_reads(recall(stamp, "headers") or b"")
    count, token = len(reads), _recording.set((stamp, reads))
    try:
        yield
    finally:
        _recording.reset(token)
    if len(reads) > count:
        keep(stamp, "headers", b"".join(_READ.pack(*place) + data for place, data in reads.items()))


def find_headers(stamp: str) -> Reads | None:
    """The reads that the index has of a file, if this thread is within `headers_kept` for it."""
    recorded, reads = _recording.get()
    return reads if recorded == stamp else None


def _unpack_reads(data: bytes) -> Reads:
    reads, at = {}, _READ.size
    while at <= len(data):
        offset, size = _READ.unpack_from(data, at - _READ.size)
        if at + size <= len(data):
            reads[offset, size] = data[at : at + size]
        at += size + _READ.size
    return reads
