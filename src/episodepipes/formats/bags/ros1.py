"""The messages of a ROS 1 bag, from its indexes, or by going through its chunks if it was never finished."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np

from episodepipes.extending import DataError, File, Ints, download
from episodepipes.formats.bags.contents import (
    PLAIN,
    BagContents,
    Channel,
    Chunk,
    codec_named,
    describe_cut,
    read_chunk,
    read_exactly,
)
from episodepipes.formats.common.errors import understanding

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _INDEX, _CHUNK, _CHUNK_INFO, _CONNECTION = b"\2", b"\4", b"\5", b"\6", b"\7"
_LENGTH = struct.Struct("<I")
_USUAL_HEADER = 64  # bytes, at most, before the data of an index or a chunk


class _Record(NamedTuple):
    header: dict[bytes, bytes]
    start: int
    data: int
    """Where its data starts."""
    stop: int

    def number(self, name: bytes) -> int:
        return int.from_bytes(self.header[name][:7], "little")


def list_messages(file: File, stream: IO[bytes], max_bytes: int) -> BagContents:
    with understanding("ROS 1"):
        head = next(_records(stream, len(MAGIC), file.size), None)
        if head is None or head.header.get(b"encryptor", b"rosbag/NoEncryptor") != b"rosbag/NoEncryptor":
            raise DataError("it is cut short, or is encrypted and needs `rosbag decrypt`")
    if file.remote:
        with suppress(DataError), understanding("ROS 1"):
            download((file, *span) for span in _locate_indexes(stream, head, file.size))
    with suppress(DataError), understanding("ROS 1"):
        return _follow_indexes(stream, head, file.size)
    return _scan(stream, head.stop, file.size, max_bytes)


def unwrap(record: memoryview, logged: int, is_cut: bool) -> memoryview:
    """The payload of the message that starts these bytes, or as much of it as a record that `is_cut` has."""
    start = 8 + _LENGTH.unpack_from(record)[0]
    stop = start + _LENGTH.unpack_from(record, start - 4)[0]
    if (stop > len(record) and not is_cut) or b"op=\2" not in bytes(record[:start]):
        raise DataError("a message is not where the index has it")
    return record[start:stop]


def _split_fields(data: bytes) -> dict[bytes, bytes]:
    fields, start = {}, 0
    while start < len(data):
        stop = start + 4 + _LENGTH.unpack_from(data, start)[0]
        name, value = data[start + 4 : stop].split(b"=", 1)
        fields[name], start = value, stop
    return fields


def _records(stream: IO[bytes], start: int, end: int) -> Iterator[_Record]:
    """The last may stop past the end."""
    while start < end:
        data = start + 8 + _LENGTH.unpack(read_exactly(stream, start, start + 4, end))[0]
        head = read_exactly(stream, start + 4, data, min(end, start + 2**16))
        stop = data + _LENGTH.unpack(head[-4:])[0]
        yield _Record(_split_fields(head[:-4]), start, data, stop)
        start = stop


def _locate_chunk(record: _Record) -> Chunk:
    name = record.header[b"compression"].decode("latin-1")
    if name == "none":
        return Chunk(record.data, record.stop, PLAIN, record.stop - record.data)
    return Chunk(record.data, record.stop, codec_named(name), record.number(b"size"))


def _note_connection(contents: BagContents, stream: IO[bytes], record: _Record, end: int) -> None:
    fields = _split_fields(read_exactly(stream, record.data, record.stop, end))
    topic, kind = record.header[b"topic"].decode(), fields[b"type"].decode()
    definition = fields[b"message_definition"].decode("latin-1")
    contents.channels[record.number(b"conn")] = Channel(topic, "ros1", kind, definition)


def _locate_indexes(stream: IO[bytes], head: _Record, end: int) -> list[tuple[int, int]]:
    """The bytes from each chunk's index to the next chunk's data, which would else be fetched one after another."""
    starts, sizes, last = list[int](), list[int](), head.number(b"index_pos")
    for record in _records(stream, last or end, end):
        if record.header[b"op"] == _CHUNK_INFO:
            counts = np.frombuffer(read_exactly(stream, record.data, record.stop, end), "<u4")[1::2].tolist()
            starts.append(record.number(b"chunk_pos"))
            sizes.append(sum(_USUAL_HEADER + 12 * count for count in counts))
    return [(stop - size, stop + _USUAL_HEADER) for stop, size in zip([*starts, last][1:], sizes, strict=True)]


def _follow_indexes(stream: IO[bytes], head: _Record, end: int) -> BagContents:
    """Raise a `DataError` unless the bag was finished, and its indexes account for every message."""
    if not 0 < head.number(b"index_pos") <= end:
        raise DataError("it has no index")
    contents, indexed, counts = BagContents(), list[tuple[Chunk, list[Ints]]](), list[int]()
    for record in _records(stream, head.stop, end):
        if (kind := record.header[b"op"]) == _CHUNK:
            indexed.append((_locate_chunk(record), []))
        elif kind == _CONNECTION:
            _note_connection(contents, stream, record, end)
        else:
            numbers: Any = np.frombuffer(read_exactly(stream, record.data, record.stop, end), "<u4").astype(np.int64)
            if kind == _CHUNK_INFO:
                counts.append(numbers[1::2].sum())
            elif kind == _INDEX:
                seconds, rest, starts = numbers.reshape(-1, 3).T
                channels = np.full_like(starts, record.number(b"conn"))
                indexed[-1][1].append(np.column_stack([channels, seconds * 10**9 + rest, starts]))
    for chunk, entries in indexed:
        contents.add_indexed(chunk, entries)
    messages = contents.messages
    whole = len(counts) == head.number(b"chunk_count") and len(messages) == sum(counts)
    if not (whole and np.isin(messages[:, 0], list(contents.channels)).all()):
        raise DataError("its indexes leave something out")
    return contents


def _scan(stream: IO[bytes], reached: int, end: int, max_bytes: int) -> BagContents:
    """A chunk that was still being written claims to be empty. If it is plain, its records simply follow."""
    contents, cause = BagContents(), "its index is missing"

    def note(source: IO[bytes], record: _Record, end: int) -> None:
        if record.stop > end:
            raise DataError("a record runs past the end")
        if record.header[b"op"] == _CONNECTION:
            _note_connection(contents, source, record, end)
        elif record.header[b"op"] == _MESSAGE:
            seconds, rest = struct.unpack("<II", record.header[b"time"])
            if (channel := record.number(b"conn")) not in contents.channels:
                raise DataError("a message has no connection")
            add = contents.add_loose if source is stream else contents.add
            add(channel, seconds * 10**9 + rest, record.start, record.stop)

    try:
        with understanding("ROS 1"):
            for record in _records(stream, reached, end):
                if record.header[b"op"] == _CHUNK:
                    chunk = _locate_chunk(record._replace(stop=min(record.stop, end)))
                    inner = io.BytesIO(read_chunk(stream, chunk, max_bytes))
                    contents.chunks.append(chunk)
                    for member in _records(inner, 0, chunk.size):
                        note(inner, member, chunk.size)
                else:
                    note(stream, record, end)
                reached = min(record.stop, end)
    except DataError as error:
        cause = str(error)
    contents.lost = describe_cut(reached, cause, "rosbag reindex")
    return contents
