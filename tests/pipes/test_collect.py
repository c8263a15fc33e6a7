from functools import partial
from itertools import islice

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import episodepipes as ep
from support import contents


class Counting(gymnasium.Env):
    """Shows 100 * episode + step in an array that it reuses, and pays the action. Odd episodes terminate."""

    observation_space = spaces.Dict({"x": spaces.Box(0, 1e6, (1,))})
    action_space = spaces.Box(0, 1e6, (1,))

    def __init__(self, length):
        self.length, self.episode, self.x = length, -1, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.x = np.float32([100 * self.episode])
        return {"x": self.x}, {}

    def step(self, action):
        self.x += 1
        ended = self.x[0] % 100 == self.length
        return {"x": self.x}, float(action[0]), ended and self.episode % 2 == 1, ended and self.episode % 2 == 0, {}


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_episode_is_stored_whole_with_its_true_last_observation(mode, repeat):
    makers = [partial(Counting, length) for length in (7, 3, 5)]
    env = makers[0]() if mode is None else SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    buffer = ep.ReplayBuffer(999)
    acting = ep.collect(env, lambda observation: observation["x"] + 1, buffer, action_repeat=repeat)
    returns = [value for values in islice(acting, 30) for value in values]
    finished = [found for found in map(contents, buffer.episodes()) if found["is_last"][-1]]
    for found in finished:
        x = np.ravel(found["observation/x"])
        episode, length = divmod(int(x[-1]), 100)
        assert (x - 100 * episode).tolist() == [*range(0, length, repeat), length] and length in (7, 3, 5)
        assert np.ravel(found["action"]).tolist() == (x[:-1] + 1).tolist()
        assert found["reward"] == ((x[:-1] + 1) * np.diff(x)).tolist()
        assert found["is_terminal"][-1] == (episode % 2 == 1)
    assert len(finished) >= 4 and sorted(returns) == sorted(sum(found["reward"]) for found in finished)
    assert len({found["observation/x"][-1][0] % 100 for found in finished}) == (1 if mode is None else 3)


@pytest.mark.parametrize("vector", [False, True])
def test_tuples_and_discrete_actions(vector):
    env = gymnasium.make_vec("Blackjack-v1", 2, "sync") if vector else gymnasium.make("Blackjack-v1")
    buffer = ep.ReplayBuffer(99)
    list(islice(ep.collect(env, lambda _: env.action_space.sample(), buffer, seed=0), 10))
    assert len(buffer) >= 10 and {"observation/0", "observation/2", "action"} <= buffer.episodes().peek().keys()


def test_the_mode_of_resetting_is_the_environments_own():
    """Before Gymnasium 1.4, the vector that was made last wrote its mode into the metadata of all."""
    env = SyncVectorEnv([partial(Counting, 2)], autoreset_mode=AutoresetMode.SAME_STEP)
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    buffer = ep.ReplayBuffer(99)
    list(islice(ep.collect(env, lambda observation: observation["x"], buffer), 5))
    assert [episode["observation/x"][:, 0].tolist() for episode in buffer.episodes()][:2] == [
        [0, 1, 2],
        [100, 101, 102],
    ]


class Doubling(gymnasium.ActionWrapper):
    def action(self, action):
        action *= 2
        return action


@pytest.mark.parametrize("vector", [False, True])
def test_what_is_changed_in_place_is_stored_as_it_was(vector):
    def policy(observation):
        observation["x"] *= 0
        return observation["x"] + 1

    buffer, env = ep.ReplayBuffer(99), SyncVectorEnv([lambda: Doubling(Counting(4))], copy=False)
    list(islice(ep.collect(env if vector else env.envs[0], policy, buffer, action_repeat=2), 2))
    found = contents(buffer.episodes().peek())
    assert (found["observation/x"], found["action"], found["reward"]) == ([[0], [2], [4]], [[1], [1]], [4, 4])


class Resetting:
    """Tensors from two environments, which reset in the step that ends their episodes of 2 and 3 steps."""

    num_envs = 2

    def __init__(self, info, **metadata):
        self.info, self.metadata, self.time = info, metadata, torch.zeros(2, 1)

    def reset(self, seed=None):
        return {"x": self.time}, {}

    def step(self, actions):
        self.time += 1
        final, ended = self.time.clone(), self.time[:, 0] == torch.tensor([2, 3])
        self.time[ended] = 0
        info = self.info(final, ended) if ended.any() else {}
        return {"x": self.time}, actions.mul_(2)[:, 0], ended, torch.zeros(2, dtype=torch.bool), info


INFOS = {
    "all": lambda final, ended: {"final_observation": {"x": final}},
    "those that ended": lambda final, ended: {"final_obs": {"x": final[ended]}},
    "objects": lambda final, ended: {"final_observation": np.where(ended, [{"x": x} for x in final], None)},
    "each its info": lambda final, ended: [
        {"terminal_observation": {"x": x}} if end else {} for x, end in zip(final, ended, strict=True)
    ],
}


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize("info", INFOS)
def test_tensors_and_final_observations_of_any_form_with_no_declared_mode(info, repeat):
    buffer, actions = ep.ReplayBuffer(99), torch.ones(2, 1, requires_grad=True)
    acting = ep.collect(Resetting(INFOS[info]), lambda _: actions * 1, buffer, action_repeat=repeat)
    assert {total for totals in islice(acting, 12) for total in totals} == {4, 6}
    seen = {tuple(episode["observation/x"][:, 0]) for episode in buffer.episodes() if episode["is_last"][-1]}
    assert seen == {(*range(0, length, repeat), length) for length in (2, 3)}


@pytest.mark.parametrize(
    ("metadata", "cause"), [({}, "does not say when it resets"), ({"autoreset_mode": "same_step"}, "is lost")]
)
def test_an_end_with_no_true_last_observation_is_refused(metadata, cause):
    buffer = ep.ReplayBuffer(99)
    with pytest.raises(ep.DataError, match=cause):
        list(islice(ep.collect(Resetting(lambda *_: {}, **metadata), lambda _: torch.ones(2, 1), buffer), 3))
    assert len(buffer) == 2


def test_an_environment_of_arrays_gets_a_policys_tensors_as_arrays():
    env, buffer = gymnasium.make_vec("CartPole-v1", 2, "sync"), ep.ReplayBuffer(99)
    assert sum(map(len, islice(ep.collect(env, lambda _: torch.zeros(2, dtype=torch.int64), buffer), 30))) >= 4


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_policy_is_told_of_beginnings_and_its_extras_stay_with_their_step(mode, repeat):
    makers = [partial(Counting, length) for length in (7, 3, 5)]
    env = makers[0]() if mode is None else SyncVectorEnv(makers, copy=False, autoreset_mode=mode)

    def policy(observation, is_first):
        assert not (is_first & (observation["x"][..., 0] % 100 > 0)).any()
        return observation["x"], {"told": is_first, "own": {"seen": torch.tensor(observation["x"])}}

    buffer = ep.ReplayBuffer(999)
    list(islice(ep.collect(env, policy, buffer, action_repeat=repeat, is_first=True, extras=True), 30))
    stored = list(map(contents, buffer.episodes()))
    assert len(stored) > 3
    for found in stored:
        assert found["told"] == found["is_first"] and found["own/seen"] == found["observation/x"][:-1]


@pytest.mark.parametrize(("given", "cause"), [(0, "must return a pair"), ((0, {"reward": 1}), '"reward" itself')])
def test_wrong_extras_are_refused(given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        next(ep.collect(gymnasium.make("CartPole-v1"), lambda _: given, ep.ReplayBuffer(9), extras=True))
