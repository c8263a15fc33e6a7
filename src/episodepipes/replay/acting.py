"""Stepping Gymnasium environments, however they reset, and adding their steps to a buffer."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.names import keys_named
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.nesting import flattened
from episodepipes.libraries import torch
from episodepipes.replay.steps import FLAGS, flatten_arrays
from episodepipes.tensors.values import is_jax_array, is_tensor, to_tensor

_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = "NextStep", "SameStep", "Disabled"
_FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"


class StepSink(Protocol):
    """The methods of a `ReplayBuffer` that collecting calls."""

    @property
    def add(self) -> Callable[..., None]: ...
    @property
    def add_batch(self) -> Callable[..., None]: ...
    def end_episode(self, env: int) -> None: ...


class Actor(NamedTuple):
    """A user's policy, and how it is called."""

    policy: Callable[..., Any]
    takes_first: bool
    gives_extras: bool

    def act(self, observation: Any, first: Any) -> tuple[Any, Mapping[str, Any]]:
        """The action, and the further keys to store."""
        chosen = self.policy(_copy(observation), first) if self.takes_first else self.policy(_copy(observation))
        if not self.gives_extras:
            return chosen, {}
        if not (isinstance(chosen, tuple) and len(chosen) == 2 and isinstance(chosen[1], Mapping)):
            raise TypeError("With extras=True, the policy must return a pair: the action, and a dict.")
        action, extras = chosen
        if taken := extras.keys() & {"observation", "action", "reward", *FLAGS}:
            raise ValueError(f"collect stores {quoted(sorted(taken))} itself; give the policy's extras other names.")
        return action, flatten_arrays(_name_leaves(_to_arrays(extras)))


def act_in_one(env: Any, actor: Actor, buffer: StepSink, repeat: int, seed: int | None) -> Iterator[list[float]]:
    """`collect` for a single environment."""
    observation, total, first = env.reset(seed=seed)[0], 0.0, True
    buffer.end_episode(0)
    while True:
        start = _copy(observation)
        (action, extras), rewards = _copy(actor.act(observation, first)), 0.0
        if is_jax_array(action) and not is_jax_array(start):  # Gymnasium's own take no arrays of JAX
            action = np.array(action)[()]
        for _ in range(repeat):
            observation, reward, terminated, truncated, info = env.step(_copy(action))
            rewards += float(reward)
            if ended := bool(terminated or truncated):
                break
        if ended and (final := _final_in(info)) is not None:
            observation = final
        step = _name_leaves({"observation": start, "action": action, "reward": np.float32(rewards), "is_first": first})
        following = _name_leaves({"observation": observation})
        buffer.add(step | extras, following=following, terminated=terminated, truncated=truncated, env=0)
        finished, total = ([total + rewards], 0.0) if ended else ([], total + rewards)
        if first := ended:
            observation = env.reset()[0]
        yield finished


def act_in_vector(
    env: Any, actor: Actor, buffer: StepSink, repeat: int, seed: int | None, earlier_envs: int
) -> Iterator[list[float]]:
    """`collect` for a vector environment. The open episodes of the buffer's `earlier_envs` are ended first."""
    mode, count = _declared_mode(env), env.num_envs
    observations = env.reset(seed=seed)[0]
    leaves = dict(flattened(_name_leaves({"observation": observations}))).values()
    takes_arrays = all(isinstance(leaf, np.ndarray) for leaf in leaves)  # Gymnasium's own take no tensors
    for number in range(max(count, earlier_envs)):
        buffer.end_episode(number)
    starts = actions = extras = None  # where each held action was chosen, that action, and what came with it
    held, rewards, returns = np.zeros(count, int), np.zeros(count), np.zeros(count)
    first = np.ones(count, bool)
    resetting = np.zeros(count, bool)  # its next step ignores the action, and only gives a first observation
    while True:
        if (choosing := (held == 0) & ~resetting).any():
            starts = _replace(starts, choosing, _to_arrays(observations))
            chosen, given = actor.act(observations, first & choosing)
            extras = _replace(extras, choosing, given)
            chosen = _stack(chosen) if isinstance(chosen, list) else chosen
            actions = _replace(actions, choosing | resetting, _to_arrays(chosen) if takes_arrays else chosen)
        observations, *outcome, info = env.step(_copy(actions))
        reward, terminated, truncated = (as_array(value).reshape(count) for value in outcome)
        ended = np.logical_or(terminated, truncated) & ~resetting
        held += ~resetting
        rewards += np.where(resetting, 0, reward)
        if (complete := ended | (held == repeat)).any():
            after = _to_arrays(observations)
            if ended.any():
                final = _final_in(info)
                mode = _checked_mode(mode, final is not None)
                if mode == _SAME_STEP:
                    after = _with_finals(after, final, ended)
            steps = {"observation": starts, "action": actions, "reward": rewards.astype(np.float32), "is_first": first}
            flags = {"terminated": terminated, "truncated": truncated, "where": complete}
            buffer.add_batch(
                _name_leaves(steps | (extras or {})), following=_name_leaves({"observation": after}), **flags
            )
            first = np.where(complete, ended, first)
        returns += rewards * complete
        finished = returns[ended].tolist()
        held[complete] = rewards[complete] = returns[ended] = 0
        resetting = ended & (mode == _NEXT_STEP)
        if mode == _DISABLED and ended.any():
            observations = env.reset(options={"reset_mask": ended})[0]
        if complete.any():
            yield finished


