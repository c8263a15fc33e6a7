"""Filling a buffer from a Gymnasium environment."""

from collections.abc import Callable, Iterator
from typing import Any

from episodepipes.base.errors import at_least
from episodepipes.pipes.replay_buffer import ReplayBuffer
from episodepipes.replay.acting import Actor, act_in_one, act_in_vector


def collect(
    env: Any,
    policy: Callable[..., Any],
    buffer: ReplayBuffer,
    *,
    action_repeat: int = 1,
    seed: int | None = None,
    is_first: bool = False,
    extras: bool = False,
) -> Iterator[list[float]]:
    """Act in a Gymnasium environment or vector environment for ever, adding "observation", "action" and "reward".

    Each `next()` adds at least one step, and gives the returns of the episodes that ended. An action is held for
    `action_repeat` steps of its episode, whose rewards are summed. An episode's true last observation is its final
    row, however the environment resets. `policy` maps an observation, or a vector of them, to actions. They may
    be arrays or tensors. The policy and the environment each get a copy, which they may change.

    With `is_first`, the policy's second argument says whether the observation begins an episode. With `extras`, it
    returns the action and a dict of further keys to store with the step, such as log-probabilities or its own state.

    >>> import gymnasium, itertools, episodepipes as ep
    >>> buffer = ep.ReplayBuffer(1000)
    >>> steps = ep.collect(gymnasium.make("CartPole-v1"), lambda observation: 0, buffer, seed=0)
    >>> sum(itertools.islice(steps, 15), []), len(buffer)
    ([11.0], 15)
    """
    at_least(1, action_repeat=action_repeat)
    actor = Actor(policy, is_first, extras)
    if hasattr(env, "num_envs"):
        return act_in_vector(env, actor, buffer, action_repeat, seed, len(buffer._ring.batch_lanes))  # noqa: SLF001
    return act_in_one(env, actor, buffer, action_repeat, seed)
