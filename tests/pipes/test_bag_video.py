"""Video in recordings from which messages are lost. Every frame that is served must be that of the whole stream."""

from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest

import episodepipes as ep
from episodepipes.formats.bags.h265_headers import _read_references
from episodepipes.formats.bags.headers import Bits

pytest.importorskip("rosbags")

import bags
from bags import MS, START, stamped

GROUP, COUNT = 20, 70
X264, X265 = f"keyint={GROUP}:scenecut=0:", f"keyint={GROUP}:scenecut=0:repeat-headers=1:log-level=none:pools=none:"
STREAMS = {
    "h264": ("libx264", {"x264-params": X264 + "bframes=0"}),
    "h264 baseline": ("libx264", {"x264-params": X264 + "slices=2:aud=1", "preset": "ultrafast"}),
    "h264 interlaced": ("libx264", {"x264-params": X264 + "bframes=0:interlaced=1:cqm=jvt"}),
    "h264 reordered": ("libx264", {"x264-params": X264 + "bframes=3:b-adapt=0"}),
    "h264 open": ("libx264", {"x264-params": X264 + "bframes=3:b-adapt=0:open-gop=1"}),
    "h265": ("libx265", {"x265-params": X265 + "bframes=0"}),
    "h265 closed": ("libx265", {"x265-params": X265 + "bframes=0:open-gop=0:scaling-list=default"}),
    "h265 open": ("libx265", {"x265-params": X265 + "bframes=3:b-adapt=0:temporal-layers=2"}),
    "av1": ("libsvtav1", {"svtav1-params": f"keyint={GROUP}:pred-struct=1:lp=1", "preset": "12"}),
    "av1 hidden frames": ("libsvtav1", {"svtav1-params": f"keyint={GROUP}:lp=1", "preset": "12"}),
    "vp9": ("libvpx-vp9", {"g": str(GROUP), "keyint_min": str(GROUP), "lag-in-frames": "0", "deadline": "realtime"}),
}


