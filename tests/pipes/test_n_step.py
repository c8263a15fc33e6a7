import itertools

import numpy as np
import pytest
import torch

import episodepipes as ep
from support import check_resumes, contents


def transitions(arrays, n, gamma=0.5, *, length_from=None, fields=None, **options):
    episodes = ep.source([ep.Episode.from_arrays(arrays, length_from=length_from)]) | ep.n_step(n, gamma, **options)
    fields = {"obs": "obs", "next": ep.Field("obs", n, pad="edge"), **(fields or {})}
    fields |= {key: f"n_step/{key}" for key in ("return", "discount", "done")}
    [batch] = episodes | ep.segment(None) | ep.batch(1000) | ep.collate(fields, mask=None)
    return batch


@pytest.mark.parametrize(
    ("n", "offset", "ended", "final"), list(itertools.product([1, 3, 9], [0, 1], [False, True], [False, True]))
)
def test_against_stepping_through_the_episode(n, offset, ended, final):
    steps, rewards = 6, [1.0, -2.0, 4.0, 8.0, 3.0, 5.0]  # six actions, and so seven observations
    flags = [False] * 5 + [ended]
    if offset:
        arrays = {"obs": range(7), "reward": [999.0, *rewards], "end": [False, *flags]}
    else:
        arrays = {"obs": range(6 + final), "reward": rewards, "end": flags}
        steps -= not (final or ended)  # the last action's outcome is unknown
    batch = transitions(arrays, n, offset=offset, terminal="end", observation="obs", length_from="reward")
    assert batch["obs"].tolist() == list(range(steps)) and batch["return"].dtype == torch.float32
    for t in range(steps):
        u = min(t + n, steps)
        assert batch["return"][t] == sum(0.5**k * reward for k, reward in enumerate(rewards[t:u]))
        assert batch["done"][t] == (u == steps)
        assert batch["discount"][t] == (0 if ended and u == steps else 0.5 ** (u - t))
        assert batch["next"][t] == u or batch["discount"][t] == 0


@pytest.mark.parametrize("offset", [0, 1])
def test_nothing_leaks_across_a_time_limit(offset):
    """Two episodes in one file."""
    arrays = {
        "obs": [0, 1, 2, 3, 100, 101, 102],
        "reward": [1, 1, 1, 1, 1e9, 1e9, 1e9],
        "limit": [0, 0, 0, 1, 0, 0, 1],
        "end": [0] * 7,
    }
    stack = {"stack": ep.Field("obs", [-2, -1, 0], pad="edge"), "next_stack": ep.Field("obs", [1, 2, 3], pad="edge")}
    batch = transitions(arrays, 3, offset=offset, terminal="end", truncated="limit", fields=stack)
    assert batch["obs"].tolist() == [0, 1, 2, 100, 101]
    assert batch["return"].tolist() == [1.75, 1.5, 1, 1.5e9, 1e9]
    assert batch["discount"].tolist() == [0.125, 0.25, 0.5, 0.25, 0.5]  # so it still bootstraps
    assert batch["next"].tolist() == [3, 3, 3, 102, 102]
    assert batch["stack"].tolist()[2:] == [[0, 1, 2], [100, 100, 100], [100, 100, 101]]
    assert batch["next_stack"].tolist()[2] == [3, 3, 3]
    assert batch["segment_id"].tolist() == [[0, 0], [0, 1], [0, 2], [0, 4], [0, 5]]


@pytest.mark.parametrize(("offset", "terminal"), [(1, "end"), (0, None)])
def test_a_second_stage_gives_what_it_gives_alone(offset, terminal):
    episodes = ep.source([ep.Episode.from_arrays({"reward": [0, 1, 1, 1, 10], "end": [0, 0, 0, 0, 1]})])
    one, three = (ep.n_step(n, 0.5, offset=offset, terminal=terminal, name=str(n)) for n in (1, 3))
    assert contents((episodes | three).peek()).items() <= contents((episodes | one | three).peek()).items()


def test_a_termination_inside_a_file():
    arrays = {"obs": [0, 1, 100, 101], "reward": [1, 2, np.inf, 0], "end": [0, 1, 0, 1]}
    batch = transitions(arrays, 3, offset=0, terminal="end")
    assert batch["return"].tolist() == [2, 2, np.inf, 0] and batch["next"].tolist() == [1, 1, 101, 101]
    assert not batch["discount"].any()


