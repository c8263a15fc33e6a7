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
_MOST_NUMBERS = 1024  # of one key that are compared, as pictures are large
_DENOMINATORS = np.arange(1, 257)  # of the fractions that grids and scaled pixels are made of


class Recent(NamedTuple):
    """An environment's latest steps: the buffer's arrays, and the slots of the steps and of what they led to."""

    arrays: Mapping[str, Array]
    slots: Ints
    next_slots: Ints


def is_reset(step: Step, recent: Recent) -> bool:
    """Whether the evidence is firm, for one step that starts from the final observation of the `recent` steps."""
    rewards = keys_named(REWARDS, step.values)
    if step.last or any(step.values[key].any() for key in rewards):
        return False
    arrays, slots, next_slots = recent
    starts = np.hstack([_numbers(arrays[key])[slots] for key in step.following])
    ends = np.hstack([_numbers(arrays[key])[next_slots] for key in step.following])
    reached = np.hstack([_numbers(value[None]) for value in step.following.values()])
    moves = _measure_moves(np.vstack([starts, ends[-1:]]), np.vstack([ends, reached]))
    firsts = arrays["is_first"][slots]

    if arrays["is_terminal"][slots[-1]] and any(_is_continuous(step.values[key]) for key in step.following):
        in_episode = moves[np.flatnonzero(firsts).max(initial=0) :]
        has_reset = moves[-2] == in_episode.max()  # the last step's following= was the next episode's start
        if not has_reset and not (starts == ends[-1]).all(axis=1).any():
            return True

    later = ~firsts  # first steps may be resets that went unnoticed
    if not rewards or later.sum() < _LEAST_STEPS:
        return False
    always_earned = arrays[rewards[0]][slots[later]].reshape(later.sum(), -1).any(axis=1).all()
    return bool(always_earned and moves[-1] > 2 * moves[:-1][later].max())


def reset_error(env: int) -> DataError:
    return DataError(
        f"The step of environment {env} leads from the end of its last episode to another state, and earns nothing: "
        "it is the step that an environment spends on resetting. Leave it out, in add_batch with "
        "where=~(terminated | truncated) of the step before, or use collect(). "
        'If it is a true step, give it "is_first": True.'
    )


def _numbers(steps: Array) -> Array:
    flat = steps.reshape(len(steps), -1)
    return flat[:, :: flat.shape[1] // _MOST_NUMBERS + 1].real


def _measure_moves(starts: Array, ends: Array) -> Array:
    """How far each step moves, with each number counted by how much it usually changes."""
    with np.errstate(all="ignore"):
        changes = np.abs(ends.astype(np.float64) - starts)
        return np.asarray(np.nansum(changes / changes.mean(axis=0), axis=1))


def _is_continuous(value: Array) -> bool:
    """Whether an observation has a number that is no simple fraction."""
    if value.dtype.kind != "f":
        return False
    numbers = _numbers(value[None])[0]
    multiples = np.outer(numbers[np.isfinite(numbers)].astype(np.float64), _DENOMINATORS)
    whole = np.isclose(multiples, multiples.round(), rtol=4 * np.finfo(np.float32).eps, atol=0)
    return not whole.any(axis=1).all()
