import gc
import io
import multiprocessing
import os
import pickle
import signal
import threading
from collections import Counter

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.formats.npz.format import Npz
from support import contents, plain, resources

FIELDS = {"x": "x", "next": ep.Field("x", 1), "a": "a", "first": "is_first", "end": "is_terminal"}


def fill(buffer, *lengths, env=0, first=0, ended=True):
    """`x` is 10000 * episode + step, and the action is its negative."""
    for number, length in enumerate(lengths, first):
        for x in range(10_000 * number, 10_000 * number + length):
            last = ended and x % 10_000 == length - 1
            buffer.add({"x": x, "a": -x}, following={"x": x + 1}, terminated=last, env=env)
    return buffer


def drawn(source, length, count=2000, *weights, fields=FIELDS, **options):
    return (source | ep.sample(length, *weights, **options) | ep.batch(count) | ep.collate(fields)).peek()


def held(buffer):
    return [(episode.number, contents(episode)) for episode in buffer.episodes()]


@pytest.mark.parametrize("weights", ["windows", "episodes"])
def test_no_window_crosses_unless_asked_and_every_start_occurs(weights):
    buffer = fill(ep.ReplayBuffer(1000), 999, 999)
    batch = drawn(buffer, 990, 300, weights)
    assert set(batch["x"][:, 0].tolist()) == set(range(10_000, 10_010)) and (batch["x"].diff() == 1).all()
    crossing = drawn(buffer | ep.concat({"next": ("x", 1)}), 999, 50, weights, fields=["x", "next", "is_first"])
    assert set(crossing["x"][:, 0].tolist()) == {998, 10_000} and (crossing["next"] == crossing["x"] + 1).all()
    assert (crossing["is_first"] == (crossing["x"] == 10_000)).all()
    assert set(drawn(fill(ep.ReplayBuffer(9), 2), 1, 50, weights)["x"].flatten().tolist()) == {0, 1}


@pytest.mark.parametrize("seed", range(3))
def test_several_environments_against_a_list(seed):
    rng, buffer, steps, current = np.random.default_rng(seed), ep.ReplayBuffer(90), [], [0, 10_000, 20_000]
    for count in range(1, 401):
        env = int(rng.choice(3, p=[0.7, 0.25, 0.05]))
        x, ends, cut = current[env], rng.random() < 0.08, rng.random() < 0.04
        buffer.add({"x": x, "a": -x}, following={"x": x + 1}, terminated=ends, env=env)
        steps.append((env, x, ends))
        current[env] = 10_000 * (count + 2) if ends or cut else x + 1
        if count % 100 == 0:
            kept, batch = {x: ends for _, x, ends in steps[-90:]}, drawn(buffer, 3)
            assert set(batch["x"][:, 0].tolist()) == {x for x in kept if x + 2 in kept} and len(buffer) == 90
            assert (batch["next"] == batch["x"] + 1).all() and (batch["a"] == -batch["x"]).all()
            assert batch["end"].tolist() == [[kept[x] for x in row] for row in batch["x"].tolist()]
            assert (batch["first"] == (batch["x"] % 10_000 == 0)).all()
            assert (batch["segment_id"][:, 1] == batch["x"][:, 0] % 10_000).all()
            for lane in buffer | ep.concat({"stack": ("x", [-2, 0, 1])}):
                own = [x for env, x, _ in steps[-90:] if env == lane.number % 2**48]
                assert lane["stack"][:].tolist() == [[x - min(2, x % 10_000), x, x + 1] for x in own]


def test_rows_with_their_own_flags_and_nested_keys():
    buffer = ep.ReplayBuffer(9, dtypes={"reward": "float32"})
    for t, reward in enumerate([0, 0.5, 1, 0, 2]):
        buffer.add({"obs": {"x": torch.tensor([t])}, "reward": reward, "is_first": t == 3, "is_terminal": t == 4})
    first, second = (found for _, found in held(buffer))
    assert first == {
        "obs/x": [[0], [1], [2]],
        "reward": [0, 0.5, 1],
        "is_first": [True, False, False],
        "is_terminal": [False] * 3,
        "is_last": [False, False, True],
    }
    assert second["is_terminal"] == second["is_last"] == [False, True]


