"""The table passes through the built-in stages, and users write stages of the same kinds."""

import dataclasses
import json

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.extending import EpisodeTable, MissingKeyError, held
from episodepipes.testing import check_stage, episodes

COUNT = 2000


def lazy_episodes(made):
    """Episode k has 4 + k % 3 steps, whose "x" is k. Each that is made is noted in `made`."""
    meta = {"fps": held(10.0)}

    def make(k):
        made.append(k)
        arrays = {key: np.full(4 + k % 3, k, np.float32) for key in ("x", "y")}
        return dataclasses.replace(ep.Episode.from_arrays(arrays, id=str(k)), meta_columns=meta)

    return ep.source(EpisodeTable(list(map(str, range(COUNT))), 4 + np.arange(COUNT) % 3, make))


STAGES = {
    "select": lambda pipe: pipe | ep.select("x"),
    "rename": lambda pipe: pipe | ep.rename({"y": "z"}),
    "derive": lambda pipe: pipe | ep.derive("z", np.negative, "y"),
    "normalize": lambda pipe: pipe | ep.normalize({"y": {"mean": 1.0, "std": 2.0}}),
    "conform": lambda pipe: pipe | ep.conform({"y": (2,)}),
    "cache": lambda pipe: pipe | ep.cache(["y"]),
    "subsample": lambda pipe: pipe | ep.subsample(2, offset=1),
    "resample": lambda pipe: pipe | ep.resample(7),
    "split": lambda pipe: pipe | ep.split(0.5, part="train"),
    "take": lambda pipe: pipe | ep.take(5, 1500),
    "slice": lambda pipe: pipe[::-2],
    "shuffle": lambda pipe: pipe | ep.shuffle(),
    "shard": lambda pipe: pipe | ep.shard("uneven", rank=1, world_size=3),
    "merge": lambda pipe: ep.merge([pipe, pipe | ep.take(9)]),
    "concat": lambda pipe: pipe | ep.concat({"x": ("y", -1)}),
    "several": lambda pipe: pipe | ep.select("x") | ep.shuffle() | ep.split(part="train") | ep.subsample(2, offset=0),
}


@pytest.mark.parametrize("name", STAGES)
def test_only_a_few_episodes_are_made_for_the_first_batch(name):
    def first_batch(pipe):
        return (STAGES[name](pipe) | ep.segment(2) | ep.shuffle() | ep.batch(4) | ep.collate(["x"], workers=0)).peek()

    made = []
    found = first_batch(lazy_episodes(made))
    assert len(made) <= 8
    wanted = first_batch(lazy_episodes([]) | ep.map(lambda episode: episode))  # which takes them one by one
    assert {key: value.tolist() for key, value in found.items()} == {key: one.tolist() for key, one in wanted.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (ep.select("x"), "select.. the keys that all have"),
        (ep.declare("x", names=["b", "a"]), "Put them in one order"),
        (ep.normalize({"x": {"mean": [1.0, 1.0], "std": [2.0, 2.0]}}), "other meanings"),
    ],
)
def test_concat_refuses_an_odd_episode_within_a_file_when_it_reads_it(change, message):
    def make(k):
        one = ep.source([ep.Episode.from_arrays({"x": np.ones((2, 2), "f4"), "y": [0, 1]}, id=str(k))])
        named = one | ep.declare("x", names=["a", "b"])
        return (named | change if k == 2 else named).peek()

    whole = (ep.source(EpisodeTable(list("012"), [2, 2, 2], make)) | ep.concat()).peek()
    assert whole["x"][:4].sum() == 8
    with pytest.raises(ep.DataError, match=message):
        whole["x"][4]


def test_a_wrong_key_fails_before_any_batch():
    with pytest.raises(MissingKeyError, match='no key "z"'):
        len(lazy_episodes([]) | ep.select("z") | ep.segment(2))
    unlike = ep.source([*episodes(3, 3), ep.Episode.from_arrays({"x": [1]}, id="odd"), *episodes(3)])
    with pytest.raises(MissingKeyError, match="odd"):
        len(unlike | ep.select("action") | ep.segment(1))
    assert len(unlike | ep.select("action") | ep.take(2) | ep.segment(1)) == 6


def test_episodes_with_rates_of_their_own_are_each_resampled_by_it():
    rates = [ep.Episode.from_arrays({"x": range(9)}, id=str(k), meta={"fps": fps}) for k, fps in enumerate((8, 4, 8))]
    lazy = EpisodeTable([one.id for one in rates], [9] * 3, rates.__getitem__)
    for items in (rates, lazy):
        assert [len(episode) for episode in ep.source(items) | ep.resample(4)] == [5, 9, 5]


@pytest.mark.parametrize(
    "later",
    [ep.filter(len), ep.split(0.3, part="train"), ep.shuffle(), ep.shuffle() | ep.select("action"), ep.take(9)],
    ids=str,
)
def test_a_map_runs_once_for_each_episode(later):
    calls = []
    pipe = ep.source(episodes(*[3] * 9)) | ep.map(lambda one: calls.append(one.id) or one) | later | ep.segment(1)
    assert len(pipe) and list(pipe) and list(pipe)
    assert sorted(calls) == list(map(str, range(9)))


