"""A topic whose messages are the packets of a video, one for each frame."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, ByteRanges, Column, DataError, Ints, SavedTable, Session, mark_stale
from episodepipes.formats.bags.h265_headers import H265Headers
from episodepipes.formats.bags.headers import Av1Headers, FrameHeader, H264Headers, HeaderReader, Vp9Headers
from episodepipes.formats.bags.losses import SPOILT, find_stretches
from episodepipes.formats.bags.pictures import content_of
from episodepipes.formats.bags.times import Timeline
from episodepipes.formats.bags.topic import Topic
from episodepipes.formats.common.errors import understanding
from episodepipes.formats.video.columns import GroupsColumn, decode_frames
from episodepipes.formats.video.demuxer import Demuxer, Packet
from episodepipes.formats.video.frames import start
from episodepipes.formats.video.index import Video
from episodepipes.libraries import av

_CODECS = {"264": "h264", "265": "hevc", "hevc": "hevc", "av1": "libdav1d", "vp9": "vp9"}
_READERS = {"h264": H264Headers, "hevc": H265Headers, "libdav1d": Av1Headers, "vp9": Vp9Headers}


class Opening(NamedTuple):
    """How a video starts. The messages before `first` are built on frames that were never recorded."""

    codec: str
    first: int
    parameters: str
    """In hex, the parameter sets that came up to then, which later key frames need not repeat."""
    height: int = 0
    width: int = 0


def find_codec(format: str) -> str | None:
    return next((codec for word, codec in _CODECS.items() if word in format.lower()), None)


def _read_header(reader: HeaderReader, data: Any) -> FrameHeader:
    """A frame whose header is malformed is as good as lost."""
    try:
        return reader.read(data)
    except DataError:
        return FrameHeader(follows=False)


def find_opening(topic: Topic, codec: str) -> Opening:
    """Read up to the first key frame, and decode that."""
    reader = _READERS[codec]()
    for row in range(len(topic.logged)):
        if _read_header(reader, content_of(topic.decode_one(row).fields)).is_key:
            opening = Opening(codec, row, reader.parameters.hex())
            demuxer = MessageDemuxer(topic, opening, np.array([row]), check=True)
            with demuxer.attached():
                packets = demuxer.packets_from(0, None)
                frame = start(demuxer.stream.codec_context, packets, opening=True).first
            return opening._replace(height=frame.height, width=frame.width)
    raise DataError("its video has no key frame")


def tabulate_frames(topic: Topic, timeline: Timeline, opening: Opening) -> SavedTable:
    """Go through the topic from its opening. Gives the "0 times" of the frames as they are shown, and for each of those
    its stretch in "shown"; and for each message, its stretch in "sent" and whether it is one of the "keys".
    """
    rows, reader = np.arange(opening.first, len(topic.logged)), _READERS[opening.codec]()
    stamps, counts = np.zeros((2, len(topic.logged)), np.int64)
    headers: list[FrameHeader] = []
    _read_header(reader, bytes.fromhex(opening.parameters))
    for some in topic.divide(rows):
        packets: dict[int, Any] = {}
        for batch in topic.decode(some):
            stamps[batch.rows], counts[batch.rows] = batch.stamps, batch.counts
            packets |= {row: content_of(batch.fields, place) for place, row in enumerate(batch.rows.tolist())}
        headers += [_read_header(reader, packets.get(row, b"")) for row in some.tolist()]
    times = timeline.choose(topic, rows, stamps[rows])
    sent = find_stretches(
        headers, times, reader.may_skip, lambda: counts[rows] if counts.any() else topic.read_counts(rows)
    )
    order = times.argsort(kind="stable")  # frames come out in order, though packets may not
    keys = np.array([header.is_key for header in headers], np.uint8)
    return {"0 times": times[order], "shown": sent[order], "sent": sent, "keys": keys}


def open_frames(topic: Topic, opening: Opening, table: SavedTable) -> Column:
    """The column of a topic's frames, in which those outside any stretch are stale."""
    return mark_stale(_MessageFrames(topic, opening, table), table["shown"] == SPOILT)


class _MessageFrames(GroupsColumn):
    """Each stretch is decoded as a video of its own. The frames outside any are zeros, and never reach a decoder."""

    def __init__(self, topic: Topic, opening: Opening, table: SavedTable) -> None:
        self._topic, self._opening, self._shown, self._sent = topic, opening, table["shown"], table["sent"]
        self._keys, self._stretches = table["keys"], dict[int, tuple[Video, Ints]]()
        keys, file = np.flatnonzero(self._keys), topic.recording.files[0]
        whole = Video(file, 0, len(self._sent), opening.height, opening.width, 0, 0, keys, keys, keys, 0, rounded=True)
        super().__init__(whole, topic.identity)

    def _find_stretch(self, number: int) -> tuple[Video, Ints]:
        """Its video, and the step of each frame of that."""
        if number not in self._stretches:
            sent = np.flatnonzero(self._sent == number)
            keys = np.flatnonzero(self._keys[sent])
            demux = partial(MessageDemuxer, self._topic, self._opening, self._opening.first + sent)
            video = replace(self.video, length=len(sent), firsts=keys, places=keys, hints=keys, demux=demux)
            self._stretches[number] = video, np.flatnonzero(self._shown == number)
        return self._stretches[number]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        numbers = self._shown[rows]
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        for first, stop in pairwise(bounds):
            if numbers[first] == SPOILT:
                out[first:stop] = 0
            else:
                video, steps = self._find_stretch(int(numbers[first]))
                decode_frames(video, steps.searchsorted(rows[first:stop]), out[first:stop], session)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        key = self.video.firsts[self.video.firsts.searchsorted(rows[0], "right") - 1]
        return self._topic.locate(self._opening.first + np.arange(key, rows[-1] + 1), check=False)


class MessageDemuxer(Demuxer):
    """Some `rows` of a topic. A packet's place and time are both its number among those."""

    def __init__(self, topic: Topic, opening: Opening, rows: Ints, *, check: bool = False) -> None:
        super().__init__(topic.recording.files[0], 0)
        self._topic, self._opening, self._rows, self._check = topic, opening, rows, check

    def _reading(self, session: Session | None) -> AbstractContextManager[None]:
        return nullcontext()

    def packets_from(self, place: int, time: int | None) -> Iterator[Packet]:
        if self.stream is None:
            try:
                self.stream = SimpleNamespace(codec_context=av.CodecContext.create(self._opening.codec, "r"))
            except ValueError as error:
                raise self._no_codec() from error
            self._prepare_codec()
        else:
            self.stream.codec_context.flush_buffers()
        first = self._read_packet(place, bytes.fromhex(self._opening.parameters))
        return chain([first], map(self._read_packet, range(place + 1, len(self._rows))))

    def _read_packet(self, place: int, before: bytes = b"") -> Packet:
        with understanding("a recorder"):
            data = content_of(self._topic.decode_one(int(self._rows[place]), check=self._check).fields)
        if not len(data):
            raise DataError(f"message {self._rows[place]} is empty")
        packet = av.Packet(len(before) + len(data))  # which pads it, as decoders read past the end
        packet.update(before + bytes(data))
        packet.pts = packet.dts = place
        return packet
