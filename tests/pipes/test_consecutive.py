import itertools

import numpy as np
import pytest
import torch

import episodepipes as ep
from support import check_resumes

LENGTHS = [7, 2, 0, 12, 3, 6, 1, 9]
pytestmark = pytest.mark.filterwarnings("ignore:.*episodes are left out")


def episodes(flags=False):
    """`x` is 100 * episode + step."""

    def one(number, length):
        arrays = {"x": 100 * number + np.arange(length)} | ({"is_first": np.arange(length) == 0} if flags else {})
        return ep.Episode.from_arrays(arrays, id=str(number))

    return ep.source([one(number, length) for number, length in enumerate(LENGTHS, 1)])


def by_hand(runs, length, rows, overlap=0):
    """Each batch's `x`, and which of its rows start anew."""
    waiting, left = [run for run in runs if run], [[] for _ in range(rows)]
    while waiting or any(left):
        fresh = []
        for row in range(rows):
            fresh.append(bool(waiting and not left[row]))
            left[row] = waiting.pop(0) if fresh[-1] else left[row]
        yield [(run + [0] * length)[:length] for run in left], fresh
        left = [run[length - overlap :] if len(run) > length else [] for run in left]


def seen(batches):
    for batch in batches:
        assert not batch["is_first"][:, 1:].any() and (batch["mask"] == (batch["x"] > 0)).all()
        yield batch["x"].tolist(), batch["is_first"][:, 0].tolist()


def runs_of(items):
    return [item["x"][:].tolist() for item in items]


@pytest.mark.parametrize(("length", "rows"), [(1, 1), (3, 2), (4, 3), (5, 20)])
@pytest.mark.parametrize("flags", [False, True])
def test_episodes_against_lists(length, rows, flags):
    pipe = episodes(flags) | ep.shuffle() | ep.consecutive(length) | ep.batch(rows) | ep.collate(["x"])
    shuffled = episodes() | ep.shuffle()
    for _ in range(3):
        expected = list(by_hand(runs_of(shuffled), length, rows))
        assert list(seen(pipe)) == expected


@pytest.mark.parametrize("endless", [False, True])
def test_long_windows_against_lists(endless):
    windows = episodes() | (ep.sample(6) if endless else ep.segment(6, 2) | ep.shuffle())
    pipe = windows | ep.consecutive(2) | ep.batch(3) | ep.collate(["x"])
    expected = list(by_hand(runs_of(windows | ep.take(30)), 2, 3))
    assert list(itertools.islice(seen(pipe), 30)) == expected


@pytest.mark.parametrize("before", [ep.shuffle(), ep.sample(6)])
def test_ranks_share_the_rows_and_resume_on_other_ranks(before):
    def pipe(size, rank=0, world_size=1):
        windows = episodes() | before | ep.consecutive(2) | ep.take(24)
        return windows | ep.shard(rank=rank, world_size=world_size) | ep.batch(size) | ep.collate(["x"])

    whole = list(seen(pipe(4)))
    assert list(seen(pipe(2, 1, 2))) == [(x[1::2], fresh[1::2]) for x, fresh in whole]
    after = episodes() | before | ep.consecutive(2) | ep.take(24) | ep.batch(2) | ep.shard(rank=1, world_size=2)
    assert list(seen(after | ep.collate(["x"]))) == [(x[2:], fresh[2:]) for x, fresh in whole]
    check_resumes(lambda: pipe(4))

    batches = iter(first := pipe(2, 0, 2))
    next(batches), next(batches)
    (second := pipe(4)).load_state_dict(first.state_dict())
    assert list(seen(second)) == whole[2:]
    with pytest.raises(ep.StateError, match="of 4 rows"):
        (third := pipe(3)).load_state_dict(first.state_dict())
        list(third)


def test_a_repeat_keeps_the_rows():
    once = episodes() | ep.consecutive(3)
    rest = ep.batch(3) | ep.collate(["x"])
    assert list(seen(once | ep.repeat(2) | rest)) == 2 * list(seen(once | rest))


@pytest.mark.parametrize("flags", [False, True])
def test_the_flag_has_the_name_and_axes_that_are_asked_for(flags):
    windows = episodes(flags) | ep.sample(4) | ep.consecutive(2) | ep.batch(3)
    batches = iter(windows | ep.collate({"x": "x", "reset": "is_first"}, time_first=True))
    assert [next(batches)["reset"].tolist() for _ in range(2)] == [[[True] * 3, [False] * 3], [[False] * 3] * 2]


def test_a_buffer_goes_on_from_steps_that_have_left_it():
    buffer, count = ep.ReplayBuffer(40), itertools.count(1)

    def add(steps):
        for x in itertools.islice(count, steps):
            buffer.add({"x": x}, truncated=x % 7 == 0)

    def pipe():
        return buffer | ep.concat() | ep.sample(12) | ep.consecutive(4) | ep.batch(5) | ep.collate(["x"])

    add(50)
    batches, last = iter(first := pipe()), None
    for turn in range(10):
        batch, anew = next(batches), turn % 3 == 0
        x = batch["x"]
        assert (x.diff() == 1).all() and (x.min() > 10 + 30 * turn if anew else (x[:, 0] == last + 1).all())
        assert (batch["is_first"] == (x % 7 == 1) | (anew & (torch.arange(4) == 0))).all()
        last = x[:, -1]
        add(30)
    (resumed := pipe()).load_state_dict(first.state_dict())
    assert next(iter(resumed))["is_first"][:, 0].all()


