import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.formats.lerobot.writing import files
from episodepipes.recipes import lerobot as recipe
from episodepipes.testing import made_formats, made_robots
from support import contents, plain, start_script

CAMERA = "observation.images.top"


def made(*lengths, **more):
    rng, episodes = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        frames, states, actions = made_robots.made_up(rng, length, 64)
        arrays = {CAMERA: frames, "observation.state": states, "action": actions}
        arrays |= {key: make(length) for key, make in more.items()}
        episodes.append(ep.Episode.from_arrays(arrays, id=str(number), meta={"fps": 20, "task": f"task {number % 2}"}))
    return ep.source(episodes)


def written(episodes, folder, **options):
    (episodes | ep.write_lerobot(folder, **options)).run()
    return ep.open_dataset(folder)


def near(frames, others):
    return np.abs(frames[:].astype(int) - others[:]).mean() < 4


ODD = {
    "flag": lambda n: np.arange(n) % 2 == 0,
    "deep/matrix": lambda n: np.arange(6.0 * n).reshape(n, 2, 3),
    "note": lambda n: np.array([f"é{t}" for t in range(n)]),
    "small": lambda n: np.arange(n * 105, dtype=np.uint8).reshape(n, 3, 5, 7),
    "timestamp": lambda n: 1e9 + np.arange(n),
}


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_what_is_written_comes_back(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(files, "_FEWEST", 8)
    source = made(5, 9, 1, 7, **ODD)
    back = written(source, tmp_path / "new", codec=codec, options={"crf": 15}, names={"action": ["x", "y"]})
    assert len(list(tmp_path.glob("new/videos/*/*/*"))) == len(list(tmp_path.glob("new/data/*/*"))) == 2
    for ours, theirs in zip(source, back, strict=True):
        renamed = {"deep/matrix": "deep.matrix", "timestamp": "source.timestamp"}
        for key in ("action", "flag", "note", *renamed):
            assert theirs[renamed.get(key, key)][:].tolist() == ours[key][:].tolist()
        assert np.array_equal(theirs["small"][:], np.moveaxis(ours["small"][:], 1, -1))
        assert near(theirs[CAMERA], ours[CAMERA]) and set(theirs["task"][:]) == {ours.meta["task"]}
    assert np.concatenate([episode["index"][:] for episode in back]).tolist() == list(range(22))
    found, actions = ep.describe(back), np.concatenate([episode["action"][:] for episode in source])
    assert (found.fps, found.tasks, found.keys["action"].names) == (20, ["task 0", "task 1"], ["x", "y"])
    assert np.allclose(found.stats["action"].quantiles[0.9], np.quantile(actions, 0.9, 0))
    middles = np.stack([episode[CAMERA][len(episode) // 2] for episode in source])  # all that is sampled of so few
    assert np.allclose(found.stats[CAMERA].mean.ravel(), middles.mean((0, 1, 2)))
    assert os.listdir(tmp_path) == ["new"]


def test_a_video_that_is_kept_whole_is_copied_and_no_other(tmp_path):
    first = written(made(5, 9), tmp_path / "a", names={"action": ["x", "y"]}, robot_type="ball")

    def copied(episodes):
        back = written(episodes, tmp_path / "b", overwrite=True)
        assert all(near(ours[CAMERA], theirs[CAMERA]) for ours, theirs in zip(episodes, back, strict=True))
        assert ep.describe(back).keys["action"].names == ["x", "y"] and back[0].meta["robot_type"] == "ball"
        return len({next(tmp_path.glob(f"{name}/videos/*/*/*")).read_bytes() for name in "ab"}) == 1

    assert copied(first) and not copied(first[::-1])  # LeRobot's tools need a file's episodes in order
    assert not copied(first[:1]) and not copied(first | ep.map(lambda episode: episode[1:]))
    assert not copied(first | ep.resample(10))


def test_a_camera_has_one_codec(tmp_path):
    a, b, c = (written(made(3, 3), tmp_path / n, codec=c) for n, c in {"a": "h264", "b": "h264", "c": "av1"}.items())

    def codecs(episodes, **options):
        written(ep.source(episodes), folder := tmp_path / "new", overwrite=True, **options)
        found = {json.loads((folder / "meta/info.json").read_text())["features"][CAMERA]["info"]["video.codec"]}
        for path in folder.rglob("*.mp4"):
            with av.open(path) as container:
                found.add(container.streams.video[0].codec_context.codec.canonical_name)
        return found

    assert codecs([*a, b[0]]) == codecs([*a, *b, *c]) == {"h264"} and codecs([*a, b[0]], codec="av1") == {"av1"}
    assert (
        codecs([*a, b[0]])
        and min(tmp_path.glob("new/**/*.mp4")).read_bytes() == min(tmp_path.glob("a/**/*.mp4")).read_bytes()
    )


def test_every_key_that_cannot_be_held_is_named_first(tmp_path):
    source = made(
        2, 3, objects=lambda n: np.array([{}] * n), ragged=lambda n: np.zeros((n, n)), z=lambda n: np.ones(n) * 1j
    )
    with pytest.raises(ep.DataError, match=r'(?s)"objects" holds dict.*"ragged" is float64.*"z" holds complex'):
        written(source, tmp_path / "new")
    for episodes, options, message in [
        (made(2) | ep.select("action", "task"), {}, "pass fps="),
        (made(2) | ep.select("action", "fps"), {}, "pass task="),
        (made(2), {"fps": 5}, "resample"),
        (made(2) | ep.map(lambda episode: episode[:0]), {}, "has no steps"),
    ]:
        with pytest.raises(ep.DataError, match=message):
            written(episodes, tmp_path / "new", **options)
    assert not os.listdir(tmp_path)


def test_nothing_is_overwritten_unasked(tmp_path):
    written(made(2), tmp_path / "a")
    with pytest.raises(ep.StorageError, match="overwrite=True"):
        written(made(3), tmp_path / "a")
    with pytest.raises(ep.StorageError, match="holds no LeRobot dataset"):
        written(made(3), tmp_path, overwrite=True)
    trimmed = ep.open_dataset(tmp_path / "a") | ep.map(lambda episode: episode[1:])
    assert list(map(len, written(trimmed, tmp_path / "a", overwrite=True))) == [1]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


OTHERS = ["README.md", ".git/HEAD", "meta/modality.json", "data/chunk-000/notes.txt", f"videos/{CAMERA}/raw.mp4"]


def with_others(folder):
    for name in OTHERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("the only copy")
    return folder


@pytest.mark.parametrize("name", ["set", "link", "."])
def test_overwriting_replaces_the_dataset_and_nothing_else(tmp_path, monkeypatch, name):
    written(made(2, 3), folder := tmp_path / "set")
    (tmp_path / "link").symlink_to(with_others(folder))
    monkeypatch.chdir(folder if name == "." else tmp_path)
    blind = ep.open_dataset(name) | ep.select("action", "task", "fps") | ep.take(1)
    written(blind, tmp_path / "expected")
    assert list(map(len, written(blind, name, overwrite=True))) == [2] and (tmp_path / "link").is_symlink()
    assert files_in(Path(name)) == files_in(with_others(tmp_path / "expected"))


def test_overwriting_never_reaches_what_is_not_the_datasets(tmp_path):
    written(made(2), tmp_path / "a")
    before = files_in(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "links", copy_function=os.symlink)
    assert list(map(len, written(made(3), tmp_path / "links", overwrite=True))) == [3]
    shutil.rmtree(tmp_path / "links/videos")
    (tmp_path / "links/videos").symlink_to(tmp_path / "a/videos")
    with pytest.raises(ep.StorageError, match="videos: is a link"):
        written(made(3), tmp_path / "links", overwrite=True)
    written(made(2) | ep.select("action", "task", "fps"), tmp_path / "blind")
    shutil.copytree(tmp_path / "a/videos", tmp_path / "blind/videos")
    with pytest.raises(ep.StorageError, match="no part of its dataset"):
        written(made(3), tmp_path / "blind", overwrite=True)
    assert files_in(tmp_path / "a") == before and len(ep.open_dataset(tmp_path / "blind")[0]) == 2


@pytest.mark.parametrize("in_place", [True, False])
def test_the_same_job_finishes_after_a_stop_at_any_rename(tmp_path, monkeypatch, in_place):
    def job(folder):
        source = ep.open_dataset(folder if in_place else tmp_path / "old") | ep.map(lambda episode: episode[1:])
        written(source, folder, overwrite=in_place, codec="h264", workers=0)

    def prepared(name):
        if in_place:
            return with_others(shutil.copytree(tmp_path / "old", tmp_path / name))
        (tmp_path / name).mkdir()
        return tmp_path / name

    def replace(*paths):
        """Each folder is copied as a kill would leave it."""
        shutil.copytree(whole, tmp_path / f"stopped {next(stops)}")
        real(*paths)

    written(made(3, 4), tmp_path / "old", codec="h264")
    whole, stops, real = prepared("whole"), itertools.count(), os.replace
    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", replace)
        job(whole)
    assert next(stops) > 12
    for folder in tmp_path.glob("stopped *"):
        job(folder)
        assert files_in(folder) == files_in(whole)


KILLED = """
import time, episodepipes as ep
from episodepipes.formats.lerobot.writing import files
files._FEWEST = 1
for outcome in ep.open_dataset("in") | ep.write_lerobot("out/new", fps=5, task="go", workers=0):
    print(outcome.status, flush=True)
    time.sleep(60)
"""


def test_a_killed_run_leaves_no_dataset_and_the_next_goes_on(tmp_path, monkeypatch):
    list(made(3, 4, 5) | ep.select(CAMERA, "action") | ep.write_npz(tmp_path / "in"))
    with start_script(tmp_path, KILLED) as process:
        assert process.stdout.readline().strip() == "written"
        process.send_signal(signal.SIGKILL)
    with pytest.raises(ep.StorageError, match="no file matches"):
        ep.open_dataset(tmp_path / "out")
    monkeypatch.setattr(files, "_FEWEST", 1)
    source = ep.open_dataset(tmp_path / "in")
    report = (source | ep.write_lerobot(tmp_path / "out/new", fps=5, task="go")).run()
    assert (len(report.skipped), len(report.written)) == (1, 3) and os.listdir(tmp_path / "out") == ["new"]
    assert all(near(a[CAMERA], b[CAMERA]) for a, b in zip(source, ep.open_dataset(tmp_path / "out"), strict=True))


@pytest.mark.parametrize("write", [made_formats.write_rlds, made_formats.write_zarr, made_robots.write_lerobot])
def test_converting_from_the_shell(tmp_path, capsys, write):
    write(tmp_path / "a", [3, 5])
    source, lerobot, npz = (str(tmp_path / name) for name in "abc")
    if write is made_formats.write_zarr:
        assert main(["convert", source, lerobot, "--to", "lerobot"]) == 2 and "--fps" in capsys.readouterr().err
    assert main(["convert", source, lerobot, "--to", "lerobot", "--fps", "20", "--task", "go"]) == 0
    assert main(["convert", lerobot, npz, "--to", "npz"]) == 0
    for first, last in zip(ep.open_dataset(source), ep.open_dataset(npz), strict=True):
        assert np.array_equal(first["action"][:], last["action"][:]) and json.loads(str(last.meta["tasks"])) == ["go"]


def test_converting_again_into_a_folder_of_the_source_does_not_convert_its_own_files(tmp_path):
    (made(2, 3) | ep.write_npz(tmp_path)).run()
    for _ in range(2):
        assert main(["convert", str(tmp_path), str(tmp_path / "out"), "--to", "npz"]) == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["0.npz", "1.npz"]


def test_any_id_gives_a_safe_name(tmp_path):
    ids = ["../up", "/root", ".", "a\0b", "x" * 243, "x" * 256 + "/y", "a//b", "\udc80", "\ud800", "..", "trailing/"]
    episodes = [ep.Episode.from_arrays({"x": [number]}, id=id) for number, id in enumerate(ids)]
    list(ep.source(episodes) | ep.write_npz(tmp_path / "out"))
    assert sorted(episode["x"][0] for episode in ep.open_dataset(tmp_path / "out")) == list(range(len(ids)))
    assert os.listdir(tmp_path) == ["out"]


def test_the_recipe(tmp_path):
    back = written(made(3, 4), tmp_path)
    deltas = {"action": [-0.05, 0, 0.1], CAMERA: [-0.05, 0]}
    options = {"delta_timestamps": deltas, "episodes": [1], "image_transforms": torch.neg, "shuffle": False}
    (batch,) = recipe.batches(tmp_path, 9, **options)
    assert plain(batch["action"][0]) == [contents(back[1])["action"][step] for step in (0, 0, 2)]
    assert batch["action_is_pad"].tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert torch.equal(batch[CAMERA][:, 1], -torch.from_numpy(back[1][CAMERA][:]).permute(0, 3, 1, 2).float() / 255)
    with pytest.raises(ValueError, match="multiples of 1/20"):
        recipe.batches(tmp_path, 9, delta_timestamps={"action": [0.03]})


# With LeRobot itself, as in `environments/test lerobot`.


@pytest.fixture
def their_loader(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / ".hf"))
    datasets = pytest.importorskip("lerobot.datasets.lerobot_dataset")

    def loader(root, size, **options):
        dataset = datasets.LeRobotDataset("local/new", root, video_backend="pyav", **options)
        return torch.utils.data.DataLoader(dataset, size)

    return loader


@pytest.mark.parametrize("copied", [False, True])
def test_lerobot_reads_what_is_written_as_the_recipe_does(tmp_path, their_loader, monkeypatch, copied):
    monkeypatch.setattr(files, "_FEWEST", 8)
    source = made(5, 9, 1, 7, **ODD)
    written(written(source, tmp_path / "first") if copied else source, tmp_path / "new")
    options = {"delta_timestamps": {"action": [-0.05, 0, 0.2], CAMERA: [-0.1, 0]}, "episodes": [0, 1, 3]}
    theirs = their_loader(tmp_path / "new", 4, **options)
    for ours, expected in zip(recipe.batches(tmp_path / "new", 4, shuffle=False, **options), theirs, strict=True):
        assert [ours.pop(key) for key in ("task", "note")] == [expected.pop(key) for key in ("task", "note")]
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert theirs.dataset.meta.stats[CAMERA]["mean"].shape == (3, 1, 1)


def test_act_has_the_same_losses_on_either_loader(tmp_path, their_loader):
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy

    def losses(batches):
        torch.manual_seed(0)
        inputs = {CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 64, 64))}
        inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (2,))
        outputs = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
        small = {"chunk_size": 4, "n_action_steps": 4, "dim_model": 32, "dim_feedforward": 32, "device": "cpu"}
        policy = ACTPolicy(
            ACTConfig(input_features=inputs, output_features=outputs, pretrained_backbone_weights=None, **small)
        )
        optimiser, found = torch.optim.Adam(policy.parameters()), []
        for batch in batches:
            optimiser.zero_grad()
            (loss := policy(batch)[0]).backward()
            optimiser.step()
            found.append(loss.item())
        return found

    written(made(7, 9), tmp_path / "new")
    deltas = {"action": [step / 20 for step in range(4)]}
    ours = losses(list(recipe.batches(tmp_path / "new", 4, delta_timestamps=deltas, shuffle=False)))
    assert ours == losses(list(their_loader(tmp_path / "new", 4, delta_timestamps=deltas))) and len(set(ours)) == 4
