"""Recognising the step that an environment spends on resetting, which leads from one episode's end to another's start.

Such a step starts from the final observation and earns nothing. So may a true first step, where observations are
discrete or where a truncated episode goes on, so more evidence is needed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import keys_named
from episodepipes.core.arrays import Array, Ints
from episodepipes.formats.usual_names import REWARDS
from episodepipes.replay.steps import Step

WATCHED_STARTS = 32
"""A loop that adds reset steps does so every time. Looking at later starts would only find coincidences."""
RECENT_STEPS = 64

_LEAST_STEPS = 8  # that show what an environment's rewards and moves are like
_REPEATS = 6  # of a sign that one true step may show by chance
_MOST_NUMBERS = 1024  # of one key that are compared, as pictures are large
_DENOMINATORS = np.arange(1, 257)  # of the fractions that grids and scaled pixels are made of


class Recent(NamedTuple):
    """An environment's latest steps: the buffer's arrays, and the slots of the steps and of what they led to."""

    arrays: Mapping[str, Array]
    slots: Ints
    next_slots: Ints


class _Suspect(NamedTuple):
    """A step that may be a reset."""

    start: bytes
    reached: bytes
    from_dead_end: bool
    """Whether no step within an episode starts from where this one does."""
    oddities: Array
    """A flag for each way in which it may be unlike all steps within episodes."""


class ResetWatch:
    """The steps that followed the latest ends of episodes, as long as every one of them may have been a reset."""

    def __init__(self) -> None:
        self._suspects: list[_Suspect] = []

    def clear(self) -> None:
        self._suspects.clear()

    def check(self, step: Step, recent: Recent, env: int) -> None:
        """Refuse a step that starts from the final observation of the `recent` steps, if the evidence is firm."""
        rewards = keys_named(REWARDS, step.values)
        if step.last or any(step.values[key].any() for key in rewards):
            self.clear()
            return
        arrays, slots, next_slots = recent
        starts = np.hstack([_numbers(arrays[key])[slots] for key in step.following])
        ends = np.hstack([_numbers(arrays[key])[next_slots] for key in step.following])
        reached = np.hstack([_numbers(value[None]) for value in step.following.values()])
        changes = _measure_changes(np.vstack([starts, ends[-1:]]), np.vstack([ends, reached]))
        moves, firsts = changes[:, -1], arrays["is_first"][slots]
        left_before = (starts == ends[-1]).all(axis=1)

        if arrays["is_terminal"][slots[-1]] and any(_is_continuous(step.values[key]) for key in step.following):
            in_episode = moves[np.flatnonzero(firsts).max(initial=0) :]
            has_reset = moves[-2] == in_episode.max()  # the last step's following= was the next episode's start
            if not has_reset and not left_before.any():
                raise _reset_error(env, 0)

        later = ~firsts  # first steps may be resets that went unnoticed
        if later.sum() < _LEAST_STEPS:
            return
        far = changes[-1] > 2 * changes[:-1][later].max(axis=0)
        unearned = bool(rewards) and arrays[rewards[0]][slots[later]].reshape(later.sum(), -1).any(axis=1).all()
        if unearned and far[-1]:
            raise _reset_error(env, 0)
        suspect = _Suspect(
            ends[-1].tobytes(), reached.tobytes(), not left_before[later].any(), np.append(far, unearned)
        )
        if _show_pattern([*self._suspects, suspect]):
            raise _reset_error(env, len(self._suspects))
        self._suspects.append(suspect)


def _show_pattern(suspects: list[_Suspect]) -> bool:
    """Whether most are odd in one and the same way, or all lead from several dead ends to one state."""
    needed = max(_REPEATS, len(suspects) / 2)
    if np.sum([suspect.oddities for suspect in suspects], axis=0).max() >= needed:
        return True
    dead_ends = [suspect.start for suspect in suspects if suspect.from_dead_end]
    return len(dead_ends) >= needed and len(set(dead_ends)) > 1 and len({suspect.reached for suspect in suspects}) == 1


def _reset_error(env: int, stored: int) -> DataError:
    earlier = f" The buffer has taken at least {stored} such steps before this was clear." if stored else ""
    return DataError(
        f"The step of environment {env} leads from the end of its last episode to another state, and earns nothing: "
        f"it is the step that an environment spends on resetting.{earlier} Leave it out, in add_batch with "
        "where=~(terminated | truncated) of the step before, or use collect(). "
        'If it is a true step, give it "is_first": True.'
    )


def _numbers(steps: Array) -> Array:
    flat = steps.reshape(len(steps), -1)
    return flat[:, :: flat.shape[1] // _MOST_NUMBERS + 1].real


def _measure_changes(starts: Array, ends: Array) -> Array:
    """How far each step moves each number, by how much that usually changes. A last column has the sum."""
    with np.errstate(all="ignore"):
        changes = np.abs(ends.astype(np.float64) - starts)
        changes = np.nan_to_num(changes / changes.mean(axis=0))
    return np.column_stack([changes, changes.sum(axis=1)])


def _is_continuous(value: Array) -> bool:
    """Whether an observation has a number that is no simple fraction."""
    if value.dtype.kind != "f":
        return False
    numbers = _numbers(value[None])[0]
    multiples = np.outer(numbers[np.isfinite(numbers)].astype(np.float64), _DENOMINATORS)
    whole = np.isclose(multiples, multiples.round(), rtol=4 * np.finfo(np.float32).eps, atol=0)
    return not whole.any(axis=1).all()
