"""What online RL asks of a buffer, each against lists. `x` is 1000 * episode + step."""

import os
import signal
import threading

import numpy as np
import pytest
import torch

import episodepipes as ep
from samples import write_d4rl
from support import contents, plain, run_script, start_script


class World:
    """Environments whose episodes end at random, and a list of all the steps that they have given."""

    def __init__(self, count, seed=0):
        self.rng, self.steps = np.random.default_rng(seed), []
        self.x, self.episodes = 1000 * np.arange(1, count + 1), count

    def step(self, buffer, singly=False):
        x, count = self.x.copy(), len(self.x)
        terminated, truncated, where = self.rng.random((3, count)) < [[0.08], [0.05], [0.8]]
        steps = {"x": x, "reward": np.float32(x % 7), "latent": np.zeros((count, 2), np.float32)}
        if not singly:
            buffer.add_batch(steps, following={"x": x + 1}, terminated=terminated, truncated=truncated, where=where)
        for env in np.flatnonzero(where).tolist():
            if singly:
                step = {key: value[env] for key, value in steps.items()}
                buffer.add(
                    step, following={"x": x[env] + 1}, terminated=terminated[env], truncated=truncated[env], env=env
                )
            ends = "terminated" if terminated[env] else "truncated" if truncated[env] else None
            self.steps.append((int(x[env]), ends))
            self.episodes += bool(ends)
            self.x[env] = 1000 * self.episodes if ends else x[env] + 1

    def run(self, buffer, turns, singly=False):
        for _ in range(turns):
            self.step(buffer, singly)
        return dict(self.steps[-buffer.capacity :])


def drawn(source, fields, length=None, weights="windows", count=4000):
    return plain((source | ep.sample(length, weights) | ep.batch(count) | ep.collate(fields)).peek())


def held(buffer):
    return [(episode.number, contents(episode)) for episode in buffer.episodes()]


def episode(number, length, final_row=True, **more):
    x = 1000 * number + np.arange(length + final_row)
    return ep.Episode.from_arrays({"x": x, "reward": np.ones(length), **more}, id=str(number), length_from="reward")


@pytest.mark.parametrize(("count", "capacity"), [(1, 30), (5, 61), (40, 25)])
def test_a_batch_of_steps_is_its_steps_in_turn(count, capacity):
    together, apart, worlds = ep.ReplayBuffer(capacity), ep.ReplayBuffer(capacity), [World(count), World(count)]
    for _ in range(6):
        kept = worlds[0].run(together, 23)
        worlds[1].run(apart, 23, singly=True)
        batch = drawn(together, {"x": "x", "next": ep.Field("x", 1), "terminal": "is_terminal", "last": "is_last"})
        assert set(batch["x"]) == kept.keys() and batch["next"] == [x + 1 for x in batch["x"]]
        assert batch["terminal"] == [kept[x] == "terminated" for x in batch["x"]]
        assert batch["last"] == [kept[x] is not None for x in batch["x"]]
        assert held(together) == held(apart)


WRONG = {
    "shape": lambda steps: (steps | {"latent": np.zeros((4, 3))}, {}),
    "lacking key": lambda steps: ({"x": steps["x"], "reward": steps["reward"]}, {}),
    "further key": lambda steps: (steps | {"more": np.zeros(4)}, {}),
    "uneven counts": lambda steps: (steps | {"reward": np.zeros(3)}, {}),
    "fewer environments": lambda steps: ({k: v[:3] for k, v in steps.items()}, {"following": {"x": steps["x"][:3]}}),
    "no axis": lambda steps: (steps | {"reward": 1.0}, {}),
    "fractions": lambda steps: (steps | {"x": steps["x"] + 0.5}, {}),
    "flags": lambda steps: (steps, {"terminated": [True] * 5}),
    "where": lambda steps: (steps, {"where": [True] * 3}),
    "following": lambda steps: (steps, {"following": {"x": np.zeros((4, 2), int)}}),
}


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_batch_of_steps_changes_nothing(wrong):
    buffers, worlds = [ep.ReplayBuffer(30), ep.ReplayBuffer(30)], [World(4), World(4)]
    for buffer, world in zip(buffers, worlds, strict=True):
        world.run(buffer, 20)
    steps, options = WRONG[wrong]({"x": world.x, "reward": np.zeros(4), "latent": np.zeros((4, 2))})
    with pytest.raises(ep.DataError):
        buffer.add_batch(steps, **{"following": {"x": world.x + 1}} | options)
    for buffer, world in zip(buffers, worlds, strict=True):
        world.run(buffer, 3)
    assert held(buffers[0]) == held(buffers[1])


