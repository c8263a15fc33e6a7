"""Finding the rows of each episode in a log, by flags or by a column that tells episodes apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from episodepipes.extending import Array, DataError, Episode, Ints
from episodepipes.formats.flat.boundaries import Stretches, read_flags


@dataclass(frozen=True)
class CutRule:
    """The arguments of `cut` that say where episodes lie. `listed` are the rows at which they start, if known."""

    ends: Sequence[str]
    starts: str | None
    by: str | None
    within: str | int | None
    merge_runs: bool
    reused: bool
    listed: Ints | None

    def find_episodes(self, episode: Episode) -> tuple[Ints, Ints]:
        """The rows with each episode's together, in the order in which the episodes begin, and the bounds in that."""
        logs = np.zeros(len(episode), np.int64)
        if isinstance(self.within, int):
            logs = np.arange(len(episode)) % self.within
        elif self.within is not None:
            logs = Stretches.of(episode[self.within][: len(episode)]).label_rows()
        rows = np.argsort(logs, kind="stable")
        firsts = np.zeros(len(episode), bool)
        if self.by is None:
            firsts = self._mark_firsts(episode, rows)
        else:
            stretches = Stretches.of(episode[self.by][: len(episode)][rows], logs[rows])
            if stretches.recur and not self.reused:
                _expect_turns(stretches, episode, self.by)
                logs[rows] = stretches.label_rows()
                rows = np.argsort(logs, kind="stable")
            else:
                firsts[stretches.starts] = True
        starts = np.flatnonzero(firsts | (np.diff(logs[rows], prepend=-1) != 0))
        lengths = np.diff(starts, append=len(episode))
        in_order = rows[np.argsort(np.repeat(rows[starts], lengths), kind="stable")]
        return in_order, np.append(0, lengths[np.argsort(rows[starts])].cumsum())

    def _mark_firsts(self, episode: Episode, rows: Ints) -> Array:
        """Mark those of these rows with which the flags say that an episode starts."""

        def flags(key: str) -> Array:
            return read_flags(episode[key][: len(episode)], episode.location, key)[rows]

        if self.listed is not None:
            return np.isin(rows, self.listed)
        if self.starts is not None:
            return flags(self.starts)
        firsts = np.zeros(len(episode), bool)
        for flag in map(flags, self.ends):
            firsts[1:] |= flag[:-1] & ~flag[1:] if self.merge_runs else flag[:-1]
        return firsts


def _expect_turns(stretches: Stretches, episode: Episode, key: str) -> None:
    if not stretches.take_turns:
        raise DataError(
            f'{episode.location}: values of "{key}" come back after others. If the rows of a value are one episode, '
            f'use cut(within="{key}"). If the numbering starts anew, use cut(by="{key}", reused=True).'
        )
