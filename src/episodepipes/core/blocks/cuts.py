"""What the library knows of a column that is decoded in blocks."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout

Unit = Literal["block", "prefix", "step"]
Decode = Callable[[int, Ints, Array], Array]
"""From a block's number, some of its rows and an array for them, to those rows: that array, or one like it."""

_SLAB = 4 * 2**20  # bytes of frames that exist at full size at once, while they are resized


class Block(NamedTuple):
    number: int
    first: int
    stop: int


@dataclass(slots=True)
class Blocks:
    """A column's blocks: where they are cut, how to decode one, and the `key` that names the column in caches."""

    key: Hashable
    length: int
    cuts: int | Ints
    """The number of rows in each block, or the row at which each starts."""
    unit: Unit
    decode: Decode
    cheap_below: float = 0
    spans: bool = False
    """Whether `decode` takes the rows of several groups of frames at once, with the number of the first."""
    decoded_size: int | None = None
    """The bytes of a step as its decoder gives it, if it is resized afterwards."""

    def at(self, row: int) -> Block:
        """The block that holds a row."""
        if isinstance(cuts := self.cuts, int):
            return Block(row // cuts, first := row - row % cuts, min(first + cuts, self.length))
        after = bisect_right(cuts, row)  # searchsorted would give up the GIL
        return Block(after - 1, int(cuts[after - 1]), int(cuts[after]) if after < len(cuts) else self.length)

    def split(self, rows: Ints) -> Iterator[tuple[Block, slice]]:
        """Each block that holds any of these ascending rows, and where those lie among them."""
        begin = 0
        while begin < len(rows):
            block = self.at(rows.item(begin))
            end = len(rows) if rows.item(-1) < block.stop else bisect_left(rows, block.stop)
            yield block, slice(begin, end)
            begin = end

    def decode_into(self, block: Block, rows: Ints, out: Array) -> None:
        if (values := self.decode(block.number, rows, out)) is not out:
            out[...] = values

    def resized(self, resize: Callable[[Array], Array], token: Hashable, before: Layout, after: Layout) -> "Blocks":
        """The same blocks with each step resized as it is decoded, so that the cache holds it small."""
        return replace(
            self,
            key=(token, self.key),
            decode=partial(_decode_resized, self.decode, resize, before),
            cheap_below=self.cheap_below * after.nbytes / before.nbytes,
            decoded_size=self.decoded_size or before.nbytes,
        )


def slab_length(layout: Layout) -> int:
    """How many steps are resized at once."""
    return max(_SLAB // max(layout.nbytes, 1), 1)


def _decode_resized(
    decode: Decode, resize: Callable[[Array], Array], layout: Layout, block: int, rows: Ints, out: Array
) -> Array:
    slab = np.empty((min(slab_length(layout), len(rows)), *layout.shape), layout.dtype)
    for first in range(0, len(rows), len(slab)):
        some = rows[first : first + len(slab)]
        out[first : first + len(some)] = resize(decode(block, some, slab[: len(some)]))
    return out
