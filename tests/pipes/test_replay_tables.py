"""A buffer gives tables, so the stages of files serve it too, and give what they give on a copy of its episodes."""

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.core.column import ArrayColumn


def filled(capacity=200, steps=63, **options):
    """Episodes of 10 steps and an open one. "x" counts the steps, and every second episode is terminated."""
    buffer = ep.ReplayBuffer(capacity, **options)
    for t in range(steps):
        step = {"x": t, "reward": float(t), "weight": t % 3, "mark": 0}
        buffer.add(step, following={"x": t + 1}, terminated=t % 20 == 9, truncated=t % 20 == 19)
    return buffer


def drawn(windows, fields=("x",), count=2000):
    return (windows | ep.batch(count) | ep.collate(fields)).peek()


def values(batch, key="x"):
    return set(batch[key].reshape(len(batch[key]), -1)[:, 0].tolist())


def terminated(episode):
    return episode["is_terminal"][-1]


WEIGHTS = {
    "windows": lambda buffer: "windows",
    "episodes": lambda buffer: "episodes",
    "priorities": lambda buffer: buffer.priorities(),
    "newest": lambda buffer: buffer.newest_first(),
}


@pytest.mark.parametrize("length", [None, 4])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_filter_keeps_just_its_episodes(weights, length):
    buffer = filled()
    batch = drawn(buffer | ep.filter(terminated) | ep.sample(length, WEIGHTS[weights](buffer)))
    assert values(batch) == {t for t in range(60) if t % 20 <= 10 - (length or 1)}


def test_a_filter_sees_an_episode_again_only_when_it_has_changed():
    buffer, seen = filled(writable=["mark"]), []

    def marked(episode):
        seen.append(episode.number)
        return episode["mark"][:].any()

    batches = iter(buffer | ep.filter(marked) | ep.sample(None) | ep.batch(200) | ep.collate(["x"]))
    for _ in range(2):
        with pytest.raises(ep.NotReadyError, match="filter has kept none"):
            next(batches)
    assert sorted(seen) == list(range(7))
    buffer.add({"x": 63, "reward": 0.0, "weight": 0, "mark": 1}, following={"x": 64})
    assert values(next(batches)) == {60, 61, 62, 63} and seen[7:] == [6]
    buffer.update(drawn(buffer | ep.sample(None, where=lambda e: e["x"][:] == 5))["segment_id"][:1], {"mark": [1]})
    assert values(next(batches)) == {*range(10), 60, 61, 62, 63}


def test_new_steps_wait_until_the_filter_keeps_their_episode():
    buffer = filled(steps=45)
    kept = buffer | ep.filter(terminated) | ep.sample(None, buffer.newest_first())
    batches = iter(kept | ep.batch(10) | ep.collate(["x"]))
    assert [values(next(batches)) for _ in range(2)] == [set(range(10)), set(range(20, 30))]
    for t in range(45, 50):
        buffer.add({"x": t, "reward": 0.0, "weight": 0, "mark": 0}, following={"x": t + 1}, terminated=t == 49)
    assert next(batches)["x"].tolist() == list(range(40, 50))


def test_where_weighs_the_steps_of_a_buffer():
    buffer = filled(35)
    fields = {"x": "x", "before": ep.Field("x", -2, pad="edge")}
    counts = np.bincount(drawn(buffer | ep.sample(None, where="weight"), fields, 20_000)["x"], minlength=63)
    expected = np.arange(63) % 3 * (np.arange(63) >= 30)
    assert np.allclose(counts / counts.sum(), expected / expected.sum(), rtol=0.2, atol=0)
    with pytest.raises(ep.NotReadyError, match="step that is wanted"):
        drawn(buffer | ep.sample(None, where="mark"))


@pytest.mark.parametrize("order", [1, -1])
def test_returns_and_a_filter_give_what_they_give_on_files(order):
    buffer = filled(steps=60)
    first, second = [ep.filter(terminated), ep.n_step(3, 0.9, offset=0, terminal="is_terminal")][::order]
    keys = ["x", "n_step/return", "n_step/discount", "n_step/done"]
    live, stored = (
        set(zip(*(batch[key].tolist() for key in keys), strict=True))
        for source in (buffer, ep.source(list(buffer.episodes())))
        for batch in [drawn(source | first | second | ep.sample(None), keys)]
    )
    assert live == stored and len(live) == 30


