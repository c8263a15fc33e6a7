"""Whether a file's steps are those of many episodes, and the arguments of the `cut` that tells them apart."""

from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, keys_named, quoted
from episodepipes.formats import usual_names
from episodepipes.formats.flat.boundaries import Stretches
from episodepipes.formats.flat.guess import Doubt, Guess, Sample, call, differ, holds_counts, stays_true, try_flags

_LONGEST_EPISODE = 100_000  # steps. With more, and end flags that are never true, the boundaries were left out.
_WHOLE = {"each file is one episode": ""}


class _Rule(NamedTuple):
    cut: dict[str, Any] | None = None
    episodes: int = 1
    """How many the cut gives."""
    doubt: Doubt | None = None


def guess_flat(sample: Sample) -> Guess:
    """Go by what is most explicit: a list of boundaries, then numbers, then flags, then jumps in the observations."""
    if not sample.columns:
        return Guess()
    rule = _by_list(sample) or _by_steps(sample)
    if rule.cut is None:
        if all(len(column) - sample.steps in (0, 1) for column in sample.aside.values()):
            return Guess(doubt=rule.doubt)
        return Guess(length_from=sample.lead, meta=tuple(sample.aside), doubt=rule.doubt)
    said = [value for value in rule.cut.values() if isinstance(value, str)]
    each = [key for key, column in sample.untimed.items() if len(column) == rule.episodes and key not in said]
    final = [key for key, column in sample.untimed.items() if len(column) == sample.steps + rule.episodes]
    cut = rule.cut | {"each": each, "final": final}
    return Guess(cut=cut, length_from=sample.lead, meta=(*sample.aside, *sample.untimed))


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
    flags = _read_flags(sample, usual_names.END_FLAGS).values()
    return not any(flag[values - 1].any() and not flag[values].any() for flag in flags)


def _by_steps(sample: Sample) -> _Rule:
    """Use the columns. Where a column names the environment of each row, use each environment's rows on their own."""
    environment, logs = None, np.zeros(sample.steps, np.int64)
    for key, values in _read_labels(sample, usual_names.ENVIRONMENT_NUMBERS).items():
        if environment is None and (stretches := Stretches.of(values)).count > 1:
            environment, logs = key, stretches.label_rows()
    rows, within = np.argsort(logs, kind="stable"), {} if environment is None else {"within": environment}
    firsts = np.diff(logs[rows], prepend=-1) != 0
    starts = {key: flag[rows] for key, flag in _read_flags(sample, usual_names.START_FLAGS).items() if flag.any()}
    ends = {key: flag[rows] for key, flag in _read_flags(sample, usual_names.END_FLAGS).items()}
    if numbers := _read_labels(sample, usual_names.EPISODE_NUMBERS):
        key = next(iter(numbers))
        return _by_numbers(key, Stretches.of(numbers[key][rows], logs[rows]), ends, within)
    if starts:
        key = next(iter(starts))
        return _cut_if_several({"starts": key, **within}, starts[key] | firsts)
    if any(flag.any() for flag in ends.values()):
        return _by_ends(ends, firsts, within)
    return _cut_if_several(within, firsts) if within else _without_ends(sample, list(ends))


def _read_labels(sample: Sample, names: tuple[str, ...]) -> dict[str, Array]:
    """The columns with these names that hold one label a step: text or a whole number."""
    keys = [key for key in sample.find(names) if sample.timed[key].step_shape in ((), (1,))]
    found = {key: sample.timed[key][: sample.steps] for key in keys}
    return {key: values for key, values in found.items() if not _holds_measurements(values)}


def _holds_measurements(values: Array) -> bool:
    """Fractions that change at most steps. A time of recording may well name an episode."""
    return values.dtype.kind == "f" and bool((values % 1).any()) and 2 * len(np.unique(values)) > len(values)


def _read_flags(sample: Sample, names: tuple[str, ...]) -> dict[str, Array]:
    keys = [key for key in sample.find(names) if len(sample.timed[key].step_shape) <= 2]
    return {key: flag for key in keys if (flag := try_flags(sample.timed[key][: sample.steps])) is not None}