def test_tensors_are_steps_too():
    buffer, x = ep.ReplayBuffer(9), torch.tensor([1.0, 2.0], requires_grad=True)
    buffer.add_batch({"obs": {"x": x}}, following={"obs": {"x": x + 2}}, terminated=torch.tensor([False, True]))
    assert [(e["obs/x"][:].tolist(), e["is_terminal"][0]) for e in buffer.episodes()] == [([1, 3], 0), ([2, 4], 1)]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("prioritised", [False, True])
def test_returns_wait_for_their_steps(n, prioritised):
    buffer, world = ep.ReplayBuffer(50), World(3, seed=n)
    weights = buffer.priorities() if prioritised else "windows"
    fields = ["x", "n_step/return", "n_step/discount", "n_step/done", ep.Field("x", n, pad="edge")]
    fields = dict(zip(["x", "return", "discount", "done", "next"], fields, strict=True))
    for _ in range(12):
        kept, expected = world.run(buffer, 9), {}
        for x in kept:
            ahead = [y for y in range(x, x + n) if y in kept]
            if (ends := kept[ahead[-1]]) or len(ahead) == n:
                total = sum(y % 7 * 0.5 ** (y - x) for y in ahead)
                expected[x] = total, 0.5 ** len(ahead) * (ends != "terminated"), bool(ends), ahead[-1] + 1
        batch = drawn(
            buffer | ep.n_step(n, 0.5, offset=0, terminal="is_terminal", observation="x"), fields, weights=weights
        )
        assert {x: tuple(rest) for x, *rest in zip(*(batch[name] for name in fields), strict=True)} == expected


def test_stages_for_each_step_give_what_they_give_on_files():
    buffer, world = ep.ReplayBuffer(50), World(3)
    world.run(buffer, 30)
    stages = (
        ep.select("x", "reward")
        | ep.rename({"reward": "r"})
        | ep.normalize(ep.stats(buffer | ep.rename({"reward": "r"}), ["r"]))
        | ep.derive("double", lambda x: 2 * x, "x", per_step=True)
    )
    batches = iter(buffer | stages | ep.sample(None) | ep.batch(2000) | ep.collate())
    for _ in range(3):
        world.run(buffer, 11)
        copies = ep.source(list(buffer.episodes())) | stages | ep.segment(None) | ep.batch(50) | ep.collate()
        live, stored = (
            {*zip(*(plain(b[k]) for k in ("x", "r", "double")), strict=True)} for b in (next(batches), copies.peek())
        )
        assert live == stored and len(live) == 50
    with pytest.raises(TypeError, match="per_step=True"):
        buffer | ep.derive("total", np.cumsum, "reward") | ep.sample(None)


def test_extending_is_adding_each_step():
    lengths, extended, added = [4, 30, 1, 7], ep.ReplayBuffer(20), ep.ReplayBuffer(20)
    for number, length in enumerate(lengths):
        terminal = (np.arange(length) == length - 1) & (number % 2 == 0)
        extended.extend(ep.source([episode(number, length, is_terminal=terminal)]))
        for t in range(length):
            step, following = {"x": 1000 * number + t, "reward": 1.0}, {"x": 1000 * number + t + 1}
            added.add(step, following=following, terminated=terminal[t], truncated=t == length - 1)
        assert held(extended) == held(added)
    with pytest.raises(ep.DataError, match="more"):
        extended.extend([episode(9, 3, more=np.zeros(3))])
    assert held(extended) == held(added)


def test_extending_from_a_key_of_next_values_cuts_where_they_break():
    flat = {"x": [1, 2, 3, 7, 8], "next_x": [2, 3, 4, 8, 9]}
    (buffer := ep.ReplayBuffer(20)).extend([ep.Episode.from_arrays(flat)], following={"x": "next_x"})
    assert [e["x"][:].tolist() for e in buffer.episodes()] == [[1, 2, 3, 4], [7, 8, 9]]


