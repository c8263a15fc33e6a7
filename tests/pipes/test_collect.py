from functools import partial
from itertools import islice

import gymnasium
import numpy as np
import pytest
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
