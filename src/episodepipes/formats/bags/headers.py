"""What the header of a video's packet says: whether decoding can start there, and whether a frame before it is missing.

Decoders cannot be asked. They paint over a missing frame, and most mark nothing. Each reader is given a stream's
packets in order, and raises a `DataError` at a header that is malformed.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from episodepipes.extending import DataError

_UNIT = re.compile(rb"\x00\x00\x01(.)", re.DOTALL)
_LONGEST_HEADER = 4096  # bytes, which is room for scaling lists
_SEQUENCE_HEADER, _FRAME_HEADERS = 1, (3, 6)  # types of AV1's units
_PROFILES_WITH_CHROMA = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class FrameHeader(NamedTuple):
    is_key: bool = False
    follows: bool | None = None
    """Whether all that it may be built on has come before it. None if the stream does not say."""
    is_open: bool = False
    """Whether it is a key frame whose next frames may be shown before it, and be built on earlier ones."""
    is_recalled: bool = False
    """Whether it only shows a frame that was sent before. A loss just before it may show only in a later header."""


class Bits:
    """The fields of a header, from its highest bit on."""

    def __init__(self, data: bytes) -> None:
        self._data, self._place = data, 0

    def read(self, count: int = 1) -> int:
        start, self._place = self._place, self._place + count
        if self._place > 8 * len(self._data):
            raise DataError("a frame's header is cut short")
        return int.from_bytes(self._data[start // 8 : (self._place + 7) // 8]) >> (-self._place % 8) & (1 << count) - 1

    def read_golomb(self, most: int = 2**32) -> int:
        zeros = 0
        while zeros <= 32 and not self.read():
            zeros += 1
        if (number := (1 << zeros) - 1 + self.read(zeros)) > most:
            raise DataError("a frame's header is malformed")
        return number

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.read_golomb()


def split_units(data: Any) -> Iterator[tuple[int, int, Bits]]:
    """For each unit of H.264 or H.265: where it starts, its first byte, and the bits after that."""
    for unit in _UNIT.finditer(data):
        head = bytes(data[unit.end() : unit.end() + _LONGEST_HEADER])
        yield unit.start(), unit[1][0], Bits(head.replace(b"\0\0\3", b"\0\0"))


class HeaderReader:
    parameters = b""
    """The latest parameter sets, which a key frame need not repeat."""
    may_skip = False
    """Whether the stream is allowed to count its frames in larger steps."""

    def read(self, data: Any) -> FrameHeader:
        raise NotImplementedError


class Vp9Headers(HeaderReader):
    """VP9 does not number its frames."""

    def read(self, data: Any) -> FrameHeader:
        return FrameHeader(len(data) > 0 and data[0] & (0x06 if data[0] & 0x30 == 0x30 else 0x0C) == 0)


class H264Headers(HeaderReader):
    """`frame_num` rises by one after each frame that others may be built on."""

    def __init__(self) -> None:
        self._sequences: dict[int, tuple[int, int, bool]] = {}
        self._sequence_of: dict[int, int] = {}  # by the id of a picture's parameter set
        self._latest = 0

    def read(self, data: Any) -> FrameHeader:
        described = False
        for start, first, bits in split_units(data):
            if (kind := first & 0x1F) in (1, 5):
                self.parameters = bytes(data[:start]) if described else self.parameters
                return self._read_slice(bits, is_idr=kind == 5, is_used=first > 0x1F, described=described)
            if kind == 7:
                described = True
                self._read_sequence(bits)
            elif kind == 8:
                id = bits.read_golomb(255)
                self._sequence_of[id] = bits.read_golomb(31)
        self.parameters = bytes(data) if described else self.parameters
        return FrameHeader()

    def _read_sequence(self, bits: Bits) -> None:
        profile, id, plane_bits = bits.read(24) >> 16, bits.read_golomb(31), 0
        if profile in _PROFILES_WITH_CHROMA:
            is_444 = bits.read_golomb() == 3
            plane_bits = 2 if is_444 and bits.read() else 0
            bits.skip_golombs(2)  # the depths
            for matrix in range(12 if is_444 else 8) if bits.read(2) & 1 else ():
                scale, left = 8, (16 if matrix < 6 else 64) if bits.read() else 0
                while scale and left:
                    code = bits.read_golomb()
                    scale, left = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256, left - 1
        number_bits = bits.read_golomb(12) + 4
        if (order_type := bits.read_golomb(2)) == 0:
            bits.read_golomb()
        elif order_type == 1:
            bits.read()
            bits.skip_golombs(2)
            bits.skip_golombs(bits.read_golomb(255))
        bits.read_golomb()  # the number of references
        self.may_skip = bool(bits.read())
        bits.skip_golombs(2)  # the size
        self._sequences[id] = plane_bits, number_bits, not bits.read()

    def _read_slice(self, bits: Bits, *, is_idr: bool, is_used: bool, described: bool) -> FrameHeader:
        bits.read_golomb()
        is_intra = bits.read_golomb(9) % 5 == 2
        if (sequence := self._sequences.get(self._sequence_of.get(bits.read_golomb(), -1))) is None:
            return FrameHeader()
        plane_bits, number_bits, has_fields = sequence
        bits.read(plane_bits)
        number = bits.read(number_bits)
        step = (number - self._latest) % 2**number_bits
        follows = is_idr or step == 1 or (step == 0 and has_fields and bool(bits.read()))  # two fields share a number
        self._latest = number if is_used else number - 1
        return FrameHeader(is_idr or (is_intra and described), follows, not is_idr)


class Av1Headers(HeaderReader):
    """`order_hint` rises by one with each frame that is shown. A packet may also hold frames that are shown later."""

    may_skip = True

    def __init__(self) -> None:
        self._hint_bits = self._id_bits = self._screen = self._latest = 0
        self._is_understood = self._chooses_vectors = False
        self._hidden: set[int] = set()

    def read(self, data: Any) -> FrameHeader:
        described, expected = False, (self._latest + 1) % 2**self._hint_bits
        for kind, bits in _split_av1_units(data):
            if kind == _SEQUENCE_HEADER:
                described = True
                self._read_sequence(bits)
            elif kind in _FRAME_HEADERS and not self._is_understood:
                return FrameHeader(described)
            elif kind in _FRAME_HEADERS:
                is_key, is_shown, hint = (False, True, None) if bits.read() else self._read_frame(bits)
                if is_shown:
                    is_next = expected in self._hidden if hint is None else hint == expected
                    follows = not self._hidden if is_key else is_next
                    self._latest = expected if hint is None else hint
                    self._hidden = set() if is_key else self._hidden - {self._latest}
                    return FrameHeader(
                        is_key and described, follows if self._hint_bits else None, is_recalled=hint is None
                    )
                self._hidden.add(hint or 0)
        return FrameHeader()

    def _read_sequence(self, bits: Bits) -> None:
        """Still pictures and streams with a decoder model are not understood, as their frames' headers differ."""
        self._is_understood = False
        if bits.read(5) & 1:
            return
        if bits.read():  # timing
            if bits.read(65) & 1:
                bits.read_golomb()
            if bits.read():
                return
        has_delays = bits.read()
        for _ in range(bits.read(5) + 1):  # operating points
            if bits.read(17) & 0x1F > 7:
                bits.read()
            if has_delays and bits.read():
                bits.read(4)
        bits.read(bits.read(4) + bits.read(4) + 2)  # the size
        self._id_bits = bits.read(4) + bits.read(3) + 3 if bits.read() else 0
        has_hints = bits.read(8) & 1
        bits.read(2 * has_hints)
        screen = 2 if bits.read() else bits.read()  # 2 leaves it to each frame
        self._chooses_vectors = bool(screen and bits.read())
        if screen and not self._chooses_vectors:
            bits.read()
        self._hint_bits, self._screen = bits.read(3) + 1 if has_hints else 0, screen
        self._is_understood = True

    def _read_frame(self, bits: Bits) -> tuple[bool, bool, int]:
        """Whether it is a key frame, whether it is shown at once, and its order hint."""
        kind, is_shown = bits.read(2), bool(bits.read())
        is_key, is_switch = kind == 0 and is_shown, kind == 3
        bits.read(sum([not is_shown, not (is_key or is_switch), True]))  # flags that not every frame has
        if (bits.read() if self._screen == 2 else self._screen) and self._chooses_vectors:
            bits.read()
        bits.read(self._id_bits + (0 if is_switch else 1))
        return is_key, is_shown, bits.read(self._hint_bits)


def _split_av1_units(data: Any) -> Iterator[tuple[int, Bits]]:
    start = 0
    while start < len(data):
        bits = Bits(bytes(data[start : start + _LONGEST_HEADER]))
        first, size = bits.read(8), len(data)
        if first & 4:  # an extension
            start += 1
            bits.read(8)
        if first & 2:  # a size, seven bits at a time
            size = 0
            for shift in range(0, 56, 7):
                size, start = size | ((byte := bits.read(8)) & 0x7F) << shift, start + 1
                if byte < 0x80:
                    break
        yield first >> 3 & 0xF, bits
        start += 1 + size
