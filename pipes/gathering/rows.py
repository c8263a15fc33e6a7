"""Which steps a batch's cells stand for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode, Segment


class Rows:
    """The segments of one batch. Those shorter than the longest are padded at the end."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.timed = segments[0].length is not None
        if any((segment.length is not None) != self.timed for segment in segments):
            raise ValueError("A batch cannot mix single steps (length=None) with windows.")
        self.width = max(segment.length or 0 for segment in segments) if self.timed else 1

        numbers: dict[Episode, int] = {}
        self.owners = [0 if s.masked else numbers.setdefault(s.episode, len(numbers)) for s in segments]
        """Each row's place in `episodes`."""
        self.episodes = list(numbers) or [segments[0].episode]

        runs = []
        for row, segment in enumerate(segments):
            start, length = segment.start, 1 if segment.length is None else segment.length
            first, stop = max(start, 0), min(start + length, segment.episode.length)
            if first < stop and not segment.masked:
                runs.append((self.owners[row], first, stop, row, start))
        self.runs = sorted(runs)
        """(owner, first real step, stop, row, start) of each row with real steps, by episode and time."""
        self.full = sum(stop - first for _, first, stop, _, _ in runs) == len(segments) * self.width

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
        return np.array([(-1, -1) if s.masked else (s.episode.number, s.start) for s in self.segments], np.int64)
