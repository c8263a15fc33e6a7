"""Pipes beside JAX, on two CPU devices."""

import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import episodepipes as ep
from support import episodes, plain, run_script

jax = pytest.importorskip("jax")


def over_devices():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))


def test_prefetch_lays_rows_over_a_sharding_and_leaves_text():
    batches = episodes(5, 4) | ep.segment(2) | ep.batch(4, pad=True) | ep.collate(["x", "task"])
    for got, wanted in zip(batches | ep.prefetch(over_devices()), list(batches), strict=True):
        assert list(got) == list(wanted) and got["task"] == wanted["task"]
        assert [shard.data.tolist() for shard in got["x"].addressable_shards] == wanted["x"].view(2, 2, 2).tolist()


def test_prefetch_finds_arrays_in_any_tree():
    (got,) = ep.source([({"a": [np.arange(2), None]}, "text", torch.ones(1))]) | ep.prefetch(jax.devices()[1])
    assert got[0]["a"][0].devices() == got[2].devices() == {jax.devices()[1]} and got[1] == "text"


def test_a_batch_that_the_devices_do_not_divide_is_refused_with_the_cure():
    with pytest.raises(ValueError, match=r'"x", of shape \[3\].*pad=True'):
        list(episodes(3) | ep.segment(None) | ep.batch(4) | ep.collate(["x"]) | ep.prefetch(over_devices()))


@pytest.mark.parametrize("value", [np.int64([2**31]), np.int64([-(2**31) - 1]), np.uint64([2**32])])
def test_an_integer_that_would_wrap_is_refused(value):
    with pytest.raises(ep.DataError, match=f'"time" holds {value[0]}'):
        list(ep.source([{"time": value}]) | ep.prefetch(jax.devices()[0]))


def test_a_state_loads_after_its_leaves_became_arrays():
    def build():
        return ep.mix([episodes(9, 7) | ep.segment(2) | ep.shuffle(), episodes(5) | ep.sample(2)], [1, 2]) | ep.take(9)

    next(iter(first := build()))
    (second := build()).load_state_dict(jax.tree.map(np.asarray, first.state_dict()))
    assert json.dumps(second.state_dict()) == json.dumps(first.state_dict())
    assert plain(second) == plain(build())[1:]


def test_a_buffers_state_loads_after_its_leaves_became_arrays():
    first, second = ep.ReplayBuffer(20), ep.ReplayBuffer(20)
    first.extend(episodes(5, 4) | ep.declare("x", unit="m"))
    priorities = first.priorities(1)
    batch = next(iter(first | ep.sample(None, first.newest_first(priorities)) | ep.batch(4) | ep.collate(["x"])))
    priorities.update(batch, [1, 2, 4, 8])
    second.load_state_dict(jax.tree.map(np.asarray, first.state_dict()))
    ids = jax.numpy.asarray(batch["segment_id"].numpy())
    weights = second.priorities(1).importance(ids, 1)
    assert isinstance(weights, jax.Array) and weights.tolist() == [1, 0.5, 0.25, 0.125]
    assert second.episodes().peek().meaning("x").unit == "m"


