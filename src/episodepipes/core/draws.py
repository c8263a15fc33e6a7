"""Randomness as a pure function of a key and a position. Saved states depend on every bit of it."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from episodepipes.core.arrays import Ints

Bits = NDArray[np.uint64]

_ROUNDS = 8
GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
_GOLDEN, _FIRST, _SECOND = map(np.uint64, (GOLDEN, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_11, _27, _30, _31 = map(np.uint64, (11, 27, 30, 31))


def stage_key(seed: int, stage: str, occurrence: int, epoch: int, pass_: int) -> int:
    """The 64 bits from which one stage makes all its draws in one pass."""
    fields = struct.pack("<4Q", int(seed) % 2**64, occurrence, epoch, pass_) + stage.encode()
    return int.from_bytes(hashlib.blake2b(fields, digest_size=8).digest(), "little")


class Generators:
    """A generator for each position, for as many draws as it turns out to need. Each call spoils the last one's."""

    def __init__(self, key: int) -> None:
        self._bits = np.random.PCG64DXSM(key)
        self._start, self._generator = self._bits.state, np.random.Generator(self._bits)

    def at(self, position: int) -> np.random.Generator:
        self._bits.state = self._start
        self._bits.advance(int(position) * GOLDEN)
        return self._generator


def _mix(bits: Bits) -> Bits:
    """SplitMix64's finaliser, in place."""
    bits ^= bits >> _30
    bits *= _FIRST
    bits ^= bits >> _27
    bits *= _SECOND
    bits ^= bits >> _31
    return bits


def draw(key: int | Bits, positions: Ints) -> Bits:
    """64 random bits for each position, which can serve as keys in their turn."""
    return _mix(_mix((positions.astype(np.uint64) + np.uint64(1)) * _GOLDEN) ^ np.asarray(key, np.uint64))


def below(bits: Bits, limit: int | Ints) -> Ints:
    """Whole numbers in [0, limit)."""
    return (bits % np.asarray(limit).astype(np.uint64)).astype(np.int64)


def fraction(bits: Bits) -> NDArray[np.float64]:
    """Floats in [0, 1)."""
    return (bits >> _11) * 2.0**-53


def permute(positions: Ints, size: int | Ints, key: int | Bits) -> Ints:
    """Where a random permutation of range(size) sends each position, in constant memory.

    Size and key may differ by position. This is a Feistel network on a square just large enough to hold the range,
    applied again to what lands outside it. Squares under 6 by 6 mix poorly, so none is smaller.
    """
    sizes = np.asarray(size).astype(np.uint64)
    sides = np.maximum(np.sqrt(sizes).astype(np.uint64) + np.uint64(1), np.uint64(6))
    keys = draw(key, np.arange(_ROUNDS)[:, None])
    values = _rounds(positions.astype(np.uint64), sides, keys)
    outside = np.flatnonzero(values >= sizes)
    while len(outside):
        own_keys = keys if keys.shape[1] == 1 else keys[:, outside]
        values[outside] = _rounds(values[outside], sides[outside] if sides.ndim else sides, own_keys)
        outside = outside[values[outside] >= (sizes[outside] if sizes.ndim else sizes)]
    return values.astype(np.int64)


def _rounds(values: Bits, side: Bits, keys: Bits) -> Bits:
    """Where there are more values than halves can be, each round's function is worked out once for every half."""
    left, right = np.divmod(values, side)
    tabled = not side.ndim and keys.shape[1] == 1 and side < len(values)
    halves = np.arange(int(side), dtype=np.uint64) if tabled else None
    for key in keys:
        shifts = (_mix((right if halves is None else halves) ^ key) >> _11) % side
        total = left + (shifts if halves is None else shifts.take(right.view(np.int64)))
        left, right = right, np.minimum(total, total - side)  # the remainder, as a negative number wraps
    permuted: Bits = left * side + right
    return permuted


def other_than(places: Ints, bounds: Ints, bits: Bits) -> Ints:
    """For each place another, as likely as its stretch between `bounds` is long; itself if there is no other."""
    begins, sizes = bounds[places], bounds[places + 1] - bounds[places]
    rest = bounds[-1] - sizes
    points = below(bits, np.maximum(rest, 1))
    points += sizes * (points >= begins)
    return np.where(rest > 0, bounds.searchsorted(points, "right") - 1, places)
