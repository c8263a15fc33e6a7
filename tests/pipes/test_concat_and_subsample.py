import numpy as np
import pytest

import episodepipes as ep
from support import check_resumes, contents, episodes


def test_windows_cross_and_resume(workers):
    def make():
        return episodes(3, 0, 2) | ep.concat() | ep.segment(2, stride=1) | ep.batch(2) | ep.collate(**workers)

    first, second = make()
    assert first["x"].tolist() + second["x"].tolist() == [[0, 1], [1, 2], [2, 2000], [2000, 2001]]
    assert second["is_first"].tolist() == [[False, True], [True, False]]
    check_resumes(make)


def test_shifted_keys_stay_in_their_episode():
    made = [ep.Episode.from_arrays({"x": np.c_[x], "a": x[1:]}, length_from="a") for x in ([1, 2, 3], [7, 8])]
    found = contents((ep.source(made) | ep.concat({"stack": ("x", [-1, 0, 1])})).peek())
    assert found["stack"] == [[1, 1, 2], [1, 2, 3], [7, 7, 8]] and found["x"] == [[1], [2], [7]]
    with pytest.raises(ep.DataError, match='"a" has no final row'):
        list(ep.source(made) | ep.concat({"next": ("a", 1)}))


@pytest.mark.parametrize(
    ("other", "cause"), [({"y": [1]}, "select"), ({"x": [0.5]}, "float64"), ({"x": [[1]]}, r"\[1\]")]
)
def test_episodes_that_are_not_alike(other, cause):
    made = [ep.Episode.from_arrays({"x": [1]}), ep.Episode.from_arrays(other)]
    with pytest.raises(ep.DataError, match=cause):
        contents((ep.source(made) | ep.concat()).peek())


@pytest.mark.parametrize(
    ("offset", "rows", "obs", "reward"),
    [(0, 6, [0, 3], [7, 56]), (0, 7, [0, 3, 6], [7, 56]), (1, 6, [0, 3, 5], [1, 14, 48])],
)
def test_subsample_loses_no_reward_flag_or_last_observation(offset, rows, obs, reward):
    arrays = {"obs": range(rows), "reward": 2 ** np.arange(6), "is_last": np.arange(6) == 5}
    episode = ep.Episode.from_arrays(arrays, length_from="reward")
    found = contents((ep.source([episode]) | ep.subsample(3, offset=offset)).peek())
    assert found == {"obs": obs, "reward": reward, "is_last": [False] * (len(reward) - 1) + [True]}


def test_subsample_keeps_a_termination_in_any_usual_form():
    episode = ep.Episode.from_arrays({"reward": [0] * 4, "terminals": [0, 0, 0, 1], "discount": [1, 1, 1, 0]})
    found = contents((ep.source([episode]) | ep.subsample(2, offset=0)).peek())
    assert (found["terminals"], found["discount"]) == ([0, 1], [1, 0])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("steps", range(9))
def test_subsample_of_any_length(offset, steps):
    episode = ep.Episode.from_arrays({"obs": np.arange(steps), "reward": np.ones(steps)})
    found = contents((ep.source([episode]) | ep.subsample(4, offset=offset)).peek())
    last = {steps - 1} if offset and steps else set()
    assert found["obs"] == sorted({*range(0, steps, 4), *last}) and sum(found["reward"]) == steps


@pytest.mark.parametrize(
    "flag", ["next.done", "next.success", "next/terminated", "info/is_success", "Is Done", "a/DONE"]
)
def test_subsample_keeps_nested_flags_follows_the_rate_and_needs_no_reward(flag):
    episode = ep.Episode.from_arrays({"x": range(5), flag: np.arange(5) == 4}, meta={"fps": 30})
    fewer = (ep.source([episode]) | ep.subsample(3, offset=0)).peek()
    assert contents(fewer) == {"x": [0, 3], flag: [False, True]} and fewer.meta["fps"] == 10


@pytest.mark.parametrize("key", ["rewards", "next.reward", "Reward"])
def test_subsample_sums_a_reward_by_any_usual_name(key):
    episodes = ep.source([ep.Episode.from_arrays({key: [1, 2, 4]})])
    assert contents((episodes | ep.subsample(2, offset=0)).peek()) == {key: [3, 4]}
    with pytest.raises(ep.DataError, match='no key "score"'):
        (episodes | ep.subsample(2, offset=0, sum=["score"])).peek()


def test_concat_keeps_texts_that_are_longer_than_the_first(tmp_path):
    for number, text in enumerate(["go", "go back"]):
        np.savez(tmp_path / f"{number}.npz", task=[text] * 2)
    whole, texts = ep.list_files(tmp_path, "*.npz") | ep.read_npz() | ep.concat(), ["go", "go", "go back", "go back"]
    assert whole.peek()["task"][:].tolist() == texts
    assert np.ravel((whole | ep.batch(1) | ep.collate(["task"])).peek()["task"]).tolist() == texts
    (whole | ep.write_npz(tmp_path / "out")).run()
    assert (ep.list_files(tmp_path / "out", "*.npz") | ep.read_npz()).peek()["task"][:].tolist() == texts
