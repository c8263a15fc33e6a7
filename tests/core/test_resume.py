import itertools
import random
import shutil

import numpy as np
import pytest

import episodepipes as ep
from support import Counted, arrays, as_version_1, check_resumes, episodes, plain, write_npz


class Jitter(ep.Map):
    def apply(self, item, context):
        return [item, int(context.rng.integers(10**9))]


def windows():
    return episodes(5, 3, 8) | ep.segment(2, stride=1)


def half():
    return ep.shard(rank=1, world_size=2)


CHAINS = {
    "shuffle": lambda: windows() | ep.shuffle(3) | ep.batch(3) | ep.collate(["x"], workers=2) | ep.prefetch(),
    "processes": lambda: windows() | ep.shuffle() | ep.batch(5) | ep.collate(["x"], workers=2, executor="processes"),
    "lanes": lambda: windows() | ep.take(1, 12) | ep.shuffle(lanes=2, span=3) | half() | ep.batch(2),
    "pad": lambda: windows() | ep.shuffle() | ep.shard("pad", rank=2, world_size=3) | ep.batch(2),
    "uneven": lambda: windows() | ep.shard("uneven", rank=2, world_size=3) | Jitter(),
    "drop_last": lambda: windows() | ep.batch(3, drop_last=True),
    "buffer": lambda: episodes(5, 3, 8) | ep.shuffle() | ep.segment(2, 1) | ep.shuffle_buffer(5) | half() | ep.batch(2),
    "buffer per rank": lambda: windows() | half() | ep.shuffle_buffer(3) | Jitter() | ep.batch(2),
    "filter": lambda: windows() | ep.filter(lambda window: window.start % 2) | ep.batch(2) | ep.prefetch(),
    "files per rank": lambda: (
        episodes(4, 4, 4, 6) | ep.shuffle() | ep.shard("uneven", rank=0, world_size=2) | ep.segment(2)
    ),
    "sample": lambda: episodes(5, 9) | ep.sample(2) | half() | ep.batch(2) | ep.take(5),
    "repeat items": lambda: windows() | ep.shuffle() | ep.repeat(2) | Jitter() | half() | ep.batch(4),
    "repeat batches": lambda: windows() | ep.shuffle() | half() | ep.batch(4) | Jitter() | ep.repeat(3) | Jitter(),
    "repeat prefetch": lambda: windows() | ep.shuffle() | ep.batch(5) | ep.prefetch() | ep.repeat(2),
    "repeat a stream": lambda: windows() | ep.shuffle_buffer(4) | ep.batch(5) | ep.repeat() | ep.take(7),
    "repeat twice": lambda: ep.source(range(5)) | ep.shuffle() | ep.batch(2) | ep.repeat(2) | ep.repeat(2) | Jitter(),
    "shuffle batches": lambda: windows() | ep.batch(3) | ep.shuffle() | half(),
    "None items": lambda: ep.source([1, None, None, 2]) | ep.prefetch(),
    "None in a stream": lambda: ep.source([1, None, None, 2]) | ep.shuffle_buffer(2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_resumes_from_every_position(name):
    check_resumes(CHAINS[name])


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_resumes_gives_the_uninterrupted_sequence(name):
    whole, found, state = plain(CHAINS[name]()), [], None
    for _ in whole:
        pipe = CHAINS[name]()
        if state:
            pipe.load_state_dict(state)
        found.append(plain(next(iter(pipe))))
        state = pipe.state_dict()
    assert found == whole


@pytest.mark.parametrize("mixer", [ep.shuffle(), ep.shuffle_buffer(7), ep.shuffle(lanes=2)])
@pytest.mark.parametrize("world_size", [1, 3])
def test_another_world_and_batch_size_resume_the_remaining_items(mixer, world_size):
    def make(rank, world_size, size):
        stages = mixer | ep.shard("pad", rank=rank, world_size=world_size) | ep.batch(size)
        return episodes(12, 20) | ep.segment(2, stride=1) | stages

    before = [make(rank, 2, 4) for rank in (0, 1)]
    seen = [row for pipe in before for batch in itertools.islice(pipe, 2) for row in plain(batch)]
    assert before[0].state_dict() == before[1].state_dict()
    for rank in range(world_size):
        pipe = make(rank, world_size, 5)
        pipe.load_state_dict(before[0].state_dict())
        seen += [row for batch in plain(pipe) for row in batch if row != "masked"]
    assert sorted(seen) == plain(episodes(12, 20) | ep.segment(2, stride=1))


@pytest.mark.parametrize("remainder", ["drop", "pad", "uneven"])
@pytest.mark.parametrize("mixer", [ep.shuffle(), ep.shuffle_buffer(3)])
def test_states_are_equal_on_all_ranks_to_the_end(remainder, mixer):
    pipes = [windows() | mixer | ep.shard(remainder, rank=r, world_size=3) | ep.batch(3) for r in range(3)]
    states = [[pipe.state_dict() for _ in pipe] for pipe in pipes]
    assert states[0] == states[1] == states[2] and len(states[0]) == 2


def test_an_endless_recipe_resumes_on_another_world_size():
    def make(world_size):
        return ep.source(range(8)) | ep.shuffle() | ep.shard(rank=0, world_size=world_size) | ep.batch(2) | ep.repeat()

    before, after = make(2), make(1)
    list(itertools.islice(before, 3))
    after.load_state_dict(before.state_dict())
    assert list(itertools.islice(after, 5)) == list(itertools.islice(make(1), 6, 11))


@pytest.mark.parametrize("mixer", [ep.shuffle(), ep.shuffle_buffer(4)])
def test_resuming_reads_nothing_that_was_delivered(mixer):
    column = Counted(arrays(0, 30)["x"])
    pipe = ep.source([ep.Episode("e", 30, {"x": column})]) | ep.segment(1) | mixer | ep.batch(2) | ep.collate(workers=0)
    pipe.load_state_dict({**pipe.state_dict(), "position": 28})
    assert len(list(pipe)) == 1 and len(column.seen) == 2


def test_the_last_of_a_trillion_is_reached_without_the_others():
    pipe = ep.source(range(10**12)) | ep.shuffle() | ep.batch(4)
    pipe.load_state_dict({**pipe.state_dict(), "position": 10**12 - 4})
    assert list(iter(pipe)) == [(ep.source(range(10**12)) | ep.shuffle() | ep.batch(4)).dataset()[-1]]


def test_the_fingerprint_ignores_root_workers_and_functions(tmp_path):
    saved = (write_npz(tmp_path / "a", 5, 6) | ep.read_npz() | ep.segment(2) | ep.shuffle() | ep.batch(2)).state_dict()
    moved = ep.list_files(shutil.copytree(tmp_path / "a", tmp_path / "b"), "*.npz") | ep.read_npz() | ep.select("x")
    other = moved | ep.segment(2) | ep.shuffle() | ep.batch(3) | ep.collate(workers=2) | ep.map(len) | ep.prefetch()
    assert other.state_dict() == saved


def test_version_1_of_the_state_keeps_its_form(tmp_path):
    pipe = write_npz(tmp_path, 5, 6) | ep.read_npz() | ep.segment(2) | ep.shuffle(4) | ep.shard() | ep.batch(2)
    state = {
        "version": 1,
        "fingerprint": [
            "list_files of 2 files, fd2b3a8d6f8e",
            "segment(2, stride=2, pad=None, min_steps=1, margin=(0, 0)) of 2 episodes with 11 steps, 4aa60b066155",
            "shuffle(seed=4, lanes=None, span=None)",
        ],
        "epoch": 3,
        "position": 2,
    }
    pipe.load_state_dict(state)
    assert pipe.state_dict() == state and plain(pipe) == [[(1, 0), (1, 2)], [(0, 0)]]
    assert pipe.state_dict()["version"] == 2 and (0, 3) in [row for batch in plain(pipe) for row in batch]


def test_version_2_of_the_state_keeps_its_form(tmp_path):
    pipe = write_npz(tmp_path, 5, 6) | ep.read_npz() | ep.segment(2) | ep.shuffle(4) | ep.shard() | ep.batch(2)
    windows = {"length": 2, "stride": 2, "pad": None, "min_steps": 1, "margin": [0, 0], "last_window": True}
    state = {
        "version": 2,
        "fingerprint": [
            {"stage": "list_files", "files": 2, "names": "fd2b3a8d6f8e"},
            {"stage": "segment", "arguments": windows, "episodes": 2, "steps": 11, "digest": "518cd5a4f1f3"},
            {"stage": "shuffle", "arguments": {"seed": 4, "lanes": None, "span": None}},
        ],
        "epoch": 3,
        "position": 2,
    }
    whole = pipe | ep.take(9)
    whole.set_epoch(3)
    pipe.load_state_dict(state)
    assert pipe.state_dict() == state and plain(pipe) == plain(whole)[1:]


@pytest.mark.parametrize(
    "chain",
    [
        lambda cut: episodes(7, 8) | cut | ep.shuffle() | ep.repeat(2),
        lambda cut: episodes(7, 8) | ep.shuffle_buffer(2) | cut,
        lambda cut: ep.mix([episodes(7, 8) | cut, episodes(4) | cut]),
        lambda cut: episodes(7, 8) | cut | ep.consecutive(1) | ep.batch(2),
    ],
)
def test_a_state_of_version_1_ends_its_epoch_without_last_windows_however_often_it_is_saved(chain):
    expected = plain(chain(ep.segment(3, drop_last=True)))
    first, second, fresh = (chain(ep.segment(3)) for _ in range(3))
    first.peek()  # so that it has built today's index
    next(iter(old := chain(ep.segment(3, drop_last=True))))
    first.load_state_dict(as_version_1(old))
    assert plain(next(iter(first))) == expected[1]
    second.load_state_dict(first.state_dict())
    fresh.set_epoch(1)
    assert plain(second) == expected[2:] and plain(second) == plain(fresh)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: episodes(5, 3, 8) | ep.segment(2, 1) | ep.shuffle(1), r"saved: shuffle\(seed=0.*\n.*shuffle\(seed=1"),
        (lambda: episodes(5, 3, 9) | ep.segment(2, 1) | ep.shuffle(), r"16 steps.*\n.*17 steps"),
        (lambda: episodes(5, 8, 3) | ep.segment(2, 1) | ep.shuffle(), "16 steps"),
        (lambda: episodes(5, 3, 8) | ep.segment(3, 1) | ep.shuffle(), r"segment\(length=2.*\n.*segment\(length=3"),
        (lambda: windows(), "now:   nothing"),
    ],
)
def test_a_state_from_elsewhere_is_refused_with_what_differs(other, difference):
    with pytest.raises(ep.StateError, match=difference):
        other().load_state_dict((windows() | ep.shuffle()).state_dict())


