import subprocess
import sys
from pathlib import Path

import pytest
import torch

from episodepipes.testing.made_research import write_genrl

pytestmark = [pytest.mark.integration, pytest.mark.timeout(400)]
EXAMPLE = Path(__file__).parents[2] / "examples/train_world_model.py"


def test_the_loss_falls_and_a_killed_run_ends_with_the_same_weights(tmp_path):
    write_genrl(tmp_path / "episodes", [60] * 4)
    whole, cut = ([sys.executable, EXAMPLE, tmp_path / "episodes", tmp_path / name, "200"] for name in ("a.pt", "b.pt"))
    subprocess.run(whole, check=True)
    with subprocess.Popen(cut, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert 0 < len(torch.load(tmp_path / "b.pt")["losses"]) < 200
    subprocess.run(cut, check=True)
    first, second = torch.load(tmp_path / "a.pt"), torch.load(tmp_path / "b.pt")
    assert first["losses"] == second["losses"] and sum(first["losses"][-50:]) < 0.7 * sum(first["losses"][:50])
    assert all(torch.equal(weights, second["model"][name]) for name, weights in first["model"].items())