@cache
def encode(name, captures=tuple(range(COUNT)), keys=()):
    """A scene that pans, as pairs of capture and packet in the order sent."""
    scene = np.random.default_rng(0).integers(0, 256, (50, 80, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    encoder = av.CodecContext.create(STREAMS[name][0], "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options = 64, 64, "yuv420p", STREAMS[name][1]
    encoder.time_base, encoder.thread_count = Fraction(1, 20), 1
    frames = [av.VideoFrame.from_ndarray(scene[k : k + 64, 2 * k : 2 * k + 64].copy()) for k in captures]
    for capture, frame in zip(captures, frames, strict=True):
        frame.pts, frame.pict_type = capture, int(capture in keys)
    return [(packet.pts, bytes(packet)) for frame in [*frames, None] for packet in encoder.encode(frame)]


def record(path, name, packets, lost=(), counter=None, others=(), **options):
    messages, counts = list(others), {}
    for row, (capture, data) in enumerate(packets):
        header = {"stamp": START + 50 * capture * MS, "seq": row if counter == "ros1" else 0}
        fields = {"header": header, "format": name.split()[0], "data": data}
        logged = START + (50 * sorted(packets)[row][0] + 300) * MS
        if row not in lost:
            messages.append(stamped("/eye", "sensor_msgs/msg/CompressedImage", 0, **fields)._replace(logged=logged))
            counts[logged] = row if counter == "mcap" else 0
    return ep.open_dataset(bags.write_mcap(path, messages, ros1=counter == "ros1", counts=counts), **options)


def compare(folder, name, packets, lost, **options):
    """Check the frames that are served, in any order of reading, and give their captures."""
    whole = record(folder / "whole.mcap", name, packets).peek()
    assert whole.fresh("eye").all()
    frames = dict(zip(sorted(capture for capture, _ in packets), whole["eye"][:], strict=True))
    episode = record(folder / f"{hash(tuple(lost))}.mcap", name, packets, lost, **options).peek()
    captures = sorted(capture for row, (capture, _) in enumerate(packets) if row not in lost)[-len(episode) :]
    fresh, at_once = episode.fresh("eye"), episode["eye"][:]
    for step in np.random.default_rng(0).permutation(len(episode)):
        expected = frames[captures[step]] * fresh[step]
        assert (episode["eye"][step] == expected).all() and (at_once[step] == expected).all(), (lost, step)
    return set(np.array(captures)[fresh].tolist())


@pytest.mark.parametrize("name", STREAMS)
def test_no_frame_is_served_that_was_built_on_a_lost_one(name, tmp_path):
    packets = encode(name)
    for lost in ([1], [3], [4], [16], [17], [19], [20], [21], [22, 23, 24], range(22, 38), range(18, 23), [0, 25]):
        served = compare(tmp_path, name, packets, lost)
        assert served >= {capture for capture, _ in packets[: lost[0]]} | set(range(3 * GROUP, COUNT))


@pytest.mark.parametrize("name", ["h264", "h264 baseline", "h265", "h265 closed", "av1", "vp9"])
def test_a_loss_spoils_only_the_rest_of_its_group(name, tmp_path):
    assert compare(tmp_path, name, encode(name), [24]) == {*range(24), *range(40, COUNT)}
    assert compare(tmp_path, name, encode(name), [60]) == set(range(60))


@pytest.mark.parametrize("name", ["h264 reordered", "h265 open"])
def test_a_frame_that_none_is_built_on_is_lost_alone(name, tmp_path):
    packets = encode(name)
    row = next(row for row, (capture, _) in enumerate(packets) if capture == 1)
    assert len(compare(tmp_path, name, packets, [row])) == COUNT - 1


@pytest.mark.parametrize("counter", [None, "mcap", "ros1"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_skipped_capture_spoils_nothing(name, counter, tmp_path):
    captures = tuple(k for k in range(COUNT + 20) if k not in (5, 8, 9, 85) and not 50 <= k < 66)
    assert compare(tmp_path, name, encode(name, captures), [], counter=counter) == set(captures)


@pytest.mark.parametrize("counter", ["mcap", "ros1"])
def test_sequence_numbers_show_what_the_codec_does_not(counter, tmp_path):
    assert compare(tmp_path, "vp9", encode("vp9"), [65], counter=counter) == set(range(65))
    served = compare(tmp_path, "h264", encode("h264"), range(25, 45), counter=counter)
    assert served == {*range(25), *range(60, COUNT)}


def test_key_frames_at_odd_places_are_no_loss(tmp_path):
    captures = tuple(k for k in range(COUNT) if k != 30)
    assert compare(tmp_path, "vp9", encode("vp9", captures, keys=(7, 33)), []) == set(captures)


def test_an_h265_reference_set_may_be_an_earlier_one_shifted():
    """x265 spells out every set. The fields: predicted, from the last set, by -1; used, kept, dropped and used."""
    bits = Bits(int("1 1 1 1 1 01 00 1 000000".replace(" ", ""), 2).to_bytes(2))
    found = _read_references(bits, [{-1: True, -3: True, 2: True}], in_slice=True)
    assert list(found.items()) == [(-1, True), (-2, True), (-4, False)]


@pytest.mark.parametrize("clock", ["eye", "joint_states"])
def test_a_batch_masks_spoilt_frames(clock, tmp_path, workers):
    packets, joints = encode("h264"), [bags.joints(50 * k) for k in range(COUNT)]
    whole = record(tmp_path / "whole.mcap", "h264", packets).peek()["eye"][:]
    (tmp_path / "data").mkdir()
    record(tmp_path / "data/0.mcap", "h264", packets, others=joints)
    record(tmp_path / "data/1.mcap", "h264", packets, [24], others=joints)
    windows = ep.open_dataset(tmp_path / "data", clock=clock) | ep.segment(1) | ep.shuffle() | ep.batch(8)
    masked = []
    for batch in windows | ep.collate(["eye", "joint_states/position"], output="numpy", **workers):
        captures, mask = np.rint(batch["joint_states/position"][:, 0, 0] * 20).astype(int), batch["mask"][:, 0]
        for capture, frame in zip(captures[mask], batch["eye"][mask, 0], strict=True):
            assert (frame == whole[capture]).all() or (capture == 24 and (frame == whole[23]).all())
        assert not batch["eye"][~mask].any()
        masked += captures[~mask].tolist()
    assert sorted(masked) == list(range(25, 40))
    stretches = ep.open_dataset(tmp_path / "data/1.mcap") | ep.select("eye") | ep.cut(fresh=True)
    assert [len(stretch) for stretch in stretches] == [24, 30]
