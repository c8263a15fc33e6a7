"""Filling a buffer from a Gymnasium environment."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.core.arrays import as_array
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
    if hasattr(env, "num_envs"):
        return _collect(env, policy, buffer, action_repeat, seed)
    return _collect(_AsVector(env), lambda observations: [policy(observations[0])], buffer, action_repeat, seed)


class _AsVector:
    num_envs = 1

    def __init__(self, env: Any) -> None:
        self._env, self.metadata = env, {"autoreset_mode": "Disabled"}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return [self._env.reset(seed=seed)[0]], {}

    def step(self, actions: Any) -> list[Any]:
        return [[result] for result in self._env.step(actions[0])]


def _row(batch: Any, number: int) -> Any:
    """One environment's part, copied, since environments and policies reuse their arrays."""
    if isinstance(batch, Mapping):
        return {key: _row(value, number) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_row(value, number) for value in batch)
    return copy.deepcopy(batch[number] if isinstance(batch, list) else as_array(batch)[number])


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(_stacked, map(list, zip(*rows, strict=True)))) if isinstance(rows[0], tuple) else np.stack(rows)


def _named(value: Any) -> Any:
    """With tuples as dicts, which a buffer can hold."""
    if isinstance(value, Mapping | tuple):
        return {key: _named(item) for key, item in (enumerate(value) if isinstance(value, tuple) else value.items())}
    return value


def _collect(
    env: Any, policy: Callable[[Any], Any], buffer: ReplayBuffer, repeat: int, seed: int | None
) -> Iterator[list[float]]:
    # Before Gymnasium 1.4, all vectors of one kind of environment share their metadata, so the last one made sets it.
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or env.metadata.get("autoreset_mode", "NextStep")
    mode, count = getattr(mode, "value", mode), env.num_envs
    observations = env.reset(seed=seed)[0]
    for number in range(count):
        buffer.end_episode(number)
    starts: list[Any] = [None] * count  # where each held action was chosen
    actions: list[Any] = [None] * count
    held, rewards, returns = np.zeros(count, int), np.zeros(count), np.zeros(count)
    resetting = np.zeros(count, bool)  # its next step ignores the action, and only gives a first observation
    while True:
        if len(choosing := np.flatnonzero((held == 0) & ~resetting)):
            for number in choosing.tolist():
                starts[number] = _row(observations, number)
            chosen = policy(observations)
            for number in choosing.tolist():
                actions[number] = _row(chosen, number)
        observations, reward, terminated, truncated, info = env.step(
            actions if isinstance(env, _AsVector) else _stacked(actions)
        )
        ended = np.logical_or(terminated, truncated) & ~resetting
        held += ~resetting
        rewards += np.where(resetting, 0, reward)
        finished = []
        for number in (complete := np.flatnonzero(ended | (held == repeat)).tolist()):
            moved = ended[number] and mode == "SameStep"
            after = info["final_obs"][number] if moved else _row(observations, number)
            buffer.add(
                _named(
                    {"observation": starts[number], "action": actions[number], "reward": np.float32(rewards[number])}
                ),
                following=_named({"observation": after}),
                terminated=terminated[number],
                truncated=truncated[number],
                env=number,
            )
            returns[number] += rewards[number]
            held[number] = rewards[number] = 0
            if ended[number]:
                finished.append(float(returns[number]))
                returns[number] = 0
        resetting = ended & (mode == "NextStep")
        if mode == "Disabled" and ended.any():
            observations = env.reset(options={"reset_mask": ended})[0]
        if complete:
            yield finished
