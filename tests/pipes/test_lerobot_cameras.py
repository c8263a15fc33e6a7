"""Which frame a row gets, and what its pixels mean."""

import io

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import episodepipes as ep
from robots import CAMERA, edit_info, picture_cell, write_lerobot
from videos import numbers, write_video

VIDEO, ROWS = f"videos/{CAMERA}/chunk-000/file-000.mp4", "data/chunk-000/file-000.parquet"
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}


def cameras(folder, **options):
    return [episode[CAMERA] for episode in ep.source([folder]) | ep.read_lerobot(**options)]


def set_column(folder, name, values):
    table = pq.read_table(folder / ROWS)
    pq.write_table(pa.table({**dict(zip(table.column_names, table.columns, strict=True)), name: values}), folder / ROWS)


def declare(folder, **entry):
    edit_info(folder, lambda info: info["features"][CAMERA].update(entry))


@pytest.mark.parametrize("kept", [[3, 4, 5, 6], [0, 2, 3, 7], [1, 1, 0, 5]])
def test_a_row_gets_the_frame_at_its_timestamp(tmp_path, kept):
    write_video(write_lerobot(tmp_path, [3, 4]) / VIDEO, 11)
    set_column(tmp_path, "timestamp", np.float32([0, 1, 2, *kept]) / 20)
    assert [numbers(frames[:]) for frames in cameras(tmp_path)] == [[0, 1, 2], [3 + n for n in kept]]
    assert numbers(cameras(tmp_path, timestamps=False)[1][:]) == [3, 4, 5, 6]


def test_a_clock_that_runs_a_frame_late_shifts_nothing(tmp_path):
    set_column(write_lerobot(tmp_path, [4]), "timestamp", np.arange(1, 5) / 20)
    assert numbers(cameras(tmp_path)[0][:]) == [0, 1, 2, 3]


@pytest.mark.parametrize("time", [0.15, -1, np.nan])
def test_a_row_never_gets_the_frame_of_another_episode(tmp_path, time):
    set_column(write_lerobot(tmp_path, [3, 2]), "timestamp", [0, 0.05, time, 0, 0.05])
    (frames, _) = cameras(tmp_path)
    assert numbers(frames[:2]) == [0, 1]
    with pytest.raises(ep.DataError, match=f'"{CAMERA}" of episode 0: row 2 is at'):
        frames[:]


@pytest.mark.parametrize("options", [{"bf": "0"}, B_FRAMES])
@pytest.mark.parametrize("dropped", range(1, 12))
def test_a_dropped_frame_costs_only_its_own_row(tmp_path, dropped, options):
    shown = [n for n in range(12) if n != dropped]
    write_video(write_lerobot(tmp_path, [6, 6]) / VIDEO, 11, times=np.array(shown) * 50, options=options)
    episodes = cameras(tmp_path)
    assert [numbers(episodes[n // 6][n % 6]) for n in shown] == list(range(11))
    with pytest.raises(ep.DataError, match=f"episode {dropped // 6}: row {dropped % 6} is at"):
        episodes[dropped // 6][:]


def write_depth(path, codes):
    with av.open(str(path), "w") as container:
        options = {"x265-params": "lossless=1:log-level=none"}
        stream = container.add_stream("libx265", 20, options, height=64, width=64, pix_fmt="gray12le")
        for image in codes:
            frame = av.VideoFrame(64, 64, "gray12le")
            frame.planes[0].update(image.astype("<u2").tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("declared", "metres"),
    [
        ({}, lambda share: 3.51 * (13.5 / 3.51) ** share - 3.5),
        ({"video.depth_min": 0.5, "video.depth_max": 2, "video.shift": 0}, lambda share: 0.5 * 4**share),
        ({"video.use_log": False, "video.depth_min": 0, "video.depth_max": 4}, lambda share: 4 * share),
    ],
    ids=["default", "log", "linear"],
)
def test_depth_video_comes_in_millimetres(tmp_path, declared, metres):
    codes = np.stack([np.roll(np.arange(4096), step).reshape(64, 64) for step in range(5)])
    write_depth(write_lerobot(tmp_path, [2, 3]) / VIDEO, codes)
    declare(tmp_path, info={"is_depth_map": True, "video.pix_fmt": "gray12le", **declared})
    batch = (ep.open_dataset(tmp_path) | ep.segment(None) | ep.batch(5) | ep.collate([CAMERA])).peek()[CAMERA].numpy()
    assert (batch.shape, batch.dtype) == ((5, 64, 64, 1), np.float32) and (batch == batch.round()).all()
    np.testing.assert_allclose(batch[..., 0], 1000 * metres(codes / 4095), atol=0.51, rtol=0)


def test_depth_that_was_saved_in_colours_stays_so(tmp_path):
    declare(write_lerobot(tmp_path, [2]), info={"video.is_depth_map": True, "video.pix_fmt": "yuv420p"})
    assert numbers(cameras(tmp_path)[0][:]) == [0, 1]


@pytest.mark.parametrize(("unit", "stored"), [("mm", np.uint16(1500)), ("m", np.float32(1.5))])
def test_depth_pictures_come_in_millimetres(tmp_path, unit, stored):
    set_column(write_lerobot(tmp_path, [1], pictures=True), CAMERA, [picture_cell(np.full((4, 6), stored), "TIFF")])
    declare(tmp_path, shape=[4, 6, 1], info={"is_depth_map": True, "depth_unit": unit})
    np.testing.assert_array_equal(cameras(tmp_path)[0][0].tolist(), np.full((4, 6, 1), 1500))


def test_a_grey_jpeg_keeps_its_one_channel(tmp_path):
    cell = picture_cell(np.arange(24, dtype=np.uint8).reshape(4, 6), "JPEG")
    set_column(write_lerobot(tmp_path, [1], pictures=True), CAMERA, [cell])
    declare(tmp_path, shape=[4, 6, 1])
    assert np.array_equal(cameras(tmp_path)[0][0], np.array(Image.open(io.BytesIO(cell["bytes"])))[..., None])


def test_depth_video_is_copied_if_whole_and_is_otherwise_written_exactly(tmp_path):
    codes = np.stack([np.roll(np.arange(4096), step).reshape(64, 64) for step in range(5)])
    write_depth(write_lerobot(tmp_path / "old", [2, 3]) / VIDEO, codes)
    declare(tmp_path / "old", info={"is_depth_map": True, "video.pix_fmt": "gray12le", "video.depth_max": 4})
    old = ep.open_dataset(tmp_path / "old") | ep.select(CAMERA, "task", "fps")
    for dtype, episodes in {"video": old, "image": old | ep.map(lambda episode: episode[1:])}.items():
        (episodes | ep.write_lerobot(tmp_path / dtype)).run()
        for ours, theirs in zip(episodes, ep.open_dataset(tmp_path / dtype), strict=True):
            np.testing.assert_array_equal(theirs[CAMERA][:], ours[CAMERA][:], strict=True)
            meaning = theirs.meaning(CAMERA)
            assert (meaning.kind, meaning.unit, meaning.details["lerobot"]["dtype"]) == ("depth", "mm", dtype)
