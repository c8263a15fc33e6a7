"""The messages of an MCAP file, from its indexes if they are all there, and else by going through it.

The readers of `mcap` give no places, and cannot stop at a cut. So only single records are left to it.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

from episodepipes.extending import DataError, File, download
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
from episodepipes.libraries import deflate, mcap_data_stream, mcap_records

MAGIC = b"\x89MCAP0\r\n"
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _MESSAGE_INDEX, _CHUNK_INDEX, _STATISTICS = 2, 3, 4, 5, 6, 7, 8, 11
_RECORD = struct.Struct("<BQ")  # opcode and length
_MESSAGE_HEAD = struct.Struct("<BQH4xq8x")  # then the channel and the time of logging
_CHUNK_HEAD = struct.Struct("<9x16xqII")  # size, checksum, and the length of the codec's name
_END = struct.Struct("<9xQ8xI8s")  # the summary's start and checksum, and the magic


def list_messages(file: File, stream: IO[bytes], max_bytes: int) -> BagContents:
    with suppress(DataError), understanding("MCAP"):
        return _Lister(file, stream, max_bytes).follow_summary()
    return _Lister(file, stream, max_bytes).scan()


def unwrap(record: memoryview, logged: int, is_cut: bool) -> memoryview:
    """The payload of the message that starts these bytes, or as much of it as a record that `is_cut` has."""
    opcode, length, _, time = _MESSAGE_HEAD.unpack_from(record)
    if opcode != _MESSAGE or time != logged or (_RECORD.size + length > len(record) and not is_cut):
        raise DataError("a message is not where the index has it")
    return record[_MESSAGE_HEAD.size : _RECORD.size + length]


def read_sequence(record: memoryview) -> int:
    return int.from_bytes(record[11:15], "little")


def _records(stream: IO[bytes], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each record's opcode, start and stop. The last may stop past the end."""
    while start < end:
        opcode, length = _RECORD.unpack(read_exactly(stream, start, start + _RECORD.size, end))
        if not opcode:
            raise DataError("zeros stand in place of a record")
        yield opcode, start, (start := start + _RECORD.size + length)


def _parse(kind: Any, stream: IO[bytes], start: int, stop: int, end: int) -> Any:
    body = read_exactly(stream, start + _RECORD.size, stop, end)
    try:
        return kind.read(mcap_data_stream.ReadDataStream(io.BytesIO(body)))
    except Exception as error:  # it has only these bytes to go by, and errors of many kinds
        raise DataError(f"the record of a {kind.__name__} is malformed") from error


