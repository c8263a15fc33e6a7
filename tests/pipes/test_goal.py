from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import episodepipes as ep
from support import check_resumes, plain

LENGTHS = [5, 1, 9, 0, 3]
pytestmark = pytest.mark.filterwarnings("ignore:.*episodes are left out")


def episodes(final_row=False):
    """`x` is 100 * episode + step, and `a` is its negative, with no final row."""

    def one(number, length):
        arrays = {"x": 100 * number + np.arange(length + final_row), "a": -100 * number - np.arange(length)}
        return ep.Episode.from_arrays(arrays, id=str(number), length_from="a", meta={"task": number})

    return ep.source([one(number, length) for number, length in enumerate(LENGTHS, 1)])


def buffer(final_row=False):
    """The same steps, after others that they have pushed out."""
    held = ep.ReplayBuffer(sum(LENGTHS))
    for number, length in [(9, 7), *enumerate(LENGTHS, 1)]:
        for x in range(100 * number, 100 * number + length):
            following = {"x": x + 1} if final_row else None
            held.add({"x": x, "a": -x}, following=following, truncated=x % 100 == length - 1)
    return held


def drawn(source, goal, count=20_000, **more):
    fields = {"x": "x", "goal": ep.Field("x", goal=goal, distance="away"), **more}
    batch = (source | ep.sample(None) | ep.batch(count) | ep.collate(fields)).peek()
    return {key: value.numpy() for key, value in batch.items()}


def chances(x, goal, final_row):
    """Of each goal of the step `x`, one by one."""
    number, step = divmod(x, 100)
    left, found = LENGTHS[number - 1] + final_row - 1 - step, Counter()
    for away in range(1, 200):
        if goal.discount is None:
            chance = (away <= max(left, 1)) / max(left, 1)
        else:
            chance = (1 - goal.discount) * goal.discount ** (away - 1)
        found[x + min(away, left)] += goal.later * chance
    found[x + left] += goal.last
    found[x] += goal.now
    others = [100 * n + t for n, length in enumerate(LENGTHS, 1) for t in range(length) if n != number]
    found.update({other: goal.other / len(others) for other in others})
    return {value: chance / found.total() for value, chance in found.items() if chance}


GOALS = [{}, {"discount": 0.6}, {"last": 1}, {"other": 1}, {"now": 0.2, "later": 0.5, "other": 0.3, "discount": 0.8}]


@pytest.mark.parametrize("source", [episodes, buffer])
@pytest.mark.parametrize("final_row", [False, True])
@pytest.mark.parametrize("options", GOALS)
def test_goals_come_as_often_as_a_plain_count_says(source, final_row, options):
    goal = ep.Goal(**options)
    batch = drawn(source(final_row), goal, 60_000)
    for x in np.unique(batch["x"]).tolist():
        seen, expected = Counter(batch["goal"][batch["x"] == x].tolist()), chances(x, goal, final_row)
        assert seen.keys() <= expected.keys()
        assert {value: seen[value] / seen.total() for value in expected} == pytest.approx(expected, abs=0.035)
    own = batch["goal"] // 100 == batch["x"] // 100
    assert (batch["away"] == np.where(own, batch["goal"] - batch["x"], -1)).all()


@pytest.mark.parametrize("source", [episodes, buffer])
def test_one_goal_is_one_step_and_two_are_two(source):
    goal = ep.Goal(later=1, other=1)
    more = {"a": ep.Field("a", goal=goal), "twin": ep.Field("x", goal=ep.Goal(later=1, other=1))}
    more["around"] = ep.Field("x", [-1, 1], goal=goal, pad="edge", mask="real")
    batch = drawn(source(True), goal, **more)
    assert (batch["a"] == -batch["goal"]).all()  # so the final row, which "a" lacks, is never drawn
    assert (batch["twin"] != batch["goal"]).mean() > 0.5
    inside = batch["goal"] % 100 > 0
    assert (batch["around"] == np.stack([batch["goal"] - inside, batch["goal"] + 1], 1)).all()
    assert (batch["real"][:, 0] == inside).all() and batch["real"][:, 1].all()


