"""The datasets for lerobot-train and openpi, from episodes of any format."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from clocked import LIVE, recording
from torch.utils.data import DataLoader, default_collate

import episodepipes as ep
from episodepipes.recipes import lerobot, openpi
from episodepipes.testing import write_lerobot, write_rlds

CAMERA, STATE = "observation.images.top", "observation.state"
LAUNCHER = Path(__file__).parents[2] / "examples/train_lerobot.py"


def made(*lengths, meta=(("task", "push"), ("fps", 10)), **more):
    """An action is 100 * episode + step, and a picture has the step in all its bytes."""
    episodes = []
    for number, length in enumerate(lengths):
        steps = np.arange(length)
        arrays = {"action": (100.0 * number + steps)[:, None] * [1, -1], "observation": {"grip": steps % 2 * 1.0}}
        arrays["observation"]["image"] = np.uint8(steps[:, None, None, None] * np.ones((6, 8, 3)))
        arrays |= {key: make(length) for key, make in more.items()}
        episodes.append(ep.Episode.from_arrays(arrays, id=str(number), meta=dict(meta)))
    return ep.source(episodes)


def test_any_episodes_give_the_batches_of_their_conversion(tmp_path):
    source = made(4, 2, meta={"language_instruction": "push", "fps": 10})
    (source | ep.write_lerobot(tmp_path, workers=0)).run()
    deltas = {"action": [0, 0.1, 0.3], "observation.image": [-0.1, 0]}
    (ours,), (expected,) = (lerobot.batches(one, 6, delta_timestamps=deltas) for one in (source, tmp_path))
    assert ours.pop("task") == expected["task"] == ["push"] * 6 and len(ours) == 5
    torch.testing.assert_close(ours, {key: expected[key] for key in ours}, rtol=0, atol=0)
    with pytest.raises(TypeError, match="filter"):
        lerobot.batches(source, 6, episodes=[0])


def test_a_dataset_has_the_rows_of_the_batches_and_what_the_trainer_reads():
    source = made(4, 2, 3) | ep.filter(lambda episode: episode.id != "1") | ep.conform({"action": (3,)})
    dataset = lerobot.Dataset(source, delta_timestamps=lambda meta: {"action": [0, 2 / meta.fps]})
    rows = default_collate([dataset[index] for index in range(len(dataset))])
    (batch,) = lerobot.batches(source, 7, delta_timestamps={"action": [0, 0.2]}, shuffle=False)
    assert rows.pop("task") == batch.pop("task") and rows.pop("index").tolist() == list(range(7))
    torch.testing.assert_close(rows, batch, rtol=0, atol=0)
    meta = dataset.meta
    assert (dataset.num_frames, dataset.num_episodes, meta.camera_keys) == (7, 2, ["observation.image"])
    assert meta.episodes == {"dataset_from_index": [0, 4], "dataset_to_index": [4, 7]}
    shapes = {name: feature["shape"] for name, feature in meta.features.items()}
    assert shapes == {"action": (3,), "observation.grip": (1,), "observation.image": (6, 8, 3)}
    assert np.allclose(meta.stats["action"]["mean"], [87, -87, 0]) and meta.stats["observation.grip"]["q99"] == [1]
    assert np.allclose(meta.stats["observation.image"]["max"], np.full((3, 1, 1), 3 / 255), atol=1e-7)


def test_image_transforms_draw_anew_each_time():
    dataset = lerobot.Dataset(made(2), image_transforms=lambda picture: picture + torch.rand(()))
    assert not torch.equal(dataset[1]["observation.image"], dataset[1]["observation.image"])


@pytest.mark.parametrize(
    ("pictures", "declared", "channels"),
    [
        (np.full((3, 6, 8), 51, np.uint8), {"channels": "first"}, 3),
        (np.full((6, 8), 51, np.uint8), {}, 1),
        (np.full((6, 8, 3), -0.6), {"pixels": (-1, 1)}, 3),
    ],
)
def test_a_camera_of_any_layout_comes_as_lerobots(pictures, declared, channels):
    source = made(2, **{CAMERA: lambda n: np.stack([pictures] * n)}) | ep.declare(CAMERA, kind="picture", **declared)
    dataset = lerobot.Dataset(source)
    torch.testing.assert_close(dataset[0][CAMERA], torch.full((channels, 6, 8), 0.2))
    assert dataset.meta.features[CAMERA]["shape"] == (6, 8, channels)
    np.testing.assert_allclose(dataset.meta.stats[CAMERA]["mean"], np.full((channels, 1, 1), 0.2), 1e-6)


def mixed(folder):
    write_rlds(folder / "rlds", [6, 7])
    write_lerobot(folder / "lerobot", [8] * 4)
    names = {"observation/image": CAMERA, "observation/state": STATE}
    rlds = ep.open_dataset(folder / "rlds") | ep.rename(names) | ep.declare(fps=20, task="follow")
    return ep.mix([rlds, ep.open_dataset(folder / "lerobot") | ep.map(lambda episode: episode[1:])], [1, 1])


def test_a_mix_has_its_weights_and_each_rows_own_task(tmp_path):
    dataset = lerobot.Dataset(mixed(tmp_path))
    rows = default_collate([dataset[index] for index in range(len(dataset))])
    assert rows.keys() == {"index", CAMERA, STATE, "action", "task", "source"}
    assert [task == "follow" for task in rows["task"]] == (rows["source"] == 0).tolist()
    from_rlds, from_lerobot = rows["source"].bincount().tolist()
    assert from_rlds > 6 + 7 and from_lerobot == 4 * 7
    assert np.allclose(dataset.meta.stats["action"]["mean"], rows["action"].mean(0), atol=1e-6)


@pytest.mark.integration
def test_a_spawned_worker_gives_the_same_rows(tmp_path):
    episodes = mixed(tmp_path)
    both = torch.utils.data.StackDataset(lerobot.Dataset(episodes), openpi.dataset(episodes, 3, ["action"]))
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    ((*there,),), ((*here,),) = DataLoader(both, 64, **options), DataLoader(both, 64)
    for theirs, ours, text in zip(there, here, ("task", "prompt"), strict=True):
        assert theirs.pop(text) == ours.pop(text)
        torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("episodes", "cure"),
    [
        (made(2, meta={"fps": 10}), r"declare\(task="),
        (made(2, meta={"task": "push"}), r"declare\(fps="),
        (ep.merge([made(2), made(2) | ep.declare(fps=5)]), "resample"),
        (made(2) | ep.rename({"action": "actions"}), r'rename\({"KEY": "action"}'),
        (made(2) | ep.rename({"observation/image": "wrist_image"}), r'rename\({"wrist_image": "observation.images'),
        (ep.merge([made(2), made(2, **{STATE: np.ones})]), f'"{STATE}" is not in.*conform'),
        (ep.merge([made(2), made(2, action=np.ones)]), r'"action" is \[2\], but \[\].*conform'),
        (made(2, **{CAMERA: lambda n: np.ones((n, 6, 8, 3))}) | ep.declare(CAMERA, kind="picture"), "pixels="),
    ],
)
def test_what_the_trainer_cannot_take_is_refused_at_once(episodes, cure):
    with pytest.raises(ep.DataError, match=cure):
        lerobot.Dataset(episodes)


def test_a_recording_is_refused_until_its_stale_steps_are_cut():
    run = ep.source([recording()]) | ep.rename({"front": CAMERA, "joints": "action"}) | ep.declare(task="push")
    run |= ep.select(CAMERA, "action", "task", "fps")
    with pytest.raises(ep.DataError, match=r'"action" has no fresh value.*cut\(fresh=True\)'):
        lerobot.Dataset(run)
    dataset = lerobot.Dataset(run | ep.cut(fresh=True), delta_timestamps={"action": [0, 0.05]})
    rows = default_collate(dataset.__getitems__(range(len(dataset))))
    assert (len(dataset), dataset.num_episodes) == (LIVE.sum(), 2) and rows["action_is_pad"].sum() == 2
    assert rows["action"][:2, :, 0].tolist() == [[47, 97], [97, 147]]


def test_a_row_for_openpi_has_a_chunk_of_its_own_and_a_prompt():
    dataset = openpi.dataset(made(4, 2, meta={"instruction": "push"}) | ep.rename({"action": "actions"}), 3)
    for _ in range(2):
        row = dataset[2]
        assert row["actions"][:, 0].tolist() == [2, 3, 3] and row["actions"].dtype == torch.float32
        assert row["prompt"] == "push" and row["observation.image"].shape == (3, 6, 8)
        assert row["observation.image"].unique().tolist() == [2]
        row["actions"] -= 1  # as openpi makes its deltas
    with pytest.raises(ValueError, match=r"\['actions'\].*\['action'"):
        openpi.dataset(made(2), 3)


# With LeRobot itself, as in `environments/test lerobot`.

needs_lerobot = pytest.mark.skipif(not find_spec("lerobot"), reason="needs LeRobot")
ACT = "--policy.type=act --policy.chunk_size=4 --policy.n_action_steps=4 --policy.dim_model=32 "
ACT += "--policy.dim_feedforward=32 --policy.pretrained_backbone_weights=null"
MIX = f"""
import runpy, sys
import episodepipes as ep