@pytest.mark.parametrize(
    ("step", "following", "cause"),
    [
        ({"x": 3}, {"x": 4}, 'has the keys "x", but'),
        ({"x": 3, "a": 0, "b": 0}, {"x": 4}, "has the keys"),
        ({"x": 9, "a": [0, 0]}, {"x": 4}, r'int64 \[2\] for "a"'),
        ({"x": 9, "a": 0.5}, {"x": 4}, "cannot hold"),
        ({"x": 9, "a": "left"}, {"x": 4}, 'for "a"'),
        ({"x": 9, "a": [[0], []]}, {"x": 4}, "a dict of arrays"),
        ({"x": 9, "a": 0}, None, "following= has the keys"),
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(step, following, cause):
    buffer = fill(ep.ReplayBuffer(3), 3, ended=False)
    before = held(buffer)
    with pytest.raises(ep.DataError, match=cause):
        buffer.add(step, following=following)
    assert held(buffer) == before


def test_sampling_too_early_says_how_many_steps_are_needed():
    for buffer, cause in [
        (ep.ReplayBuffer(99), "needs 5 steps of one episode.*add 5 more"),
        (fill(ep.ReplayBuffer(99), 3, 2), "at most 3: add 2 more"),
        (fill(ep.ReplayBuffer(99, min_steps=20), 8), "has 8 steps, and needs 12 more"),
    ]:
        with pytest.raises(ep.DataError, match=cause):
            drawn(buffer, 5)


def test_a_batch_sees_the_latest_steps_and_the_same_adds_give_the_same_batches():
    def run(seed):
        buffer, seen = ep.ReplayBuffer(4), []
        batches = iter(buffer | ep.sample(1, seed=seed) | ep.batch(64) | ep.collate(["x"]))
        for number in range(5):
            fill(buffer, 4, first=number)
            seen.append(next(batches)["x"])
            assert (seen[-1] // 10_000 == number).all()
        return plain(seen)

    assert run(0) == run(0) != run(1)


def test_a_reference_keeps_its_rows_and_nothing_else_does(no_gc):
    buffer = fill(ep.ReplayBuffer(100), 50)
    window, crossing = (buffer | ep.sample(50)).peek(), (buffer | ep.concat({"before": ("x", -2)})).peek()
    fill(buffer, 9000, first=1)
    assert window["x"].tolist() == list(range(50)) and window["a"][-1] == -49
    assert crossing["before"][:].tolist() == [0, 0, *range(48)] and not crossing["is_last"][:-1].any()
    assert pickle.loads(pickle.dumps(window))["x"].tolist() == list(range(50))
    del window, crossing
    assert not list(buffer._ring.store.pins.slots()) and buffer._ring.store.pool.size < 400


def test_one_thread_adds_while_another_samples_large_batches(no_gc):
    before, buffer = resources(), ep.ReplayBuffer(200, min_steps=30, wait=np.inf)

    def add():
        for x in range(1500):
            buffer.add({"x": x, "image": np.full((128, 128), x, np.int32)}, truncated=x % 70 == 69)

    batches = buffer | ep.sample(16) | ep.batch(9) | ep.collate(time_first=True) | ep.prefetch() | ep.take(30)
    (adder := threading.Thread(target=add)).start()
    for batch in batches:
        assert (batch["x"].diff(dim=0) == 1).all() and (batch["image"] == batch["x"][..., None, None]).all()
    adder.join()
    assert resources() <= before


def shares(batch):
    return {x: count / len(batch["x"]) for x, count in Counter(batch["x"][:, 0].tolist()).items()}


def test_recency():
    buffer = fill(ep.ReplayBuffer(4), 9)
    assert shares(drawn(buffer, 2, 5000, buffer.recency(1))) == pytest.approx({5: 1 / 7, 6: 2 / 7, 7: 4 / 7}, abs=0.03)
    fill(buffer := ep.ReplayBuffer(900), 3, *[1] * 800)  # guessing would never find these
    assert shares(drawn(buffer, 2, 900, buffer.recency(1))) == pytest.approx({0: 1 / 3, 1: 2 / 3}, abs=0.06)


@pytest.mark.parametrize("crossing", [False, True])
def test_priorities(crossing):
    buffer = fill(ep.ReplayBuffer(5), 2, 4)
    source, priorities = buffer | ep.concat() if crossing else buffer.episodes(), buffer.priorities(alpha=0.5)
    batch = drawn(source, 2, 500, priorities, fields=["x"])
    wanted = {1: 0, 10_000: 1, 10_001: 4, 10_002: 25}
    priorities.update(batch["segment_id"], [wanted[x] for x in batch["x"][:, 0].tolist()])
    batch = drawn(source, 2, 5000, priorities, fields=["x"])
    found = {x: share for x, share in shares(batch).items() if share > 0.005}
    assert found == pytest.approx({10_000: 1 / 8, 10_001: 2 / 8, 10_002: 5 / 8}, abs=0.03)
    rows = [batch["x"][:, 0].tolist().index(x) for x in (10_000, 10_002)]
    assert priorities.importance(batch["segment_id"][rows], beta=1).tolist() == pytest.approx([1, 0.2])

    fill(buffer, 3, first=2)  # which pushes three steps out, and comes with the highest priority
    priorities.update(batch["segment_id"][rows], [1e6, 1])
    found = shares(drawn(source, 2, 5000, priorities, fields=["x"]))
    expected = {10_002: 1, 20_000: 5, 20_001: 5} | ({10_003: 1} if crossing else {})
    assert found == pytest.approx({x: weight / sum(expected.values()) for x, weight in expected.items()}, abs=0.03)
    with pytest.raises(ValueError, match="finite"):
        priorities.update(batch["segment_id"][rows], [np.nan, 1])


def test_chains_that_cannot_work():
    buffer = fill(ep.ReplayBuffer(9), 5)
    for chain, cause in [
        (ep.derive("y", np.cumsum, "x") | ep.sample(2), "per_step=True"),
        (ep.filter(len) | ep.concat() | ep.sample(2), "needs all its steps"),
        (ep.concat() | ep.n_step(2, 0.5, offset=0, terminal=None) | ep.sample(2), "cannot follow"),
        (ep.sample(2, ep.ReplayBuffer(9).recency(1)), "not this pipe's source"),
        (ep.sample(2, buffer.priorities(), pad="start"), "choose the start"),
        (ep.sample(2) | ep.batch(2) | ep.collate(workers=1, executor="processes"), "other processes"),
    ]:
        with pytest.raises(TypeError, match=cause):
            buffer | chain
    with pytest.raises(ep.DataError, match="following="):
        (buffer | ep.concat({"next": ("a", 1)})).peek()


def test_a_state_gives_the_same_batches():
    def pipe(buffer):
        return buffer | ep.sample(2, buffer.priorities()) | ep.batch(8) | ep.collate(FIELDS)

    old, new = fill(fill(ep.ReplayBuffer(20), 9, 7), 8, env=1, first=5, ended=False), ep.ReplayBuffer(20)
    batches = iter(running := pipe(old))
    old.priorities().update(next(batches)["segment_id"], range(8))
    torch.save({"buffer": old.state_dict(), "pipe": running.state_dict()}, file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    new.load_state_dict(state["buffer"])
    (resumed := pipe(new)).load_state_dict(state["pipe"])
    for buffer in (old, new):
        buffer.add({"x": 50_008, "a": 0}, following={"x": 50_009}, env=1)
    assert held(new) == held(old) and plain(next(iter(resumed))) == plain(next(batches))
    with pytest.raises(ep.StateError, match="version 2"):
        new.load_state_dict({**state["buffer"], "version": 2})


def test_a_directory_is_restored_after_a_kill(tmp_path):

    def run():
        buffer = fill(ep.ReplayBuffer(99, directory=tmp_path, save_every=4), 6, 3)
        fill(buffer, 10, env=1, first=2, ended=False)
        pytest.MonkeyPatch().setattr("os.replace", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        fill(buffer, 2, first=3)

    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and ".3.npz.tmp" in os.listdir(tmp_path)
    with ep.ReplayBuffer(12, directory=tmp_path) as buffer:
        expected = fill(fill(ep.ReplayBuffer(12), 6, 3), 8, env=1, first=2, ended=False)
        expected.end_episode(1)
        assert held(buffer) == held(expected)
        with pytest.raises(ep.StorageError, match="another ReplayBuffer"):
            ep.ReplayBuffer(12, directory=tmp_path)
        fill(buffer, 2, first=7, ended=False)
    assert sorted(os.listdir(tmp_path)) == [".buffer.index", "0.npz", "1.npz", "2.npz", "3.npz"]
    files = list(ep.list_files(tmp_path) | ep.read_npz())
    assert [episode["x"][:].tolist()[-1] for episode in files] == [6, 10_003, 20_008, 70_002]
    assert (files[2]["is_last"][-1], files[2]["is_terminal"][-1], files[2].meta["replay/version"]) == (True, False, 1)
    assert np.concatenate([episode["replay/step"][:] for episode in files]).tolist() == list(range(19))


@pytest.mark.parametrize("capacity", [1, 7, 30])
def test_episodes_that_outgrow_the_buffer_are_saved_whole(tmp_path, capacity):
    with ep.ReplayBuffer(capacity, directory=tmp_path, save_every=5) as buffer:
        fill(buffer, 2, env=2, first=2, ended=False)  # and then stands still
        for t in range(40):
            for env in (0, 1):
                x = 10_000 * env + t
                buffer.add({"x": x, "a": -x}, following={"x": x + 1}, terminated=t == 39 and env == 0, env=env)
    with ep.ReplayBuffer(999, directory=tmp_path) as buffer:
        found = [found["x"] for _, found in held(buffer)]
        assert found == [list(range(x, x + steps + 1)) for x, steps in [(20_000, 2), (0, 40), (10_000, 40)]]
    assert sum(episode["is_last"][:].sum() for episode in ep.list_files(tmp_path) | ep.read_npz()) == 3


def test_crossing_windows_have_both_flags():
    lane = contents((fill(fill(ep.ReplayBuffer(9), 2, 1), 2, first=2, ended=False) | ep.concat()).peek())
    assert (lane["is_first"], lane["is_last"]) == ([1, 0, 1, 1, 0], [0, 1, 1, 0, 0])


def test_priorities_serve_one_length_and_one_alpha():
    buffer = fill(ep.ReplayBuffer(9), 5)
    drawn(buffer, 1, 5, buffer.priorities(1))
    with pytest.raises(ValueError, match="one kind of window"):
        drawn(buffer, 3, 5, buffer.priorities(1))
    (other := ep.ReplayBuffer(9)).priorities(0.5)
    with pytest.raises(ValueError, match="alpha"):
        other.load_state_dict(buffer.state_dict())


def test_a_failed_save_is_tried_again(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with ep.ReplayBuffer(9, directory=tmp_path) as buffer:
        with monkeypatch.context() as patch, pytest.raises(ep.StorageError, match="No space left"):
            patch.setattr("os.fsync", full)
            fill(buffer, 2)
        fill(buffer, 1, first=1)
    assert sorted(os.listdir(tmp_path)) == [".buffer.index", "0.npz", "1.npz"]


def test_a_folder_of_other_files_or_of_a_later_version_is_refused(tmp_path):
    for marks, cause in [({}, "not saved by a ReplayBuffer"), ({"replay/version": 2}, "version 2")]:
        np.savez(tmp_path / "0.npz", x=[1], **marks)
        with pytest.raises(ep.StateError, match=cause):
            ep.ReplayBuffer(9, directory=tmp_path)
    gc.collect()
    assert os.listdir(tmp_path) == ["0.npz"]


@pytest.mark.parametrize("time_first", [False, True])
def test_large_batches_are_whole_with_their_padding_stacks_and_dtypes(time_first):
    buffer, frames = ep.ReplayBuffer(100), np.random.default_rng(0).random((41, 3, 1001), np.float32)
    for step in range(40):
        buffer.add({"x": frames[step], "y": -frames[step]}, following={"x": frames[step + 1]})
    fields = {"x": "x", "stack": ep.Field("x", [-2, 1], stack=True), "y": ep.Field("y", dtype=torch.bfloat16)}
    batch = (buffer | ep.sample(30) | ep.batch(23) | ep.collate(fields, time_first=time_first)).peek()
    steps = batch["segment_id"][:, 1:] + torch.arange(30)
    steps, frames = steps.T if time_first else steps, torch.from_numpy(frames)
    earlier = frames[steps - 2] * (steps >= 2)[:, :, None, None]
    assert (steps < 2).any() and torch.equal(batch["stack"], torch.cat([earlier, frames[steps + 1]], 2))
    assert torch.equal(batch["x"], frames[steps]) and torch.equal(batch["y"], -frames[steps].bfloat16())


@pytest.mark.parametrize(
    "step", [{"replay/step": 1}, {"replay": {"env": 1}}, {"a/b": 1, "a": {"b": 2}}, {"a\0b": 1}], ids=repr
)
def test_keys_that_a_folder_cannot_keep_are_refused_at_add(step):
    buffer = ep.ReplayBuffer(9)
    with pytest.raises(ep.DataError, match=r"replay/|a/b|x00"):
        buffer.add(step)
    buffer.add({"x": 1})
    assert len(buffer) == 1


def reopen(folder, capacity, monkeypatch):
    """The steps of a buffer on the folder, and the names of the files that it opened."""
    opened, real = set(), Npz.open
    with monkeypatch.context() as patch:
        patch.setattr(Npz, "open", lambda self, file: (opened.add(file.name), real(self, file))[1])
        with ep.ReplayBuffer(capacity, directory=folder) as buffer:
            return [int(x) for episode in buffer.episodes() for x in episode["x"][:]], opened


def test_reopening_opens_only_the_files_that_it_restores_or_does_not_know(tmp_path, monkeypatch):
    with ep.ReplayBuffer(4, directory=tmp_path) as buffer:
        for t in range(20):
            buffer.add({"x": t}, terminated=t % 2 == 1)
    assert reopen(tmp_path, 4, monkeypatch) == ([16, 17, 18, 19], {"8.npz", "9.npz"})
    assert reopen(tmp_path, 6, monkeypatch) == (list(range(14, 20)), {"7.npz", "8.npz", "9.npz"})
    (tmp_path / "9.npz").replace(tmp_path / "2.npz")
    (tmp_path / "8.npz").unlink()
    assert reopen(tmp_path, 4, monkeypatch) == ([14, 15, 18, 19], {"2.npz", "7.npz"})


def test_a_damaged_index_of_a_folder_changes_no_step(tmp_path, monkeypatch):
    with ep.ReplayBuffer(2, directory=tmp_path) as buffer:
        for t in range(6):
            buffer.add({"x": t}, terminated=t % 2 == 1)
    sound = (index := tmp_path / ".buffer.index").read_bytes()
    for place in range(0, len(sound), 23):
        for damaged in (sound[:place], sound[:place] + bytes([sound[place] ^ 5]) + sound[place + 1 :]):
            index.write_bytes(damaged)
            assert reopen(tmp_path, 2, monkeypatch)[0] == [4, 5]