def _declared_mode(env: Any) -> str | None:
    # Before Gymnasium 1.4, all vectors of one kind of environment share their metadata, so the last one made sets it.
    given = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if (given := given or getattr(env, "metadata", {}).get("autoreset_mode")) is None:
        return None
    for mode in _MODES:
        if keys_named([mode], [str(getattr(given, "value", given))]):
            return mode
    raise ValueError(f"The environment's autoreset_mode is {given!r}, and none of {quoted(_MODES)}.")


def _checked_mode(mode: str | None, has_final: bool) -> str:
    """How an environment resets, once an episode has ended. Only one that has reset gives a final observation."""
    if has_final:
        return _SAME_STEP
    if mode is None:
        raise DataError(
            "An episode has ended, and the environment does not say when it resets. If it spends the next step on "
            'that, set env.metadata["autoreset_mode"] = "NextStep", and if it waits for reset(), "Disabled". '
            'If it has reset already, it must give the last observation as info["final_obs"].'
        )
    if mode == _SAME_STEP:
        raise DataError(
            "The environment resets in the step that ends an episode, and the episode's last observation is lost; "
            'it must give that as info["final_obs"].'
        )
    return mode


def _final_in(info: Any) -> Any:
    """The final observations in an info, or in a list of each environment's. None if there are none."""
    if isinstance(info, list | tuple):
        finals = [_final_in(one) for one in info]
        return finals if any(final is not None for final in finals) else None
    return next((info[key] for key in _FINAL_KEYS if info and info.get(key) is not None), None)


def _with_finals(observations: Any, finals: Any, ended: Array) -> Any:
    """A copy of the observations with the final ones, which are given for all environments or for those that ended."""
    if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object):
        finals = _stack([_to_arrays(final) for final in _of_ended(finals, ended)])
    if isinstance(observations, Mapping):
        return {key: _with_finals(value, finals[key], ended) for key, value in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_with_finals(value, final, ended) for value, final in zip(observations, finals, strict=True))
    merged = observations.copy()
    merged[ended] = _of_ended(as_array(finals), ended)
    return merged


def _of_ended(rows: Any, ended: Array) -> Any:
    if len(rows) == len(ended):
        return [rows[place] for place in np.flatnonzero(ended)] if isinstance(rows, list) else rows[ended]
    if len(rows) != ended.sum():
        raise DataError(
            f"{ended.sum()} of {len(ended)} environments reset, but info has {len(rows)} last observations."
        )
    return rows


def _map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply a function to the arrays at each place of dicts and tuples that are built alike."""
    if isinstance(trees[0], Mapping):
        return {key: _map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_map_leaves(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def _copy(tree: Any) -> Any:
    """Copy a tree, as environments and policies reuse their arrays, and change those that they are given."""
    if type(tree) is dict:
        return {key: _copy(value) for key, value in tree.items()}
    if type(tree) is tuple:
        return tuple(map(_copy, tree))
    return tree.detach().clone() if is_tensor(tree) else copy.deepcopy(tree)


def _to_arrays(tree: Any) -> Any:
    """Turn the leaves into NumPy arrays. A list has an entry for each environment."""
    return _map_leaves(as_array, _stack(tree) if isinstance(tree, list) else tree)


def _stack(rows: list[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        return torch.stack(leaves) if is_tensor(leaves[0]) else np.stack(leaves)

    return _map_leaves(stack, *rows)


def _replace(old: Any, where: Array, new: Any) -> Any:
    """A copy of `new` that has the parts of `old` for the environments that are false in `where`."""

    def choose(kept: Any, given: Any) -> Any:
        mask = where.reshape(-1, *[1] * (np.ndim(given) - 1))
        if is_tensor(given):
            return given.detach().where(to_tensor(mask).to(given.device), kept)
        return np.where(mask, given, kept)

    return _copy(new) if old is None or where.all() else _map_leaves(choose, old, new)


def _name_leaves(value: Any) -> Any:
    """Turn tuples into dicts, which a buffer can hold."""
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    return {key: _name_leaves(item) for key, item in value.items()} if isinstance(value, Mapping) else value
