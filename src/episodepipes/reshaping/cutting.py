"""Finding the rows of each episode in a log, by flags or by a column that tells episodes apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import as_names
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.cutting import bounds_from_lengths, bounds_from_starts, cut_up, read_counts
from episodepipes.core.episode import Episode
from episodepipes.core.inference import declare_roles
from episodepipes.core.renaming import find_keys
from episodepipes.core.rows import Rows
from episodepipes.core.streams import find_dropouts
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.flat.boundaries import Stretches, read_flags


@dataclass(frozen=True)
class CutRule:
    """The arguments of `cut`."""

    ends: str | Sequence[str] | None
    starts: str | None
    by: str | None
    indices: str | Sequence[int] | None
    lengths: str | Sequence[int] | None
    lasts: str | Sequence[int] | None
    within: str | int | None
    merge_runs: bool
    reused: bool
    final: Sequence[str]
    each: Sequence[str]

    def divide(self, episode: Episode) -> EpisodeTable:
        if (bounds := self._read_bounds(episode)) is None or self.within is not None:
            rows, bounds = self._find_episodes(episode, bounds)
            episode = self._reorder(episode, rows)
        lists = self.indices, self.lasts, self.lengths
        said = [key for key in lists if isinstance(key, str) and key not in self.each]
        meta = {key: column for key, column in episode.meta_columns.items() if key not in said}
        schema = declare_roles(declare_roles(episode.schema, "last", self.ends), "first", self.starts)
        return cut_up(replace(episode, meta_columns=meta, schema=schema), bounds, self.each, self.final)

    def _reorder(self, episode: Episode, rows: Ints) -> Episode:
        if (np.diff(rows) > 0).all():
            return episode
        if self.final:
            raise DataError(f"{episode.location}: the rows of its episodes are mixed, so final= cannot place its rows.")
        return replace(episode, columns={key: Rows(column, rows) for key, column in episode.columns.items()})

    def _read_bounds(self, episode: Episode) -> Ints | None:
        """The bounds that are listed, if any are."""
        if self.lengths is not None:
            return bounds_from_lengths(episode, self.lengths)
        if self.lasts is not None:
            return bounds_from_starts(episode, read_counts(episode, self.lasts) + 1)
        return None if self.indices is None else bounds_from_starts(episode, read_counts(episode, self.indices))

    def _find_episodes(self, episode: Episode, listed: Ints | None) -> tuple[Ints, Ints]:
        """The rows with each episode's together, in the order in which the episodes begin, and the bounds in that."""
        logs = np.zeros(len(episode), np.int64)
        if isinstance(self.within, int):
            logs = np.arange(len(episode)) % self.within
        elif self.within is not None:
            logs = Stretches.of(episode[self.within][: len(episode)]).label_rows()
        rows = np.argsort(logs, kind="stable")
        firsts = np.zeros(len(episode), bool)
        if self.by is None:
            firsts = self._mark_firsts(episode, rows) if listed is None else np.isin(rows, listed)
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

        if self.starts is not None:
            return flags(self.starts)
        firsts = np.zeros(len(episode), bool)
        for flag in map(flags, as_names(self.ends)):
            firsts[1:] |= flag[:-1] & ~flag[1:] if self.merge_runs else flag[:-1]
        return firsts


def keep_fresh(episode: Episode, names: Sequence[str]) -> EpisodeTable:
    """The stretches of an episode in which no key of these names is stale, and the steps go on without a dropout."""
    keys = [key for name in names for key in find_keys(episode, name) if key in episode]
    marks = {key: episode.fresh(key)[: len(episode)] for key in keys}
    fresh = np.all([np.ones(len(episode), bool), *marks.values()], 0)
    if len(fresh) and not fresh.any():
        key = min(keys, key=lambda key: int(marks[key].sum()))
        raise DataError(
            f'{episode.location}: "{key}" is fresh at no step at which all others are; select() those first. '
            f'If it is sent only once, or when it changes, add ep.declare("{key}", on_change=True).'
        )
    starts = np.union1d(np.flatnonzero(np.diff(fresh, prepend=~fresh[:1])), find_dropouts(episode, keys))
    return cut_up(episode, np.append(starts, len(episode)), (), ()).take(fresh[starts])


def _expect_turns(stretches: Stretches, episode: Episode, key: str) -> None:
    if not stretches.take_turns:
        raise DataError(
            f'{episode.location}: values of "{key}" come back after others. If the rows of a value are one episode, '
            f'use cut(within="{key}"). If the numbering starts anew, use cut(by="{key}", reused=True).'
        )
