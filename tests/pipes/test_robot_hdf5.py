from functools import partial

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import episodepipes as ep
from episodepipes.testing.made_robots import write_robomimic
from robots import write_aloha
from support import check_resumes, count_bytes, opened, plain, run_script

DEMOS = "data/demo_{episode}"


def demos(path, **options):
    return ep.source([path]) | ep.read_hdf5(episodes=DEMOS, **options)


def test_robomimic_comes_in_numeric_order_with_its_attributes(tmp_path):
    write_robomimic(path := tmp_path / "lift.hdf5", range(2, 14))
    episodes = list(demos(path))
    assert [(e.id, e.number, len(e)) for e in episodes] == [(f"lift.hdf5/demo_{n}", n, n + 2) for n in range(12)]
    assert dict(episodes[10].meta) == {"total": 90, "env_args": '{"env_name": "Ball"}', "num_samples": 12}
    with h5py.File(path) as file:
        for key in ("actions", "obs/image", "obs/position"):
            assert np.array_equal(episodes[10][key][:], file[f"data/demo_10/{key}"])


def test_subsets_and_keys(tmp_path):
    write_robomimic(path := tmp_path / "lift.hdf5", [3, 4, 5])
    assert [(e.number, list(e)) for e in demos(path, subset="train", keys={"a": "actions"})] == [(1, ["a"]), (2, ["a"])]
    assert list(demos(path, subset="valid", keys=["obs"]).peek()) == ["obs/image", "obs/position"]
    with pytest.raises(ep.DataError, match='no subset "test"; it has "train", "valid"'):
        demos(path, subset="test").peek()
    with pytest.raises(ep.DataError, match=r'no group is named like "episode_\{episode\}".*"data", "mask"'):
        opened(path, ep.read_hdf5(episodes="episode_{episode}"))


def test_one_row_datasets_are_meta_also_in_an_episode_of_one_step(tmp_path):
    write_robomimic(path := tmp_path / "isaac.hdf5", [1, 4])
    with h5py.File(path, "a") as file:
        for number in range(2):
            file[f"data/demo_{number}/initial_state/pose"] = [[number, 7]]
    for episode in demos(path):
        assert episode.meta["initial_state/pose"].tolist() == [[episode.number, 7]] and "actions" in episode


def test_a_dataset_that_contradicts_the_declared_length(tmp_path):
    write_robomimic(path := tmp_path / "lift.hdf5", [5])
    with h5py.File(path, "a") as file:
        file["data/demo_0/rewards"] = np.zeros(3)
    with pytest.raises(ep.DataError, match=r'demo_0: "rewards" has 3 steps, where the episode is said to have 5'):
        demos(path).peek()


def test_numbers_across_files_outlast_a_shuffle_and_a_skip(tmp_path, workers):
    for name in "abc":
        write_robomimic(tmp_path / f"{name}.hdf5", [2, 3])
    (tmp_path / "b.hdf5").write_bytes(b"damaged")
    episodes = ep.source(sorted(tmp_path.iterdir())) | ep.shuffle(3) | ep.read_hdf5(episodes=DEMOS, max_errors=1)
    with pytest.warns(ep.DataWarning, match="b.hdf5"):
        (batch,) = episodes | ep.batch(9) | ep.collate(["actions"], **workers)
    assert sorted(batch["segment_id"][:, 0].tolist()) == [0, 1, 2 * 2**32, 2 * 2**32 + 1]


def test_resumes(tmp_path):
    write_robomimic(path := tmp_path / "lift.hdf5", [3, 4, 5])
    check_resumes(lambda: demos(path) | ep.segment(2) | ep.shuffle() | ep.batch(2) | ep.collate(["actions"]))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("length", [2, 5])  # with 2, compress_len has as many rows as there are steps
def test_aloha_gives_the_recorded_colours(tmp_path, compress, length):
    frames = np.zeros((length, 16, 24, 3), np.uint8) + np.uint8([200, 0, 30])
    frames[..., 1] = 40 * np.arange(length)[:, None, None]
    episode = ep.open_dataset(write_aloha(tmp_path / "episode_0.hdf5", frames, compress=compress)).peek()
    assert list(episode) == ["action", "observations/images/high", "observations/images/wrist", "observations/qpos"]
    assert np.abs(episode["observations/images/wrist"][:].astype(int) - frames).max() <= 3 * compress
    assert ("compress_len" in episode.meta) == compress
    if compress:
        as_decoded = opened(episode.file, ep.read_hdf5(jpeg="rgb"))["observations/images/high"][:]
        assert np.array_equal(as_decoded[..., ::-1], episode["observations/images/high"][:])
        assert opened(episode.file, ep.read_hdf5(jpeg=None))["observations/images/high"][0, :2].tolist() == [255, 216]


