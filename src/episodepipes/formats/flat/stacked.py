"""Whether a file's arrays have an axis for episodes or environments, and the stages that take it apart."""

from typing import Any

import numpy as np

from episodepipes.extending import Array, quoted
from episodepipes.formats import usual_names
from episodepipes.formats.common.named_arrays import length_key
from episodepipes.formats.flat.axes import count_steps_in_lists, keys_of_steps, usual_width
from episodepipes.formats.flat.boundaries import Stretches
from episodepipes.formats.flat.guess import (
    MOST_READ,
    Doubt,
    Guess,
    Sample,
    differ,
    holds_counts,
    mark_blank,
    stays_true,
    step_bytes,
    try_flags,
    write_stages,
)

_FLAGS = (*usual_names.START_FLAGS, *usual_names.END_FLAGS)
_MOST_LIMBS = 8  # a second axis up to this size may be one of arms, legs or joints
_ROWS_COMPARED = 64
_LEAST_PADDING = 8  # blank steps that are no chance


def guess_tensordict(sample: Sample) -> Guess:
    """Guess the stages for a TensorDict with two batch axes, whose rows may be episodes or environments."""
    lengths = next(iter(sample.find(["collector/mask", "mask"])), None) or _find_padded_lengths(sample)
    ends = sample.find(["next/done", "done"])[:1]
    return Guess(unstack={"lengths": lengths}, cut={"ends": ends} if ends and not lengths else None)


def guess_stacked(sample: Sample) -> Guess | None:
    """Guess the stages that take a second axis apart, or give None if a row is one step of one environment."""
    if lengths := _find_padded_lengths(sample):
        return Guess(unstack={"lengths": lengths})
    if _holds_lists(sample):
        return Guess(unstack={})
    width = _find_width(sample)
    return None if width is None or _marks_rows_as_steps(sample) else _Grid(sample, width).guess()


def _find_padded_lengths(sample: Sample) -> str | None:
    """The key with the lengths, if the arrays are `[episodes, T, ...]`."""
    columns = sample.columns
    for key in (key for key in sample.find(usual_names.LENGTHS) if holds_counts(columns[key])):
        others = {name: column for name, column in columns.items() if len(column) == len(columns[key]) and name != key}
        widths = [column.step_shape[0] for column in others.values() if column.step_shape]
        signals = sample.find((*usual_names.REWARDS, *usual_names.END_FLAGS), others)
        timed = [others[name] for name in (sample.action, *signals) if name in others]
        if len(others) == len(columns) - 1 and widths and all(column.step_shape for column in timed):
            width = usual_width(widths)
            if sum(own - width in (0, 1) for own in widths) > 1 and 0 < columns[key][:].max() <= width:
                return key
    return None


def _holds_lists(sample: Sample) -> bool:
    """Whether each row is an episode: a list of its steps, or a list of its actions beside others that are as long."""
    if sample.action is None:
        lists = count_steps_in_lists(sample.timed)
        return len(lists) == 1 and length_key(keys_of_steps(sample.timed[next(iter(lists))])) is not None
    if not count_steps_in_lists({sample.action: sample.timed[sample.action]}):
        return False
    lists = count_steps_in_lists(sample.timed)
    fitting = [key for key, counts in lists.items() if set((counts - lists[sample.action]).tolist()) in ({0}, {1})]
    signals = sample.find((*usual_names.REWARDS, *_FLAGS))
    return len(fitting) > 1 and (not signals or any(key in fitting for key in signals))


def _marks_rows_as_steps(sample: Sample) -> bool:
    """Whether boundaries or episode numbers group the rows, so that a second axis is one of agents or objectives."""
    lengths = [sample.untimed[key] for key in sample.find(usual_names.LENGTHS, sample.untimed)]
    add_up = any(holds_counts(column) and column[:].sum() == sample.steps for column in lengths)
    numbers = _count_episode_numbers(sample)
    return add_up or bool(sample.find(usual_names.BOUNDARIES, sample.untimed)) or 0 < numbers < sample.steps


def _count_episode_numbers(sample: Sample) -> int:
    """The different values in a column that has one episode number a row, or 0 if there is none."""
    for key in sample.find(usual_names.EPISODE_NUMBERS):
        if not sample.timed[key].step_shape:
            return Stretches.of(sample.timed[key][: sample.steps]).count
    return 0


def _find_width(sample: Sample) -> int | None:
    """The size of the second axis, if rewards and flags have one, or with neither if actions and observations do."""
    signals = sample.find(_FLAGS) or sample.find(usual_names.REWARDS)
    observations = sample.find_observations() if signals or sample.action else []
    if signals:
        shape = sample.timed[signals[0]].step_shape
        if not shape or shape[0] == 1 or shape[1:] not in ((), (1,)):
            return None
    elif sample.action is not None and observations:
        shape = sample.timed[sample.action].step_shape
        if len(shape) < 2 or shape[0] <= _MOST_LIMBS:
            return None
    else:
        return None
    shapes = {key: column.step_shape[:1] for key, column in sample.timed.items()}
    if any(shapes[key] != shape[:1] for key in (*signals, sample.action) if key is not None):
        return None
    if observations and not any(shapes[key] in ((shape[0],), (shape[0] + 1,)) for key in observations):
        return None
    return shape[0] if sample.steps else None