def test_a_map_runs_once_before_a_writer(tmp_path):
    calls = []
    (ep.source(episodes(3, 4)) | ep.map(lambda one: calls.append(one.id) or one) | ep.write_npz(tmp_path)).run()
    assert calls == ["0", "1"]


def test_filter_holds_no_more_arrays_than_its_bound(monkeypatch):
    monkeypatch.setattr("episodepipes.chain.sieve._MOST_HELD", 100)
    calls = []
    pipe = ep.source(episodes(3, 4)) | ep.map(lambda one: calls.append(one.id) or one) | ep.filter(len)
    assert [episode.id for episode in pipe] == ["0", "1"] and len(calls) == 4


class Shuffled(ep.Reorder):
    def order(self, size, context):
        return context.rng.permutation(size)


class Computed(ep.Reorder):
    def order(self, size, context):
        return context.permutation(size)


class First(ep.Reorder):
    constant = True

    def __init__(self, count):
        self.count = count

    def order(self, size, context):
        return range(min(self.count, size))


class Longest(ep.TableStage):
    def transform(self, table):
        return table.take(table.lengths.argsort()[1:])


class Long(ep.TableStage):
    separable = True

    def transform(self, table):
        return table.take(table.lengths > 3)


class Halved(ep.EpisodeMap):
    def count_steps(self, table):
        return table.lengths // 2

    def edit(self, episode):
        return episode[: len(episode) // 2]


@pytest.mark.parametrize(
    "stage",
    [Shuffled(), Computed(), First(3), Longest(), Long(), ep.shuffle_buffer(2) | Long(), Halved()],
    ids=str,
)
def test_a_users_stage_keeps_the_guarantees(stage):
    check_stage(stage | ep.segment(2, pad="end"))


def test_a_users_order_seeks_and_changes_with_the_epoch():
    pipe = ep.source(range(10**12)) | Computed() | ep.batch(2)
    pipe.load_state_dict({**pipe.state_dict(), "position": 10**12 - 2})
    assert len(next(iter(pipe))) == 2
    small = ep.source(range(20)) | Shuffled()
    first, second = list(small), list(small)
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    with pytest.raises(ep.StateError, match=r"count=3.*\n.*count=4"):
        (small | First(4)).load_state_dict((small | First(3)).state_dict())


@pytest.mark.parametrize(
    ("order", "constant", "message"),
    [
        (lambda size, context: [0, size], False, "position 5, in a pipe of 5"),
        (lambda size, context: range(-1, 2), False, "position -1"),
        (lambda size, context: np.ones(size, bool), False, "list of positions"),
        (lambda size, context: context.rng.permutation(size), True, "constant = False"),
        (lambda size, context: range(context.rng.integers(1, size)), False, "as many positions"),
    ],
)
def test_an_order_that_breaks_the_contract_is_refused(order, constant, message):
    stage = type("Own", (ep.Reorder,), {"order": staticmethod(order), "constant": constant})()
    with pytest.raises((TypeError, ValueError), match=message):
        list(ep.source(range(5)) | stage | ep.repeat(9))


def test_a_users_order_may_not_move_consecutive_windows():
    rows = ep.source(episodes(4, 4)) | ep.consecutive(2) | ep.batch(2)
    assert len(rows | First(1)) == 1
    with pytest.raises(TypeError, match="out of their rows"):
        rows | Shuffled()


class Counting(ep.Stream):
    def __init__(self):
        self.step, self.seen, self.num_workers = 1, 0, 2

    def run(self, items, context):
        for item in items:
            self.seen += 1
            self.latest = item
            yield item


def test_what_a_run_changes_in_a_stage_is_no_argument():
    stage = Counting()
    next(items := iter(pipe := ep.source(range(5)) | stage))
    state = pipe.state_dict()
    (ep.source(range(5)) | stage).load_state_dict(state)
    list(items)
    stage.num_workers = 8
    (ep.source(range(5)) | stage).load_state_dict(state)
    stage.step = 2
    with pytest.raises(ep.StateError, match=r"step=1.*\n.*step=2(.*\n)+.*SimpleNamespace"):
        (ep.source(range(5)) | stage).load_state_dict(state)


def test_a_fingerprint_is_json_and_names_only_what_was_written():
    flat = ep.source([ep.Episode.from_arrays({"x": range(6), "done": [0, 1, 0, 0, 0, 1]}, id="log")])
    windows = flat | ep.cut(ends="done") | ep.segment(np.int64(2), margin=(0, 0))
    pipe = ep.mix([windows | ep.shuffle(np.int64(1)), windows], [1, 2]) | ep.take(3)
    state = pipe.state_dict()
    assert json.loads(json.dumps(state)) == state
    stages = {mark["stage"] for mark in state["fingerprint"]}
    assert stages == {"source", "cut", "segment", "shuffle", "repeat", "mix", "take"}
    pipe.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    state["fingerprint"][0].clear()
    assert pipe.state_dict()["fingerprint"][0]