def _cut_if_several(cut: dict[str, Any], firsts: Array) -> _Rule:
    count = int(firsts.sum())
    return _Rule(cut, count) if count > 1 else _Rule()


def _by_numbers(key: str, stretches: Stretches, ends: dict[str, Array], within: dict[str, str]) -> _Rule:
    """Where a number comes back, end flags show whether its episode had ended before."""
    if len(stretches.starts) <= 1:
        return _Rule()
    if not stretches.recur or stretches.take_turns:
        return _Rule({"by": key, **within}, stretches.count)
    lasts = stretches.starts + stretches.lengths - 1
    ended = np.any([np.zeros(len(lasts), bool), *(flag[lasts] for flag in ends.values())], 0)
    anew = {"by": key, "reused": True, **within}
    if ended[stretches.interrupted].all():
        return _Rule(anew, len(lasts))
    if not within and not ended[stretches.interrupted].any() and 2 * ended.sum() >= stretches.count:
        return _Rule({"within": key}, stretches.count)
    choices = {
        "all rows with one value are one episode": call("cut", within=key),
        "the numbering starts anew": call("cut", **anew),
    }
    return _Rule(doubt=Doubt(f'values of "{key}" come back after others', choices))


def _by_ends(flags: dict[str, Array], firsts: Array, within: dict[str, str]) -> _Rule:
    """A flag that stays true may be one of success. It is passed over only where that cannot hide a reset."""
    running = [key for key, flag in flags.items() if stays_true(flag)]
    sure = [key for key in flags if key not in running]
    firsts, after_runs = firsts.copy(), np.zeros(len(firsts), bool)
    for key in sure:
        firsts[1:] |= flags[key][:-1]
    for key in running:
        after_runs[1:] |= flags[key][:-1] & ~flags[key][1:]
    lengths = np.diff(np.flatnonzero(firsts), append=len(firsts))
    has_time_limit = len(lengths) > 1 and len(set(lengths[: max(len(lengths) - 1, 2)])) == 1
    always = not any(flags[key].any() for key in sure) and any(flags[key].all() for key in running)
    if not always and (has_time_limit or not (after_runs & ~firsts).any()):
        return _cut_if_several({"ends": sure, **within} if sure else within, firsts)
    choices = {
        "an episode ends with each run": call("cut", ends=list(flags), merge_runs=True, **within),
        "each true step ends one": call("cut", ends=list(flags), **within),
    }
    choices |= {"it ends none": call("cut", ends=sure, **within)} if sure else _WHOLE
    return _Rule(doubt=Doubt(f"{quoted(running)} stays true for many steps running", choices))


def _without_ends(sample: Sample, never_true: list[str]) -> _Rule:
    """Look for signs of resets that no flag marks."""
    for key, flag in _read_flags(sample, usual_names.CONTINUE_FLAGS).items():
        if not flag[:-1].all():
            stages = f'derive("ends", lambda goes_on: goes_on == 0, "{key}") | cut(ends="ends")'
            return _Rule(
                doubt=Doubt(f'"{key}" is false before the last step', {"episodes end there": stages, **_WHOLE})
            )
    if not sample.alone:
        return _Rule()
    if transitions := sample.read_transitions(sample.steps):
        observations, following = transitions
        jumps = np.flatnonzero(differ(observations[1:], following[:-1])) + 1
        if 2 * len(jumps) < sample.steps - 1:  # with more, the steps are shuffled or the two keys are not alike
            return _Rule({"indices": jumps.tolist()}, len(jumps) + 1) if len(jumps) else _Rule()
    if never_true and sample.steps > _LONGEST_EPISODE:
        choices = {"its episodes have, say, 1,000 steps": f"cut(indices=range(0, {sample.steps}, 1000))", **_WHOLE}
        return _Rule(doubt=Doubt(f"{quoted(never_true)} is never true in {sample.steps:,} steps", choices))
    return _Rule()