def test_a_long_return_takes_little_memory():
    episode = ep.Episode.from_arrays({"reward": np.ones(3000)})
    steps = (ep.source([episode]) | ep.n_step(10**6, 1, offset=0, terminal=None)).peek()
    assert steps["n_step/return"][:].tolist() == list(range(2999, 0, -1))


def test_keys_may_be_edited_before_concat():
    stages = ep.rename({"x": "y"}) | ep.derive("z", np.negative, "y", per_step=True)
    stages |= ep.concat({"next": ("z", 1), "stack": ("y", [-1, 0])})
    batch = drawn(filled() | stages | ep.sample(15), ["y", "next", "stack", "is_first"])
    assert values(batch, "y") == set(range(49)) and (batch["next"] == -1 - batch["y"]).all()
    assert (batch["stack"][..., 0] == batch["y"] - 1 + batch["is_first"].long()).all()


def test_the_flags_of_a_buffer_have_their_roles_under_any_name():
    episode = (filled() | ep.rename({"is_first": "a", "is_last": "b", "is_terminal": "c"})).peek()
    assert [episode.schema[key].role for key in "abc"] == ["first", "last", "terminal"]


def merged(buffer):
    return ep.merge([buffer.episodes(), ep.source([ep.Episode.from_arrays({"x": range(100, 105)})[1:]])])


GOING_THROUGH = {
    "segment after merge": lambda buffer: merged(buffer) | ep.segment(None),
    "sample after merge": lambda buffer: merged(buffer) | ep.sample(None) | ep.take(999),
    "sample with where after merge": lambda buffer: merged(buffer) | ep.sample(None, where="x") | ep.take(999),
    "segment after shuffle": lambda buffer: buffer | ep.shuffle() | ep.segment(None),
    "segment after a stream": lambda buffer: buffer | ep.shuffle_buffer(2) | ep.segment(None),
    "segment after a function": lambda buffer: buffer | ep.map(lambda episode: episode) | ep.segment(None),
    "whole episodes": lambda buffer: buffer.episodes(),
    "whole episodes after merge": merged,
    "consecutive": lambda buffer: buffer | ep.consecutive(4),
}


