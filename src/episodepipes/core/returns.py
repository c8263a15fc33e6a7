"""Returns over several steps: which rows are transitions, and the columns that `n_step` adds to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array, Ints, Layout, ranges
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode, keys_under, missing_key
from episodepipes.core.inference import next_keys
from episodepipes.core.rows import base_of
from episodepipes.core.slices import piece
from episodepipes.core.table import EpisodeTable, cut_pieces

TO_THE_END = 2**60
"""The `n` of returns to go."""
_MOST_TERMS = 2**20  # rewards that are gathered at once, as n may be as large as a long episode
_FLOAT, _FLAG = Layout((), np.dtype(np.float32)), Layout((), np.dtype(bool))


class Ends:
    """Where the episodes end that lie in the rows of one set of columns, and how. They may repeat, in any order."""

    def __init__(self, stops: Ints, terminated: Array, growing: Array) -> None:
        self._unsorted = stops, terminated, growing

    @cached_property
    def _sorted(self) -> list[Array]:
        order = self._unsorted[0].argsort()
        return [array[order] for array in self._unsorted]

    def look_ahead(self, rows: Ints) -> "Ahead":
        stops, terminated, growing = self._sorted
        places = stops.searchsorted(rows, "right")
        return Ahead(stops[places] - rows, terminated[places], growing[places] > 0)


class Ahead(NamedTuple):
    """For each of some rows: the steps left in its episode, and whether that is terminated, or still open."""

    left: Ints
    terminated: Array
    growing: Array


class Cut(NamedTuple):
    """The transitions of one episode, among the rows of a stored one."""

    start: int
    length: int
    terminated: bool
    origin: int
    """The step at which it starts, where several lie end to end under one id, and otherwise 0."""
    keeps_next_row: bool


class Discounts(Computed):
    """The discounts of a stored episode, which remember its `cut` for a later `n_step` or `split`."""

    cut: Cut


def find_cut(episode: Episode) -> Cut | None:
    """How an earlier `n_step` cut the episode, if one did."""
    for key in episode:
        if key.endswith("/discount") and isinstance(base := base_of(episode[key])[0], Discounts):
            return base.cut
    return None


@dataclass(frozen=True)
class ReturnRule:
    """The arguments of `n_step`."""

    n: int
    gamma: float
    offset: int
    terminal: str | None
    truncated: str | None
    reward: str
    observation: Sequence[str]
    name: str

    def count_outcomes(self, episode: Episode) -> int:
        """How many rows hold a reward and flags. With an offset, a final row does if every key that is read has one."""
        if not self.offset:
            return len(episode)
        read = [self.reward] if self.terminal is None else [self.reward, self.terminal]
        return min(self._count_observed(episode), *(len(episode[key]) for key in read))

    def _count_observed(self, episode: Episode) -> int:
        lengths = []
        for name in self.observation:
            if not (keys := keys_under(name, episode.columns)):
                raise missing_key(episode, name)
            lengths += [len(episode[key]) for key in keys]
        return min(lengths, default=len(episode))

    def last_row_is_step(self, episode: Episode, terminated: Any, at_end: bool) -> Any:
        """Whether a last row of outcomes starts a transition. `at_end` says that no flag has cut it from later rows."""
        has_next = at_end and self._count_observed(episode) > len(episode)
        return (terminated | has_next | (self.n == TO_THE_END)) & (self.offset == 0)

    def _has_next_keys(self, episode: Episode) -> bool:
        """Whether other keys hold the next values of all that is observed, so that every row's outcome is known."""
        pairs = next_keys(episode.schema, episode.keys())
        keys = [key for name in self.observation for key in keys_under(name, episode.columns)]
        return bool(keys) and self.offset == 0 and all(map(pairs.get, keys))

    def read_flags(self, episode: Episode, key: str | None, rows: Ints) -> Array:
        if key is None:
            return np.zeros(len(rows), bool)
        return as_flags(episode[key][rows], episode.location, key)

    def _cut_at_flags(self, episode: Episode) -> list[Cut]:
        """Find the episodes that lie end to end in a stored one."""
        self._check_keys(episode)
        if (earlier := find_cut(episode)) is not None:
            return [Cut(0, len(episode), earlier.terminated, earlier.origin, keeps_next_row=True)]
        rows = np.arange(self.count_outcomes(episode))
        terminal = self.read_flags(episode, self.terminal, rows)
        ended = terminal[:-1] | self.read_flags(episode, self.truncated, rows[: len(episode)])[: len(rows) - 1]
        bounds = [0, *(np.flatnonzero(ended) + 1).tolist(), len(rows)]
        several = np.count_nonzero(np.diff(bounds) > 1) > 1  # a flag that stays on only cuts off single rows
        cuts, has_next_keys = [], self._has_next_keys(episode)
        for start, stop in pairwise(bounds):
            terminated, at_end = stop > start and bool(terminal[stop - 1]), stop == len(rows)
            complete = has_next_keys or self.last_row_is_step(episode, terminated, at_end)
            length = stop - start if complete else max(stop - start - 1, 0)
            origin = episode.first_step + start if several else 0
            cuts.append(Cut(start, length, terminated, origin, keeps_next_row=at_end or not complete))
        return cuts

    def _check_keys(self, episode: Episode) -> None:
        episode[self.reward]
        if taken := {f"{self.name}/{name}" for name in ("return", "discount", "done")} & episode.keys():
            raise DataError(f"{episode.location}: has {quoted(sorted(taken))} already; pass another name=.")

    def cut_table(self, table: EpisodeTable) -> EpisodeTable:
        """The transitions of stored episodes. Their flags are read now, and all else when it is wanted."""
        found = table.evaluate(self._cut_at_flags)
        cuts, owners = list(chain(*found)), np.arange(len(table)).repeat(list(map(len, found)))
        starts, lengths = np.array([(cut.start, cut.length) for cut in cuts], np.int64).reshape(-1, 2).T
        return cut_pieces(table.take(owners), starts, lengths, partial(self._make_transitions, cuts))

    def _make_transitions(self, cuts: Sequence[Cut], episode: Episode, place: int) -> Episode:
        """One cut of a stored episode, with its returns, which are computed all at once and cached."""
        cut = cuts[place]
        steps = piece(episode, cut.start, cut.length, extra=cut.keeps_next_row)
        ends = Ends(np.array([cut.start + cut.length]), np.array([cut.terminated]), np.zeros(1, bool))
        added = self.make_columns(episode, range(cut.start, cut.start + cut.length), ends, cut=cut)
        return replace(steps, columns={**steps.columns, **added})

    def make_columns(
        self, episode: Episode, rows: range, ends: Ends, *, cut: Cut | None = None, unchecked: Sequence[str] = ()
    ) -> dict[str, Column]:
        """The new columns for these rows. With no `cut` they are a buffer's, and are computed for each read.

        The `unchecked` flags, at which nothing was cut, must be false before the ends.
        """
        self._check_keys(episode)
        rewards, flags = episode[self.reward], {key: episode[key] for key in unchecked}
        token = None if cut is None else (self.n, self.gamma, self.offset, cut.terminated)
        options: dict[str, Any] = {"uses": [rewards], "label": episode.location}
        fresh = Computed([rows], partial(self._mark_fresh, rewards, ends), layout=_FLAG) if rewards._timed_ else None
        returns = Computed(
            [rows],
            partial(self._sum_rewards, episode.location, rewards, flags, ends),
            token=token and ("return", *token),
            layout=partial(_layout_of_returns, rewards),
            whole=cut is not None,
            fresh=fresh,
            **options,
        )
        discounts = Discounts([rows], partial(self._discount, ends), layout=_FLOAT, **options)
        dones = Computed([rows], partial(self._mark_done, ends), layout=_FLAG, **options)
        if cut is not None:
            discounts.cut = cut
        return {f"{self.name}/return": returns, f"{self.name}/discount": discounts, f"{self.name}/done": dones}

    def _sum_rewards(
        self, location: str, rewards: Column, flags: Mapping[str, Column], ends: Ends, steps: Ints
    ) -> Array:
        left, total = ends.look_ahead(steps).left, None
        if self.n == TO_THE_END:
            return self._sum_to_end(location, rewards, flags, steps, left)
        longest, some = min(self.n, int(left.max(initial=1))), max(_MOST_TERMS // max(len(steps), 1), 1)
        for first in range(0, longest, some):
            ahead = np.arange(first, min(first + some, longest))[:, None]
            rows = steps + self.offset + np.minimum(ahead, left - 1)
            if flags:
                _check_no_ends(location, flags, rows[ahead < left - 1])
            terms = _read_rewards(rewards, rows, f'{location}: "{self.reward}"')
            terms[ahead >= left] = 0
            terms *= (self.gamma**ahead).reshape(-1, *[1] * (terms.ndim - 1))
            if total is not None:
                terms[0] += total
            total = terms.sum(0)
        return np.asarray(total, np.float32)

    def _mark_fresh(self, rewards: Column, ends: Ends, steps: Ints) -> Array:
        """A return is fresh if all its rewards are."""
        stale, firsts = np.flatnonzero(~rewards._fresh_(np.arange(len(rewards)))), steps + self.offset
        stops = firsts + np.minimum(ends.look_ahead(steps).left, self.n)
        return np.equal(stale.searchsorted(firsts), stale.searchsorted(stops))

    def _sum_to_end(
        self, location: str, rewards: Column, flags: Mapping[str, Column], steps: Ints, left: Ints
    ) -> Array:
        """Each reward is read once. Every pass doubles how many a sum holds, so a long episode costs few passes."""
        stops, owners = np.unique(steps + left, return_inverse=True)
        np.maximum.at(counts := np.zeros_like(stops), owners, left)
        rows = ranges(stops - counts, counts)
        remaining = stops.repeat(counts) - rows
        _check_no_ends(location, flags, rows[remaining > 1] + self.offset)
        sums = _read_rewards(rewards, rows[None] + self.offset, f'{location}: "{self.reward}"')[0].copy()
        held = 1
        while len(longer := np.flatnonzero(remaining > held)):
            sums[longer] += self.gamma**held * sums[longer + held]
            held *= 2
        return np.asarray(sums[counts.cumsum()[owners] - left], np.float32)

    def _discount(self, ends: Ends, steps: Ints) -> Array:
        ahead = ends.look_ahead(steps)
        return np.where(ahead.terminated & (ahead.left <= self.n), 0, self.gamma ** np.minimum(ahead.left, self.n))

    def _mark_done(self, ends: Ends, steps: Ints) -> Array:
        ahead = ends.look_ahead(steps)
        return (ahead.left <= self.n) & ~ahead.growing


def _check_no_ends(location: str, flags: Mapping[str, Column], rows: Ints) -> None:
    for key, column in flags.items():
        if as_flags(column[rows], location, key).any():
            raise DataError(
                f'{location}: "{key}" is true before the end of an episode; '
                "pass that flag to add() as terminated= or truncated=."
            )


def _layout_of_returns(rewards: Column) -> Layout:
    """A reward of shape [1] gives a scalar, which cannot broadcast against the discount."""
    return Layout(() if rewards.step_shape == (1,) else rewards.step_shape, np.dtype(np.float32))


def _read_rewards(rewards: Column, rows: Ints, label: str) -> Array:
    """The rewards of `[ahead, steps]` rows, as float64."""
    if rewards.dtype.kind not in "biuf":
        raise DataError(f"{label} holds {rewards.dtype}, where rewards are numbers.")
    first = rows[0]
    if len(first) and (np.diff(first).clip(1) == 1).all() and (rows.min(), rows.max()) == (first[0], first[-1]):
        values = rewards[first[0] : first[-1] + 1][rows - first[0]]  # a whole episode, which is read without sorting
    else:
        values = rewards[rows]
    return np.asarray(values, np.float64).reshape(*rows.shape, *_layout_of_returns(rewards).shape)


def as_flags(flags: Array, location: str, key: str) -> Array:
    """One bool for each row of a key that must hold flags."""
    if flags.size != len(flags) or (flags.dtype != bool and not np.isin(flags, (0, 1)).all()):
        raise DataError(f'{location}: "{key}" must hold one flag a step, true or false; derive() one.')
    return flags.reshape(-1).astype(bool)
