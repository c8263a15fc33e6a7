"""Leave out the packets that a wanted frame does not need. About half of x264's are of that kind."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from episodepipes.formats.video.demuxer import Packet
from episodepipes.formats.video.frames import time_of

_DISPOSABLE_UNITS = (1, 6, 9)  # a slice, a message and a delimiter, each marked as unused by other frames
_UNIT_TYPE, _SLICE, _FRESH_SLICE = 0x1F, 1, 5  # a mask, and the types of an ordinary frame's slices and an IDR frame's


class Thinner:
    """Drops H.264 frames that are shown before step `wanted` and that no other frame is built on.

    A decoder can be told to skip them itself, but then a frame that it lost to damage would look like a skipped one.

    A decoder holds frames back until it gets later packets, or hears that there are none. So the packets end at byte
    `stop` if the frame there starts afresh, which spares the decoding of that frame.
    """

    def __init__(self) -> None:
        self.wanted = self._dropped = 0
        self.stop, self.stopped = -1, False

    def newly_dropped(self) -> int:
        dropped, self._dropped = self._dropped, 0
        return dropped

    def thin(self, packets: Iterator[Packet], codec: Any, step: int) -> Iterator[Packet]:
        """`packets` start with the key frame of the group whose first step is `step`."""
        self.wanted = self._dropped = 0  # how decoding starts is judged with every frame there
        self.stopped = False
        header = codec.extradata if codec.name == "h264" else None
        if not header or len(header) < 5 or header[0] != 1:
            return packets
        return self._drop_packets(packets, step, width=(header[4] & 3) + 1)

    def _drop_packets(self, packets: Iterator[Packet], step: int, width: int) -> Iterator[Packet]:
        first = next(packets)
        key = latest = time_of(first)
        for packet in chain([first], packets):
            if packet.pos == self.stop and _starts_afresh(packet, width):
                self.stopped = True
                return
            if key < (time := time_of(packet)) < latest and step < self.wanted and _is_disposable(packet, width):
                self._dropped += 1
            else:
                yield packet
            latest, step = max(latest, time), step + (not packet.is_discard)


def _is_disposable(packet: Packet, width: int) -> bool:
    """A packet is a series of units, each after its length in `width` bytes."""
    if packet.is_discard or packet.dts is None or time_of(packet) > packet.dts + (packet.duration or 0):
        return False  # a later packet might be shown before it, and then its step is not known
    data, place = memoryview(packet), 0
    while place + width < len(data) and data[place + width] in _DISPOSABLE_UNITS:
        place += width + int.from_bytes(data[place : place + width])
    return place == len(data)


def _starts_afresh(packet: Packet, width: int) -> bool:
    """Whether it is an IDR frame, so that no later packet is shown before an earlier one. A file's flags may lie."""
    data, place = memoryview(packet), 0
    while place + width < len(data) and data[place + width] & _UNIT_TYPE not in (_SLICE, _FRESH_SLICE):
        place += width + int.from_bytes(data[place : place + width])
    return place + width < len(data) and data[place + width] & _UNIT_TYPE == _FRESH_SLICE