def test_a_reward_of_one_element_gives_scalars_and_a_vector_stays_one():
    for width, shape in [(1, (3,)), (2, (3, 2))]:
        batch = transitions({"obs": range(4), "reward": np.ones((4, width), np.float16)}, 2, offset=1, terminal=None)
        assert batch["return"].shape == shape and batch["discount"].shape == (3,)


def test_episodes_without_a_transition():
    episodes = ep.source([ep.Episode.from_arrays({"reward": np.ones(rows)}) for rows in (0, 1)])
    for offset in (0, 1):
        found = list(episodes | ep.n_step(2, 0.9, offset=offset, terminal=None))
        assert [(len(episode), contents(episode)["n_step/return"]) for episode in found] == [(0, [])] * 2


def test_resumes_and_streams(workers):
    episodes = [ep.Episode.from_arrays({"reward": range(5), "end": [0, 1, 0, 0, 1]}, id=str(id)) for id in range(2)]
    rest = ep.n_step(2, 0.5, offset=0, terminal="end") | ep.segment(None)
    check_resumes(lambda: ep.source(episodes) | rest | ep.shuffle() | ep.batch(6) | ep.collate(**workers))
    assert len(list(ep.source(iter(episodes)) | rest)) == 10


def test_wrong_arguments():
    arrays = {"obs": [0, 1], "reward": [0, 0], "discount": [1, 0.5]}
    with pytest.raises(ep.DataError, match='"discount" must hold one flag a step'):
        transitions(arrays, 1, offset=0, terminal="discount")
    with pytest.raises(ep.DataError, match="where rewards are numbers"):
        transitions({**arrays, "reward": ["", ""]}, 1, offset=0, terminal=None)
    with pytest.raises(ep.DataError, match='no key "image"'):
        transitions(arrays, 1, offset=0, terminal=None, observation="image")
    with pytest.raises(ep.DataError, match="pass another name="):
        transitions({**arrays, "n_step/done": [0, 0]}, 1, offset=0, terminal=None)
    for n, gamma, offset, name in [(0, 0.5, 0, "n"), (1, 1.5, 0, "gamma"), (1, 0.5, 2, "offset")]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            ep.n_step(n, gamma, offset=offset, terminal=None)


def to_go(rewards, gamma):
    return [sum(gamma**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(rewards))]


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
@pytest.mark.parametrize("offset", [0, 1])
def test_returns_to_go_hold_every_reward_up_to_each_end(gamma, offset):
    rewards = np.random.default_rng(0).normal(size=40)
    episode = ep.Episode.from_arrays({"reward": rewards, "end": np.arange(40) == 10})
    found = ep.source([episode]) | ep.n_step(None, gamma, offset=offset, terminal="end")
    for steps, own in zip(found, (rewards[:11], rewards[11:]), strict=True):
        assert steps["n_step/return"][:] == pytest.approx(to_go(own[offset:], gamma), abs=1e-5)


@pytest.mark.parametrize("prioritised", [False, True])
def test_returns_to_go_of_a_buffer_are_those_of_its_finished_episodes(prioritised):
    buffer, rewards = ep.ReplayBuffer(99), [np.nan, *range(1, 20)]
    returns = buffer | ep.n_step(None, 0.5, offset=0, terminal="is_terminal")
    weights = buffer.priorities() if prioritised else "windows"
    batches = iter(returns | ep.sample(None, weights) | ep.batch(400) | ep.collate(["t", "n_step/return"]))
    for t, reward in enumerate(rewards):
        buffer.add({"t": t, "reward": float(reward)}, terminated=t == 6, truncated=t in (3, 15))
        if t == 2:
            with pytest.raises(ep.NotReadyError, match="has ended"):
                next(batches)
        if t == 9:
            assert set(next(batches)["t"].tolist()) == set(range(7))
    wanted = np.array([*to_go(rewards[:4], 0.5), *to_go(rewards[4:7], 0.5), *to_go(rewards[7:16], 0.5)])
    batch = next(batches)
    assert set(batch["t"].tolist()) == set(range(16))
    np.testing.assert_allclose(batch["n_step/return"], wanted[batch["t"]], 1e-6)
    np.testing.assert_allclose(np.concatenate([episode["n_step/return"][:] for episode in returns]), wanted, 1e-6)