@pytest.fixture
def minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rng, spaces = np.random.default_rng(0), gymnasium.spaces
    space = spaces.Dict(x=spaces.Box(-9, 9, (2,)), image=spaces.Box(0, 255, (32, 32, 3), np.uint8))
    buffers = [
        EpisodeBuffer(
            observations={
                "x": rng.random((n + 1, 2), np.float32),
                "image": rng.integers(0, 255, (n + 1, 32, 32, 3), np.uint8),
            },
            actions=rng.integers(0, 3, n),
            rewards=rng.random(n),
            terminations=np.arange(n) == n - 1,
            truncations=np.zeros(n, bool),
        )
        for n in range(1, 13)
    ]
    with pytest.warns(UserWarning):  # of the authors and links that it is not given
        return minari.create_dataset_from_buffers(
            "ball-v0", buffers, observation_space=space, action_space=spaces.Discrete(3)
        )


def test_minari_as_its_own_library_reads_it(minari_dataset, tmp_path):
    episodes = ep.open_dataset(tmp_path / "ball-v0")
    for ours, theirs in zip(episodes, minari_dataset.iterate_episodes(), strict=True):
        assert (ours.number, len(ours)) == (theirs.id, len(theirs))
        for key in ("x", "image"):
            assert np.array_equal(ours[f"observations/{key}"][:], theirs.observations[key])
        assert np.array_equal(ours["actions"][:], theirs.actions) and np.array_equal(ours["rewards"][:], theirs.rewards)
    last = episodes | ep.segment(None) | ep.take(77, 78) | ep.batch(1) | ep.collate([ep.Field("observations/x", 1)])
    assert np.array_equal(last.peek()["observations/x"][0], minari_dataset[11].observations["x"][12])


def test_from_a_store(tmp_path, cloud):
    write_robomimic(tmp_path / "lift.hdf5", [30, 40])
    rest = ep.segment(8) | ep.batch(3) | ep.collate()
    remote = ep.open_dataset(cloud.publish(tmp_path), storage_options=cloud.options)
    assert plain(remote | rest) == plain(ep.open_dataset(tmp_path) | rest)


def test_garbage_from_h5py_does_not_stop_a_download(tmp_path, http):
    """Freeing an h5py object takes the lock that h5py holds while it waits for the thread that downloads."""
    with h5py.File(tmp_path / "e.h5", "w") as file:
        file.create_dataset("x", data=np.ones((50, 100_000), np.uint8), chunks=(1, 100_000))
    code = """
        import faulthandler, gc, sys, h5py, episodepipes as ep
        from episodepipes.formats.hdf5.watched import Watched
        from fsspec.asyn import get_loop

        def read(self, count, real=Watched.read):
            garbage = [h5py.h5s.create_simple((1,))]
            garbage.append(garbage)
            del garbage
            get_loop().call_soon_threadsafe(lambda: [[] for _ in range(10_000)])  # sets the collector off
            return real(self, count)

        faulthandler.dump_traceback_later(40, exit=True)
        episode = (ep.source([sys.argv[1]]) | ep.read_hdf5()).peek()
        Watched.read = read
        print(episode["x"][:].sum(), gc.isenabled())
    """
    assert run_script(tmp_path, code, f"{http.publish(tmp_path)}/e.h5")[0].split() == ["5000000", "True"]


def test_minaris_grey_pictures_have_their_declared_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    frames, flags = np.random.default_rng(0).integers(0, 255, (4, 40, 40), np.uint8), np.zeros(3, bool)
    steps = EpisodeBuffer(
        observations=frames, actions=np.zeros(3, int), rewards=np.zeros(3), terminations=flags, truncations=flags
    )
    space, actions = gymnasium.spaces.Box(0, 255, (40, 40), np.uint8), gymnasium.spaces.Discrete(2)
    with pytest.warns(UserWarning):
        theirs = minari.create_dataset_from_buffers("grey-v0", [steps], observation_space=space, action_space=actions)
    ours = ep.open_dataset(tmp_path / "grey-v0").peek()["observations"][:]
    np.testing.assert_array_equal(ours, theirs[0].observations, strict=True)


def test_a_file_of_many_demos_is_walked_only_the_first_time(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "many.hdf5", "w") as file:
        for number in range(300):
            file[f"data/demo_{number}/actions"] = np.full((3, 2), number)
            file[f"data/demo_{number}"].attrs["num_samples"] = 3
    reader, sizes = partial(ep.read_hdf5, episodes="data/demo_{episode}"), count_bytes(monkeypatch)
    first = list(ep.list_files(tmp_path) | reader())
    sizes.clear()
    again = list(ep.list_files(tmp_path) | reader())
    assert not sizes
    assert [(one.id, one.number, dict(one.meta)) for one in again] == [(e.id, e.number, dict(e.meta)) for e in first]
    assert again[299]["actions"][:].tolist() == [[299, 299]] * 3
