"""The messages of one topic, which may lie in several files."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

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

CONTAINERS = (mcap, ros1, sqlite)
_BATCH_BYTES, _BATCH_ROWS = 2**24, 2**13  # of messages that are decoded together
_NEAR = 2**16  # bytes between two messages that cost less than a second read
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
    return files[0].index(f"bag 2 {name!r} {[file.identity for file in files[1:]]}", make)


@dataclass(frozen=True, eq=False)
class Topic:
    """A row of `messages` is a time of logging, a chunk, and a start and stop in that. The times ascend."""

    recording: Recording
    channel: Channel
    messages: Ints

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
        entries, payloads = self.messages[rows].tolist(), dict[int, bytes]()
        if len(rows) > 1 and self.recording.files[0].remote:
            download(self.locate(rows, check=check))
        for places in group_places(entry[1] for entry in entries).values():
            listed = places.tolist()
            payloads.update(zip(listed, self._read_from_chunk([entries[k] for k in listed], check), strict=True))
        return [payloads[place] for place in range(len(rows))]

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
        (file, container, chunk), max_bytes = self._find_chunk(entries[0][1]), self.recording.max_bytes
        _, _, starts, stops = zip(*entries, strict=True)
        first, last, whole = min(starts), max(stops), _is_read_whole(chunk, check)
        if container is sqlite:
            check_claim(max(stop - start for _, _, start, stop in entries), max_bytes)
            found = sqlite.read_messages(file, starts)
        elif not whole and len(entries) > 1 and last - first > _NEAR * len(entries):
            return [self._read_from_chunk([entry], check)[0] for entry in entries]
        else:
            with Session.current() as session:
                if whole:
                    first, data = 0, _fetch_chunk(file, chunk, max_bytes, session)
                else:
                    check_claim(last - first, max_bytes)
                    with keep_open(file, session) as stream:
                        data = read_exactly(stream, chunk.start + first, chunk.start + last, file.size)
            view, unwrap = memoryview(data), container.unwrap
            found = [unwrap(view[start - first : stop - first], logged) for logged, _, start, stop in entries]
        is_cdr = self.channel.encoding == "cdr"
        return [inflate_message(one, max_bytes) if is_cdr and one[:4] == ZSTD_START else bytes(one) for one in found]


def _is_read_whole(chunk: Chunk, check: bool) -> bool:
    return chunk.codec != PLAIN or (check and chunk.checksum != 0)


def _fetch_chunk(file: File, chunk: Chunk, max_bytes: int, session: Session) -> bytes:
    kept: OrderedDict[tuple[str, int], bytes] = session.once("chunks of bags", OrderedDict)
    if (key := (file.identity, chunk.start)) not in kept:
        while kept and sum(map(len, kept.values())) + chunk.size > _KEPT:
            kept.popitem(last=False)
        with keep_open(file, session) as stream:
            kept[key] = read_chunk(stream, chunk, max_bytes)
    return kept[key]
