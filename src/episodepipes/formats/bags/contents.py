"""What one file of a recording holds and where, in terms that all three containers share."""

from array import array
from typing import IO, Any, NamedTuple

import numpy as np

from episodepipes.extending import DataError, Ints
from episodepipes.formats.common.errors import check_claim
from episodepipes.libraries import bz2, deflate, lz4_frame, zstandard

CODECS = ("", "zstd", "lz4", "bz2")
PLAIN = 0
ZSTD_START = b"\x28\xb5\x2f\xfd"
_LOOSE_CHUNK = 2**20  # bytes of messages outside any chunk that are read together


class ChunkError(DataError):
    """Damage to the file itself, which is no reason to go on without a topic."""


class Channel(NamedTuple):
    """A topic as one publisher or file declares it. `definition` has a character for each byte."""

    topic: str
    encoding: str
    type: str
    definition: str


class Chunk(NamedTuple):
    """The bytes of a file that decompress to `size`. A checksum of zero is none."""

    start: int
    stop: int
    codec: int
    size: int
    checksum: int = 0


class BagContents:
    """The channels, chunks and messages of a file, as they are found."""

    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}
        self.chunks: list[Chunk] = []
        self.lost = ""
        """What is wrong with the file, if only a part of it could be listed."""
        self._numbers = array("q")

    def add(self, channel: int, logged: int, start: int, stop: int) -> None:
        """Note a message's record in the latest chunk."""
        self._numbers.extend((channel, logged, len(self.chunks) - 1, start, stop))

    def add_loose(self, channel: int, logged: int, start: int, stop: int) -> None:
        """Note a record by its place in the file. Neighbours share a made-up chunk."""
        last = self.chunks[-1] if self.chunks else None
        first = start
        if last and last.codec == PLAIN and not last.checksum and last.stop == start and last.size < _LOOSE_CHUNK:
            first = self.chunks.pop().start
        self.chunks.append(Chunk(first, stop, PLAIN, stop - first))
        self.add(channel, logged, start - first, stop - first)

    def add_indexed(self, chunk: Chunk, entries: list[Ints]) -> None:
        """Note a chunk with its index: rows of channel, time and start. A record ends no later than the next starts."""
        self.chunks.append(chunk)
        found = np.concatenate([np.empty((0, 3), np.int64), *entries])
        channels, logged, starts = found[found[:, 2].argsort()].T
        stops = np.append(starts, chunk.size)[1:]
        if (starts < 0).any() or (stops <= starts).any():
            raise DataError("an index does not fit its chunk")
        places = np.full_like(starts, len(self.chunks) - 1)
        self._numbers.frombytes(np.stack([channels, logged, places, starts, stops], 1).tobytes())

    @property
    def messages(self) -> Ints:
        """For each message, its channel, time of logging, chunk, and start and stop in that."""
        return np.array(self._numbers, np.int64).reshape(-1, 5)


def describe_cut(place: int, error: object, repair: str) -> str:
    return (
        f"it is cut short or damaged after byte {place:,} ({error}), as a recorder that was killed leaves it; "
        f"`{repair}` repairs that"
    )


def codec_named(name: str) -> int:
    if name not in CODECS:
        raise DataError(f'it is compressed with "{name[:20]}", which is unknown')
    return CODECS.index(name)


def read_exactly(stream: IO[bytes], start: int, stop: int, end: int) -> bytes:
    """Read some bytes that must lie before `end`."""
    if not 0 <= start <= stop <= end:
        raise DataError("a record runs past the end")
    stream.seek(start)
    if len(data := stream.read(stop - start)) < stop - start:
        raise DataError("a record runs past the end")
    return data


def read_chunk(stream: IO[bytes], chunk: Chunk, max_bytes: int) -> bytes:
    """Read and decompress a whole chunk."""
    check_claim(max(chunk.size, chunk.stop - chunk.start), max_bytes)
    data = read_exactly(stream, chunk.start, chunk.stop, chunk.stop)
    if chunk.codec != PLAIN:
        data = _decompress(data, CODECS[chunk.codec], chunk.size + 1)
    if len(data) != chunk.size or (chunk.checksum and deflate.crc32(data) != chunk.checksum):
        raise ChunkError(f"the chunk at byte {chunk.start:,} is damaged: its size or checksum is wrong")
    return data


def inflate_message(data: Any, max_bytes: int) -> bytes:
    """Decompress a message that rosbag2 has compressed on its own. Its frame says how large it is."""
    try:
        check_claim(size := zstandard.frame_content_size(data), max_bytes)
    except zstandard.ZstdError as error:
        raise DataError(f"a message does not decompress ({error})") from error
    return _decompress(data, "zstd", max_bytes if size < 0 else size)


def _decompress(data: Any, codec: str, most: int) -> bytes:
    """No more than `most` bytes come out, whatever the frame's own header claims."""
    try:
        if codec == "zstd":
            with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
                return reader.read(most)
        decompressor = lz4_frame.LZ4FrameDecompressor() if codec == "lz4" else bz2.BZ2Decompressor()
        return bytes(decompressor.decompress(data, most))
    except (zstandard.ZstdError, RuntimeError, OSError, EOFError) as error:
        raise ChunkError(f"it is damaged: {codec} cannot decompress it ({error})") from error