@pytest.mark.integration
def test_shard_knows_the_processes_of_jax(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import socket, subprocess, sys
        if len(sys.argv) == 1:
            with socket.socket() as free:
                free.bind(("127.0.0.1", 0))
                address = f"127.0.0.1:{free.getsockname()[1]}"
            ranks = [subprocess.Popen([sys.executable, __file__, address, rank]) for rank in "01"]
            sys.exit(any([rank.wait() for rank in ranks]))
        import jax, numpy as np, episodepipes as ep
        address, rank = sys.argv[1], int(sys.argv[2])
        jax.config.update("jax_cpu_collectives_implementation", None)  # nothing else is to listen
        jax.distributed.initialize(
            address, 2, rank, [0], cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
        rows = ep.source(range(8)) | ep.shard() | ep.batch(4) | ep.map(np.array)
        (batch,) = rows | ep.prefetch(jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data")))
        own = np.concatenate([shard.data for shard in batch.addressable_shards]).tolist()
        sys.stdout.write(f"{batch.shape} {own} {'torch' in sys.modules}\\n")
        """,
    )
    assert sorted(out.splitlines()) == ["(8,) [0, 2, 4, 6] False", "(8,) [1, 3, 5, 7] False"]


def test_batches_that_jax_holds_are_never_overwritten(workers):
    rows = episodes(60, side=128) | ep.segment(4, 1) | ep.batch(2, pad=True)
    wanted = [batch["image"].numpy().copy() for batch in rows | ep.collate(["image"], workers=0)]
    moved = rows | ep.collate(["image"], output="numpy", **workers) | ep.prefetch(jax.devices()[0])
    kept = [batch["image"] for batch in moved]
    assert len(kept) == len(wanted) and all(map(np.array_equal, kept, wanted))


def test_ids_of_many_files_stay_apart_in_32_bits(tmp_path):
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", x=np.arange(4) + 4 * number, terminals=np.arange(4) % 2 == 1)
    rows = ep.list_files(tmp_path) | ep.read_npz() | ep.cut(ends="terminals") | ep.segment(None) | ep.batch(14)
    wide = (rows | ep.collate(["x"])).peek()["segment_id"].numpy()
    low, start, high = np.int64(jax.numpy.asarray((rows | ep.collate(["x"], output="numpy")).peek()["segment_id"])).T
    assert wide.max() > 2**32 and np.array_equal(np.stack([low + (high << 32), start], 1), wide)
    with pytest.raises(ep.DataError, match='"segment_id" holds'):
        list(rows | ep.collate(["x"]) | ep.prefetch(jax.devices()[0]))


@pytest.mark.parametrize("earlier", [0, 2**24, 2**40])
def test_writing_back_by_ids_that_went_through_jax(earlier):
    buffer = ep.ReplayBuffer(99, writable=["latent"])
    buffer._ring.store.begun = earlier  # as after so many episodes
    for t in range(12):
        buffer.add({"x": -t, "latent": 0}, terminated=t % 3 == 2)
    files = episodes(4) | ep.derive("latent", lambda x: x, "x") | ep.sample(None)
    both = ep.mix([files, buffer | ep.sample(None)], [1, 1]) | ep.batch(256)
    batch = next(iter(both | ep.collate(["x"], output="numpy") | ep.prefetch(jax.devices()[0])))
    buffer.update(batch, {"latent": batch["x"]})
    assert [value for episode in buffer.episodes() for value in episode["latent"][:]] == list(range(0, -12, -1))


@pytest.mark.integration
def test_the_example_resumes_to_the_same_weights_after_a_kill(tmp_path):
    rng = np.random.default_rng(0)
    for number, length in enumerate(rng.integers(3, 40, 150)):
        action = rng.normal(size=(length, 2)).astype(np.float32)
        reward = action.cumsum(0) @ np.float32([1, -2]) / np.arange(1, length + 1, dtype=np.float32)
        np.savez(tmp_path / f"{number}.npz", action=action, reward=reward)
    (results := tmp_path / ".results").mkdir()

    def train(name, kill_after=None):
        command = [sys.executable, Path(__file__).parents[2] / "examples/train_jax.py", tmp_path, results / name]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            steps = len(list(islice(process.stdout, kill_after)))
            if kill_after:
                process.kill()
        assert kill_after or process.returncode == 0
        return steps, np.load(results / name)["weights"]

    steps, whole = train("whole.npz")
    train("killed.npz", kill_after=5)
    rest, resumed = train("killed.npz")
    assert 0 < rest <= steps - 5 and np.array_equal(resumed, whole) and np.allclose(whole, [1, -2], atol=0.3)


@pytest.mark.parametrize("cut", [ep.segment(4), ep.pack(4, split=True)])
def test_a_sharding_divides_the_rows_where_time_comes_first(cut):
    batches = episodes(8, 8) | cut | ep.batch(4) | ep.collate(["x"], time_first=True, output="numpy")
    batch = (batches | ep.prefetch(over_devices())).peek()
    shapes = {key: value.addressable_shards[0].data.shape for key, value in batch.items()}
    assert shapes["x"] == shapes["mask"] == (4, 2) and shapes["segment_id"][-2:] == (2, 2)


def test_a_time_that_would_be_rounded_is_refused():
    to_jax = ep.prefetch(jax.devices()[0])
    with pytest.raises(ep.DataError, match="round to 1700000000"):
        list(ep.source([{"timestamp": np.float64([1.7e9 + 0.1])}]) | to_jax)
    assert len(list(ep.source([{"timestamp": np.float64([0.1]), "reward": np.float64([1e9 + 0.1])}]) | to_jax)) == 1


def test_augment_says_where_it_belongs():
    with pytest.raises(TypeError, match="before prefetch"):
        list(ep.source([{"image": jax.numpy.ones((1, 3, 4, 4))}]) | ep.augment(abs, ["image"]))


def test_collect_takes_the_actions_and_states_of_a_policy_in_jax():
    import gymnasium

    def policy(observation):
        return jax.numpy.int32(1), {"lstm": (jax.numpy.ones(2, jax.numpy.bfloat16), jax.numpy.zeros(3))}

    next(ep.collect(gymnasium.make("CartPole-v1"), policy, buffer := ep.ReplayBuffer(9), extras=True))
    episode = buffer.episodes().peek()
    assert [episode[key][0].tolist() for key in ("action", "lstm/0", "lstm/1")] == [1, [1, 1], [0, 0, 0]]
