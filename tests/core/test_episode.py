import pickle

import numpy as np
import pytest
import torch

import episodepipes as ep
from support import Counted, arrays


@pytest.mark.parametrize(
    "index",
    [3, -1, slice(None), slice(2, 5), slice(None, None, -2), slice(4, 2), slice(5, 99), [4, 1, 1, -2], np.arange(7) > 4,
     (slice(1, 3), 0), (2, 1, slice(None), 0), ([3, 1], ..., 0), ..., np.array([[0, 1], [5, 0]]), []],
    ids=repr,
)  # fmt: skip
def test_a_column_indexes_like_an_array(index):
    image = arrays(0, 7)["image"]
    np.testing.assert_array_equal(Counted(image)[index], image[index], strict=True)


def test_indexing_reads_each_wanted_step_once_and_checks_bounds():
    column = Counted(np.arange(9))
    assert column[[7, 2, 7]].tolist() == [7, 2, 7] and column.seen == [2, 7]
    with pytest.raises(IndexError):
        column[9]


def test_what_is_read_is_a_copy():
    episode = ep.Episode.from_arrays({"x": np.arange(3)})
    episode["x"][:][0] = 9
    assert list(episode["x"]) == np.asarray(episode["x"]).tolist() == [0, 1, 2]


def test_from_arrays_takes_tensors_nesting_and_meta_and_pickles():
    made = ep.Episode.from_arrays({"a": {"b": torch.ones(2, 3)}}, id="e", meta={"goal": [1, 2], "info": {"by": None}})
    episode = pickle.loads(pickle.dumps(made))
    assert (episode.id, episode["a/b"].shape, episode["a/b"].dtype) == ("e", (2, 3), np.float32)
    assert episode.meta["goal"].tolist() == [1, 2] and episode.meta["info/by"] is None
    assert "goal" in episode.meta and "goal" not in episode and episode.meta.get("other") is None


def test_unequal_lengths_need_a_choice():
    columns = {"image": np.zeros(4), "action": np.zeros(3)}
    with pytest.raises(ep.DataError, match=r'e: "action" has 3 steps but "image" has 4; pass length_from='):
        ep.Episode.from_arrays(columns, id="e")
    assert len(ep.Episode.from_arrays(columns, length_from="action")) == 3
    with pytest.raises(ep.DataError, match='"action" has 3 steps but the episode has 4'):
        ep.Episode.from_arrays(columns, length_from="image")


def test_a_missing_key_lists_the_others():
    episode = ep.Episode.from_arrays({"x": [1]}, id="e", meta={"task": "t"})
    with pytest.raises(KeyError, match=r'^e: no key "y"; it has "x", and as meta "task"\.$'):
        episode["y"]
    with pytest.raises(ep.DataError, match=r"it is in episode\.meta"):
        episode["task"]


def test_a_segment_reads_its_real_steps():
    episode = ep.Episode.from_arrays({"x": [0, 1, 2, 3], "a": [0] * 3}, length_from="a")
    windows = [(-1, 3), (1, 5), (-9, 2), (1, None), (0, 2, True)]
    assert [ep.Segment(episode, *window)["x"].tolist() for window in windows] == [[0, 1], [1, 2], [], [1], []]


def test_an_error_shows_control_characters_as_text():
    with pytest.raises(KeyError) as caught:
        ep.Episode.from_arrays({"a\x1b[2J": [1]}, id="b\nc")["d\r"]
    assert str(caught.value).isprintable() and r"a\x1b[2J" in str(caught.value)


@pytest.mark.parametrize("chosen", [[0, 3, 4], [0, -2, -1], np.array([1, 0, 0, 1, 1], bool), (0, 3, 4)])
def test_a_mask_or_a_list_gives_the_chosen_steps(chosen):
    episode = ep.Episode.from_arrays({"action": np.arange(5), "obs": np.arange(6)}, length_from="action")
    kept = episode[chosen]
    assert (len(kept), kept["action"][:].tolist(), kept["obs"][:].tolist()) == (3, [0, 3, 4], [0, 3, 4, 5])
    assert kept[[2, 0, 0]]["action"][:].tolist() == [4, 0, 0]
    assert (episode[[2, 3]].first_step, len(episode[[]]), len(episode[np.zeros(5, bool)])) == (2, 0, 0)


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [([5], IndexError, "out of bounds"), ([True], IndexError, "mask of all 5"), (["x"], TypeError, "select")],
)
def test_what_chooses_no_steps_is_refused(chosen, error, message):
    with pytest.raises(error, match=message):
        ep.Episode.from_arrays({"x": np.arange(5)})[chosen]
