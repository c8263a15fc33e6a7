"""Whether a file's steps are those of many episodes, and the arguments of the `cut` that tells them apart."""

from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import USUAL_NAMES, Array, keys_named, quoted
from episodepipes.formats import usual_names
from episodepipes.formats.flat.boundaries import Stretches
from episodepipes.formats.flat.guess import MOST_READ, Doubt, Guess, Sample, call, flickers, holds_counts, stays_true
from episodepipes.formats.flat.labels import Logs, find_logs, mark_new_runs, mark_restarts
from episodepipes.formats.flat.observations import Transitions

_LONGEST_EPISODE = 100_000  # steps. With more, and end flags that are never true, the boundaries were left out.
_FLAGS_OF_ENDS = (*usual_names.END_FLAGS, *usual_names.CONTINUE_FLAGS)
_WHOLE = {"each file is one episode": ""}


class _Rule(NamedTuple):
    cut: dict[str, Any] | None = None
    episodes: int = 1
    """How many the cut gives."""
    doubt: Doubt | None = None
    reason: str = ""
    by_jumps: bool = False


class _Numbers(NamedTuple):
    """A column that has each row's episode number."""

    key: str
    values: Array


def guess_flat(sample: Sample) -> Guess:
    """Go by a list of boundaries, or else by what the steps show."""
    if not sample.columns:
        return Guess()
    rule = _by_list(sample) or (_StartSigns(sample).judge() if sample.steps else _Rule())
    if rule.cut is None:
        closed = any(flag[-1:].any() for flag in sample.read_flags(usual_names.END_FLAGS).values())
        whole = Guess(doubt=rule.doubt, watched=_find_watched(sample), closed=closed)
        if all(len(column) - sample.steps in (0, 1) for column in sample.aside.values()):
            return whole
        return whole._replace(length_from=sample.lead, meta=tuple(sample.aside))
    said = [value for value in rule.cut.values() if isinstance(value, str)]
    each = [key for key, column in sample.untimed.items() if len(column) == rule.episodes and key not in said]
    final = [key for key, column in sample.untimed.items() if len(column) == sample.steps + rule.episodes]
    cut, meta = rule.cut | {"each": each, "final": final}, (*sample.aside, *sample.untimed)
    return Guess(cut=cut, length_from=sample.lead, meta=meta, reason=rule.reason, by_jumps=rule.by_jumps)


def _find_watched(sample: Sample) -> tuple[str, ...]:
    """Find the keys that would show several episodes in a file: as few as will do, since every file's are read."""
    starts = [key for key, flag in sample.read_flags(usual_names.START_FLAGS).items() if flag.any()]
    marks = [*sample.read_labels(usual_names.EPISODE_NUMBERS), *(starts[:1] or sample.read_flags(_FLAGS_OF_ENDS))]
    return tuple(marks or sample.find(usual_names.STEP_NUMBERS)[:1])


def _by_list(sample: Sample) -> _Rule | None:
    steps, lengths = sample.steps, sample.find(usual_names.LENGTHS, sample.untimed)
    for key in [*sample.find(usual_names.BOUNDARIES, sample.untimed), *lengths]:
        column = sample.untimed[key]
        if not len(column):
            return _Rule({"indices": key})
        if len(column) >= steps or not holds_counts(column):
            continue
        values = column[:].reshape(-1).astype(np.int64)
        if key in lengths:
            if values.sum() == steps:
                return _Rule({"lengths": key}, len(values))
        elif (np.diff([0, *values, steps]) >= 0).all():
            if _lists_last_steps(sample, key, values):
                return _Rule({"lasts": key}, len(values))
            return _Rule({"indices": key}, len(np.setdiff1d(values, [0, steps])) + 1)
    return None


def _lists_last_steps(sample: Sample, key: str, values: Array) -> bool:
    """Whether "episode_ends" has the episodes' last steps, and not the steps after them."""
    if not keys_named(["episode_ends"], [key.rpartition("/")[2]]) or values[-1] != sample.steps - 1:
        return False
    flags = sample.read_flags(usual_names.END_FLAGS).values()
    return not any(flag[values - 1].any() and not flag[values].any() for flag in flags)


