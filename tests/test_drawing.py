import io

import numpy as np
import pytest
import torch
from PIL import Image

import episodepipes as ep
from episodepipes.testing import ReadCounter, episodes, run_stage

RED = (220, 40, 40)


def columns_with(sheet, colour, within=0):
    """The left and right edge of all pixels of a colour, as shares of the width."""
    near = np.abs(np.asarray(sheet.image, int)[:, 8:-8] - colour).max(2) <= within
    found = np.flatnonzero(near.any(0)) / near.shape[1]
    return (round(found.min(), 1), round(found.max(), 1)) if len(found) else None


def green(*shape, channels_first=False):
    frames = torch.zeros(*shape, 16, 16, 3, dtype=torch.uint8) + torch.tensor([0, 255, 0], dtype=torch.uint8)
    return frames.movedim(-1, -3) if channels_first else frames


@pytest.mark.parametrize(
    "frames",
    [
        green(1, 10),
        green(1, 10, channels_first=True),
        green(1, 10) / 255,
        green(1, 10) / 127.5 - 1,
        (green(1, 10) / 255).bfloat16(),
        green(1, 5, 2),
        green(1, 10, channels_first=True).flatten(1, 2),
    ],
    ids=["bytes", "channels first", "unit", "signed", "bfloat16", "offsets", "stack"],
)
def test_frames_keep_their_colours_in_any_form(frames):
    assert columns_with(ep.draw({"image": frames}), (0, 255, 0)) == (0, 1)


@pytest.mark.parametrize(("key", "values"), [("action", torch.rand(1, 10, 2)), ("image", green(1, 10) * 0 + 250)])
@pytest.mark.parametrize("name", ["mask", "mask_padding", "KEY_mask", "real_KEY"])
def test_padding_is_marked_where_it_is(key, values, name):
    real = torch.arange(10)[None] < 7
    assert columns_with(ep.draw({key: values, name.replace("KEY", key): real}), RED, 60) == (0.7, 1)
    assert columns_with(ep.draw({key: values, "other_mask": real}), RED, 60) is None


def test_a_nan_is_marked():
    rewards = torch.zeros(10, 1).index_fill(0, torch.tensor([2]), torch.nan)
    assert columns_with(ep.draw({"reward": rewards}, time_first=True), RED) == (0.2, 0.3)


def test_only_the_shown_frames_of_an_episode_are_read():
    counter = ReadCounter()
    sheet = ep.draw(run_stage(counter, episodes(1000, size=8)), frames=4)
    assert Image.open(io.BytesIO(sheet._repr_png_())).size == sheet.image.size
    assert {step for _, key, step in counter.reads if key == "image"} == {0, 333, 666, 999}


@pytest.mark.parametrize("length", [None, 1, 4])
def test_any_batch(length, tmp_path):
    fields = ["image", "action", "done", "task", ep.Field("reward", range(3), mask="real_reward")]
    (batch,) = run_stage(ep.segment(length) | ep.batch(99) | ep.collate(fields, nested=True), episodes(4, 5, size=8))
    for name in ("a.png", "a.jpg", "a.gif", "a.webp"):
        ep.draw(batch).save(tmp_path / name)
        assert Image.open(tmp_path / name).height > 100


def test_what_cannot_be_drawn():
    with pytest.raises(TypeError, match=r"pipe\.peek"):
        ep.draw(ep.source(episodes(3)))
    with pytest.raises(ep.DataError, match='has no "y"'):
        ep.draw({"x": torch.zeros(1, 2)}, ["y"])


@pytest.mark.parametrize("shape", [(10, 10, 7), (10, 10, 16), (16, 8, 14)])
def test_action_chunks_are_plotted(shape):
    assert columns_with(ep.draw({"chunks": torch.rand(1, *shape)}), (31, 119, 180)) == (0, 1)
