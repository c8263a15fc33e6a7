import itertools
import json

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

import episodepipes as ep
from support import episodes, plain, run_script, write_npz


@pytest.mark.parametrize("options", [{}, {"lanes": 1}, {"lanes": 3}, {"lanes": 4, "span": 5}, {"lanes": 99, "span": 1}])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_shuffle_gives_every_window_once(options, stride):
    windows = episodes(30, 2, 17, 40) | ep.segment(2, stride) | ep.take(3, 80)
    mixed = plain(windows | ep.shuffle(**options))
    assert mixed != sorted(mixed) == plain(windows)


@pytest.mark.parametrize("span", [None, 10])
def test_lanes_keep_few_runs_in_use(span):
    order = plain(episodes(*[40] * 12) | ep.segment(1) | ep.shuffle(lanes=4, span=span))
    runs = [(number, start // (span or 40)) for number, start in order]
    first = {run: position for position, run in reversed(list(enumerate(runs)))}
    last = {run: position for position, run in enumerate(runs)}
    assert max(sum(first[run] <= now <= last[run] for run in first) for now in range(len(runs))) == 4
    assert len(set(runs[:4])) == 4 and order[0:40:4] != sorted(order[0:40:4])


def test_lanes_decode_each_episode_about_once_in_a_cache_that_holds_them(tmp_path):
    decoded = []
    derived = episodes(*[50] * 20, side=32) | ep.derive("y", lambda image: decoded.append(1) or image, "image")
    cached = ep.batch(8) | ep.collate(["y"], workers=0, cache_bytes=6 * 50 * 3072)
    list(derived | ep.segment(5, stride=1) | ep.shuffle(lanes=3) | cached)
    assert 20 <= len(decoded) <= 22
    with pytest.warns(ep.DataWarning, match=r"decoded again and again.*lanes=K") as caught:
        list(derived | ep.segment(5, stride=1) | ep.shuffle() | cached)
    assert len(caught) == 1


@pytest.mark.parametrize("size", [1, 4, 50])
def test_a_buffer_gives_every_item_once_and_none_too_early(size):
    mixed = list(ep.source(range(30)) | ep.shuffle_buffer(size))
    assert sorted(mixed) == list(range(30)) and all(item < position + size for position, item in enumerate(mixed))
    assert (mixed == sorted(mixed)) == (size == 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("count", "world_size"), [(7, 3), (6, 3), (2, 4), (5, 1)])
def test_remainders(count, world_size, stream):
    def shares(remainder):
        windows = episodes(count) | ep.segment(1)
        windows = windows | ep.filter(bool) if stream else windows
        return [plain(windows | ep.shard(remainder, rank=r, world_size=world_size)) for r in range(world_size)]

    uneven = [[(0, start) for start in range(rank, count, world_size)] for rank in range(world_size)]
    assert shares("uneven") == uneven
    assert shares("drop") == [share[: count // world_size] for share in uneven]
    assert shares("pad") == [[*share, "masked"][: -(-count // world_size)] for share in uneven]


def test_a_padded_row_is_masked_in_every_way():
    fields = {"x": ep.Field("x", [0, 1], pad="edge", mask="real"), "task": "task"}
    windows = episodes(2, 4) | ep.segment(2) | ep.map(lambda window: window)
    assert plain(windows | ep.shard("pad", rank=1, world_size=2) | ep.batch(2) | ep.collate(fields)) == [
        {
            "x": [[[1000, 1001], [1001, 1002]], [[0, 0], [0, 0]]],
            "real": [[[True, True], [True, True]], [[False, False], [False, False]]],
            "task": ["task 1", ""],
            "mask": [[True, True], [False, False]],
            "segment_id": [[1, 0], [-1, -1]],
        }
    ]
    with pytest.raises(ValueError, match="needs a mask"):
        list(windows | ep.shard("pad", rank=1, world_size=2) | ep.batch(2) | ep.collate(mask=None))
    with pytest.raises(TypeError, match="not dict"):
        list(windows | ep.batch(1) | ep.collate() | ep.shard("pad", rank=1, world_size=2))


@pytest.mark.integration
def test_the_rank_comes_from_a_process_group_made_after_the_pipe(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import json, multiprocessing, os, torch.distributed as distributed, episodepipes as ep
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
        pipe = ep.source(range(7)) | ep.shard()
        assert len(pipe) == 7

        def main(rank):
            distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            share = list(pipe)
            distributed.monitored_barrier()
            distributed.destroy_process_group()
            return share

        context = multiprocessing.get_context("fork")
        theirs = context.SimpleQueue()
        other = context.Process(target=lambda: theirs.put(main(1)))
        other.start()
        print(json.dumps([main(0), theirs.get()]))
        other.join()
        """,
    )
    assert json.loads(out.splitlines()[-1]) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("make", [list, iter])
def test_take_and_batch_agree_on_sequences_and_streams(make):
    def run(stage):
        return list(ep.source(make(range(7))) | stage)

    assert (run(ep.take(0)), run(ep.take(2, 4)), run(ep.take(5, 99)), run(ep.take(9, None))) == ([], [2, 3], [5, 6], [])
    assert run(ep.batch(3)) == [[0, 1, 2], [3, 4, 5], [6]] and run(ep.batch(3, drop_last=True)) == [
        [0, 1, 2],
        [3, 4, 5],
    ]
    assert run(ep.batch(9)) == [list(range(7))] and run(ep.batch(9, drop_last=True)) == []
    assert run(ep.batch(2) | ep.batch(3)) == [[[0, 1], [2, 3], [4, 5]], [[6]]]


def test_take_reads_no_further_than_it_must():
    numbers = itertools.count()
    assert list(ep.source(numbers) | ep.take(3)) == [0, 1, 2] and next(numbers) == 3


@pytest.mark.parametrize("mixer", [ep.shuffle(), ep.shuffle_buffer(9)])
def test_each_pass_is_shuffled_anew(mixer):
    pipe = ep.source(range(12)) | mixer | ep.repeat(2) | ep.repeat(2) | ep.batch(12)
    passes = [*pipe, *pipe]
    assert len(set(map(tuple, passes))) == 8 and all(sorted(items) == list(range(12)) for items in passes)


def test_passes_can_be_shuffled_together():
    assert sorted(ep.source(range(3)) | ep.shuffle() | ep.repeat(40) | ep.shuffle()) == sorted([0, 1, 2] * 40)


@pytest.mark.parametrize("stage", [ep.take(9), ep.shuffle_buffer(2)])
def test_repeating_nothing_for_ever_is_an_error(stage):
    assert list(ep.source([]) | stage | ep.repeat(2)) == []
    with pytest.raises(ep.DataError, match="would never yield"):
        next(iter(ep.source([]) | stage | ep.repeat()))


def test_ids_and_masks_are_right_when_only_episode_1_is_selected(tmp_path):
    files = write_npz(tmp_path, 4, 3, 5)
    batch = ep.segment(2, pad="end") | ep.batch(2) | ep.collate(["x"])
    wanted = [{"x": [[1000, 1001], [1002, 0]], "mask": [[True, True], [True, False]], "segment_id": [[1, 0], [1, 2]]}]
    for selected in (
        files | ep.shuffle() | ep.filter(lambda file: file.id == "1.npz") | ep.read_npz(),
        files | ep.read_npz() | ep.filter(lambda episode: len(episode) == 3) | ep.select("x"),
        files | ep.take(1, 2) | ep.read_npz(),
        episodes(4, 3, 5) | ep.take(1, 2),
    ):
        assert plain(selected | batch) == wanted


@pytest.mark.parametrize("mixer", [ep.shuffle(), ep.shuffle_buffer(4)])
def test_ids_are_right_for_bare_paths_that_are_shuffled(tmp_path, mixer):
    paths = [file.url for file in write_npz(tmp_path, 2, 2, 2, 2)]
    for batch in ep.source(paths) | mixer | ep.read_npz() | ep.segment(2) | ep.batch(4) | ep.collate() | ep.repeat(3):
        assert plain(batch["segment_id"][:, 0]) == plain(batch["x"][:, 0] // 1000)


@pytest.fixture
def two_ranks():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "stage", [ep.segment(1) | ep.shuffle(), ep.segment(1) | ep.shuffle_buffer(2), ep.shuffle(), ep.sample(1)]
)
def test_ranks_may_not_all_draw_the_same_order_unless_they_say_so(two_ranks, stage):
    pipe = episodes(2, 2) | stage | ep.take(2)
    with pytest.raises(TypeError, match=r"no shard\(\).*shard\(rank=0, world_size=1\)"):
        iter(pipe)
    assert len(list(pipe | ep.shard())) == 1 and len(list(pipe | ep.shard(rank=0, world_size=1))) == 2


def test_ranks_may_all_read_in_order_and_draw_from_their_own_buffers(two_ranks):
    (buffer := ep.ReplayBuffer(9)).extend(episodes(2, 2))
    own, recorded = buffer | ep.sample(1), episodes(2, 2) | ep.sample(1)
    assert len(list(episodes(2, 2) | ep.segment(1))) == 4 and next(iter(own))
    assert ep.stats(episodes(2, 2) | ep.shuffle(), ["x"])["x"].samples == 4
    with pytest.raises(TypeError, match=r"no shard\(\)"):
        iter(ep.mix([recorded, own], [1, 1]))
    both = ep.mix([recorded | ep.shard(), own], [1, 1], per=4) | ep.batch(4) | ep.collate(["x"])
    assert next(iter(both))["source"].sum() == 2


def test_shard_refuses_launched_ranks_that_have_no_process_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    pipe = ep.source(range(4)) | ep.shard()
    assert pipe.peek() == 0 and list(ep.source(range(4)) | ep.shard(rank=1, world_size=2)) == [1, 3]
    with pytest.raises(RuntimeError, match="no process group"):
        iter(pipe | ep.batch(2))