class _Lister:
    def __init__(self, file: File, stream: IO[bytes], max_bytes: int) -> None:
        self._file, self._stream, self._max_bytes = file, stream, max_bytes
        self._contents, self._schemas = BagContents(), {0: ("", "")}

    def follow_summary(self) -> BagContents:
        """Raise a `DataError` unless the indexes account for every message."""
        size, contents = self._file.size, self._contents
        start, checksum, magic = _END.unpack(read_exactly(self._stream, size - _END.size, size, size))
        if magic != MAGIC or not start:
            raise DataError("it has no summary")
        summary = read_exactly(self._stream, start, size - len(MAGIC), size)
        if checksum and deflate.crc32(summary[:-4]) != checksum:
            raise DataError("its summary is damaged")
        stream, indexes, count = io.BytesIO(summary), [], -1
        for opcode, start, stop in sorted(_records(stream, 0, len(summary))):  # schemas before channels
            if opcode == _CHUNK_INDEX:
                indexes.append(_parse(mcap_records.ChunkIndex, stream, start, stop, len(summary)))
            elif opcode == _STATISTICS:
                count = _parse(mcap_records.Statistics, stream, start, stop, len(summary)).message_count
            elif opcode in (_SCHEMA, _CHANNEL):
                self._note_record(opcode, stream, start, stop, len(summary))
        places = [(one.chunk_start_offset, one.chunk_start_offset + one.chunk_length) for one in indexes]
        spans = [(stop, stop + one.message_index_length) for (_, stop), one in zip(places, indexes, strict=True)]
        if self._file.remote:
            download((self._file, start, stop + _CHUNK_HEAD.size) for start, stop in spans)
        previous = 0
        for (start, stop), span in sorted(zip(places, spans, strict=True)):
            if start < previous:
                raise DataError("its chunks overlap")
            contents.add_indexed(self._locate_chunk(start, stop), self._read_index(*span))
            previous = span[1]
        if len(messages := contents.messages) != count or not np.isin(messages[:, 0], list(contents.channels)).all():
            raise DataError("its indexes leave something out")
        return contents

    def _read_index(self, first: int, end: int) -> list[Any]:
        data, entries = read_exactly(self._stream, first, end, self._file.size), []
        for opcode, start, stop in _records(io.BytesIO(data), 0, len(data)):
            if opcode == _MESSAGE_INDEX:
                channel, length = struct.unpack_from("<9xHI", data, start)
                pairs = np.frombuffer(data[start + 15 : min(start + 15 + length, stop)], "<i8").reshape(-1, 2)
                entries.append(np.column_stack([np.full(len(pairs), channel), pairs]))
        return entries

    def _locate_chunk(self, start: int, stop: int) -> Chunk:
        name, end = start + _CHUNK_HEAD.size, self._file.size
        size, checksum, length = _CHUNK_HEAD.unpack(read_exactly(self._stream, start, name, end))
        rest = read_exactly(self._stream, name, name + min(length, 20) + 8, end)
        first, stored = name + len(rest), int.from_bytes(rest[-8:], "little")
        codec = codec_named(rest[:-8].decode("latin-1"))
        if first + stored > stop or size < 0 or (codec == PLAIN and size != stored):
            raise DataError("a chunk is malformed")
        return Chunk(first, first + stored, codec, size, checksum)

    def scan(self) -> BagContents:
        contents, stream, size, reached = self._contents, self._stream, self._file.size, len(MAGIC)
        try:
            with understanding("MCAP"):
                for opcode, start, stop in _records(stream, reached, size):
                    if opcode == _FOOTER and read_exactly(stream, stop, stop + len(MAGIC), size) == MAGIC:
                        return contents
                    if opcode == _CHUNK:
                        self._scan_chunk(self._locate_chunk(start, stop))
                    else:
                        self._note_record(opcode, stream, start, stop, size)
                    reached = min(stop, size)
            raise DataError("it has no footer")
        except DataError as error:
            contents.lost = describe_cut(reached, error, "mcap recover")
        return contents

    def _note_record(self, opcode: int, stream: IO[bytes], start: int, stop: int, end: int) -> None:
        """`stream` is the file, or the bytes of the latest chunk."""
        if stop > end:
            raise DataError("a record runs past the end")
        if opcode == _MESSAGE:
            _, _, channel, logged = _MESSAGE_HEAD.unpack(read_exactly(stream, start, start + _MESSAGE_HEAD.size, stop))
            if channel not in self._contents.channels:
                raise DataError("a message has no channel")
            add = self._contents.add_loose if stream is self._stream else self._contents.add
            add(channel, logged, start, stop)
        elif opcode == _SCHEMA and (schema := _parse(mcap_records.Schema, stream, start, stop, end)).id:
            self._schemas[schema.id] = schema.name, schema.data.decode("latin-1")
        elif opcode == _CHANNEL:
            channel = _parse(mcap_records.Channel, stream, start, stop, end)
            declared = Channel(channel.topic, channel.message_encoding, *self._schemas[channel.schema_id])
            self._contents.channels[channel.id] = declared

    def _scan_chunk(self, chunk: Chunk) -> None:
        if chunk.codec == PLAIN and chunk.stop > self._file.size:  # its first messages are whole
            chunk = Chunk(chunk.start, self._file.size, PLAIN, self._file.size - chunk.start)
        stream = io.BytesIO(read_chunk(self._stream, chunk, self._max_bytes))
        self._contents.chunks.append(chunk)
        for opcode, start, stop in _records(stream, 0, chunk.size):
            self._note_record(opcode, stream, start, stop, chunk.size)
