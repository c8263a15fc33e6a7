import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import episodepipes as ep
from robots import CAMERA, TASKS, edit_info, write_lerobot
from support import check_resumes, plain
from videos import numbers, painted, write_video

LENGTHS = [5, 9, 3]
kinds = pytest.mark.parametrize(
    ("version", "pictures"), [("v2.0", False), ("v2.1", False), ("v2.1", True), ("v3.0", False), ("v3.0", True)]
)


def read(folder, **options):
    return ep.source([folder]) | ep.read_lerobot(**options)


@kinds
def test_every_step_is_its_own(tmp_path, version, pictures):
    episodes = list(read(write_lerobot(tmp_path, LENGTHS, version, pictures=pictures)))
    assert [(e.id, e.number, len(e)) for e in episodes] == [("0", 0, 5), ("1", 1, 9), ("2", 2, 3)]
    for episode in [*episodes, *pickle.loads(pickle.dumps(episodes))]:
        x = 1000 * episode.number + np.arange(len(episode))
        assert episode["observation.state"][:].tolist() == np.stack([x, -x], 1).tolist()
        assert (episode["observation.state"].dtype, episode["action"].shape) == (np.float32, (len(episode), 3))
        assert numbers(episode[CAMERA][:]) == episode["index"][:].tolist()
        assert episode["task"][:3].tolist() == [TASKS[0], TASKS[0], TASKS[1]]
        assert dict(episode.meta) == {"fps": 20, "robot_type": "arm", "tasks": TASKS}
    if pictures:
        assert np.array_equal(episodes[1][CAMERA][:], painted(9, first=5))


@kinds
def test_batches_on_any_workers(tmp_path, version, pictures, workers):
    steps = read(write_lerobot(tmp_path, LENGTHS, version, pictures=pictures)) | ep.segment(None) | ep.shuffle()
    fields = {"frames": ep.Field(CAMERA, [-1, 0], pad="edge"), "index": ep.Field("index", [-1, 0], pad="edge")}
    batches = list(steps | ep.batch(4) | ep.collate(fields, **workers))
    assert [numbers(batch["frames"]) for batch in batches] == [batch["index"].tolist() for batch in batches]
    assert sorted(row[1] for batch in batches for row in batch["index"].tolist()) == list(range(17))


@pytest.mark.parametrize("video", [{}, {"options": {"bf": "3", "g": "250"}}, {"codec": "libsvtav1", "height": 64}])
def test_fifty_episodes_in_one_video(tmp_path, video):
    lengths = np.random.default_rng(0).integers(1, 40, 50).tolist()
    for episode in read(write_lerobot(tmp_path, lengths, fps=30, **video)) | ep.shuffle():
        assert numbers(episode[CAMERA][[0, -1]]) == (episode["index"][[0, -1]] % 256).tolist()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_one_chosen_episode_keeps_its_number_and_its_ends(tmp_path, version):
    steps = read(write_lerobot(tmp_path, LENGTHS, version), episodes=[1]) | ep.segment(None)
    batch = (steps | ep.batch(9) | ep.collate([ep.Field("index", [-1, 1], mask="real")])).peek()
    assert batch["segment_id"].tolist() == [[1, step] for step in range(9)]
    assert batch["index"][[0, 8]].tolist() == [[0, 6], [12, 0]]
    assert batch["real"][[0, 8]].tolist() == [[False, True], [True, False]]


def test_several_datasets_by_their_info_files(tmp_path):
    for name in "ab":
        write_lerobot(tmp_path / name, [3, 4])
    episodes = ep.list_files(tmp_path, "*/meta/info.json") | ep.read_lerobot(episodes=[1])
    assert [(episode.id, episode.number) for episode in episodes] == [("a/1", 1), ("b/1", 2**32 + 1)]


