"""The episodes of a file that holds many as one."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, DataWarning, lists_of_names
from episodepipes.base.session import Session
from episodepipes.chain.stage import Stage
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.cutting import Pieces, cut_up, rows_of
from episodepipes.core.episode import Episode, Several, expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.pipes.n_step import as_flags
from episodepipes.pipes.opening import Opener
from episodepipes.pipes.read import OneByOne
from episodepipes.reading.encoded import ByteRanges, EncodedColumn


class _Divider(Opener[Episode]):
    @abstractmethod
    def _table(self, episode: Episode) -> EpisodeTable: ...

    def _parts_(self) -> tuple[Stage[Any, Any], ...]:
        return *super()._parts_(), OneByOne(self._name_)

    def _episode(self, item: Episode) -> Several:
        episode = expect_episode(item, self)
        file, place = divmod(episode.number, 2**32)  # one that is itself of many must make room for the pieces' numbers
        return Several(self._table(episode), 2**30 + (file * 2**20 + place) % 2**30 if file > 0 else episode.number)


@dataclass(eq=False)
class cut(_Divider):
    """Cut each episode into those that lie end to end in it, each with an id of its own. It reads only what says where.

    Give one of these. Steps after the last end are an episode too.

    - `ends` names flags that are true on last steps; with several, any of them. With `merge_runs`, a flag that stays
      true for some steps ends the episode only at the last of them.
    - `starts` names flags that are true on first steps.
    - `by` names a column that changes between episodes, such as their number.
    - `indices` are the steps at which episodes start, and `lengths` their lengths: numbers, or the key that has them.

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
    merge_runs: bool = False
    final: Sequence[str] = ()
    each: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        lists_of_names(final=self.final, each=self.each)
        if sum(rule is not None for rule in (self.ends, self.starts, self.by, self.indices, self.lengths)) != 1:
            raise TypeError("cut needs just one of ends=, starts=, by=, indices= and lengths=.")
        if self.merge_runs and self.ends is None:
            raise TypeError("merge_runs has a meaning only with ends=.")

    def _table(self, episode: Episode) -> EpisodeTable:
        if self.indices is not None or self.lengths is not None:
            bounds = self._listed(episode)
        else:
            bounds = np.unique(np.concatenate([[0, len(episode)], np.flatnonzero(self._lasts(episode)) + 1]))
        said = [key for key in (self.indices, self.lengths) if isinstance(key, str) and key not in self.each]
        meta = {key: column for key, column in episode.meta_columns.items() if key not in said}
        return cut_up(replace(episode, meta_columns=meta), bounds, self.each, self.final)

    def _lasts(self, episode: Episode) -> Array:
        """For each step but perhaps the last: whether an episode ends with it."""

        def flags(key: str) -> Array:
            return as_flags(episode[key][: len(episode)], episode.location, key)

        if self.starts is not None:
            return flags(self.starts)[1:]
        if self.by is not None:
            return _changes(episode, self.by)
        lasts = np.zeros(len(episode), bool)
        for flag in map(flags, [self.ends] if isinstance(self.ends, str) else self.ends or ()):
            lasts |= flag & ~np.append(flag[1:], False) if self.merge_runs else flag
        return lasts

    def _listed(self, episode: Episode) -> Ints:
        total, where = len(episode), episode.location
        if self.lengths is not None:
            bounds = np.concatenate([[0], _counts(episode, self.lengths).cumsum()])
            if bounds[-1] != total:
                raise DataError(f"{where}: the lengths add up to {bounds[-1]} steps, but it has {total}.")
            return bounds
        assert self.indices is not None
        inner = _counts(episode, self.indices).tolist()
        bounds = np.array([0] * (inner[:1] != [0]) + inner + [total] * (inner[-1:] != [total]))
        if (np.diff(bounds) < 0).any():
            raise DataError(f"{where}: the indices must rise, and stay within its {total} steps.")
        return bounds


def _counts(episode: Episode, given: str | Sequence[int]) -> Ints:
    values = rows_of(episode, given)[:] if isinstance(given, str) else np.asarray(given)
    if values.size != len(values) or values.dtype.kind not in "iuf" or not ((values >= 0) & (values % 1 == 0)).all():
        named = f'"{given}"' if isinstance(given, str) else "what is given"
        raise DataError(f"{episode.location}: {named} must be a list of whole numbers, none negative.")
    return values.reshape(-1).astype(np.int64)


def _changes(episode: Episode, key: str) -> Array:
    values = episode[key][: len(episode)]
    changes: Array = (values[1:] != values[:-1]).any(tuple(range(1, values.ndim)))
    labels = list(map(repr, values[np.flatnonzero(np.append(changes, len(values) > 0))].tolist()))
    if len(set(labels)) < len(labels):
        warnings.warn(
            f'{episode.location}: "{key}" has {len(set(labels))} values in {len(labels)} stretches, and each stretch '
            "is taken for an episode. If the rows of several episodes alternate, sort them first.",
            DataWarning,
            stacklevel=1,
        )
    return changes


@dataclass(eq=False)
class unstack(_Divider):
    """Make an episode of each row of arrays that are `[episodes, T, ...]`. One with T + 1 has final rows.

    `lengths` names the key with each one's length, or with a mask of its real steps; without it, all have T steps.
    Arrays with no second axis become meta, and so do those whose second axis is not T or T + 1.

    >>> import episodepipes as ep
    >>> padded = ep.source([ep.Episode.from_arrays({"x": [[1, 2, 0], [3, 4, 5]], "n": [2, 3]})])
    >>> [episode["x"][:].tolist() for episode in padded | ep.unstack("n")]
    [[1, 2], [3, 4, 5]]
    """

    lengths: str | None = None

    def _table(self, episode: Episode) -> EpisodeTable:
        widths = {key: column.step_shape[0] for key, column in episode.columns.items() if column.step_shape}
        if not widths:
            raise DataError(f"{episode.location}: none of its arrays has a second axis, for time.")
        width = usual_width(list(widths.values()))
        lengths = np.full(len(episode), width) if self.lengths is None else self._lengths(episode, self.lengths)
        if lengths.max(initial=0) > width:
            raise DataError(f"{episode.location}: an episode of {lengths.max()} steps does not fit in rows of {width}.")
        columns = {
            key: (Unstacked(episode[key]), np.arange(len(episode)) * own, own - width)
            for key, own in widths.items()
            if own - width in (0, 1)
        }
        return Pieces(episode, lengths, columns, {key: episode[key] for key in episode if key not in columns}).table()

    def _lengths(self, episode: Episode, key: str) -> Ints:
        if episode[key].dtype != bool:
            return _counts(episode, key)
        mask = episode[key][:].reshape(len(episode), -1)
        if (mask[:, 1:] > mask[:, :-1]).any():
            raise DataError(f'{episode.location}: "{key}" has a real step after padding.')
        lengths: Ints = mask.sum(1)
        return lengths


def usual_width(widths: list[int]) -> int:
    """The T for which most are T or T + 1."""
    return max(sorted(set(widths), reverse=True), key=lambda width: widths.count(width) + widths.count(width + 1))


class Unstacked(EncodedColumn):
    """The rows of `[N, T, ...]`, end to end."""

    cheap_below = np.inf  # the inner column tells of its own decoding

    def __init__(self, column: Column) -> None:
        width = column.step_shape[0]
        super().__init__(len(column) * width, identity=column, blocks=max(width, 1))
        self._column, self._stable_ = column, column._stable_

    def layout(self) -> Layout:
        return Layout(self._column.step_shape[1:], self._column.dtype)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._column, block, block + 1)]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        self._column._fill_(np.array([block]), out[None])
