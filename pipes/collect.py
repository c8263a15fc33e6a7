"""Filling a buffer from a Gymnasium environment."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.core.arrays import Array, as_array
from episodepipes.pipes.replay_buffer import ReplayBuffer


def collect(
    env: Any, policy: Callable[[Any], Any], buffer: ReplayBuffer, *, action_repeat: int = 1, seed: int | None = None
) -> Iterator[list[float]]:
    """Act in a Gymnasium environment or vector environment for ever, adding "observation", "action" and "reward".

    Each `next()` adds at least one step, and gives the returns of the episodes that ended. An action is held for
    `action_repeat` steps of its episode, whose rewards are summed. An episode's true last observation is its final
    row, however the environment resets. `policy` maps an observation, or a vector of them, to actions.

    >>> import gymnasium, itertools, episodepipes as ep
    >>> buffer = ep.ReplayBuffer(1000)
    >>> steps = ep.collect(gymnasium.make("CartPole-v1"), lambda observation: 0, buffer, seed=0)
    >>> sum(itertools.islice(steps, 15), []), len(buffer)
    ([11.0], 15)
    """
    at_least(1, action_repeat=action_repeat)
    return (_from_vector if hasattr(env, "num_envs") else _from_one)(env, policy, buffer, action_repeat, seed)


def _from_one(
    env: Any, policy: Callable[[Any], Any], buffer: ReplayBuffer, repeat: int, seed: int | None
) -> Iterator[list[float]]:
    observation, total = env.reset(seed=seed)[0], 0.0
    buffer.end_episode(0)
    while True:
        start = copy.deepcopy(observation)  # environments and policies reuse their arrays
        action, rewards = copy.deepcopy(policy(observation)), 0.0
        for _ in range(repeat):
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards += float(reward)
            if ended := bool(terminated or truncated):
                break
        step = {"observation": start, "action": action, "reward": np.float32(rewards)}
        following = _named({"observation": observation})
        buffer.add(_named(step), following=following, terminated=terminated, truncated=truncated, env=0)
        finished, total = ([total + rewards], 0.0) if ended else ([], total + rewards)
        if ended:
            observation = env.reset()[0]
        yield finished


def _from_vector(
    env: Any, policy: Callable[[Any], Any], buffer: ReplayBuffer, repeat: int, seed: int | None
) -> Iterator[list[float]]:
    # Before Gymnasium 1.4, all vectors of one kind of environment share their metadata, so the last one made sets it.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or env.metadata.get("autoreset_mode", "NextStep")
    mode, count = getattr(mode, "value", mode), env.num_envs
    observations = env.reset(seed=seed)[0]
    for number in range(max(count, len(buffer._batch_lanes_))):
        buffer.end_episode(number)
    starts = actions = None  # where each held action was chosen, and that action
    held, rewards, returns = np.zeros(count, int), np.zeros(count), np.zeros(count)
    resetting = np.zeros(count, bool)  # its next step ignores the action, and only gives a first observation
    while True:
        if (choosing := (held == 0) & ~resetting).any():
            starts = _replaced(starts, choosing, observations)
            actions = _replaced(actions, choosing, policy(observations))
        observations, reward, terminated, truncated, info = env.step(_replaced(None, choosing, actions))
        ended = np.logical_or(terminated, truncated) & ~resetting
        held += ~resetting
        rewards += np.where(resetting, 0, reward)
        if (complete := ended | (held == repeat)).any():
            after = observations
            if mode == "SameStep" and ended.any():
                finals = _stacked(list(info["final_obs"][np.where(ended, np.arange(count), ended.argmax())]))
                after = _replaced(observations, ended, finals)
            steps = _named({"observation": starts, "action": actions, "reward": rewards.astype(np.float32)})
            following = _named({"observation": after})
            buffer.add_batch(steps, following=following, terminated=terminated, truncated=truncated, where=complete)
        returns += rewards * complete
        finished = returns[ended].tolist()
        held[complete] = rewards[complete] = returns[ended] = 0
        resetting = ended & (mode == "NextStep")
        if mode == "Disabled" and ended.any():
            observations = env.reset(options={"reset_mask": ended})[0]
        if complete.any():
            yield finished


def _replaced(old: Any, where: Array, new: Any) -> Any:
    """A copy with some environments' parts from `new`, or all if there is no `old`."""
    if isinstance(new, Mapping):
        return {key: _replaced(old and old[key], where, value) for key, value in new.items()}
    if isinstance(new, tuple):
        return tuple(_replaced(old and old[place], where, value) for place, value in enumerate(new))
    if isinstance(new, list):  # of each environment's own
        return _replaced(old, where, _stacked(new))
    new = as_array(new)
    return new.copy() if old is None else np.where(where.reshape(-1, *[1] * (new.ndim - 1)), new, as_array(old))


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(_stacked, map(list, zip(*rows, strict=True)))) if isinstance(rows[0], tuple) else np.stack(rows)


def _named(value: Any) -> Any:
    """With tuples as dicts, which a buffer can hold."""
    if isinstance(value, Mapping | tuple):
        return {key: _named(item) for key, item in (enumerate(value) if isinstance(value, tuple) else value.items())}
    return value
