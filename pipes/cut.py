"""The episodes of a file that holds many as one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from episodepipes.base.errors import DataError, at_least, lists_of_names
from episodepipes.chain.opening import Divider
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.cutting import cut_up, rows_of
from episodepipes.core.episode import Episode
from episodepipes.core.inference import declare_roles
from episodepipes.core.rows import Rows
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.flat.boundaries import Stretches, read_flags


@dataclass(eq=False)
class cut(Divider):
    """Cut each episode into those that lie end to end in it, each with an id of its own. It reads only what says where.

    Give one of these. Steps after the last end are an episode too.

    - `ends` names flags that are true on last steps; with several, any of them. With `merge_runs`, a flag that stays
      true for some steps ends the episode only at the last of them.
    - `starts` names flags that are true on first steps.
    - `by` names a column that changes between episodes, such as their number. If several episodes take turns row by
      row, each gets its own rows. A value that comes back in any other way is an error, unless `reused` says that it
      then stands for a new episode.
    - `indices` are the steps at which episodes start, `lasts` those with which they end, and `lengths` their lengths:
      numbers, or the key that has them.

    `within` names a column, such as the environment's number, whose values tell apart logs with mixed rows. It may
    also be the number of logs whose rows take turns. Each log is cut on its own by `ends`, `starts`, `by` or `indices`;
    with none of them it is one episode.

    `final` names arrays in meta with one row more for each episode, as observations have with their final ones; they
    become columns. `each` names those with one row for each episode, which becomes its meta.

    >>> import episodepipes as ep
    >>> flat = ep.source([ep.Episode.from_arrays({"x": range(5), "done": [0, 1, 0, 0, 1]}, id="log")])
    >>> [(episode.id, episode["x"][:].tolist()) for episode in flat | ep.cut(ends="done")]
    [('log/0', [0, 1]), ('log/1', [2, 3, 4])]
    """

    _: KW_ONLY
    ends: str | Sequence[str] | None = None
    starts: str | None = None
    by: str | None = None
    indices: str | Sequence[int] | None = None
    lengths: str | Sequence[int] | None = None
    lasts: str | Sequence[int] | None = None
    within: str | int | None = None
    merge_runs: bool = False
    reused: bool = False
    final: Sequence[str] = ()
    each: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        lists_of_names(final=self.final, each=self.each)
        rules = sum(rule is not None for rule in (self.ends, self.starts, self.by, *self._lists))
        if rules > 1 or (not rules and self.within is None):
            raise TypeError("cut needs just one of ends=, starts=, by=, indices=, lasts= and lengths=.")
        if self.merge_runs and self.ends is None:
            raise TypeError("merge_runs has a meaning only with ends=.")
        if self.reused and self.by is None:
            raise TypeError("reused has a meaning only with by=.")
        if self.within is not None and (self.lasts is not None or self.lengths is not None):
            raise TypeError("within goes with ends=, starts=, by= or indices=, or stands alone.")
        if isinstance(self.within, int):
            at_least(1, within=self.within)

    @property
    def _lists(self) -> tuple[str | Sequence[int] | None, ...]:
        return self.indices, self.lasts, self.lengths

    def _table(self, episode: Episode) -> EpisodeTable:
        if self.within is None and any(listed is not None for listed in self._lists):
            bounds = self._listed(episode)
        else:
            rows, bounds = self._find_episodes(episode)
            episode = self._reorder(episode, rows)
        said = [key for key in self._lists if isinstance(key, str) and key not in self.each]
        meta = {key: column for key, column in episode.meta_columns.items() if key not in said}
        schema = declare_roles(declare_roles(episode.schema, "last", self.ends), "first", self.starts)
        return cut_up(replace(episode, meta_columns=meta, schema=schema), bounds, self.each, self.final)

    def _find_episodes(self, episode: Episode) -> tuple[Ints, Ints]:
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
        """For each of these rows: whether the flags say that an episode starts with it."""

        def flags(key: str) -> Array:
            return read_flags(episode[key][: len(episode)], episode.location, key)[rows]

        if self.indices is not None:
            return np.isin(rows, self._listed(episode))
        if self.starts is not None:
            return flags(self.starts)
        firsts = np.zeros(len(episode), bool)
        for flag in map(flags, [self.ends] if isinstance(self.ends, str) else self.ends or ()):
            firsts[1:] |= flag[:-1] & ~flag[1:] if self.merge_runs else flag[:-1]
        return firsts

    def _reorder(self, episode: Episode, rows: Ints) -> Episode:
        if (np.diff(rows) > 0).all():
            return episode
        if self.final:
            raise DataError(f"{episode.location}: the rows of its episodes are mixed, so final= cannot place its rows.")
        return replace(episode, columns={key: Rows(column, rows) for key, column in episode.columns.items()})

    def _listed(self, episode: Episode) -> Ints:
        total, where = len(episode), episode.location
        if self.lengths is not None:
            bounds = np.concatenate([[0], read_counts(episode, self.lengths).cumsum()])
            if bounds[-1] != total:
                raise DataError(f"{where}: the lengths add up to {bounds[-1]} steps, but it has {total}.")
            return bounds
        if self.lasts is not None:
            inner = (read_counts(episode, self.lasts) + 1).tolist()
        else:
            assert self.indices is not None
            inner = read_counts(episode, self.indices).tolist()
        bounds = np.array([0] * (inner[:1] != [0]) + inner + [total] * (inner[-1:] != [total]))
        if (np.diff(bounds) < 0).any():
            raise DataError(f"{where}: the indices must rise, and stay within its {total} steps.")
        return bounds


def _expect_turns(stretches: Stretches, episode: Episode, key: str) -> None:
    if not stretches.take_turns:
        raise DataError(
            f'{episode.location}: values of "{key}" come back after others. If the rows of a value are one episode, '
            f'use cut(within="{key}"). If the numbering starts anew, use cut(by="{key}", reused=True).'
        )


def read_counts(episode: Episode, given: str | Sequence[int]) -> Ints:
    """Whole numbers that are given, or that the episode has under a key."""
    values = rows_of(episode, given)[:] if isinstance(given, str) else np.asarray(given)
    if values.size != len(values) or values.dtype.kind not in "iuf" or not ((values >= 0) & (values % 1 == 0)).all():
        named = f'"{given}"' if isinstance(given, str) else "what is given"
        raise DataError(f"{episode.location}: {named} must be a list of whole numbers, none negative.")
    return values.reshape(-1).astype(np.int64)
