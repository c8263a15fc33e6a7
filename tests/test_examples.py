import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.testing.made_research import write_genrl, write_mp4
from robots import CAMERA, TASKS, write_lerobot
from support import run_script
from videos import painted

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_diffusion_policy(tmp_path):
    train, valid, scaled = example("diffusion_policy")["loaders"](write_lerobot(tmp_path, [20] * 10), CAMERA, 200)
    (batch,), (held_out,) = train, valid
    rows = len(batch["action"])
    assert batch["image"].shape == (rows, 2, 3, 48, 64) and batch["action"].shape == (rows, 16, 3)
    assert rows + len(held_out["action"]) == 200 and set(batch["instruction"]) == set(TASKS)
    assert not set(batch["segment_id"][:, 0].tolist()) & set(held_out["segment_id"][:, 0].tolist())
    assert (batch["action"].min(), batch["action"].max()) == (-1, 1)
    number, start = batch["segment_id"].T[:, :, None]
    steps = start + torch.arange(-1, 15)
    assert torch.equal(scaled.inverse("action", batch["action"])[..., 0].round(), 1000.0 * number + steps.clip(0, 19))
    assert torch.equal(batch["real_action"], (steps >= 0) & (steps < 20))


@pytest.mark.integration
def test_one_script_encodes_video_and_another_trains_on_the_latents(tmp_path, monkeypatch):
    (videos := tmp_path / "videos").mkdir()
    for number in range(2):
        write_mp4(videos / f"{number}.mp4", painted(70))
    monkeypatch.setattr(sys, "argv", ["", str(videos), str(tmp_path / "side")])
    assert len(example("encode_video")["job"].run().skipped) == 2
    sys.argv.append("30")
    trained = example("train_on_latents")
    assert trained["batch"]["past"].dtype == torch.bfloat16 and trained["losses"][-1] < trained["losses"][0] * 0.7


def test_drq_v2(tmp_path):
    write_genrl(tmp_path, [12, 9])
    stored = list(ep.open_dataset(tmp_path))
    batch = example("drq_v2")["transitions"](tmp_path, 15).peek()
    assert batch["obs"].shape == batch["next_obs"].shape == (15, 9, 64, 64)
    assert sorted(batch["segment_id"].tolist()) == [[0, t] for t in range(9)] + [[1, t] for t in range(6)]
    for row, (number, t) in enumerate(batch["segment_id"].tolist()):
        episode = stored[number]
        assert np.allclose(batch["reward"][row], 0.99 ** np.arange(3) @ episode["reward"][t + 1 : t + 4])
        assert np.isclose(batch["discount"][row], 0.99**3) and np.array_equal(
            batch["action"][row], episode["action"][t + 1]
        )
        for key, last in (("obs", t), ("next_obs", t + 3)):
            centre = episode["observation"][np.maximum(last + np.arange(-2, 1), 0)].reshape(9, 64, 64)[:, 4:60, 4:60]
            assert any(
                np.array_equal(batch[key][row, :, y : y + 56, x : x + 56], centre) for y in range(9) for x in range(9)
            )


@pytest.mark.integration
@pytest.mark.timeout(400)
def test_sac_swings_the_pendulum_up(tmp_path):
    script = f"""
        import runpy, torch
        torch.set_num_threads(1)
        print(*runpy.run_path({str(EXAMPLES / "sac_pendulum.py")!r})["train"](4000))
    """
    returns = list(map(float, run_script(tmp_path, script, timeout=360)[0].split()))
    assert np.mean(returns[:3]) < -800 and np.mean(returns[-5:]) > -500
