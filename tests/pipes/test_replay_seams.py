"""Where a buffer's episodes begin: resets that it is not told of, reset steps, and beginnings that it has dropped."""

import os
from itertools import pairwise

import gymnasium
import numpy as np
import pytest

import episodepipes as ep


def lengths(buffer):
    return [len(episode) for episode in buffer.episodes()]


def drawn(source, fields, *arguments, count=600, **options):
    return (source | ep.sample(*arguments or [None], **options) | ep.batch(count) | ep.collate(fields)).peek()


def test_values_that_drift_a_little_stay_in_one_episode():
    x, scales = np.arange(30.0)[:, None] + [0, 50], 1 + np.arange(30.0)[:, None] / 1e5
    added, extended = ep.ReplayBuffer(99), ep.ReplayBuffer(99)
    with pytest.warns(ep.DataWarning, match='slow: "x"') as said:
        for now, then in zip(x / scales, (x + 1) / scales, strict=True):
            added.add_batch({"x": now}, following={"x": then})
    extended.extend([ep.Episode.from_arrays({"x": x / scales, "next": (x + 1) / scales})], following={"x": "next"})
    assert (lengths(added), lengths(extended), len(said)) == ([30, 30], [30], 1)


@pytest.mark.parametrize("length", [3, 99])
def test_steps_that_never_start_where_the_last_led_are_refused(length):
    buffer = ep.ReplayBuffer(99)
    with pytest.raises(ep.DataError, match='"x" is not the following= value'):
        for t in range(1, 20):
            before = lengths(buffer)
            buffer.add({"x": t, "y": 0}, following={"x": -t, "y": 0}, terminated=t % length == 0)
    assert lengths(buffer) == before
    buffer.add({"x": t, "y": 0, "is_first": True}, following={"x": -t, "y": 0})


def test_a_reset_close_to_the_last_state_begins_an_episode_untold():
    buffer = ep.ReplayBuffer(99)
    for t in [0, 1, 2] * 9:
        buffer.add({"x": 1000.0 + t}, following={"x": 1001.0 + t})
    assert lengths(buffer) == [3] * 9


@pytest.mark.filterwarnings("ignore::episodepipes.DataWarning")
@pytest.mark.parametrize("pause", [range(20, 23), range(10), range(15, 40)])
def test_sensors_that_are_read_again_may_rest(pause):
    rng, added, extended = np.random.default_rng(0), ep.ReplayBuffer(99), ep.ReplayBuffer(99)
    path = 1 + np.cumsum([0] + [0.02 * (t not in pause) for t in range(40)])
    now, then = (np.tile(x, 2)[:, None] + rng.normal(0, 1e-4, (80, 7)) for x in (path[:-1], path[1:]))
    for x, following in zip(now, then, strict=True):
        added.add({"x": x}, following={"x": following})
    extended.extend([ep.Episode.from_arrays({"x": now, "next": then})], following={"x": "next"})
    assert lengths(added) == lengths(extended) == [40, 40]


def run_plain_loop(name, buffer, leave_out=False, steps=90, **options):
    envs = gymnasium.make_vec(name, 2, "sync", **options)
    envs.action_space.seed(0)
    observation, ended = envs.reset(seed=0)[0], np.zeros(2, bool)
    for _ in range(steps):
        following, reward, terminated, truncated, _ = envs.step(action := envs.action_space.sample())
        step = {"obs": observation, "action": action, "reward": reward}
        flags = {"terminated": terminated, "truncated": truncated, "where": ~ended if leave_out else None}
        buffer.add_batch(step, following={"obs": following}, **flags)
        observation, ended = following, terminated | truncated


@pytest.mark.parametrize(("name", "options"), [("CartPole-v1", {}), ("Pendulum-v1", {"max_episode_steps": 30})])
def test_the_step_that_an_environment_spends_on_resetting_is_refused(name, options):
    with pytest.raises(ep.DataError, match=r"resetting.*where="):
        run_plain_loop(name, buffer := ep.ReplayBuffer(999), **options)
    assert all(episode["reward"][:].all() for episode in buffer.episodes())
    run_plain_loop(name, ep.ReplayBuffer(999), leave_out=True, **options)


CARDS = gymnasium.spaces.MultiDiscrete([32, 11, 2])


def unrewarded(env):
    return gymnasium.wrappers.TransformReward(env, lambda _: 0.0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"wrappers": [gymnasium.wrappers.FlattenObservation]}),
        ("Blackjack-v1", {"wrappers": [lambda env: gymnasium.wrappers.TransformObservation(env, np.array, CARDS)]}),
        (
            "CliffWalking-v1" if "CliffWalking-v1" in gymnasium.registry else "CliffWalking-v0",
            {"max_episode_steps": 12},
        ),
        ("Pendulum-v1", {"max_episode_steps": 20, "wrappers": [unrewarded]}),
    ],
)
def test_reset_steps_that_only_their_repetition_shows_are_refused(name, options):
    with pytest.raises(ep.DataError, match=r"resetting.*where="):
        run_plain_loop(name, ep.ReplayBuffer(999), steps=150, **options)
    run_plain_loop(name, ep.ReplayBuffer(999), leave_out=True, steps=150, **options)


