"""A topic whose messages are the packets of a video, one for each frame."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import DataError, Ints, Session
from episodepipes.formats.bags.pictures import content_of
from episodepipes.formats.bags.topic import Topic
from episodepipes.formats.common.errors import understanding
from episodepipes.formats.video.demuxer import Demuxer, Packet
from episodepipes.formats.video.frames import start
from episodepipes.libraries import av

_CODECS = {"264": "h264", "265": "hevc", "hevc": "hevc", "av1": "libdav1d", "vp9": "vp9"}
_UNIT = re.compile(rb"\x00\x00\x01(.)", re.DOTALL)
_SEQUENCE_HEADER, _DELIMITER = 1, 2  # types of AV1's units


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


def inspect_packet(codec: str, data: Any) -> tuple[bool, bytes]:
    """Whether a packet is a key frame, which messages do not say, and what it has before its first slice."""
    if codec == "vp9":
        return len(data) > 0 and data[0] & (0x06 if data[0] & 0x30 == 0x30 else 0x0C) == 0, b""
    if codec == "libdav1d":
        skipped = 2 if len(data) > 2 and data[0] >> 3 == _DELIMITER else 0
        return len(data) > 0 and data[skipped] >> 3 == _SEQUENCE_HEADER, b""
    described = False
    for unit in _UNIT.finditer(data):
        kind = unit[1][0] & 0x1F if codec == "h264" else unit[1][0] >> 1 & 0x3F
        if codec == "h264" and kind in (1, 5):
            return kind == 5 or described, bytes(data[: unit.start()]) if described else b""
        if codec == "hevc" and kind < 32:
            return 16 <= kind <= 21, bytes(data[: unit.start()]) if described else b""
        described |= kind == (7 if codec == "h264" else 33)
    return False, bytes(data) if described else b""


def find_opening(topic: Topic, codec: str) -> Opening:
    """Read up to the first key frame, and decode that."""
    parameters = b""
    for row in range(len(topic.logged)):
        is_key, own = inspect_packet(codec, content_of(topic.decode_one(row).fields))
        parameters = own or parameters
        if is_key:
            demuxer = MessageDemuxer(topic, opening := Opening(codec, row, parameters.hex()), check=True)
            with demuxer.attached():
                packets = demuxer.packets_from(0, None)
                frame = start(demuxer.stream.codec_context, packets, opening=True).first
            return opening._replace(height=frame.height, width=frame.width)
    raise DataError("its video has no key frame")


def find_key_frames(topic: Topic, opening: Opening) -> tuple[Ints, Ints]:
    """Go through the topic for its stamps, and for the frames that are keys, counted from the first."""
    stamps, keys = np.zeros(len(topic.logged), np.int64), []
    for batch in topic.decode(np.arange(opening.first, len(stamps))):
        stamps[batch.rows] = batch.stamps
        for place, row in enumerate(batch.rows.tolist()):
            if inspect_packet(opening.codec, content_of(batch.fields, place))[0]:
                keys.append(row - opening.first)
    return stamps[opening.first :], np.array(sorted(keys), np.int64)


class MessageDemuxer(Demuxer):
    """A packet's place and time are both its frame's number."""

    def __init__(self, topic: Topic, opening: Opening, *, check: bool = False) -> None:
        super().__init__(topic.recording.files[0], 0)
        self._topic, self._opening, self._check = topic, opening, check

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
        return chain([first], map(self._read_packet, range(place + 1, len(self._topic.logged) - self._opening.first)))

    def _read_packet(self, place: int, before: bytes = b"") -> Packet:
        with understanding("a recorder"):
            data = content_of(self._topic.decode_one(self._opening.first + place, check=self._check).fields)
        if not len(data):
            raise DataError(f"frame {place} is empty")
        packet = av.Packet(len(before) + len(data))  # which pads it, as decoders read past the end
        packet.update(before + bytes(data))
        packet.pts = packet.dts = place
        return packet
