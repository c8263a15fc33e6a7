"""Which steps a batch's cells stand for."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode, Segment
from episodepipes.pipes.gathering.copies import Copy


class Rows:
    """The segments of one batch. Those shorter than the longest are padded at the end."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        lengths = {segment.length for segment in segments}
        self.timed = None not in lengths
        if not self.timed and len(lengths) > 1:
            raise ValueError("A batch cannot mix single steps (length=None) with windows.")
        self.width = width = max(1 if length is None else length for length in lengths)

        numbers: dict[Episode, int] = {}
        self.owners = [0 if s.masked else numbers.setdefault(s.episode, len(numbers)) for s in segments]
        """Each row's place in `episodes`."""
        self.episodes = list(numbers) or [segments[0].episode]
        self.alive = bool(numbers)
        """Whether any row is not masked."""
        self.full = len(lengths) == 1 and all(
            0 <= s.start <= s.episode.length - width and not s.masked for s in segments
        )
        """Whether no cell is padding."""
        self.shared: dict[Hashable, Any] = {}
        """What one key has worked out that others can use."""
        self.copies: list[Copy] = []
        """Those that are still to be made, once all keys are gathered."""

    @cached_property
    def numbering(self) -> tuple[Ints, Ints]:
        """The rows of all episodes in one count: where each episode starts, and [B, 1, 1] where each row's does."""
        bounds = np.array([0, *accumulate(episode.length + 1 for episode in self.episodes)])
        return bounds, bounds[self.owners][:, None, None]

    @cached_property
    def runs(self) -> list[tuple[int, int, int, int, int]]:
        """(owner, first real step, stop, row, start) of each row that has real steps, by episode and time."""
        runs = []
        for row, segment in enumerate(self.segments):
            if real := segment._real():
                runs.append((self.owners[row], real.start, real.stop, row, segment.start))
        return sorted(runs)

    @cached_property
    def live(self) -> Array:
        """[B]: the rows that are not masked."""
        return np.array([not segment.masked for segment in self.segments])

    @cached_property
    def steps(self) -> Ints:
        """[B, T]: each cell's step in its episode."""
        return np.array([segment.start for segment in self.segments], np.int64)[:, None] + np.arange(self.width)

    @cached_property
    def real(self) -> Array:
        """[B, T]: the cells that are not padding."""
        real = np.full((len(self.segments), self.width), self.full)
        for _, first, stop, row, start in () if self.full else self.runs:
            real[row, first - start : stop - start] = True
        return real

    def ids(self) -> Ints:
        """[B, 2]: each row's episode number and start, or -1 and -1 if it is masked."""
        ids = np.empty((len(self.segments), 2), np.int64)
        ids[:] = np.array([(episode.number, episode.first_step) for episode in self.episodes])[self.owners]
        ids[:, 1] += self.steps[:, 0]
        if not self.full:
            ids[~self.live] = -1
        return ids

    def sources(self) -> Ints | None:
        """[B]: each row's pipe in a `mix`, or -1 if it is masked. None without a mix."""
        if self.segments[0].source < 0 and self.segments[0].episode.source < 0:
            return None
        return np.where(self.live, [s.episode.source if s.source < 0 else s.source for s in self.segments], -1)
