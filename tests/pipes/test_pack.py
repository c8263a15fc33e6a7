import json
import random
from itertools import islice

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.core.packs import assign_rows
from support import Broken, check_resumes, episodes, plain, write_npz


def best_fit(lengths, length):
    """The fill of each row, by the plain method."""
    rows = []
    for size in sorted(lengths, reverse=True):
        fullest = max((used for used in rows if used + size <= length), default=None)
        if fullest is None:
            rows.append(size)
        else:
            rows[rows.index(fullest)] += size
    return sorted(rows)


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_as_full_as_by_plain_best_fit(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, rng.integers(2, 41), rng.integers(1, 300))
    assert sorted(np.bincount(assign_rows(lengths, 40), lengths)) == best_fit(lengths, 40)


def test_the_order_of_rows_does_not_follow_their_lengths():
    lengths = np.random.default_rng(0).integers(5, 200, 5000)
    rows = assign_rows(lengths, 256)
    assert abs(np.corrcoef(rows, lengths)[0, 1]) < 0.05 and lengths.sum() > 0.98 * 256 * (rows.max() + 1)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_packed_chain_gives_each_step_once_with_its_own_neighbours(seed, tmp_path):
    rng = random.Random(seed)
    lengths, length = [rng.randint(0, 12) for _ in range(rng.randint(1, 12))] + [5], rng.randint(3, 14)
    source = write_npz(tmp_path, *lengths) | ep.read_npz() if seed % 2 else episodes(*lengths)
    rows, time_first = source | ep.shuffle() | ep.pack(length, split=True), rng.random() < 0.3
    fields = {"x": "x", "around": ep.Field("x", [-1, 1], pad="edge")}
    seen, state, more = [], None, True
    while more:  # each turn is a job that is stopped, and goes on with other settings
        world, size, count, states = rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 3), set()
        for rank in range(world):
            share = rows | ep.shard("pad", rank=rank, world_size=world) | ep.batch(size, pad=True)
            with share | ep.collate(fields, time_first=time_first, output="numpy", workers=rng.choice([0, 2])) as pipe:
                if state is not None:
                    pipe.load_state_dict(json.loads(state))
                more = len(found := list(islice(pipe, count))) == count
                states.add(json.dumps(pipe.state_dict()))
            for batch in found:
                batch = {key: value.swapaxes(0, 1) if time_first else value for key, value in batch.items()}
                real, (number, step) = batch["mask"], batch["segment_id"][batch["mask"]].T
                assert real.shape == (size, length) and (np.diff(real.astype(int)) <= 0).all()
                assert not any(batch[key][~real].any() for key in ("x", "around", "is_first"))
                assert (batch["segment_id"][~real] == -1).all() and (batch["x"][real] == 1000 * number + step).all()
                assert (batch["is_first"][real] == (step % length == 0)).all()
                assert (np.diff(batch["x"])[(real & ~batch["is_first"])[:, 1:]] == 1).all()
                around = (step[:, None] + [-1, 1]).clip(0, np.take(lengths, number)[:, None] - 1)
                assert (batch["around"][real] == 1000 * number[:, None] + around).all()
                seen += batch["x"][real].tolist()
        (state,) = states
    assert sorted(seen) == [1000 * number + t for number, steps in enumerate(lengths) for t in range(steps)]


def test_resumes_with_the_same_batches_on_any_workers(workers):
    def build(**options):
        fields = {"x": "x", "task": "task", "goal": ep.Field("x", goal=ep.Goal(later=0.5, other=0.5))}
        return episodes(5, 2, 7, 3, 1) | ep.shuffle() | ep.pack(7) | ep.batch(2) | ep.collate(fields, **options)

    assert plain(build(**workers)) == plain(build(workers=0))
    check_resumes(lambda: build(workers=0))


def test_meta_comes_for_each_step_and_a_mix_tells_its_pipes_apart():
    rows = ep.mix([episodes(1, 2) | ep.pack(4), episodes(3) | ep.pack(4)]) | ep.batch(2)
    batch = (rows | ep.collate(["x", "task"])).peek()
    found = sorted(zip(batch["source"].tolist(), [row[:3] for row in batch["task"]], strict=True))
    assert found == [([0, 0, 0, -1], ["task 0", "task 1", "task 1"]), ([1, 1, 1, -1], ["task 0"] * 3)]


def test_a_damaged_episode_masks_its_row_once():
    damaged = ep.Episode("damaged", 3, {"x": Broken(3, ValueError("bad"))})
    rows = ep.source([*episodes(4), damaged]) | ep.pack(4) | ep.batch(2) | ep.collate(["x"], max_errors=1)
    with pytest.warns(ep.DataWarning):
        assert [batch["mask"].sum(1).tolist() for batch in rows] == [[4, 0]]


def test_a_buffer_is_packed_without_steps_whose_stacks_are_gone():
    buffer = ep.ReplayBuffer(7)
    buffer.extend(episodes(5, 4))
    batch = (buffer | ep.pack(8) | ep.batch(1) | ep.collate([ep.Field("x", [-1, 0], pad="edge")])).peek()
    assert batch["x"][batch["mask"]].tolist() == [
        [2, 3],
        [3, 4],
        [1000, 1000],
        [1000, 1001],
        [1001, 1002],
        [1002, 1003],
    ]


def test_refusals():
    with pytest.raises(ep.DataError, match=r"1 has 9 steps.*split=True"):
        list(episodes(3, 9) | ep.pack(8))
    with pytest.raises(TypeError, match="takes episodes"):
        episodes(3) | ep.segment(2) | ep.pack(8)
    with pytest.raises(ValueError, match="packed rows"):
        list(ep.mix([episodes(3) | ep.pack(4), episodes(4) | ep.segment(4)]) | ep.batch(2) | ep.collate())
    with pytest.raises(ValueError, match="needs a mask"):
        list(episodes(3) | ep.pack(4) | ep.batch(1) | ep.collate(mask=None))
    assert list(ep.source([]) | ep.pack(4)) == []


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("cut", [ep.pack(4), ep.segment(4, pad="end")])
def test_a_buffer_takes_values_back_as_the_batch_has_them(cut, time_first):
    buffer = ep.ReplayBuffer(12, writable=["h"])
    for step in range(14):
        buffer.add({"x": step + 1, "h": 0}, terminated=step in (3, 6, 9))
    batch = (buffer.episodes() | cut | ep.batch(4, pad=True) | ep.collate(["x"], time_first=time_first)).peek()
    buffer.update(batch, {"h": batch["x"]})
    assert np.concatenate([episode["h"][:] for episode in buffer.episodes()]).tolist() == list(range(3, 15))


def test_packed_steps_have_a_priority_each():
    buffer = ep.ReplayBuffer(12)
    priorities = buffer.priorities(alpha=1)
    for step in range(3):
        buffer.add({"x": step + 1}, terminated=True)
    batch = (buffer.episodes() | ep.pack(4) | ep.batch(1) | ep.collate(["x"])).peek()
    priorities.update(batch, batch["x"])
    assert np.allclose(priorities.importance(batch, 1) * batch["x"], [[1, 1, 1, 0]])