@pytest.mark.parametrize("time_first", [False, True])
def test_each_step_of_a_window_has_its_own_and_padding_has_none(time_first):
    fields = {"x": "x", "goal": ep.Field("x", goal=ep.Goal(last=1), distance="away", mask="real")}
    batch = (episodes() | ep.segment(4, pad="end") | ep.batch(3) | ep.collate(fields, time_first=time_first)).peek()
    goal, away, real = ((batch[key].T if time_first else batch[key]).tolist() for key in ("goal", "away", "real"))
    assert goal == [[104] * 4, [104, 0, 0, 0], [200, 0, 0, 0]] and away == [[4, 3, 2, 1], [0] * 4, [0] * 4]
    assert real == [[value > 0 for value in row] for row in goal]


def test_draws_go_by_the_row_alone():
    def pipe(size=4, seed=0, shard=None, **options):
        fields = {"goal": ep.Field("x", goal=ep.Goal(later=1, other=1, seed=seed))}
        windows = episodes() | ep.sample(2) | ep.take(400)
        return (windows | shard if shard else windows) | ep.batch(size) | ep.collate(fields, **options)

    def rows(batches):
        return [row for batch in batches for row in plain(batch["goal"])]

    expected = rows(twice := pipe(workers=0))
    assert expected == rows(pipe(7)) == rows(pipe(workers=2, executor="processes"))
    assert rows(pipe(shard=ep.shard(rank=1, world_size=2))) == expected[1::2]
    assert rows(twice) != expected != rows(pipe(seed=1))
    check_resumes(lambda: pipe(100))


def test_files_are_read_at_the_goal(tmp_path):
    list(episodes() | ep.filter(len) | ep.write_npz(tmp_path))
    goal = ep.Goal(later=1, other=1)
    stored, held = ep.list_files(tmp_path) | ep.read_npz(), episodes() | ep.filter(len)
    assert (drawn(stored, goal, 50)["goal"] == drawn(held, goal, 50)["goal"]).all()


def test_a_lone_episode_is_its_own_other():
    assert set(drawn(episodes() | ep.take(1), ep.Goal(other=1))["goal"].tolist()) == set(range(100, 105))


def test_refusals():
    for options in [{"later": -1}, {"other": np.nan}, {"discount": 1}, {"last": 1, "discount": 0.5}, {"seed": -1}]:
        with pytest.raises(ValueError, match=r"weight|seed"):
            ep.Goal(**options)
    for options in [{"goal": "last"}, {"distance": "away"}]:
        with pytest.raises(TypeError, match="takes a Goal"):
            ep.Field("x", **options)
    with pytest.raises(ValueError, match='two entries named "x"'):
        ep.collate([ep.Field("x", goal=ep.Goal(), distance="x")])
    with pytest.raises(ep.DataError, match="is meta, so it has no goal"):
        drawn(episodes(), ep.Goal(), task=ep.Field("task", goal=ep.Goal()))


def others(steps, size):
    fields = {"x": "x", "goal": ep.Field("x", goal=ep.Goal(other=1))}
    batches = list(steps | ep.take(60) | ep.batch(size) | ep.collate(fields))
    return [np.concatenate([batch[key] for batch in batches]) for key in fields]


@pytest.mark.parametrize(
    "steps",
    [
        episodes() | ep.segment(None) | ep.shuffle_buffer(5) | ep.repeat(),
        episodes() | ep.shuffle() | ep.select("x") | ep.segment(None) | ep.filter(lambda step: step.start),
        ep.mix([episodes() | ep.shuffle() | ep.take(9) | ep.sample(None)], [1]),
    ],
)
def test_another_episode_is_the_same_at_any_batch_size_after_a_stream(steps):
    (x, small), (_, large) = others(steps, 1), others(steps, 20)
    assert (small == large).all() and (small // 100 != x // 100).all()


@pytest.mark.parametrize(
    "steps",
    [
        episodes() | ep.shuffle() | ep.segment(None) | ep.repeat(),
        episodes() | ep.repeat() | ep.segment(None),
        episodes() | ep.shuffle_buffer(2) | ep.segment(None),
        ep.mix([episodes() | ep.shuffle_buffer(2) | ep.segment(None)], [1], until="never"),
        episodes() | ep.segment(None) | ep.map(lambda step: ep.Segment(replace(step.episode), step.start, None)),
    ],
)
def test_another_episode_is_refused_where_no_one_list_has_them_all(steps):
    with pytest.raises(TypeError, match=r"Goal\(other=\) draws from"):
        others(steps, 4)
