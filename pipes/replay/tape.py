"""Rows that are written once, in chunks that live as long as anything refers to them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.pipes.replay.arena import Arena, Placed

_CHUNK_BYTES = 2 * 2**20
FEWEST_ROWS = 16  # in a chunk


class Stretch(NamedTuple):
    """Consecutive chunks of a tape. It never changes, and keeps them alive."""

    size: int
    """Rows in a chunk."""
    base: int
    """The number of its first chunk."""
    chunks: tuple[Mapping[str, Placed], ...]
    firsts: Mapping[str, Ints]
    """For each key, where each chunk starts in the arena."""

    def part(self, start: int, stop: int) -> "Stretch":
        """As much as holds these rows."""
        low, high = max(start // self.size - self.base, 0), max(-(-stop // self.size) - self.base, 0)
        firsts = {key: firsts[low:high] for key, firsts in self.firsts.items()}
        return Stretch(self.size, self.base + low, self.chunks[low:high], firsts)

    def locate(self, key: str, rows: Ints) -> tuple[Array, Ints] | None:
        """One array that holds all these rows, and their places in it."""
        if not self.chunks or (whole := self.chunks[0][key].rows) is not self.chunks[-1][key].rows:
            return None
        chunks, within = np.divmod(rows, self.size)
        return whole, self.firsts[key][chunks - self.base] + within

    def take(self, key: str, rows: Ints, out: Array) -> Array:
        """Fill `out`, which has the axes of `rows` and then those of a step."""
        if (found := self.locate(key, rows)) is not None:
            return np.take(found[0], found[1], 0, out, "clip")
        chunks, within = np.divmod(rows, self.size)
        for chunk in np.unique(chunks).tolist():
            out[chunks == chunk] = self.chunks[chunk - self.base][key].steps[within[chunks == chunk]]
        return out

    def numbers(self, key: str, rows: Ints) -> Ints:
        return self.take(key, rows, np.empty(rows.shape, np.int64))


class Tape:
    """Rows are numbered from its beginning, whatever has been let go since."""

    def __init__(self, layouts: Mapping[str, Layout], arenas: dict[str, Arena], capacity: int) -> None:
        """All environments share the `arenas`."""
        self.layouts = layouts
        row = sum(layout.nbytes for layout in layouts.values())
        size = min(max(_CHUNK_BYTES // max(row, 1), FEWEST_ROWS), 4096)
        self.stretch = Stretch(size, 0, (), {key: np.empty(0, np.int64) for key in layouts})
        self._arenas = {key: arenas.setdefault(key, Arena(one, size, capacity)) for key, one in layouts.items()}
        self.end = 0

    def make_room(self, rows: int) -> None:
        """All that can fail in writing, so that it fails before anything has changed."""
        size, base, chunks, firsts = self.stretch
        if self.end + rows > (base + len(chunks)) * size:
            chunk = {key: arena.chunk() for key, arena in self._arenas.items()}
            firsts = {key: np.append(firsts[key], chunk[key].first) for key in chunk}
            self.stretch = Stretch(size, base, (*chunks, chunk), firsts)

    def append(self, values: Mapping[str, object]) -> None:
        chunk, within = divmod(self.end, self.stretch.size)
        for key, block in self.stretch.chunks[chunk - self.stretch.base].items():
            block.steps[within] = values[key]
        self.end += 1

    def at(self, key: str, row: int) -> Array:
        chunk, within = divmod(row, self.stretch.size)
        return self.stretch.chunks[chunk - self.stretch.base][key].steps[within, ...]

    def release(self, start: int) -> None:
        """Let go of the chunks that end before this row."""
        size, base, chunks, _ = self.stretch
        if start // size > base:
            self.stretch = self.stretch.part(start, (base + len(chunks)) * size)