def test_a_mix_of_long_windows():
    both = ep.mix([episodes() | ep.sample(4), episodes(True) | ep.select("x") | ep.sample(4)], [1, 1], per=4)
    batches = iter(both | ep.consecutive(2) | ep.batch(4) | ep.collate(["x"]))
    first, second = next(batches), next(batches)
    assert (second["x"] == first["x"] + 2).all() and (second["source"] == first["source"]).all()
    assert first["source"].sum() == 2


def test_refusals():
    with pytest.raises(ValueError, match="windows of 5 steps"):
        episodes() | ep.sample(5) | ep.consecutive(2)
    with pytest.raises(ValueError, match="windows of 5 steps"):
        list(episodes() | ep.segment(5) | ep.consecutive(2))
    with pytest.raises(TypeError, match="before repeat"):
        episodes() | ep.segment(2) | ep.repeat() | ep.consecutive(2)
    with pytest.raises(ValueError, match="1 more than a multiple of 2"):
        episodes() | ep.sample(6) | ep.consecutive(3, overlap=1)
    with pytest.raises(ValueError, match="overlap must be less"):
        ep.consecutive(3, overlap=3)
    with pytest.raises(TypeError, match="shuffle would move"):
        list(episodes() | ep.consecutive(2) | ep.shuffle() | ep.batch(2))
    with pytest.raises(TypeError, match="mix would move"):
        list(ep.mix([episodes() | ep.consecutive(2)]) | ep.batch(2))
    assert list(ep.source([]) | ep.consecutive(2) | ep.batch(2)) == []


@pytest.mark.parametrize(
    "moved",
    [
        lambda pipe: pipe | ep.shuffle(),
        lambda pipe: pipe | ep.collate() | ep.shuffle_buffer(2),
        lambda pipe: pipe | ep.filter(len),
        lambda pipe: ep.mix([pipe, pipe]),
        lambda pipe: pipe[::2],
    ],
)
def test_batches_may_not_be_moved_either(moved):
    with pytest.raises(TypeError, match="would move consecutive windows"):
        moved(episodes() | ep.consecutive(2) | ep.batch(2))


@pytest.mark.parametrize(("size", "world"), [(1, 1), (4, 1), (3, 2), (30, 1)])
def test_joined_episodes_are_spread_over_all_rows(size, world):
    rows = []
    for rank in range(world):
        windows = episodes() | ep.concat() | ep.consecutive(3) | ep.shard(rank=rank, world_size=world)
        batches = list(windows | ep.batch(size) | ep.collate(["x"]))
        assert len(batches) == -(-14 // (size * world))
        x, mask, first = (torch.cat([batch[key] for batch in batches], 1) for key in ("x", "mask", "is_first"))
        rows += [row[real].tolist() for row, real in zip(x, mask, strict=True)]
        assert first[mask].equal(((x % 100 == 0) | (torch.arange(x.shape[1]) == 0))[mask])
    steps = [100 * number + step for number, length in enumerate(LENGTHS, 1) for step in range(length)]
    assert [x for row in sorted(rows) for x in row] == steps


@pytest.mark.parametrize(("length", "overlap", "rows"), [(3, 1, 2), (4, 3, 3), (7, 2, 1), (2, 0, 11)])
@pytest.mark.parametrize("form", ["epoch", "repeat", "mix", "sample"])
def test_overlapping_and_endless_rows_against_lists(length, overlap, rows, form):
    given = {
        "epoch": episodes() | ep.shuffle(),
        "repeat": episodes() | ep.shuffle() | ep.repeat(),
        "mix": ep.mix([episodes(), episodes()[:2]], until="never"),
        "sample": episodes() | ep.sample(2 * length - overlap),
    }[form]
    expected = list(itertools.islice(by_hand(runs_of(given | ep.take(300)), length, rows, overlap), 20))

    def build():
        return given | ep.consecutive(length, overlap=overlap) | ep.batch(rows) | ep.collate(["x"], workers=0)

    assert list(seen(build() | ep.take(20))) == expected
    check_resumes(lambda: build() | ep.take(5))


def test_endless_rows_are_shared_among_ranks_and_resume_on_others():
    def build(rank, world):
        rows = episodes() | ep.shuffle() | ep.repeat() | ep.consecutive(3, overlap=1)
        return rows | ep.shard(rank=rank, world_size=world) | ep.batch(4 // world) | ep.collate(["x"])

    batches = iter(alone := build(0, 1))
    list(itertools.islice(batches, 9))
    state, expected = alone.state_dict(), [batch["x"] for batch in itertools.islice(batches, 15)]
    for rank in (0, 1):
        (share := build(rank, 2)).load_state_dict(state)
        assert all(batch["x"].equal(x[rank::2]) for x, batch in zip(expected, share, strict=False))


def test_rows_start_apart_in_joined_episodes_without_end():
    batches = episodes() | ep.concat() | ep.repeat() | ep.consecutive(5) | ep.batch(4) | ep.collate(["x"])
    rows = torch.cat([batch["x"] for batch in batches | ep.take(8)], 1)
    steps = torch.cat([torch.as_tensor(episode["x"][:]) for episode in episodes()])
    assert rows.equal(torch.stack([steps.roll(-10 * row) for row in range(4)]))
