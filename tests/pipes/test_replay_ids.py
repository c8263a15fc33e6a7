"""What is written back by `segment_id` reaches the buffer's own steps, and its folder. Every step has its own `x`."""

import numpy as np
import pytest
import torch

import episodepipes as ep


def filled(first=0, steps=12, capacity=20, length=6, **options):
    buffer = ep.ReplayBuffer(capacity, writable=["latent"], **options)
    for t in range(steps):
        buffer.add({"x": first + t, "latent": 0}, terminated=t % length == length - 1)
    return buffer


def files():
    return ep.source([ep.Episode.from_arrays({"x": -1 - np.arange(6), "latent": np.zeros(6, int)})] * 2)


def batch_of(windows, size=400):
    return (windows | ep.batch(size) | ep.collate(["x"])).peek()


def write_back(buffer, batch, convert=lambda ids: ids):
    buffer.update(convert(batch["segment_id"]), {"latent": batch["x"] + 1000})


def latents(buffer):
    return {x: z for e in buffer.episodes() for x, z in zip(e["x"][:].tolist(), e["latent"][:].tolist(), strict=True)}


def is_written(buffer):
    return all(latent == x + 1000 for x, latent in latents(buffer).items())


def mix(*pipes):
    return ep.mix(pipes, [1] * len(pipes))


one = ep.sample(None)
PIPES = {
    "mix": lambda a, b: mix(files() | one, a | one, b | one),
    "nested": lambda a, b: mix(mix(b | one, files() | one), mix(files() | one, a | one)),
    "concat": lambda a, b: mix(a | ep.concat() | ep.sample(3), b | ep.sample(3), files() | ep.concat() | ep.sample(3)),
    "merge": lambda a, b: ep.merge([files(), b.episodes(), a | ep.select("x")]) | one,
    "in order": lambda a, b: ep.mix([source | ep.segment(2) for source in (files(), a, b)]),
}


@pytest.mark.parametrize("pipe", PIPES)
def test_each_buffer_takes_only_its_own_rows(pipe):
    for convert in [torch.Tensor.tolist, lambda ids: ids.to(torch.int32).numpy()]:
        buffers = filled(0), filled(100)
        batch = batch_of(PIPES[pipe](*buffers))
        for buffer in buffers:
            write_back(buffer, batch, convert)
            assert is_written(buffer)


def test_rows_of_others_change_no_priority_and_have_an_importance_of_1():
    buffer, other = filled(0), filled(100)
    priorities = buffer.priorities(1)
    batch = batch_of(mix(files() | one, buffer | ep.sample(None, priorities), other | one))
    own = batch["source"] == 1
    priorities.update(batch["segment_id"], torch.where(own, batch["x"] + 1, 1e6))
    for alone in [files() | one, other | one]:
        priorities.update(ids := batch_of(alone)["segment_id"], np.full(400, 1e6))
        assert (priorities.importance(ids, 1) == 1).all()
    assert torch.allclose(priorities.importance(batch["segment_id"], 1), torch.where(own, 1 / (batch["x"] + 1), 1))
    assert priorities.importance([[-1, -1]], 1).tolist() == [0]


def test_any_number_of_buffers_are_told_apart():
    buffers = [filled(100 * number, 1) for number in range(70)]
    batch = batch_of(mix(*(buffer | one for buffer in buffers)), 256)
    for buffer in buffers:
        write_back(buffer, batch)
    assert all(map(is_written, buffers))


@pytest.mark.parametrize("crossing", [False, True])
@pytest.mark.parametrize("folder", [False, True])
def test_ids_hold_after_a_save_and_a_load(tmp_path, crossing, folder):
    directory = tmp_path if folder else None
    with filled(steps=39, directory=directory) as old:
        batch, state = batch_of((old | ep.concat() if crossing else old) | ep.sample(2)), old.state_dict()
    del old
    with filled(steps=0, directory=directory) as new:
        if not folder:
            new.load_state_dict(state)
        write_back(new, batch)
        assert is_written(new) and len(new) == 20


def test_a_copy_is_told_from_its_original_in_a_mix():
    batch_of((original := filled()) | one)
    (copy := filled(steps=0)).load_state_dict(original.state_dict())
    batch = batch_of(mix(copy | one, original | one))
    original.update(batch["segment_id"], {"latent": batch["source"]})
    assert set(latents(original).values()) == {1}


def test_batches_of_a_buffers_episodes_are_its_own_and_parts_of_them_are_refused():
    buffer = filled()
    for batch in buffer | ep.segment(2) | ep.batch(4) | ep.collate(["x"]):
        write_back(buffer, batch, torch.Tensor.tolist)
    assert is_written(buffer)
    with pytest.raises(ep.DataError, match=r"ep\.merge"):
        buffer.update(batch["segment_id"][:1], {"latent": [0]})


@pytest.mark.parametrize("length", [6, 99])
def test_updates_reach_the_folder_also_for_steps_that_have_left(tmp_path, length):
    expected = {}
    with filled(steps=0, capacity=10, directory=tmp_path, save_every=4) as buffer:
        for t in range(40):
            buffer.add_batch({"x": [t, 100 + t], "latent": [0, 0]}, terminated=t % length == length - 1)
            batch = batch_of(buffer | ep.sample(None, seed=t), 2)
            buffer.update(batch["segment_id"], {"latent": [t, t]})
            expected |= {t: 0, 100 + t: 0} | dict.fromkeys(batch["x"].tolist(), t)
        saved = {
            x: z
            for e in ep.list_files(tmp_path) | ep.read_npz()
            for x, z in zip(e["x"][:], e["latent"][:], strict=True)
        }
        assert all(saved[x] == expected[x] for x in range(20))  # as a kill would leave them
    with filled(steps=0, capacity=99, directory=tmp_path) as buffer:
        assert latents(buffer) == expected
        write_back(buffer, batch_of(buffer | one, 2000))
    with filled(steps=0, capacity=99, directory=tmp_path) as buffer:
        assert is_written(buffer)