@pytest.mark.parametrize("size", [2, 6, 100])
def test_half_of_every_batch_is_offline(size):
    buffer, world = ep.ReplayBuffer(20), World(2)
    offline = ep.source([episode(-1, 9), episode(-2, 4)]) | ep.sample(None)
    both = ep.mix([offline, buffer | ep.sample(None)], [1, 1], per=size)
    batches = iter(both | ep.batch(size) | ep.collate({"x": "x", "next": ep.Field("x", 1)}))
    for _ in range(20):
        kept, batch = world.run(buffer, 4), next(batches)
        online = batch["x"][batch["source"] == 1].tolist()
        assert len(online) == size // 2 == (batch["x"] < 0).sum() and kept.keys() >= set(online)
        assert (batch["next"] == batch["x"] + 1).all()


@pytest.mark.parametrize("crossing", [False, True])
@pytest.mark.parametrize("time_first", [False, True])
def test_written_values_stay_with_their_steps(crossing, time_first):
    buffer, world, latents = ep.ReplayBuffer(60, writable=["latent"]), World(3), {}
    source = buffer | ep.concat() if crossing else buffer
    batches = iter(source | ep.sample(3) | ep.batch(6) | ep.collate(["x", "latent"], time_first=time_first))
    world.run(buffer, 20)
    for turn in range(1, 30):
        batch = next(batches)
        before, kept = plain(batch), world.run(buffer, turn % 9)
        values = torch.stack([batch["x"], torch.full_like(batch["x"], turn)], -1).float()
        buffer.update(batch["segment_id"], {"latent": values}, time_first=time_first)
        latents |= {x: [x, turn] for x in batch["x"].flatten().tolist()}
        now = drawn(buffer, ["x", "latent"])
        assert dict(zip(now["x"], now["latent"], strict=True)) == {x: latents.get(x, [0, 0]) for x in kept}
        assert plain(batch) == before


def test_a_wrong_update_changes_nothing():
    buffer = ep.ReplayBuffer(60, writable=["latent", "reward"])
    World(3).run(buffer, 20)
    ids, before = drawn(buffer, ["x"], count=4)["segment_id"], held(buffer)
    for values in [{"x": np.ones(4)}, {"reward": np.ones(4), "latent": np.ones((4, 3))}, {"reward": np.ones(5)}]:
        with pytest.raises(ep.DataError):
            buffer.update(ids, values)
    assert held(buffer) == before


def test_each_new_step_comes_once_before_any_other():
    buffer, world = ep.ReplayBuffer(40), World(3)
    batches = iter(buffer | ep.sample(None, buffer.newest_first()) | ep.batch(8) | ep.collate(["x"]))
    queue = []
    for turns in [5, 0, 0, 1, 30, 2, 0, 0, 0, 0, 0, 1, 3]:
        before = len(world.steps)
        kept = world.run(buffer, turns)
        queue = [x for x in queue + [x for x, _ in world.steps[before:]] if x in kept]
        rows = next(batches)["x"].tolist()
        assert rows[: len(queue)] == queue[:8] and kept.keys() >= set(rows)
        queue = queue[8:]


def test_new_windows_cover_every_step_and_the_queue_is_saved():
    def batches(buffer):
        return iter(buffer | ep.sample(4, buffer.newest_first()) | ep.batch(2) | ep.collate(["x"]))

    buffer, restored = ep.ReplayBuffer(100), ep.ReplayBuffer(100)
    first = batches(buffer)
    buffer.extend([episode(0, 10), episode(1, 3), episode(2, 4)])
    assert next(first)["x"][:, 0].tolist() == [0, 4]
    restored.load_state_dict(buffer.state_dict())
    assert next(batches(restored))["x"][:, 0].tolist() == next(first)["x"][:, 0].tolist() == [6, 2000]


ACTOR = """
import sys, numpy as np, episodepipes as ep
with ep.ReplayBuffer(50, directory=sys.argv[1]) as buffer:
    for x in [1000 * number + t for number in map(int, sys.argv[2:]) for t in range(10)]:
        buffer.add({"x": x}, following={"x": x + 1}, terminated=x % 10 == 9)
"""


