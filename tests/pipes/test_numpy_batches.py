"""`collate(output="numpy")`, and `batch(pad=True)`."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.core import origins
from support import check_resumes, episodes, plain

FIELDS = {"x": "x", "task": "task", "frames": ep.Field("image", [0, 1], mask="real")}


@pytest.mark.parametrize("side", [2, 128])
def test_arrays_hold_what_tensors_do_and_are_scaled_alike(workers, side):
    source = episodes(9, 4, side=side)
    rows, scaled = source | ep.segment(2) | ep.batch(3), ep.normalize(ep.stats(source, ["x"]))
    fields = FIELDS | {"renamed": ep.Field("x", 1)}
    arrays = list(rows | ep.collate(fields, output="numpy", **workers) | scaled)
    for got, wanted in zip(arrays, rows | ep.collate(fields, workers=0) | scaled, strict=True):
        assert {type(value) for value in got.values()} == {np.ndarray} and plain(got) == plain(wanted)
        assert got["renamed"].dtype == np.float32


def test_an_array_keeps_its_origin_through_an_executor_and_no_longer_than_it_lives():
    before = len(origins._array_notes)
    with ProcessPoolExecutor(1) as pool:
        (batch,) = episodes(2) | ep.batch(1) | ep.collate({"other": "x"}, output="numpy", executor=pool, workers=1)
    assert origins.origin_of("other", batch["other"]).key == "x"
    del batch
    assert len(origins._array_notes) <= before


def test_augment_gives_the_kind_that_it_gets():
    rows, shift = (
        episodes(4, side=8) | ep.segment(2) | ep.batch(2),
        ep.augment(ep.transforms.random_shift(2), ["image"]),
    )
    got = (rows | ep.collate(output="numpy") | shift).peek()["image"]
    assert type(got) is np.ndarray and np.array_equal(got, (rows | ep.collate() | shift).peek()["image"])


@pytest.mark.parametrize("rows", [ep.segment(2), ep.segment(None), ep.take(9), ep.consecutive(2)], ids=str)
@pytest.mark.parametrize("between", [ep.take(99), ep.map(lambda row: row)], ids=str)
def test_the_last_batch_is_filled_with_masked_rows(rows, between):
    pipe = episodes(4, 4, 3, 4, 4, 4, 4) | rows | between
    short = list(pipe | ep.batch(5) | ep.collate(["x"]))
    filled = list(pipe | ep.batch(5, pad=True) | ep.collate(["x"]))
    assert plain(filled[:-1]) == plain(short[:-1]) and len(filled[-1]["x"]) == 5
    real = len(short[-1]["x"])
    assert all(filled[-1][key][:real].equal(value) for key, value in short[-1].items())
    assert not filled[-1]["mask"][real:].any() and not filled[-1]["x"][real:].any()
    check_resumes(lambda: pipe | ep.batch(5, pad=True) | ep.collate(["x"], workers=0))


def test_refusals():
    with pytest.raises(ValueError, match="either padded or dropped"):
        ep.batch(2, pad=True, drop_last=True)
    with pytest.raises(TypeError, match="can mask segments"):
        list(ep.source(range(3)) | ep.batch(2, pad=True))
    with pytest.raises(ValueError, match="output"):
        ep.collate(output="jax")
    with pytest.raises(ValueError, match="bfloat16"):
        (episodes(2) | ep.batch(1) | ep.collate([ep.Field("x", dtype=torch.bfloat16)], output="numpy")).peek()