class _Grid:
    """Arrays of `[rows, width, ...]`, of which one axis is time. Sizes say nothing: either may be the longer."""

    def __init__(self, sample: Sample, width: int) -> None:
        self._sample, self._width = sample, width
        self._starts = {key: grid for key, grid in self._read(usual_names.START_FLAGS).items() if grid.any()}
        self._ends = self._read(usual_names.END_FLAGS)
        self._ended = np.any([np.zeros((sample.steps, width), bool), *self._ends.values()], 0)
        self._masks = self._read(usual_names.MASKS)
        self._shared = [key for key, column in sample.timed.items() if column.step_shape[:1] != (width,)]

    def _read(self, names: tuple[str, ...]) -> dict[str, Array]:
        grids = {}
        for key in self._sample.find(names):
            column = self._sample.timed[key]
            if column.step_shape not in ((self._width,), (self._width, 1)):
                continue
            if (flags := try_flags(column[: self._sample.steps].ravel())) is not None:
                grids[key] = flags.reshape(-1, self._width)
        return grids

    def guess(self) -> Guess | None:
        sample = self._sample
        axes = [time_first for time_first in (True, False) if self._shows_time(time_first)]
        if axes != [False] and not sample.alone and not self._resets_down_rows():
            return None  # each file is one episode, of several agents
        if axes == [True] and self._is_a_team():
            return None
        if len(axes) == 1:
            return self._divide(axes[0])
        choices = {
            "they are [T, environments, ...]": write_stages(self._divide(True)),
            "they are [episodes or environments, T, ...]": write_stages(self._divide(False)),
            "each file is one episode": "",
        }
        return Guess(
            doubt=Doubt(f"its arrays are [{sample.steps}, {self._width}, ...], and either axis may be time", choices)
        )

    def _resets_down_rows(self) -> bool:
        """Whether any episode would end before the last row, and another begin, if the rows were time."""
        return bool((self._ended[:-1] > self._ended[1:]).any() or any(grid[1:].any() for grid in self._starts.values()))

    def _is_a_team(self) -> bool:
        """Whether the second axis is of agents: they end together, and share a reward or a state."""
        sample = self._sample
        shared = set(self._shared) & {*sample.find(usual_names.REWARDS), *sample.find_observations()}
        return bool(shared) and all((grid == grid[:, :1]).all() for grid in (self._ended, *self._starts.values()))

    def _shows_time(self, time_first: bool) -> bool:
        """Whether anything would be absurd, or a great coincidence, unless time is that axis."""
        sample = self._sample
        seen = [sample.timed[key] for key in sample.find_observations()]
        if time_first:
            has_final_rows = any(len(column) > sample.steps for column in seen)
        else:
            has_final_rows = any(column.step_shape[:1] == (self._width + 1,) for column in seen)
        flags = [_by_lane(grid, time_first) for grid in (self._ended, *self._starts.values())]
        all_at_once = any(len(grid) > 1 and grid.all(0).any() for grid in flags)
        ended = _by_lane(self._ended, time_first)
        one_end_each = len(ended) > 1 and bool((ended.sum(1) == 1).all())
        signs = has_final_rows, all_at_once, one_end_each, self._find_lengths(time_first), self._follows_on(time_first)
        return any(signs) or (not time_first and _count_episode_numbers(sample) == sample.steps)

    def _follows_on(self, time_first: bool) -> bool:
        """Whether most next observations are the observations one further along that axis, and not along the other."""
        sample = self._sample
        columns = sample.find_transitions()
        if columns is None or columns[0].step_shape[:1] != (self._width,):
            return False
        rows = min(max(MOST_READ // max(step_bytes(columns[0]), 1), 2), _ROWS_COMPARED, sample.steps)
        transitions = [column[:rows] for column in columns]

        def follows(time_first: bool) -> bool:
            observations, following = (_by_lane(values, time_first) for values in transitions)
            jumps = differ(observations[:, 1:], following[:, :-1], axes=2)
            return bool(2 * jumps.sum() < jumps.size)

        return follows(time_first) and not follows(not time_first)

    def _find_lengths(self, time_first: bool) -> str | None:
        """The key of a mask, or of lengths, that fits. A mask that is false on steps that end only says "not done"."""
        sample, ended = self._sample, _by_lane(self._ended, time_first)
        first_ends = ended & (ended.cumsum(1) == 1)
        for key, grid in self._masks.items():
            mask = _by_lane(grid, time_first)
            is_prefix = mask[:, 0].all() and not (mask[:, 1:] > mask[:, :-1]).any()
            if is_prefix and not mask.all() and not (first_ends & ~mask).any():
                return key
        for key in sample.find(usual_names.LENGTHS, sample.columns):
            column = sample.columns[key]
            if holds_counts(column) and len(column) == len(ended) and 0 < column[:].max() <= ended.shape[1]:
                return key
        return self._find_lengths_by_padding(time_first)

    def _find_lengths_by_padding(self, time_first: bool) -> str | None:
        """A key of any name that, as lengths or as a mask, leaves out just the blank actions at the lanes' ends."""
        sample, (lanes, room) = self._sample, _by_lane(self._ended, time_first).shape
        told = {}
        for key, column in sample.columns.items():
            if holds_counts(column) and len(column) == lanes:
                told[key] = column[:].reshape(-1)
            elif key in sample.timed and key not in (*self._ends, *self._starts) and column.dtype.kind in "biu":
                for grid in self._read((key,)).values():
                    mask = _by_lane(grid, time_first)
                    mask = mask if mask[:, 0].any() else ~mask
                    if not (mask[:, 1:] > mask[:, :-1]).any():
                        told[key] = mask.sum(1)
        told = {key: counts for key, counts in told.items() if 0 < counts.min() < room and counts.max() <= room}
        if not told or sample.action is None or sample.action in told:
            return None
        actions = sample.timed[sample.action]
        if actions.dtype.hasobject or len(actions) * step_bytes(actions) > MOST_READ:
            return None
        used = room - mark_blank(_by_lane(actions[: sample.steps], time_first), 2)[:, ::-1].cumprod(1).sum(1)
        for key, counts in told.items():
            if (
                (counts >= used).all()
                and 2 * (counts == used).sum() >= lanes
                and (room - counts).sum() >= _LEAST_PADDING
            ):
                return key
        return None

    def _divide(self, time_first: bool) -> Guess:
        sample = self._sample
        unstack: dict[str, Any] = {"time_first": True} if time_first else {}
        ends = {key: _by_lane(grid, time_first) for key, grid in self._ends.items()}
        running = [key for key, grid in ends.items() if _runs_and_stops(grid)]
        reader = Guess(length_from=sample.lead, meta=(*sample.aside, *sample.untimed))
        if lengths := self._find_lengths(time_first):
            return reader._replace(unstack={"lengths": lengths, **unstack})
        if self._is_padded(time_first):
            return reader._replace(unstack={"ends": list(ends), **unstack})
        if self._starts:
            return reader._replace(unstack=unstack, cut={"starts": next(iter(self._starts))})
        sure = [key for key, grid in ends.items() if not _stays_to_the_end(grid)]
        plain = reader._replace(unstack=unstack, cut={"ends": sure} if sure else None)
        if not running:
            return plain
        merged = plain._replace(cut={"ends": list(ends), "merge_runs": True})
        choices = {
            "an episode ends with each run": write_stages(merged),
            "each true step ends one": write_stages(plain),
        }
        return plain._replace(doubt=Doubt(f"{quoted(running)} stays true for many steps running", choices))

    def _is_padded(self, time_first: bool) -> bool:
        """Whether, after each lane's first end, its actions and observations are blank or stand still."""
        sample, ended = self._sample, _by_lane(self._ended, time_first)
        after = (ended.cumsum(1) - ended > 0)[:, 1:]
        if not after.any() or sample.action is None or (ended[:, 1:] > ended[:, :-1])[after].any():
            return False
        moved = np.zeros(after.shape, bool)
        for key in [sample.action, *sample.find_observations()[:1]]:
            column = sample.timed[key]
            if key in self._shared or column.dtype.hasobject or len(column) * step_bytes(column) > MOST_READ:
                continue
            values = _by_lane(column[: sample.steps], time_first)
            moves = differ(values[:, 1:], values[:, :-1], axes=2) & ~mark_blank(values, 2)[:, 1:]
            if key != sample.action:
                moves &= ~ended[:, :-1]  # the final observation
            moved |= moves
        return bool(moved.any() and not moved[after].any())


def _by_lane(values: Array, time_first: bool) -> Array:
    """An array as `[lanes, T, ...]`, where a lane is one episode or environment."""
    return values.swapaxes(0, 1) if time_first else values


def _stays_to_the_end(flags: Array) -> bool:
    return bool(flags[:, :-1].any() and not (flags[:, :-1] > flags[:, 1:]).any())


def _runs_and_stops(flags: Array) -> bool:
    parted = np.pad(flags, ((0, 0), (0, 1)))  # so that no run joins two lanes
    return not _stays_to_the_end(flags) and stays_true(parted.ravel())