def test_a_renamed_file_is_noticed(tmp_path):
    state = write_npz(tmp_path, 3, 3).state_dict()
    (tmp_path / "1.npz").rename(tmp_path / "2.npz")
    with pytest.raises(ep.StateError, match="list_files of 2 files"):
        ep.list_files(tmp_path).load_state_dict(state)


def test_batch_size_counts_once_batches_are_counted():
    with pytest.raises(ep.StateError, match=r"batch\(size=2.*\n.*batch\(size=3"):
        (windows() | ep.batch(3) | ep.take(2)).load_state_dict((windows() | ep.batch(2) | ep.take(2)).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "upgrade"), ({"epoch": -1}, "epoch is -1"), ({"position": "3"}, "position is '3'"),
     ({"fingerprint": None}, "no fingerprint"), ({"position": 14}, "ends at 13"),
     ({"fingerprint": [{"stage": "source", "listed": np.zeros(3)}]}, "no fingerprint")],
)  # fmt: skip
def test_a_damaged_state_is_refused_and_changes_nothing(change, message):
    pipe = windows()
    with pytest.raises(ep.StateError, match=message):
        pipe.load_state_dict(pipe.state_dict() | change)
    assert len(list(pipe)) == 13


def test_a_stream_that_has_shrunk_does_not_pass_for_a_finished_epoch():
    before, after = ep.source(iter(range(9))), ep.source(iter(range(3)))
    list(itertools.islice(before, 5))
    after.load_state_dict(before.state_dict())
    with pytest.raises(ep.StateError, match="position 5, but this epoch ends at 3"):
        list(after)