def test_a_learner_follows_the_folders_of_other_processes(tmp_path):
    (folder := tmp_path / "actors").mkdir()
    (learner := ep.ReplayBuffer(30)).follow(folder, every=0)
    batches = iter(learner | ep.sample(None) | ep.batch(2000) | ep.collate({"x": "x", "next": ep.Field("x", 1)}))
    for actor, numbers, kept in [("a", "12", [1, 2]), ("b", "34", [2, 3, 4]), ("a", "5", [3, 4, 5])]:
        run_script(tmp_path, ACTOR, folder / actor, *numbers)
        (folder / "half written.npz").write_bytes(b"PK")
        batch = next(batches)
        assert set(batch["x"].tolist()) == {1000 * number + t for number in kept for t in range(10)}
        assert (batch["next"] == batch["x"] + 1).all()


def test_an_early_draw_leaves_the_iterator_as_it_was():
    def batches(buffer):
        return iter(buffer | ep.sample(2) | ep.batch(4) | ep.collate(["x"]))

    early = batches(buffer := ep.ReplayBuffer(50, min_steps=10))
    for number in range(2):
        with pytest.raises(ep.NotReadyError, match="more for min_steps"):
            next(early)
        buffer.extend([episode(number, 6)])
    late = batches(buffer)
    assert [plain(next(early)) for _ in range(3)] == [plain(next(late)) for _ in range(3)]


@pytest.mark.parametrize("ahead", [False, True])
def test_closing_ends_a_wait(ahead):
    buffer, waiting, ended = ep.ReplayBuffer(9, wait=1e6), threading.Event(), []
    pipe = buffer | ep.sample(None) | ep.batch(1) | ep.collate()
    batches = iter(pipe := pipe | ep.prefetch("cpu") if ahead else pipe)
    buffer._ring.catch_up = waiting.set  # each look at the buffer calls it

    def wait():
        with pytest.raises((ep.WorkerError, StopIteration)) as error:
            next(batches)
        ended.append(error)

    (thread := threading.Thread(target=wait, daemon=True)).start()
    assert waiting.wait(60)
    pipe.close()
    thread.join(60)
    assert ended


WAITER = """
import sys, episodepipes as ep
buffer = ep.ReplayBuffer(9, wait=1e6)
buffer._ring.catch_up = lambda: print("waiting", flush=True)
pipe = buffer | ep.sample(None) | ep.batch(1) | ep.collate()
try:
    next(iter(pipe | ep.prefetch("cpu") if sys.argv[1] == "True" else pipe))
except KeyboardInterrupt:
    sys.exit(42)
"""


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.integration
def test_ctrl_c_ends_a_wait(tmp_path, ahead):
    with start_script(tmp_path, WAITER, str(ahead)) as process:
        assert process.stdout.readline().strip() == "waiting"
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(60) == 42


@pytest.mark.parametrize("with_next", [False, True])
def test_a_d4rl_file_beside_a_buffer_gives_only_true_transitions(tmp_path, with_next):
    names = {"observations": "observation", "actions": "action", "rewards": "reward", "terminals": "is_terminal"}
    offline = ep.open_dataset(write_d4rl(tmp_path / "d4rl.hdf5", with_next)) | ep.rename(names)
    online = ep.ReplayBuffer(99, dtypes={"observation": "float32"})
    for x in (900.0, 901.0):
        step = {"observation": np.full(3, x), "action": np.float32([x]), "reward": np.float32(x)}
        online.add(step, following={"observation": np.full(3, x + 1)})
    priorities = online.priorities(1)
    targets = ep.n_step(1, 0.5, offset=0, terminal="is_terminal", observation="observation")
    both = ep.mix([offline | targets | ep.sample(None), online | targets | ep.sample(None, priorities)], [1, 1])
    fields = ["observation", "n_step/return", "n_step/discount"]
    fields = {key: key for key in fields} | {"next": ep.Field("observation", 1, pad="edge")}
    batch = next(iter(both | ep.batch(512) | ep.collate(fields)))
    x, goes_on = batch["observation"][:, 0], batch["n_step/discount"] > 0
    assert set(x.tolist()) == {0, 1, 2, 3, 100, 101, 102, 200, 201, 202, 900, 901, *([4, 203] if with_next else [])}
    assert goes_on.equal(x != 102) and batch["next"][goes_on, 0].equal(x[goes_on] + 1)
    assert batch["n_step/return"].equal(x)
    priorities.update(batch, x % 100 + 1)
    assert priorities.importance(batch, 1).equal(torch.where(x == 901, 0.5, 1))
