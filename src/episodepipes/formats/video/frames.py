"""Packets to frames, with none lost unnoticed. Decoders drop what they cannot use, and later frames would shift."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from episodepipes.extending import (
    DataError,
)
from episodepipes.formats.video.demuxer import Packet
from episodepipes.libraries import av

_MOST_REORDERED = 64  # four times what H.264 and HEVC allow


class Start(NamedTuple):
    """How decoding from a key frame began."""

    key: Packet
    first: av.VideoFrame
    dropped: list[int]
    """The times of the frames before `first`, which needed earlier packets or were not yet whole."""
    frames: Iterator[av.VideoFrame]
    """All frames, `first` included."""


def start(codec: Any, packets: Iterator[Packet], *, opening: bool) -> Start:
    """Begin at a key frame. Frames that come after it but are shown before it count only at a video's `opening`."""
    key = next(packets)
    owed: list[int] = []  # the times of the frames that were sent and have not come out
    decoded = _decode_packets(codec, chain([key], packets), owed, opening)
    first = next(decoded, None)
    if first is None:
        raise DataError("no frame of the video decodes")
    dropped = [time for time in owed if time < first.pts]
    owed[:] = [time for time in owed if time >= first.pts]
    # Where times are in the order of decoding, only the fate of the second packet shows that a group is open.
    known = opening or not codec.has_b_frames or (dropped and first.pts == key.pts)
    awaited = 0 if known else min(len(owed), 2)
    frames = _account_for(chain([first], decoded), owed, awaited)
    return Start(key, first, dropped, chain([next(frames)], frames) if awaited else frames)


def time_of(packet: Packet) -> int:
    """When it is shown. AVI has only the order of decoding, and Matroska has no time for what is shown before 0."""
    time: int | None = packet.dts if packet.pts is None else packet.pts
    return -1 if time is None else time


def _decode_packets(codec: Any, packets: Iterator[Packet], owed: list[int], opening: bool) -> Iterator[Any]:
    least, decode = -(2**63) if opening else None, codec.decode
    for packet in packets:
        if (time := packet.pts) is None:
            time = packet.pts = time_of(packet)
        if not packet.is_discard:  # pre-roll, which the decoder needs and does not show
            owed.append(time)
        if least is None:
            least = time
        if time >= least:
            yield from decode(packet)
    yield from decode(None)


def _account_for(frames: Iterator[Any], owed: list[int], sent_before: int) -> Iterator[av.VideoFrame]:
    """The frames, each held until all that are shown before it, or that it may be built on, have come out whole.

    A frame that is late is not yet lost, as some files' times are not in the order shown.
    """
    held, latest = [], -(2**63)
    for frame in frames:
        if frame.is_corrupt or (time := frame.pts) not in owed:
            raise DataError("the video is damaged: a frame does not decode whole")
        place = owed.index(time)
        del owed[place]
        sent_before = place if place >= sent_before else sent_before - 1
        latest = time if time > latest else latest
        held.append(frame)
        if not sent_before and (not owed or latest <= min(owed)):
            yield from held
            held.clear()
        elif len(held) > _MOST_REORDERED:
            break
    if owed:
        raise DataError("the video decodes short: the decoder gives no picture for a frame that the file lists")
