"""Frames of the size that robots record, of which a cache holds few."""

import os

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.formats.video import frames, pool
from episodepipes.transforms import channels_first, resize
from videos import decoded, write_video

STEPS, FRAME = 120, 208 * 256 * 3
X264 = {"g": "60", "sc_threshold": "0", "bf": "3", "b_strategy": "0"}
SMALL = [channels_first, resize(24, 32)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_video(folder / "0.mp4", STEPS, options=X264, height=208, width=256)
    for number in range(1, 4):
        os.link(folder / "0.mp4", folder / f"{number}.mp4")
    return folder


@pytest.fixture(scope="module")
def truth(folder):
    return decoded(folder / "0.mp4")


@pytest.fixture
def made(monkeypatch):
    """The times of the frames that have come out of any decoder."""
    times, real = [], frames._decode_packets
    monkeypatch.setattr(frames, "_decode_packets", lambda *a: (times.append(frame.pts) or frame for frame in real(*a)))
    return times


def steps_of(folder, made):
    episodes = list(ep.open_dataset(folder))
    made.clear()
    return ep.source(episodes) | ep.segment(None)


def check(batches, truth):
    count = 0
    for batch in batches:
        np.testing.assert_array_equal(batch["image"], truth[batch["segment_id"][:, 1].numpy()])
        count += len(batch["image"])
    assert count


@pytest.mark.parametrize("overtaken", [0, 1, 3])
def test_in_order_a_frame_is_decoded_once_though_the_cache_holds_half_a_group(folder, truth, made, overtaken):
    """Workers come to their batches in any order."""
    batches = list(steps_of(folder, made) | ep.batch(4))
    swapped = ep.source([batches[number ^ overtaken] for number in range(len(batches))])
    check(swapped | ep.collate(workers=0, cache_bytes=32 * FRAME), truth)
    assert 4 * STEPS <= len(made) <= 1.1 * 4 * STEPS


@pytest.mark.parametrize(("transform", "cache_frames"), [(SMALL, 12), ([], 4 * STEPS + 8)])
def test_in_lanes_a_frame_is_decoded_once(folder, truth, made, monkeypatch, transform, cache_frames):
    monkeypatch.setattr(pool, "_MEMORY", 0)
    steps = steps_of(folder, made) | ep.shuffle(lanes=4) | ep.batch(8)
    batches = steps | ep.collate([ep.Field("image", transform=transform)], workers=2, cache_bytes=cache_frames * FRAME)
    check(batches, resize(24, 32)(channels_first(truth)) if transform else truth)
    assert 4 * STEPS <= len(made) <= 1.1 * 4 * STEPS


@pytest.mark.parametrize("transform", [SMALL, [*SMALL, np.negative], []])
def test_a_shuffle_gives_the_pixels_of_decoding_from_the_start(folder, truth, transform, workers):
    steps = ep.open_dataset(folder) | ep.segment(None) | ep.shuffle() | ep.take(96) | ep.batch(8)
    for step in transform:
        truth = step(truth)
    check(steps | ep.collate([ep.Field("image", transform=transform)], cache_bytes=2**25, **workers), truth)


@pytest.mark.parametrize("name", ["open.mp4", "closed.mkv", "closed.avi"])
def test_every_step_is_right_when_frames_are_left_out_on_the_way(tmp_path, name):
    options = {**X264, "g": "20", **({"x264-params": "open-gop=1"} if "open" in name else {})}
    truth = decoded(write_video(tmp_path / name, 50, options=options))
    order = [*range(49, -1, -1), *range(0, 50, 7)]
    steps = ep.open_dataset(tmp_path) | ep.segment(None) | ep.batch(1)
    listed = list(steps)
    check(ep.source([listed[step] for step in order]) | ep.collate(workers=0, cache_bytes=0), truth)


def test_frames_that_nothing_is_built_on_are_not_decoded(folder, truth, made):
    check(steps_of(folder, made) | ep.take(59, 60) | ep.batch(1) | ep.collate(workers=0, cache_bytes=0), truth)
    assert len(made) < 40


def test_large_frames_are_cached_only_if_all_fit(folder, made):
    def second_epoch(cache_bytes):
        steps = steps_of(folder, made) | ep.take(STEPS) | ep.shuffle() | ep.batch(8)
        batches = steps | ep.collate(workers=0, cache_bytes=cache_bytes)
        batches.run()
        made.clear()
        batches.run()
        return len(made)

    assert second_epoch(2**30) == 0 and second_epoch(STEPS * FRAME // 2) > STEPS


def test_the_profile_recommends_the_cache(folder):
    batches = ep.open_dataset(folder) | ep.segment(None) | ep.shuffle() | ep.batch(4) | ep.collate(cache_bytes=0)
    batches.run()
    assert 'cache(codec="jpeg")' in batches.profile().advice