def test_a_camera_with_no_files_is_an_error_only_when_asked_for(tmp_path):
    edit_info(write_lerobot(tmp_path, LENGTHS, "v2.1"), lambda info: info["features"].update(wrist={"dtype": "video"}))
    steps = read(tmp_path) | ep.segment(2) | ep.batch(1)
    assert (steps | ep.collate([CAMERA])).peek()[CAMERA].shape == (1, 2, 48, 64, 3)
    for asking in (steps | ep.collate(["wrist"]), read(tmp_path, keys=["wrist"])):
        with pytest.raises(ep.DataError, match=r'"wrist" has no file for episode 0.*keys='):
            asking.peek()
    trimmed = read(tmp_path) | ep.map(lambda episode: episode[1:]) | ep.subsample(2, offset=0)
    assert ep.describe(trimmed).cameras == ep.describe(read(tmp_path)).cameras
    assert not (trimmed | ep.conform({"wrist": (8, 8, 3)}, optional=["wrist"])).peek()["wrist_mask"][:].any()


def test_an_episode_with_no_files_is_an_error_only_when_asked_for(tmp_path):
    (write_lerobot(tmp_path, LENGTHS, "v2.1") / "data/chunk-001/episode_000002.parquet").unlink()
    assert plain(read(tmp_path, episodes=[0, 1])) == ["0", "1"]
    with pytest.raises(ep.DataError, match=r'episode_000002.*leave "2" out of episodes='):
        read(tmp_path).peek()
    with pytest.raises(ep.DataError, match="has no episode 7"):
        read(tmp_path, episodes=[7]).peek()


def test_folders_may_depart_from_the_template(tmp_path):
    write_lerobot(tmp_path, [4, 5], "v2.0")
    shutil.move(tmp_path / f"videos/chunk-000/{CAMERA}", tmp_path / "videos/top")
    assert numbers(read(tmp_path, episodes=[1]).peek()[CAMERA][:]) == [4, 5, 6, 7, 8]


def test_data_that_is_shorter_than_the_metadata_says(tmp_path):
    write_lerobot(tmp_path, LENGTHS)
    write_video(tmp_path / f"videos/{CAMERA}/chunk-000/file-000.mp4", 16)
    pq.write_table(pq.read_table(path := tmp_path / "data/chunk-000/file-000.parquet")[:13], path)
    first, second, third = read(tmp_path)
    assert numbers(first[CAMERA][:]) == first["index"][:].tolist()
    with pytest.raises(ep.DataError, match="has 8 rows of episode 1, where the metadata lists 9"):
        second["action"][0]
    with pytest.raises(ep.DataError, match=r"of episode 2: row 2 is at 0\.1000 s, and no frame"):
        third[CAMERA][2]
    with pytest.raises(ep.DataError, match="has 2 frames of episode 2"):
        read(tmp_path, episodes=[2], timestamps=False).peek()[CAMERA][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "version v1.6"),
        ({"fps": 0}, "fps is 0"),
        ({"features": None}, "not as LeRobot writes it"),
        ({"data_path": "data/{secret}.parquet"}, "lacks 'secret'"),
    ],
)
def test_bad_metadata(tmp_path, change, message):
    edit_info(write_lerobot(tmp_path, [3]), lambda info: info.update(change))
    with pytest.raises(ep.DataError, match=message):
        read(tmp_path).peek()


def test_metadata_saved_on_windows(tmp_path):
    for path in write_lerobot(tmp_path, [3], "v2.1").glob("meta/*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read(tmp_path).peek()["task"][0] == TASKS[0]


def test_resumes(tmp_path):
    write_lerobot(tmp_path, LENGTHS)
    check_resumes(lambda: read(tmp_path) | ep.segment(2) | ep.shuffle() | ep.batch(3) | ep.collate(["index", "task"]))


@pytest.mark.parametrize(("version", "pictures"), [("v2.1", False), ("v3.0", False), ("v3.0", True)])
def test_from_a_store(tmp_path, cloud, version, pictures):
    def batches(url, **options):
        return plain(read(url, **options) | ep.segment(3) | ep.shuffle() | ep.batch(2) | ep.collate())

    url = cloud.publish(write_lerobot(tmp_path, LENGTHS, version, pictures=pictures))
    assert batches(url, storage_options=cloud.options) == batches(tmp_path)