@pytest.mark.parametrize("way", GOING_THROUGH)
def test_no_stack_is_padded_where_the_ring_dropped_steps(way):
    fields = {"stack": ep.Field("x", [-2, -1, 0], pad="edge")}
    batches = GOING_THROUGH[way](filled(18)) | ep.batch(3) | ep.collate(fields)
    stacks = {tuple(stack) for batch in batches for stack in batch["stack"][batch["mask"]].tolist()}
    true = {tuple(max(t - back, t // 10 * 10) for back in (2, 1, 0)) for t in range(47, 63)}
    assert stacks - true <= {(101, 101, 101), (101, 101, 102), (101, 102, 103), (102, 103, 104)}
    assert stacks >= true and ((101, 101, 101) in stacks) == ("merge" in way)


def recorded(**keys):
    arrays = [{"x": np.arange(first, first + 21), "reward": np.ones(20), **keys} for first in (100, 200)]
    return ep.source([ep.Episode.from_arrays(one, length_from="reward") for one in arrays])


def mixed(buffer, length=None, files=None):
    return ep.mix([(files or recorded()) | ep.sample(length, pad="end"), buffer | ep.sample(length, pad="end")], [1, 1])


@pytest.mark.parametrize("length", [None, 3])
def test_a_mix_with_files_builds_no_segment_and_gives_what_segments_give(length, monkeypatch):
    fields = {
        "x": "x",
        "around": ep.Field("x", [-1, 0, 1, 2], mask="real"),
        "edge": ep.Field("x", 3, pad="edge", dtype="float32"),
        "far": ep.Field("x", 99),
        "later": ep.Field("x", goal=ep.Goal(later=1), distance="away"),
    }
    windows = ep.mix([mixed(filled(40), length), recorded() | ep.sample(length)], [2, 1])
    expected = drawn(windows | ep.map(lambda window: window), fields, 300)
    monkeypatch.setattr("episodepipes.core.windows.Segment", None)
    batch = drawn(windows, fields, 300)
    assert batch.keys() == expected.keys() and all((batch[key] == expected[key]).all() for key in batch)


def assert_as_segments(windows, size, count, fields, **options):
    """A `map` makes segments of the windows, which are read one batch at a time and by the plainest route."""
    pipes = (pipe | ep.batch(size) | ep.collate(fields, **options) for pipe in (windows, windows | ep.map(lambda w: w)))
    for batch, expected in zip(*(list(pipe | ep.take(count)) for pipe in pipes), strict=True):
        assert list(batch) == list(expected)
        for key, values in batch.items():
            assert values.is_contiguous() and values.dtype == expected[key].dtype
            assert values.tolist() == expected[key].tolist()


@pytest.mark.parametrize(("length", "time_first"), [(None, False), (None, True), (3, False), (3, True)])
@pytest.mark.parametrize("size", [1, 7])
def test_files_that_a_mix_reads_ahead_give_what_segments_give(length, time_first, size):
    fields = {"x": "x", "around": ep.Field("x", [-1, 0, 2], mask="real"), "next": ep.Field("x", 1)}
    pipes = [recorded() | ep.sample(length, pad="end"), filled() | ep.sample(length)]
    windows = ep.mix([*pipes, recorded() | ep.segment(length) | ep.shuffle()], [3, 2, 1], per=16)
    assert_as_segments(windows, size, 40, fields, time_first=time_first)


@pytest.mark.parametrize(("length", "time_first"), [(None, False), (3, False), (3, True)])
@pytest.mark.parametrize("margin", [(0, 0), (1, 1)])
def test_compiled_fields_give_what_segments_give(length, time_first, margin):
    fields = {"x": "x", "around": ep.Field("x", [-1, 0, 1]), "next": ep.Field("x", 1), "end": "is_terminal"}
    fields["later"] = ep.Field("reward", 1, pad="edge")
    assert_as_segments(filled(40) | ep.sample(length, margin=margin), 2, 40, fields, time_first=time_first)


def test_a_mix_reads_files_ahead_and_draws_from_the_buffer_as_it_is(monkeypatch):
    reads, buffer = [], ep.ReplayBuffer(1)
    read = ArrayColumn.read
    monkeypatch.setattr(ArrayColumn, "read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr("episodepipes.reading.maker._MERGED_SECONDS", 1000)
    files = ep.source([ep.Episode.from_arrays({"x": np.full(5, -1)})])
    batches = iter(
        ep.mix([files | ep.sample(None), buffer | ep.sample(None)], [1, 1], per=4) | ep.batch(4) | ep.collate(["x"])
    )
    for t in range(200):
        buffer.add({"x": t})
        assert sorted(next(batches)["x"].tolist()) == [-1, -1, t, t]
    assert 0 < len(reads) < 20


@pytest.mark.parametrize("size", [1, 600])
def test_goals_after_a_mix_come_from_all_steps_of_all_other_episodes(size):
    fields = {"x": "x", "goal": ep.Field("x", [-1, 0], pad="edge", goal=ep.Goal(other=1))}
    batches = list(mixed(filled(18)) | ep.batch(size) | ep.collate(fields) | ep.take(600 // size))
    x, goal = (np.concatenate([batch[key] for batch in batches]) for key in ("x", "goal"))
    for rows in (x < 100, x >= 100):
        assert set(goal[rows, 1].clip(max=200) // 10) == {4, 5, 6, 10, 11, 20}
    assert goal[:, 1].min() == 46
    bounds = [50, 60, 100, 200]
    assert (np.searchsorted(bounds, x, "right") != np.searchsorted(bounds, goal[:, 1], "right")).all()
    assert (goal[x < 100, 1] >= 100).mean() == pytest.approx(0.8, abs=0.1)


def test_a_mix_names_the_keys_in_which_files_and_a_buffer_differ():
    with pytest.raises(ep.DataError, match="tell collate which ones"):
        drawn(mixed(filled()), None)
    with pytest.raises(ep.DataError, match=r'a step of "mark" is.*give its Field a dtype'):
        drawn(mixed(filled(), files=recorded(mark=np.zeros(20))), ["mark"])
