"""The messages of one topic, which may lie in several files."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from episodepipes.extending import DataError, File, Ints, SavedTable, Session, download
from episodepipes.formats.bags import mcap, ros1, sqlite
from episodepipes.formats.bags.contents import (
    PLAIN,
    ZSTD_START,
    Channel,
    Chunk,
    inflate_message,
    read_chunk,
    read_exactly,
)
from episodepipes.formats.bags.decoders import decoder_of
from episodepipes.formats.bags.fields import Batch, group_places, make_batches
from episodepipes.formats.common.errors import check_claim, naming, understanding
from episodepipes.formats.common.open_files import keep_open

T = TypeVar("T")

CONTAINERS = (mcap, ros1, sqlite)
_BATCH_BYTES, _BATCH_ROWS = 2**24, 2**13  # of messages that are decoded together
_NEAR = 2**16  # bytes between two messages that cost less than a second read
_HEAD = 2**9  # bytes of a record that reach well into its message
_KEPT = 2**26  # bytes of chunks that one job keeps, since its keys mostly want the same ones


@dataclass(frozen=True, eq=False)
class Recording:
    """The files of one episode. A row of `chunks` is a file's place, its container's, and a `Chunk`."""

    location: str
    files: tuple[File, ...]
    chunks: Ints
    types: tuple[tuple[str, str], ...]
    max_bytes: int

    def index(self, name: object, make: Callable[[], SavedTable]) -> SavedTable:
        return index_files(self.files, (name, self.types), make)


def index_files(files: tuple[File, ...], name: object, make: Callable[[], SavedTable]) -> SavedTable:
    """`File.index` for what depends on all these files."""
    return files[0].index(f"bag 3 {name!r} {[file.identity for file in files[1:]]}", make)


@dataclass(frozen=True, eq=False)
class Topic:
    """A row of `messages` is a time of logging, a chunk, and a start and stop in that. The times ascend."""

    recording: Recording
    channel: Channel
    messages: Ints
    only_heads: bool = False
    """Whether a record ends where `messages` says, though its message may go on."""

    @property
    def logged(self) -> Ints:
        return self.messages[:, 0]

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.recording.files, self.recording.types, self.channel.topic

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Every error is a `DataError` that names the recording and the topic, or a failure of storage."""
        with naming(self.recording.location, self.channel.topic), understanding("a recorder"):
            yield

    def decode(self, rows: Ints, *, check: bool = True) -> Iterator[Batch]:
        """Decode some messages, in no order. Without `check`, a plain chunk's checksum is left unread."""
        decoder, kind = decoder_of(self.channel, self.recording.types), self.channel.type
        for some in self.divide(rows):
            for places, tree in decoder.decode(self.read(some, check=check)):
                yield from make_batches(kind, some[places], tree)

    def decode_one(self, row: int, *, check: bool = True) -> Batch:
        if not (batches := list(self.decode(np.array([row]), check=check))):
            raise DataError(f"message {row} is empty")
        return batches[0]

    def divide(self, rows: Ints) -> list[Ints]:
        """The rows in parts that are small enough to read at once."""
        if len(rows) == 1:
            return [rows]
        sizes = np.maximum(self.messages[rows, 3] - self.messages[rows, 2], _BATCH_BYTES // _BATCH_ROWS)
        return np.split(rows, np.flatnonzero(np.diff(sizes.cumsum() // _BATCH_BYTES)) + 1)

    def read(self, rows: Ints, *, check: bool = True) -> list[bytes]:
        """The messages as their publisher encoded them."""
        return self._read_by_chunk(rows, check, self._read_from_chunk)

    def read_heads(self, rows: Ints) -> Iterator[bytes]:
        """At least the start of each message. The rest stays unread, unless it is compressed or has a checksum."""
        heads = self._cut_to_heads()
        for some in heads.divide(rows):
            for row, head in zip(some.tolist(), heads.read(some), strict=True):
                yield self.read_one(row) if head[:4] == ZSTD_START else head

    def read_counts(self, rows: Ints) -> Ints:
        """The sequence numbers that MCAP keeps beside its messages, or zeros."""

        def read(entries: list[list[int]], check: bool) -> list[int]:
            if self._find_chunk(entries[0][1])[1] is not mcap:
                return [0] * len(entries)
            return list(map(mcap.read_sequence, self._read_records(entries, check)))

        return np.array(self._cut_to_heads()._read_by_chunk(rows, True, read), np.int64)  # noqa: SLF001

    def _cut_to_heads(self) -> "Topic":
        messages = self.messages.copy()
        in_sqlite = self.recording.chunks[messages[:, 1], 1] == CONTAINERS.index(sqlite)  # which gives only whole rows
        messages[:, 3] = np.where(in_sqlite, messages[:, 3], np.minimum(messages[:, 3], messages[:, 2] + _HEAD))
        return replace(self, messages=messages, only_heads=True)

    def _read_by_chunk(self, rows: Ints, check: bool, read: Callable[[list[list[int]], bool], list[T]]) -> list[T]:
        entries, found = self.messages[rows].tolist(), dict[int, T]()
        if len(rows) > 1 and self.recording.files[0].remote:
            download(self.locate(rows, check=check))
        for places in group_places(entry[1] for entry in entries).values():
            listed = places.tolist()
            found.update(zip(listed, read([entries[k] for k in listed], check), strict=True))
        return [found[place] for place in range(len(rows))]

    def read_one(self, row: int, *, check: bool = True) -> bytes:
        return self._read_from_chunk([self.messages[row].tolist()], check)[0]

    def locate(self, rows: Ints, *, check: bool = True) -> list[tuple[File, int, int]]:
        """The bytes that `read` needs."""
        ranges = []
        for number, places in group_places(self.messages[rows, 1].tolist()).items():
            file, container, chunk = self._find_chunk(number)
            if container is sqlite:
                continue
            if _is_read_whole(chunk, check):
                ranges.append((file, chunk.start, chunk.stop))
            else:
                ranges += [(file, a, b) for a, b in (chunk.start + self.messages[rows[places], 2:]).tolist()]
        return ranges

    def _find_chunk(self, number: int) -> tuple[File, Any, Chunk]:
        file, container, *chunk = self.recording.chunks[number].tolist()
        return self.recording.files[file], CONTAINERS[container], Chunk(*chunk)

    def _read_from_chunk(self, entries: list[list[int]], check: bool) -> list[bytes]:
        (file, container, _), max_bytes = self._find_chunk(entries[0][1]), self.recording.max_bytes
        if container is sqlite:
            check_claim(max(stop - start for _, _, start, stop in entries), max_bytes)
            found = sqlite.read_messages(file, [start for _, _, start, _ in entries])
        else:
            pairs = zip(self._read_records(entries, check), entries, strict=True)
            found = [container.unwrap(record, entry[0], self.only_heads) for record, entry in pairs]
        inflates = self.channel.encoding == "cdr" and not self.only_heads
        return [inflate_message(one, max_bytes) if inflates and one[:4] == ZSTD_START else bytes(one) for one in found]

    def _read_records(self, entries: list[list[int]], check: bool) -> list[memoryview]:
        """Some records of one chunk. Neighbours in a plain chunk are read together."""
        (file, _, chunk), max_bytes = self._find_chunk(entries[0][1]), self.recording.max_bytes
        with Session.current() as session:
            if _is_read_whole(chunk, check):
                view = memoryview(session.once("chunks of bags", _KeptChunks).fetch(file, chunk, max_bytes, session))
                return [view[start:stop] for _, _, start, stop in entries]
            apart = [k for k in range(1, len(entries)) if abs(entries[k][2] - entries[k - 1][3]) > _NEAR]
            records = []
            with keep_open(file, session) as stream:
                for near in (entries[first:stop] for first, stop in pairwise([0, *apart, len(entries)])):
                    first, last = min(entry[2] for entry in near), max(entry[3] for entry in near)
                    check_claim(last - first, max_bytes)
                    view = memoryview(read_exactly(stream, chunk.start + first, chunk.start + last, file.size))
                    records += [view[start - first : stop - first] for _, _, start, stop in near]
            return records


def _is_read_whole(chunk: Chunk, check: bool) -> bool:
    return chunk.codec != PLAIN or (check and chunk.checksum != 0)


class _KeptChunks:
    """The chunks that a job has read last."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._size = 0

    def fetch(self, file: File, chunk: Chunk, max_bytes: int, session: Session) -> bytes:
        if (key := (file.identity, chunk.start)) not in self._chunks:
            while self._chunks and self._size + chunk.size > _KEPT:
                self._size -= len(self._chunks.popitem(last=False)[1])
            with keep_open(file, session) as stream:
                self._chunks[key] = read_chunk(stream, chunk, max_bytes)
                self._size += chunk.size
        return self._chunks[key]
