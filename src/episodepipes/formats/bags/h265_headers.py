"""The headers of H.265, in which each frame lists the frames that it needs by their order counts."""

from typing import Any, NamedTuple

from episodepipes.extending import DataError
from episodepipes.formats.bags.headers import Bits, FrameHeader, HeaderReader, split_units

_KEYS, _IDRS, _CLEAN_ACCESS, _SEQUENCE, _PICTURE = range(16, 22), (19, 20), 21, 33, 34  # types of units
_MOST_REFERENCES = 16

References = dict[int, bool]
"""The frames that are to be kept, by their distance from the current one, and whether that is built on each."""


class _SequenceParameters(NamedTuple):
    plane_bits: int
    order_bits: int
    sets: list[References]


class H265Headers(HeaderReader):
    def __init__(self) -> None:
        self._sequences: dict[int, _SequenceParameters] = {}
        self._pictures: dict[int, tuple[int, int, int]] = {}
        self._kept: set[int] = set()

    def read(self, data: Any) -> FrameHeader:
        described = False
        for start, first, bits in split_units(data):
            kind, layer = first >> 1 & 0x3F, (first & 1) << 5 | bits.read(8) >> 3
            if layer:
                continue
            if kind < 32:
                self.parameters = bytes(data[:start]) if described else self.parameters
                return self._read_slice(bits, kind)
            if kind == _SEQUENCE:
                described = True
                self._read_sequence(bits)
            elif kind == _PICTURE:
                id = bits.read_golomb(63)
                self._pictures[id] = bits.read_golomb(15), bits.read(2) & 1, bits.read(3)
        self.parameters = bytes(data) if described else self.parameters
        return FrameHeader()

    def _read_sequence(self, bits: Bits) -> None:
        sublayers = bits.read(8) >> 1 & 7
        bits.read(96)  # the profile and the level, which each sublayer may have too
        sizes = [88 * bits.read() + 8 * bits.read() for _ in range(sublayers)]
        bits.read(sum(sizes) + (16 - 2 * sublayers if sublayers else 0))
        id = bits.read_golomb(15)
        plane_bits = 2 if bits.read_golomb() == 3 and bits.read() else 0
        bits.skip_golombs(2)  # the size
        bits.skip_golombs(6 if bits.read() else 2)  # the cropping and the depths
        order_bits = bits.read_golomb(12) + 4
        bits.skip_golombs(3 * (sublayers + 1 if bits.read() else 1) + 6)  # buffering, and the sizes of blocks
        if bits.read() and bits.read():  # scaling lists
            for count in [16] * 6 + [64] * 6 + [65] * 8:
                bits.skip_golombs(count if bits.read() else 1)
        if bits.read(3) & 1:  # raw samples
            bits.read(8)
            bits.skip_golombs(2)
            bits.read()
        sets: list[References] = []
        for _ in range(bits.read_golomb(64)):
            sets.append(_read_references(bits, sets, in_slice=False))
        self._sequences[id] = _SequenceParameters(plane_bits, order_bits, sets)

    def _read_slice(self, bits: Bits, kind: int) -> FrameHeader:
        if not bits.read():
            raise DataError("a frame lacks its first slice")
        if kind in _KEYS:
            bits.read()
        id, output_bits, extra_bits = self._pictures.get(bits.read_golomb(), (-1, 0, 0))
        if (sequence := self._sequences.get(id)) is None:
            return FrameHeader()
        if kind in _IDRS:
            self._kept = {0}
            return FrameHeader(is_key=True, follows=True)
        bits.read(extra_bits)
        bits.read_golomb()
        bits.read(output_bits + sequence.plane_bits)
        order, sets = bits.read(sequence.order_bits), sequence.sets
        if not bits.read():
            references = _read_references(bits, sets, in_slice=True)
        elif (chosen := bits.read((len(sets) - 1).bit_length())) < len(sets):
            references = sets[chosen]
        else:
            raise DataError("a frame's header is malformed")
        listed = {(order + distance) % 2**sequence.order_bits: used for distance, used in references.items()}
        needed = {other for other, used in listed.items() if used or kind == _CLEAN_ACCESS}
        follows = needed <= self._kept and order not in self._kept  # a count comes again after a lost key frame
        self._kept = self._kept & listed.keys() | {order}
        return FrameHeader(kind in _KEYS, follows, is_open=True)


def _read_references(bits: Bits, sets: list[References], *, in_slice: bool) -> References:
    """A set is spelt out, or is one of the earlier `sets`, shifted. Its order is past, then future, nearest first."""
    found = {}
    if sets and bits.read():
        base = sets[-1 - (bits.read_golomb(len(sets) - 1) if in_slice else 0)]
        shift = (-1 if bits.read() else 1) * (bits.read_golomb() + 1)
        for distance in [*base, 0]:
            if ((used := bool(bits.read())) or bits.read()) and distance + shift:
                found[distance + shift] = used
        return dict(sorted(found.items(), key=lambda pair: (pair[0] > 0, abs(pair[0]))))
    for sign, count in (-1, bits.read_golomb(_MOST_REFERENCES)), (1, bits.read_golomb(_MOST_REFERENCES)):
        distance = 0
        for _ in range(count):
            distance += sign * (bits.read_golomb() + 1)
            found[distance] = bool(bits.read())
    return found