@pytest.mark.parametrize("after", [ep.repeat(), ep.filter(bool)])
def test_a_state_that_counts_one_ranks_items_fits_no_other_rank(after):
    first, second = (ep.source(range(10)) | ep.shard("uneven", rank=rank, world_size=3) | after for rank in (0, 1))
    with pytest.raises(ep.StateError, match=r"rank=0.*\n.*rank=1"):
        second.load_state_dict(first.state_dict())


def test_episodes_in_memory_are_in_the_fingerprint():
    with pytest.raises(ep.StateError, match="7 steps"):
        episodes(9, 1).load_state_dict(episodes(3, 4).state_dict())


@pytest.mark.parametrize("seed", range(150))
def test_random_chains_resume_on_random_world_sizes_with_nothing_lost_or_repeated(seed):
    rng = random.Random(seed)
    lengths, passes = [rng.randrange(1, 9) for _ in range(rng.randrange(1, 5))], rng.choice([1, 1, 3])
    mixer = rng.choice([ep.take(1, None), ep.shuffle(), ep.shuffle(lanes=3, span=2), ep.shuffle_buffer(4)])
    repeat_last = rng.random() < 0.5 and not isinstance(mixer, ep.shuffle_buffer)
    base = episodes(*lengths) | ep.segment(1) | mixer
    seen, state = [], None
    for count in (rng.randrange(4), rng.randrange(4), None):
        world_size, size = rng.randrange(1, 5), rng.randrange(1, 4)
        states = []
        for rank in range(world_size):
            share = ep.shard("pad", rank=rank, world_size=world_size) | ep.batch(size)
            pipe = base | share | ep.repeat(passes) if repeat_last else base | ep.repeat(passes) | share
            if state:
                pipe.load_state_dict(state)
            seen += [row for batch in itertools.islice(pipe, count) for row in plain(batch) if row != "masked"]
            states.append(pipe.state_dict())
        state = states[0]
        assert states == [state] * world_size
        if state["epoch"]:
            break
    assert sorted(seen) == sorted(plain(base) * passes)