bag = ep.open_dataset("run.mcap") | ep.rename({{"camera": "{CAMERA}", "joint_states/position": "{STATE}"}})
bag |= ep.derive("action", lambda speed: speed[:, :2], "command/linear")
rlds = ep.open_dataset("rlds") | ep.rename({{"observation/image": "{CAMERA}", "observation/state": "{STATE}"}})
episodes = ep.mix([rlds | ep.declare(fps=10), bag | ep.cut(fresh=True)], [1, 1], per=2) | ep.declare(task="follow")
runpy.run_path({str(LAUNCHER)!r})["train"](episodes, sys.argv[1:])
"""


def train(folder, *command):
    """Run the trainer for three steps, and give what it logged and the statistics that it saved."""
    from safetensors.numpy import load_file

    options = "--policy.device=cpu --steps=3 --batch_size=4 --log_freq=1 --output_dir=out"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / ".hf"), "WANDB_MODE": "disabled"}
    command = [sys.executable, *map(str, command), *options.split()]
    done = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    saved = folder / "out/checkpoints/last/pretrained_model"
    assert json.loads((saved / "config.json").read_text())["output_features"]["action"]["shape"] == [2]
    losses = [float(word[5:]) for word in done.stderr.split() if word.startswith("loss:")]
    assert len(set(losses)) == 3 and np.isfinite(losses).all()
    return done.stderr, load_file(min(saved.glob("policy_preprocessor*.safetensors")))


@needs_lerobot
@pytest.mark.integration
@pytest.mark.timeout(300)
def test_lerobot_train_runs_act_on_rlds(tmp_path):
    write_rlds(tmp_path / "rlds", [6, 7] * 4)
    own = "--data rlds --fps 5 --task follow --num_workers=1 --dataset.eval_split=0.3 --eval_steps=3"
    log, stats = train(tmp_path, LAUNCHER, *f"{own} {ACT} --dataset.image_transforms.enable=true".split())
    seen = ep.merge([ep.open_dataset(tmp_path / "rlds")]) | ep.split(0.3, part="train")
    assert np.allclose(stats["action.std"], ep.stats(seen, ["action"])["action"].std) and "eval_loss" in log
    assert np.allclose(stats["observation.image.mean"].ravel(), [0.485, 0.456, 0.406])


@needs_lerobot
@pytest.mark.integration
@pytest.mark.timeout(300)
def test_lerobot_train_runs_act_on_a_mix_with_a_bag(tmp_path):
    import bags

    others = [message for message in bags.robot() if message.topic != "/camera"]
    bags.write_mcap(tmp_path / "run.mcap", [bags.camera(at, side=64) for at in range(55, 1000, 100)] + others)
    write_rlds(tmp_path / "rlds", [6, 7])
    (tmp_path / "mix.py").write_text(MIX)
    log, stats = train(tmp_path, "mix.py", "--num_workers=0", "--dataset.use_imagenet_stats=false", *ACT.split())
    assert "dataset.num_episodes=4" in log and stats[f"{CAMERA}.std"].shape == (3, 1, 1)
    assert stats[f"{STATE}.max"].max() > 100  # the bag's elbow
