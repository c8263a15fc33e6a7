import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from episodepipes.recipes import genrl
from episodepipes.testing.made_research import write_genrl
from support import arrays, run_script


def test_rows_are_the_stored_steps_of_every_key(tmp_path, workers):
    write_genrl(tmp_path / "task/buffer", [12, 30])
    stored = [dict(np.load(path)) for path in tmp_path.rglob("*.npz")]
    where = {e["action"][t : t + 8].tobytes(): (e, t) for e in stored for t in range(len(e["action"]))}
    for batch in itertools.islice(genrl.sequences(tmp_path, batch_size=6, length=8, **workers), 4):
        assert list(batch) == list(stored[0])
        for row in range(6):
            episode, start = where[batch["action"][row].numpy().tobytes()]
            for key, values in episode.items():
                np.testing.assert_array_equal(batch[key][row], values[start : start + 8], strict=True)


@pytest.fixture
def folder(tmp_path):
    """With the placeholders that the embedding job has yet to replace."""
    for number, (length, placeholder) in enumerate([(5, np.array(0.0)), (100, np.zeros(1))]):
        np.savez(tmp_path / f"{number}.npz", action=arrays(number, length)["x"], clip_video=placeholder)
    return tmp_path


def test_episodes_are_equally_likely_whatever_their_length(folder):
    batch = genrl.sequences(folder, batch_size=4000, length=4).peek()
    starts = Counter(batch["action"][:, 0].tolist())
    assert list(batch) == ["action"] and set(starts) == {0, 1, *range(1000, 1097)}
    assert (starts[0] + starts[1]) / 4000 == pytest.approx(0.5, abs=0.03)


def test_two_ranks_split_the_draws_of_one(folder):
    whole = genrl.sequences(folder, batch_size=8, length=4, seed=3).peek()["action"]
    halves = [
        genrl.sequences(folder, batch_size=4, length=4, seed=3, rank=r, world_size=2).peek()["action"] for r in (0, 1)
    ]
    assert torch.stack(halves, 1).flatten(0, 1).equal(whole)


@pytest.mark.parametrize("placeholder", [None, 0.0, [0.0], np.zeros((8, 2)), np.zeros((10, 2))], ids=str)
def test_add_embeddings_fills_what_is_absent_or_a_placeholder(tmp_path, placeholder):
    stored = {"observation": np.arange(9, dtype=np.uint8), "action": np.zeros(8), "goal": np.ones(3)}
    np.savez_compressed(tmp_path / "0.npz", **stored, **({} if placeholder is None else {"clip_video": placeholder}))
    weight = torch.ones(2, requires_grad=True)

    def run(scale, **options):
        report = genrl.add_embeddings(tmp_path, lambda x: torch.tensor(x)[:, None] * weight * scale, **options)
        with np.load(tmp_path / "0.npz") as found:
            assert sorted(found.files) == sorted([*stored, "clip_video"])
            return len(report.written), found["clip_video"][-1].tolist()

    assert [run(1), run(2), run(3, overwrite=True)] == [(1, [8, 8]), (0, [8, 8]), (1, [24, 24])]


@pytest.mark.integration
def test_once_cuda_has_started_the_embedding_job_does_not_fork(tmp_path):
    write_genrl(tmp_path / "episodes", [9, 9])
    code = """
        import multiprocessing, os, numpy as np, torch
        from episodepipes.recipes import genrl

        def choose(device):
            os.environ["CHOSEN"] = str(device)

        def encoder(frames):
            spawned = type(multiprocessing.current_process()).__name__ == "SpawnProcess"
            return np.tile([int(os.environ["CHOSEN"]), spawned], (len(frames), 1))

        if __name__ == "__main__":
            vars(torch.cuda).update(is_initialized=lambda: True, current_device=lambda: 3, set_device=choose)
            genrl.add_embeddings("episodes", encoder, workers=1, executor="processes")
    """
    run_script(tmp_path, code)
    assert [np.load(path)["clip_video"].tolist() for path in tmp_path.rglob("*.npz")] == [[[3, 1]] * 9] * 2
