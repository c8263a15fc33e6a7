import io
import itertools
import pickle

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

import episodepipes as ep
from episodepipes.recipes import gr1
from episodepipes.testing.made_research import write_gr1
from support import check_resumes

SMALL = {"sequence_length": 3, "chunk_size": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calvin")
    write_gr1(folder, [7, 1, 12, 2, 18])
    return folder


@pytest.fixture(scope="module")
def stored(folder):
    with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin() as reader:
        return {key.decode(): pickle.loads(value) for key, value in reader.cursor()}


def by_hand(stored, start, action):
    episode = stored[f"cur_episode_{start}"]
    sample = {
        "rgb_static": torch.zeros(3, 3, 200, 200, dtype=torch.uint8),
        "rgb_gripper": torch.zeros(3, 3, 84, 84, dtype=torch.uint8),
        "inst_token": stored[f"inst_token_{episode}"],
        "arm_state": torch.zeros(3, 6),
        "gripper_state": torch.zeros(3, 2),
        "actions": torch.zeros(3, 4, 7),
        "mask": torch.zeros(3, 4),
    }
    for row, ahead in itertools.product(range(3), range(4)):
        step = start + row + ahead
        if stored[f"cur_episode_{step}"] != episode:
            continue
        sample["mask"][row, ahead] = 1
        sample["actions"][row, ahead] = stored[f"{action}_{step}"]
        sample["actions"][row, ahead, 6].clamp_(min=0)
        if ahead == 0:
            state = stored[f"robot_obs_{step}"]
            sample["arm_state"][row] = state[:6]
            sample["gripper_state"][row, int(state[14] > 0)] = 1
            for camera in ("rgb_static", "rgb_gripper"):
                image = np.array(Image.open(io.BytesIO(stored[f"{camera}_{step}"].numpy())))
                sample[camera][row] = torch.from_numpy(image).permute(2, 0, 1)
    return sample


@pytest.mark.parametrize(
    ("options", "starts", "action"),
    [
        ({}, range(33), "rel_action"),
        (
            {"action_mode": "ee_abs_pose", "start_ratio": 0.3, "end_ratio": 0.9, "contiguous": True, "cache_bytes": 0},
            range(12, 29),
            "abs_action",
        ),
    ],
)
def test_every_sample(folder, stored, workers, options, starts, action):
    batches = list(
        gr1.windows(folder, batch_size=5, shuffle=False, **SMALL, **options, **{"executor": "threads", **workers})
    )
    wanted = [
        torch.utils.data.default_collate([by_hand(stored, start, action) for start in starts[first : first + 5]])
        for first in range(0, len(starts), 5)
    ]
    torch.testing.assert_close(batches, wanted, rtol=0, atol=0)
    images = batches[0]["rgb_static"]
    assert images.is_contiguous() == options.get("contiguous", False) and images.view(15, 3, 200, 200).shape[0] == 15


def states(pipe):
    return [tuple(row) for batch in pipe for row in batch["arm_state"][:, 0].tolist()]


def test_ranks_share_a_shuffled_epoch(folder):
    ordered = states(gr1.windows(folder, batch_size=4, shuffle=False, workers=0, **SMALL))
    shares = [
        states(gr1.windows(folder, batch_size=4, workers=0, rank=rank, world_size=3, **SMALL)) for rank in range(3)
    ]
    assert shares[0] != ordered[::3] and sorted(itertools.chain(*shares)) == sorted(ordered)


def test_the_endless_loop_resumes(folder):
    def make():
        batches = gr1.windows(folder, batch_size=16, workers=0, device="cpu", **SMALL)
        return batches | ep.repeat(2) | ep.map(lambda batch: batch["arm_state"])

    check_resumes(make)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_mode": "joint"}, """action_mode must be "ee_rel_pose" or "ee_abs_pose", not 'joint'"""),
        ({"start_ratio": 0.9, "end_ratio": 0.1}, "start_ratio < end_ratio"),
        ({"start_ratio": 0.9}, "0.9 to 1.0 of its 40 steps leaves no window"),
    ],
)
def test_bad_settings(folder, options, message):
    with pytest.raises(ValueError, match=message):
        gr1.windows(folder, batch_size=1, **options)
