import numpy as np
import pytest

import episodepipes as ep
from support import Counted, episodes, plain


def nested():
    return ep.source([ep.Episode.from_arrays({"obs": {"a": [1], "b": [2]}, "obs2": [3]}, id="e", meta={"task": "t"})])


def test_select_and_rename_cover_groups_and_meta():
    episode = (nested() | ep.select(["obs"], "task") | ep.rename({"obs": "o", "task": "goal"})).peek()
    assert (list(episode), dict(episode.meta), episode["o/b"][0]) == (["o/a", "o/b"], {"goal": "t"}, 2)


def test_two_keys_can_swap_names_but_not_share_one():
    assert (nested() | ep.rename({"obs/a": "obs2", "obs2": "obs/a"})).peek()["obs2"][0] == 1
    with pytest.raises(ep.DataError, match='e: "obs2", "task" would all be named "task"'):
        list(nested() | ep.rename({"obs2": "task"}))


@pytest.mark.parametrize("stage", [ep.select("ob"), ep.rename({"ob": "x"}), ep.derive("x", abs, "ob")])
def test_a_missing_key_lists_those_present(stage):
    with pytest.raises(ep.DataError, match='e: no key "ob"; it has "obs/a", "obs/b", "obs2", and as meta "task"'):
        list(nested() | stage)


def test_derive_is_lazy_and_computed_once_for_all_epochs():
    column = Counted(np.arange(6))
    source = ep.source([ep.Episode.from_arrays({"x": column}, meta={"scale": 10})])
    batches = source | ep.derive("y", np.multiply, ["x", "scale"]) | ep.segment(2) | ep.batch(1)
    pipe = batches | ep.collate(["y"], workers=3)
    assert len(pipe) == 3 and column.seen == []
    for _ in range(2):
        assert [plain(batch["y"]) for batch in pipe] == [[[0, 10]], [[20, 30]], [[40, 50]]]
    assert column.seen == list(range(6))


def test_derive_overwrites_unless_told_not_to():
    assert (episodes(2) | ep.derive("x", lambda x: x + 5, "x")).peek()["x"][:].tolist() == [5, 6]
    assert (episodes(2) | ep.derive("x", lambda x: x + 5, "x", overwrite=False)).peek()["x"][:].tolist() == [0, 1]


def test_derive_sees_an_extra_row():
    source = ep.source([ep.Episode.from_arrays({"obs": [1, 4, 9], "act": [0, 0]}, length_from="act")])
    assert (source | ep.derive("change", lambda obs, _: np.diff(obs), ["obs", "act"])).peek()["change"][:].tolist() == [
        3,
        5,
    ]


@pytest.mark.parametrize(
    ("function", "message"), [(np.diff, r"gave shape \[2\], where 3 rows"), (lambda x: x[9], "raised IndexError")]
)
def test_a_bad_derivation_names_the_episode_and_key(function, message):
    with pytest.raises(ep.DataError, match=f'0: deriving "y" {message}'):
        list(episodes(3) | ep.derive("y", function, "x") | ep.batch(1) | ep.collate())


def test_derive_stays_cached_when_episodes_are_shuffled():
    calls = []
    derived = episodes(2, 2) | ep.derive("y", lambda x: calls.append(1) or -x, "x") | ep.derive("z", abs, "y")
    for batch in derived | ep.shuffle() | ep.batch(2) | ep.collate() | ep.repeat(3):
        assert batch["z"].equal(batch["x"]) and batch["y"].equal(-batch["x"])
    assert len(calls) == 2