@pytest.mark.parametrize("kind", ["cells", "scaled cells", "truncated", "reset at once"])
def test_an_episode_may_begin_where_the_last_ended(kind):
    rng, buffer = np.random.default_rng(0), ep.ReplayBuffer(999)
    states = rng.random((201, 2)).cumsum(0)
    if kind == "reset at once":
        states = 1000 * rng.random((41, 2)).repeat(5, 0)[:201] + states
    elif kind != "truncated":
        states = rng.integers(9, size=(201, 2)) if kind == "cells" else np.float32(rng.integers(9, size=(201, 2)) / 7)
    for t, (now, then) in enumerate(pairwise(states)):
        flag = {"truncated" if kind == "truncated" else "terminated": t % 5 == 4}
        buffer.add({"obs": now, "reward": float(t % 5 == 4)}, following={"obs": then}, **flag)
    assert lengths(buffer) == [5] * 40


def ring(steps=50, **options):
    """Steps 30 to 49 are left, of episodes that begin at 0 and at 40."""
    buffer = ep.ReplayBuffer(20, **options)
    for t in range(steps):
        buffer.add({"x": t, "reward": 1.0}, following={"x": t + 1}, truncated=t == 39)
    return buffer


STACK = {"stack": ep.Field("x", [-2, -1, 0], pad="edge")}
TRUE_STACKS = {(t - 2, t - 1, t) for t in [*range(32, 40), *range(42, 50)]} | {(40, 40, 40), (40, 40, 41)}


def stacks(batch):
    return set(map(tuple, batch["stack"].reshape(-1, 3).tolist()))


WEIGHTS = {
    "windows": lambda buffer: "windows",
    "episodes": lambda buffer: "episodes",
    "priorities": lambda buffer: buffer.priorities(),
    "recency": lambda buffer: buffer.recency(50),
    "newest": lambda buffer: buffer.newest_first(),
}


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_every_true_stack_is_drawn_and_no_other(weights, length):
    buffer = ring()
    assert stacks(drawn(buffer, STACK, length, WEIGHTS[weights](buffer))) == TRUE_STACKS


def test_stacks_are_true_after_other_stages():
    buffer = ring()
    returns = buffer | ep.n_step(2, 0.5, offset=0, terminal=None, observation="x")
    assert stacks(drawn(returns, STACK)) == TRUE_STACKS - {(47, 48, 49)}
    assert stacks(drawn(buffer | ep.concat(), STACK)) == {(t - 2, t - 1, t) for t in range(32, 50)}
    for windows in [ep.mix([buffer | ep.sample(None)], [1]), buffer | ep.segment(None)]:
        assert stacks((windows | ep.batch(600) | ep.collate(STACK)).peek()) == TRUE_STACKS


def test_a_window_is_not_padded_where_steps_were_dropped():
    batch = drawn(ring(), ["x"], 3, pad="start")
    assert set(batch["segment_id"][:, 1].tolist()) == {*range(30, 38), *range(-2, 8)}


def test_stacks_are_true_after_a_state_is_loaded():
    (buffer := ep.ReplayBuffer(20)).load_state_dict(ring().state_dict())
    assert stacks(drawn(buffer, STACK)) == TRUE_STACKS
    assert stacks(drawn(buffer | ep.concat({"stack": ("x", [-2, -1, 0])}), ["stack"])) == TRUE_STACKS


def test_stacks_are_true_in_copies_of_episodes_that_lack_their_beginning(tmp_path):
    with ep.ReplayBuffer(20, directory=tmp_path / "copy") as copy:
        copy.extend(ring().episodes())
    with ep.ReplayBuffer(20, directory=tmp_path / "copy") as reopened:
        assert stacks(drawn(copy, STACK)) == stacks(drawn(reopened, STACK)) == TRUE_STACKS

    (learner := ep.ReplayBuffer(99)).follow(tmp_path / "actor", every=0)
    with ep.ReplayBuffer(20, directory=tmp_path / "actor", save_every=5) as actor:
        for t in range(10):
            actor.add({"x": t}, following={"x": t + 1})
            found = stacks(drawn(learner, STACK)) if t % 5 == 4 else None
    assert found == {(max(t - 2, 0), max(t - 1, 0), t) for t in [0, 1, 2, 3, 4, 7, 8, 9]}


def test_goals_in_other_episodes_come_from_the_whole_buffer():
    fields = {"x": "x", "stack": ep.Field("x", [-2, -1, 0], pad="edge", goal=ep.Goal(other=1))}
    buffer = ring()
    batches = list(buffer | ep.sample(None, buffer.recency(1)) | ep.batch(1) | ep.collate(fields) | ep.take(30))
    assert all((batch["x"] < 40) != (batch["stack"][0, 2] < 40) for batch in batches)
    assert stacks(drawn(buffer, fields)) == TRUE_STACKS
    with pytest.raises(ep.NotReadyError, match="a second episode"):
        drawn(ring(30), fields)

    buffer = ep.ReplayBuffer(5000)
    buffer.extend([ep.Episode.from_arrays({"x": x}) for x in ([-1], range(4999))])
    batch = drawn(buffer, fields, 2, count=5)
    assert (batch["stack"] == -1).all()


def test_a_followed_file_that_stays_damaged_is_refused(tmp_path):
    (path := tmp_path / "0.npz").write_bytes(b"PK")
    os.utime(path, (0, 0))
    with pytest.raises(ep.DataError, match=r"0\.npz"):
        ep.ReplayBuffer(9).follow(tmp_path)
