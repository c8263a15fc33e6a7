"""What a file's columns of labels and counters show: whose each row is, and where a count starts again."""

from typing import NamedTuple

import numpy as np

from episodepipes.extending import Array, Ints
from episodepipes.formats import usual_names
from episodepipes.formats.flat.boundaries import Stretches
from episodepipes.formats.flat.guess import Doubt, Sample, call

_LEAST_GAMES = 3  # after which it is no chance that only the last agent in turn ends any


class Logs(NamedTuple):
    """The sequences whose rows a file mixes, such as one for each environment."""

    labels: Ints
    """A number for each row."""
    within: str | int | None = None
    """The argument of `cut` that tells them apart."""
    games: Ints | None = None
    """For each row, the number of its game, where an end is that of all agents."""
    doubt: Doubt | None = None


def find_logs(sample: Sample, ended: Array) -> Logs:
    """Find the column that says whose each row is. `ended` marks the rows that any end flag does."""
    for key, values in sample.read_labels(usual_names.ENVIRONMENT_NUMBERS).items():
        if (stretches := Stretches.of(values)).count > 1:
            return Logs(stretches.label_rows(), key)
    for key, values in sample.read_labels(usual_names.RANKS).items():
        if (stretches := Stretches.of(values)).recur and _rotates(stretches) and len(set(stretches.lengths[:-1])) == 1:
            return Logs(stretches.label_rows(), key)
    for key, values in sample.read_labels(usual_names.AGENT_NUMBERS).items():
        if (stretches := Stretches.of(values)).count > 1 and (logs := _judge_agents(sample, key, stretches, ended)):
            return logs
    return Logs(np.zeros(sample.steps, np.int64))


def _rotates(stretches: Stretches) -> bool:
    return bool((stretches.labels == np.arange(len(stretches.labels)) % stretches.count).all())


def _judge_agents(sample: Sample, key: str, agents: Stretches, ended: Array) -> Logs | None:
    """Agents may each have their own steps, or take over from one another within an episode, which gives None."""
    logs, changes = Logs(agents.label_rows(), key), agents.starts[1:]
    if 2 * len(changes) > sample.steps - 1:
        in_rotation = _rotates(agents) and len(agents.starts) == sample.steps
        next_agents = logs.labels[1:][ended[:-1]]
        if len(next_agents) and not next_agents.any() and (ended.sum() >= _LEAST_GAMES or not in_rotation):
            return logs._replace(games=ended.cumsum() - ended)  # after each end, the first agent moves
        return logs
    for counter in _read_counters(sample):
        goes_on = counter[changes] == counter[changes - 1] + 1
        if goes_on.any() and (goes_on | (counter[changes] == counter.min())).all():
            return None
    within_episode = ~ended[changes - 1]
    for name, values in sample.read_labels(usual_names.EPISODE_NUMBERS).items():
        if (numbers := Stretches.of(values)).recur:
            return logs
        if not (within_episode & ~np.isin(changes, numbers.starts)).any():
            return logs
        if ended.any() or Stretches.of(logs.labels, numbers.label_rows()).recur:
            return None
        return logs._replace(doubt=_doubt_agents(key, {"by": name}))
    if not within_episode.any():
        return logs
    ends = list(sample.read_flags(usual_names.END_FLAGS))
    return logs._replace(doubt=_doubt_agents(key, {"ends": ends} if ends else {}))


def _doubt_agents(key: str, rule: dict[str, str | list[str]]) -> Doubt:
    choices = {
        "each agent has episodes of its own": call("cut", **rule, within=key),
        "one agent takes over from another": call("cut", **rule) if rule else "",
    }
    return Doubt(f'"{key}" changes where no episode ends', choices)


def _read_counters(sample: Sample) -> list[Array]:
    columns = [sample.timed[key] for key in sample.find(usual_names.STEP_NUMBERS)]
    counts = [column for column in columns if column.step_shape in ((), (1,)) and column.dtype.kind in "iuf"]
    return [column[: sample.steps].reshape(-1).astype(np.float64) for column in counts]


def mark_restarts(sample: Sample, rows: Ints, firsts: Array, flagged: Array) -> Array:
    """Mark those of these rows at which a count of steps starts again from 0 or 1.

    `firsts` marks the first row of each log, and `flagged` the rows after end flags. A count that mostly disagrees
    with the flags is one of something else, such as the steps of a rollout.
    """
    for counter in _read_counters(sample):
        counter = counter[rows]
        change, at_start = np.diff(counter, prepend=np.nan), counter == counter.min()
        restarts = at_start & ((change < 0) | flagged) & ~firsts
        if counter.min() not in (0, 1) or not ((change > 0) | at_start | firsts).all() or not (change > 0).any():
            continue
        if 2 * (restarts & flagged).sum() >= min(restarts.sum(), (flagged & ~firsts).sum()):
            return np.asarray(restarts)
    return np.zeros(len(rows), bool)


def mark_new_runs(sample: Sample, logs: Logs, rows: Ints) -> Array:
    """Mark those of these rows at which another run or game begins. A label that changes at most rows names neither."""
    found = np.zeros(len(rows), bool)
    for values in sample.read_labels(usual_names.RUN_NUMBERS).values():
        starts = Stretches.of(values[rows]).starts
        if 2 * min(len(starts), len(Stretches.of(values).starts)) <= len(rows):
            found[starts] = True
    if logs.games is not None:
        found[Stretches.of(logs.games[rows]).starts] = True
    return found