class _StartSigns:
    """The signs of where episodes start, in the order of `rows`: each log's rows together, one log after another.

    Episode numbers, start flags or end flags give the rule, in that order. Whatever else shows a start is added to it.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        ends = sample.read_flags(usual_names.END_FLAGS)
        ended = np.any([np.zeros(sample.steps, bool), *ends.values()], 0)
        self._numbers = next(map(_Numbers._make, sample.read_labels(usual_names.EPISODE_NUMBERS).items()), None)
        self._logs = find_logs(sample, ended)
        self._transitions = self._find_transitions(ends)
        if self._logs.within is None and self._transitions is not None:
            self._logs = _find_turns(self._transitions, sample.steps, list(ends)) or self._logs
        self._within = {} if self._logs.within is None else {"within": self._logs.within}
        self._rows = rows = np.argsort(self._logs.labels, kind="stable")
        self._firsts = np.diff(self._logs.labels[rows], prepend=-1) != 0
        self._ends = {key: flag[rows] for key, flag in ends.items()}
        self._flagged = self._mark_after(list(ends))
        self._restarts = mark_restarts(sample, rows, self._firsts, self._flagged)
        self._new_runs = mark_new_runs(sample, self._logs, rows)

    def _find_transitions(self, ends: dict[str, Array]) -> Transitions | None:
        """Observations are left unread where numbers divide the file, and where flags are whole and reading is dear."""
        if not self._sample.thorough or (self._numbers is not None and Stretches.of(self._numbers.values).count > 1):
            return None
        has_limits = any(ends[key].any() for key in self._sample.find(USUAL_NAMES["truncated"], ends))
        columns = self._sample.find_transitions(MOST_READ // 16 if has_limits else MOST_READ)
        return None if columns is None else Transitions(*columns)

    def _mark_after(self, keys: list[str]) -> Array:
        """Mark the first row of each log, and each row after one of these end flags."""
        firsts = self._firsts.copy()
        for key in keys:
            firsts[1:] |= self._ends[key][:-1]
        return np.asarray(firsts)

    def judge(self) -> _Rule:
        if self._logs.doubt is not None:
            return _Rule(doubt=self._logs.doubt)
        if self._numbers is not None:
            key, values = self._numbers
            stretches = Stretches.of(values[self._rows], self._logs.labels[self._rows])
            if len(stretches.starts) > self._firsts.sum():
                return self._by_numbers(key, stretches)
        rule = self._by_flags()
        if self._numbers is None or self._sample.alone or rule.cut is None or "ends" not in rule.cut or self._within:
            return rule
        cause = f'"{self._numbers.key}" never changes, but {quoted(rule.cut["ends"])} is true before the last step'
        return _Rule(doubt=Doubt(cause, {"episodes end there": call("cut", **rule.cut), **_WHOLE}))

    def _conclude(self, cut: dict[str, Any], firsts: Array, more: Array, jumps: Array | None = None) -> _Rule:
        """The rule `cut`, which marks `firsts`; or a list of the starts, if `more` or `jumps` add any."""
        named: str | list[str] = next(iter(cut.values()), [])
        keys = [named] if isinstance(named, str) else named
        reasons = [f"by {quoted(keys)}"] if keys else []
        if (more & ~firsts).any():
            reasons.append("where a count or a run starts anew")
        if by_jumps := jumps is not None and bool((jumps & ~firsts & ~more).any()):
            reasons.append("where the observations jump")
        starts = firsts | more if jumps is None else firsts | more | jumps
        if (starts > firsts).any():
            cut = {"indices": np.sort(self._rows[starts]).tolist()[1:]}
        if (count := int(starts.sum())) <= 1:
            return _Rule()
        reason = " and ".join(reasons) or "into environments"
        return _Rule(cut | self._within, count, None, reason, by_jumps or isinstance(self._logs.within, int))

    def _by_numbers(self, key: str, stretches: Stretches) -> _Rule:
        """Where a number comes back, the other signs show whether its episode had ended before."""
        firsts = np.zeros(len(self._rows), bool)
        firsts[stretches.starts] = True
        if not stretches.recur:
            return self._conclude({"by": key}, firsts, self._new_runs)
        in_runs = Stretches.of(stretches.label_rows(), self._new_runs.cumsum())
        renewed = not in_runs.recur or (self._restarts | self._firsts)[stretches.starts].all()
        if stretches.take_turns and in_runs.recur:
            return _Rule({"by": key, **self._within}, stretches.count, reason=f'by "{key}"')
        lasts = stretches.starts + stretches.lengths - 1
        ended = np.any([np.zeros(len(lasts), bool), *(flag[lasts] for flag in self._ends.values())], 0)
        if renewed or ended[stretches.interrupted].all():
            more = self._new_runs | self._restarts
            if in_runs.recur and not self._restarts.any():  # nothing else tells apart two neighbours of one number
                more = more | self._mark_after([key for key, flag in self._ends.items() if not _is_doubtful(flag)])
            return self._conclude({"by": key, "reused": True}, firsts, more)
        if not self._within and not ended[stretches.interrupted].any() and 2 * ended.sum() >= stretches.count:
            return _Rule({"within": key}, stretches.count, reason=f'by "{key}"')
        choices = {
            "all rows with one value are one episode": call("cut", within=key),
            "the numbering starts anew": call("cut", by=key, reused=True, **self._within),
        }
        return _Rule(doubt=Doubt(f'values of "{key}" come back after others', choices))

    def _by_flags(self) -> _Rule:
        """A flag that stays true or flickers may be one of success. It counts if resets are seen to follow it."""
        more = self._restarts | self._new_runs
        for key, flag in self._sample.read_flags(usual_names.START_FLAGS).items():
            if flag.any():
                return self._conclude({"starts": key}, flag[self._rows] | self._firsts, self._new_runs)
        doubtful = [key for key, flag in self._ends.items() if _is_doubtful(flag)]
        sure = [key for key in self._ends if key not in doubtful]
        firsts, jumps = self._mark_after(sure), np.zeros(len(self._rows), bool)
        if self._transitions is not None:
            jumps = self._transitions.find_jumps(self._rows, firsts | more, self._flagged | more)
        resets, in_doubt = self._restarts | jumps, self._flagged & ~firsts
        if 4 * (resets & in_doubt).sum() > 3 * in_doubt.sum():
            sure, firsts = list(self._ends), self._flagged
        elif not (resets & in_doubt).any() and (doubt := self._doubt_flags(doubtful, sure, firsts | more | jumps)):
            return _Rule(doubt=doubt)
        if np.flatnonzero(firsts | more).tolist() == [0, len(firsts) - 1] and not self._flags_last_row(sure, resets):
            return self._conclude({}, self._firsts, more, jumps)  # the row after the last transition is a final one
        rule = self._conclude({"ends": sure} if sure else {}, firsts, more, jumps)
        return rule if rule.cut is not None or self._flagged[1:].any() else self._doubt_whole()

    def _flags_last_row(self, keys: list[str], resets: Array) -> bool:
        """Whether the last row is shown to be an episode by more than the end before it."""
        return bool(resets[-1] or self._firsts[-1] or any(self._ends[key][-1] for key in keys))

    def _doubt_flags(self, doubtful: list[str], sure: list[str], firsts: Array) -> Doubt | None:
        """The `doubtful` flags are passed over only where that cannot hide a reset."""
        flags, after_runs = self._ends, np.zeros(len(firsts), bool)
        for key in doubtful:
            after_runs[1:] |= flags[key][:-1] & ~flags[key][1:]
        lengths = np.diff(np.flatnonzero(firsts), append=len(firsts))
        has_time_limit = len(lengths) > 1 and len(set(lengths[: max(len(lengths) - 1, 2)])) == 1
        always = not any(flags[key].any() for key in sure) and any(flags[key].all() for key in doubtful)
        if not always and (has_time_limit or not (after_runs & ~firsts).any()):
            return None
        choices = {
            "an episode ends with each run": call("cut", ends=list(flags), merge_runs=True, **self._within),
            "each true step ends one": call("cut", ends=list(flags), **self._within),
        }
        if sure:
            choices["it ends none"] = call("cut", ends=sure, **self._within)
        else:
            choices |= _WHOLE
        how = "stays true for many steps running" if any(stays_true(flags[key]) for key in doubtful) else "flickers"
        return Doubt(f"{quoted(doubtful)} {how}, as a flag of success may", choices, of_flags=True)

    def _doubt_whole(self) -> _Rule:
        """Look, in a file with no end, for signs that it has several episodes all the same."""
        sample = self._sample
        for key, flag in sample.read_flags(usual_names.CONTINUE_FLAGS).items():
            if not flag[:-1].all():
                stages = f'derive("ends", lambda goes_on: goes_on == 0, "{key}") | cut(ends="ends")'
                choices = {"episodes end there": stages, **_WHOLE}
                return _Rule(doubt=Doubt(f'"{key}" is false before the last step', choices))
        if sample.alone and self._ends and sample.steps > _LONGEST_EPISODE and not self._shows_one_episode():
            choices = {"its episodes have, say, 1,000 steps": f"cut(indices=range(0, {sample.steps}, 1000))", **_WHOLE}
            return _Rule(doubt=Doubt(f"{quoted(self._ends)} is never true in {sample.steps:,} steps", choices))
        return _Rule()

    def _shows_one_episode(self) -> bool:
        if self._numbers is not None or any(flag.any() for flag in self._ends.values()):
            return True
        return self._transitions is not None and self._transitions.follow_on(self._sample.steps)


def _is_doubtful(flag: Array) -> bool:
    return stays_true(flag) or flickers(flag)


def _find_turns(transitions: Transitions, steps: int, ends: list[str]) -> Logs | None:
    """The logs of a buffer of `[T, environments, ...]` that was flattened."""
    if (turns := transitions.find_turns(steps)) is None:
        return None
    logs, rule = Logs(np.arange(steps) % turns.lag, turns.lag), {"ends": ends} if ends else {}
    if not turns.smooth:
        return logs
    choices = {
        f"{turns.lag} environments take turns": call("cut", **rule, within=turns.lag),
        f"its transitions span {turns.lag} steps": call("cut", **rule) if rule else "",
    }
    return logs._replace(doubt=Doubt(f"each next observation is the observation {turns.lag} rows on", choices))
