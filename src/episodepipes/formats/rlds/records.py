"""The records of a shard, each of which is one episode."""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

import numpy as np

from episodepipes.extending import DataError, File, SavedTable, SlowProgress
from episodepipes.formats.common.errors import placeholder
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.rlds import protobuf
from episodepipes.formats.rlds.decoding import parts_of
from episodepipes.formats.rlds.description import TfdsFeature
from episodepipes.formats.rlds.protobuf import BYTES, Entry, Read
from episodepipes.libraries import google_crc32c

_HEADER, _CHECK = struct.Struct("<QI"), struct.Struct("<I")
_LOOK = 1024  # bytes that are read at once while jumping from entry to entry


def checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def reader(stream: IO[bytes], least: int = 0) -> Read:
    """What lies within the last read is not read again."""
    origin, data = 0, b""

    def read(start: int, stop: int) -> bytes:
        nonlocal origin, data
        if start < origin or stop > origin + len(data):
            origin, data = stream.seek(start), stream.read(max(stop - start, least))
        return data[start - origin : stop - origin]

    return read


class Index:
    """The records of one shard: the `bounds` of each, its steps, and for each of `names` an `Entry` or zeros."""

    def __init__(self, file: File, features: Sequence[TfdsFeature]) -> None:
        self.names = [name for feature in features for name in parts_of(feature)]
        table = file.index(f"rlds {features!r}", partial(self._scan, file, features))
        self.bounds, self.lengths, self.entries = table["bounds"], table["lengths"], table["entries"]

    def _scan(self, file: File, features: Sequence[TfdsFeature]) -> SavedTable:
        with file.open() as stream, SlowProgress(f"Indexing {file.name}", None, "episode") as progress:
            rows = progress.over(_rows(reader(stream, _LOOK), file.size, features, self.names))
            table = np.fromiter(rows, (np.int64, (1 + len(self.names), 3)))
        return {"bounds": table[:, 0, :2], "lengths": table[:, 0, 2], "entries": table[:, 1:]}


def _rows(read: Read, size: int, features: Sequence[TfdsFeature], names: list[str]) -> Iterator[list[tuple[int, ...]]]:
    at = 0
    while at < size:
        head = read(at, at + _HEADER.size).ljust(_HEADER.size, b"\0")
        length, check = _HEADER.unpack(head)
        start, stop = at + _HEADER.size, at + _HEADER.size + length
        if start <= size and check != checksum(head[:8]):
            cause = None if at else placeholder(read(0, 64))
            raise DataError(cause or f"the record at byte {at:,} is damaged, or the file is not a plain TFRecord")
        if stop + _CHECK.size > size:
            raise DataError(f"the shard is cut short: it has {size:,} of at least {stop + _CHECK.size:,} bytes")
        entries = protobuf.entries(read, start, stop)
        yield [(start, stop, _steps(read, entries, features)), *(entries.get(name, (0, 0, 0)) for name in names)]
        at = stop + _CHECK.size


def _steps(read: Read, entries: dict[str, Entry], features: Sequence[TfdsFeature]) -> int:
    """By counting the items of the shortest list that can tell, since flags are often wrong."""
    telling = [
        (entries[feature.stored], math.prod(feature.shape) if feature.encoding == "none" else 1)
        for feature in features
        if feature.per_step and feature.stored in entries and 0 not in feature.shape
        if feature.regular or feature.encoding == "picture"
    ]
    if not telling:
        raise DataError(f"a record has none of the steps' keys that are declared; it has {sorted(entries)[:8]}")
    entry, width = min(telling, key=lambda pair: (pair[0].stop == pair[0].start, pair[0].stop - pair[0].start))
    listed = protobuf.items(read, *entry[1:]) if entry.kind == BYTES else protobuf.values(read, entry)
    return len(listed) // width


class TfRecord:
    """One episode's bytes. Their checksum covers them all, so they are read whole before any part is first served.

    That is remembered on disk for this version of the file. With `verify`, it is done again.
    """

    def __init__(self, file: File, index: Index, number: int, by_step: Sequence[str], verify: bool) -> None:
        self.file, self.length = file, int(index.lengths[number])
        self.start, self.stop = index.bounds[number].tolist()
        rows = zip(index.names, index.entries[number].tolist(), strict=True)
        self.entries = {name: Entry(*row) for name, row in rows if row[0]}
        self._by_step = [name for name in by_step if name in self.entries]
        self._verify, self.places = verify, Lazy(self._places)

    def check(self) -> None:
        """Refuse a record whose checksum is wrong."""
        self.places()  # which are only ever noted for a sound one

    def read_checked(self) -> Read:
        with self.file.open() as stream:
            stream.seek(self.start)
            data, check = stream.read(self.stop - self.start), stream.read(_CHECK.size)
        if check != _CHECK.pack(checksum(data)):
            raise DataError("its checksum is wrong, so the shard is damaged")
        return protobuf.within(data, self.start)

    def _places(self) -> SavedTable:
        """For each list of bytes that is read by the step: where each starts and stops."""
        title = f"rlds places {self.start} {self._by_step}"
        return self._find_places() if self._verify else self.file.index(title, self._find_places)

    def _find_places(self) -> SavedTable:
        read, lists = self.read_checked(), {name: self.entries[name] for name in self._by_step}
        places = {name: protobuf.items(read, *entry[1:]) for name, entry in lists.items() if entry.kind == BYTES}
        return {name: np.array(pairs, np.int64).reshape(-1, 2) for name, pairs in places.items()}
