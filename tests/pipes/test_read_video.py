import io
import pickle
import shutil
from contextlib import suppress

import av
import fsspec
import numpy as np
import pytest

import episodepipes as ep
import support
from episodepipes.core.blocks import groups
from episodepipes.formats.video import frames, pool
from episodepipes.testing.made_research import write_mp4
from support import resources, run_script
from videos import decoded, numbers, packet_places, painted, remux, write_video

UNEVEN = np.random.default_rng(0).integers(10, 200, 40).cumsum()
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
KINDS = {
    "h264": {"options": B_FRAMES, "times": UNEVEN},
    "h264 open groups": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1:keyint=10"}},
    "h264 intra refresh": {"options": {"x264-params": "bframes=0:intra-refresh=1:keyint=8:scenecut=0"}},
    "h264 short groups": {"options": {"x264-params": "bframes=2:b-adapt=0:scenecut=0:keyint=4"}},
    "h264 10-bit": {"options": B_FRAMES, "pixels": "yuv420p10le"},
    "h264 odd size": {"options": B_FRAMES, "pixels": "yuv444p", "height": 37, "width": 51},
    "h264 large": {"options": B_FRAMES, "height": 100, "width": 126},
    "h264 fragments": {"options": B_FRAMES, "muxer": {"movflags": "frag_keyframe"}},
    "h264 negative offsets": {"options": B_FRAMES, "muxer": {"movflags": "negative_cts_offsets"}},
    "h264.mkv": {"options": B_FRAMES, "times": UNEVEN},
    "h264.avi": {"options": B_FRAMES},
    "h264 open groups.avi": {"options": {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}},
    "mpeg1.avi": {"codec": "mpeg1video"},
    "hevc": {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=10:b-adapt=0"}, "height": 64},
    "hevc.mkv": {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=10:b-adapt=0"}, "height": 64},
    "mpeg4": {"codec": "mpeg4", "options": {"bf": "2"}, "times": UNEVEN},
    "mpeg4 odd size": {"codec": "mpeg4", "options": {"bf": "2"}, "height": 37, "width": 51},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "av1": {"codec": "libsvtav1", "times": UNEVEN, "height": 64},
    "vp9.webm": {"codec": "libvpx-vp9"},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")

    def video(kind):
        path = folder / (kind if "." in kind else f"{kind}.mp4")
        return path if path.exists() else write_video(path, **KINDS[kind])

    return video


def opened(path, **options):
    return support.opened(path, ep.read_video(**options))


def read(episode, batches, **options):
    """Lists of steps, each as one batch."""
    segments = [[ep.Segment(episode, int(step), None) for step in steps] for steps in batches]
    pipe = ep.source(segments) | ep.collate(["image"], **{"workers": 0, **options})
    return np.concatenate([batch["image"].numpy() for batch in pipe])


def check_any_order(path, expected):
    episode = opened(path)
    assert episode["image"].shape == expected.shape
    order = np.random.default_rng(0).permutation(len(expected))
    for steps in (order, np.arange(len(expected))[::-1]):
        np.testing.assert_array_equal(read(episode, steps[:, None], cache_bytes=0), expected[steps])
    np.testing.assert_array_equal(read(episode, np.array_split(order, 9), workers=2), expected[order])
    np.testing.assert_array_equal(episode["image"][:], expected)


@pytest.fixture
def sent(monkeypatch):
    """Gains an entry for each packet that goes to a decoder."""
    seen, real = [], frames._decode_packets

    def counted(codec, packets, *rest):
        return real(codec, (seen.append(packet.pos) or packet for packet in packets), *rest)

    monkeypatch.setattr(frames, "_decode_packets", counted)
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_any_order_gives_the_frames_of_decoding_from_the_start(made, kind):
    expected = decoded(made(kind))
    assert numbers(expected) == list(range(40))
    check_any_order(made(kind), expected)


@pytest.mark.parametrize("kind", ["h264", "h264 open groups", "hevc", "mpeg4"])
@pytest.mark.parametrize("hidden", [5, 17])
def test_pre_roll_is_not_counted(made, tmp_path, kind, hidden):
    def earlier(packets):
        cut = sorted(packet.pts for packet in packets)[hidden]
        for packet in packets:
            packet.pts, packet.dts = packet.pts - cut, packet.dts - cut
        return packets

    path = remux(made(kind), tmp_path / "cut.mp4", earlier)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 40
    expected = decoded(path)
    assert numbers(expected)[0] == hidden
    check_any_order(path, expected)
    assert opened(path, times="time")["time"][0] == 0


@pytest.mark.parametrize("kind", ["h264 open groups", "hevc", "mpeg4"])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", " from 0.mkv"])
def test_frames_that_need_a_group_which_was_cut_off_are_not_counted(made, tmp_path, kind, suffix):
    def from_second_key(packets):
        packets = packets[[place for place, packet in enumerate(packets) if packet.is_keyframe][1] :]
        assert packets[1].pts < packets[0].pts
        earlier = packets[0].pts * ("0" in suffix)
        for packet in packets:
            packet.pts, packet.dts = packet.pts - earlier, packet.dts - earlier
        return packets

    path = remux(made(kind), tmp_path / f"cut{suffix}", from_second_key)
    expected = decoded(path)
    assert len(expected) < len(packet_places(path))
    check_any_order(path, expected)


def test_frames_before_the_first_key_frame_shift_no_log(made, tmp_path):
    def joined(logged, **options):
        np.savez(tmp_path / "late.npz", number=logged)
        episode = (ep.source([path]) | ep.read_video() | ep.join(".npz", ep.read_npz(), **options)).peek()
        return episode["number"][: len(episode)].tolist()

    path = remux(made("h264"), tmp_path / "late.mkv", lambda packets: packets[5:])
    check_any_order(path, decoded(made("h264"))[12:])
    shown = list(range(12, 40))
    assert joined(range(5, 40)) == joined(range(5, 40), align="start") == joined(shown) == shown
    logs = ep.source([tmp_path / "late.npz"]) | ep.read_npz()
    assert joined(range(12, 42), align="start", as_trimmed=True) == joined(range(5, 40), align="end") == shown
    assert (logs | ep.join(".mkv", ep.read_video(), align="start")).peek()["number"][:].tolist() == shown
    with pytest.raises(ep.DataError, match=r"late\.mkv: its first 7 frames cannot be decoded"):
        joined(range(5, 42), align="start")


@pytest.mark.parametrize("kind", ["h264", "h264 open groups", "h264.mkv", "hevc", "mpeg4", "mpeg4.avi", "av1"])
def test_a_late_frame_is_reached_without_decoding_from_the_start(made, sent, kind):
    episode = opened(made(kind))
    sent.clear()
    assert numbers(read(episode, [[38]], cache_bytes=0)) == [38]
    assert len(sent) < 16


@pytest.mark.parametrize("length", [1, 3, 4, 8])
def test_a_window_that_ends_with_its_group_decodes_nothing_of_the_next(made, sent, length):
    path = made("h264 short groups")
    episode, expected = opened(path), decoded(path)

    def count_packets(steps):
        sent.clear()
        windows = ep.source([episode[steps]]) | ep.segment(length, stride=1) | ep.shuffle() | ep.batch(1)
        for batch in windows | ep.collate(["image"], workers=0, cache_bytes=0):
            start = batch["segment_id"][0, 1]
            np.testing.assert_array_equal(batch["image"][0], expected[start : start + length])
        return len(sent)

    assert count_packets(slice(24 - length, 24)) <= max(length, 4) < count_packets(slice(None))


def test_a_frame_built_on_a_damaged_later_one_is_refused(made, tmp_path):
    data, (place, size) = bytearray(made("h264").read_bytes()), packet_places(made("h264"))[13]  # of frame 16
    data[place + size // 2 : place + size] = bytes(size - size // 2)
    (path := tmp_path / "smeared.mp4").write_bytes(data)
    with pytest.raises(ep.DataError, match=r"smeared\.mp4: the video is damaged"):
        read(opened(path), [[13]])


def test_times_that_follow_the_order_of_decoding(made, tmp_path):
    """As when a raw stream with B-frames is wrapped without being decoded."""

    def in_order(packets):
        for place, packet in enumerate(packets):
            packet.pts = packet.dts = 1000 * place
        return packets

    path = remux(made("h264"), tmp_path / "wrapped.mp4", in_order)
    check_any_order(path, decoded(made("h264")))


@pytest.mark.parametrize("kind", ["h264", "mpeg4"])
def test_a_file_that_calls_every_frame_a_key(made, tmp_path, kind):
    (path := tmp_path / "all keys.mp4").write_bytes(made(kind).read_bytes().replace(b"stss", b"free"))
    check_any_order(path, decoded(made(kind)))


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_frames_stand_upright(tmp_path, degrees):
    path = write_video(tmp_path / "turned.mp4", 14, rotation=degrees)
    check_any_order(path, np.rot90(decoded(path), degrees // 90, (1, 2)))


@pytest.mark.parametrize("kind", ["h264", "h264.mkv", "mpeg4", "av1"])
def test_times(made, kind):
    np.testing.assert_allclose(opened(made(kind), times="time")["time"][:], UNEVEN / 1000, atol=1e-9)


def test_streams(tmp_path):
    with av.open(str(path := tmp_path / "two.mp4"), "w") as container:
        streams = [container.add_stream("libx264", 20, width=64, height=48) for _ in range(2)]
        for step in [*range(9), None]:
            for first, stream in zip((0, 100), streams, strict=True):
                frame = None if step is None else av.VideoFrame.from_ndarray(painted(9, first=first)[step])
                container.mux(stream.encode(frame))
    assert numbers(opened(path)["image"][[7, 2]]) == [7, 2]
    assert numbers(opened(path, key="side", stream=1)["side"][[7, 2]]) == [107, 102]
    with pytest.raises(ep.DataError, match=r"two\.mp4: stream=2 .* has 2 video streams"):
        opened(path, stream=2)


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_a_batch_decodes_each_group_once_and_only_as_far_as_it_needs(tmp_path, sent, cache_bytes):
    path = write_video(tmp_path / "a.mp4", 48, options={"x264-params": "bframes=0:scenecut=0"})
    episode, places = opened(path), [place for place, _ in packet_places(path)]
    sent.clear()
    assert numbers(read(episode, [[27, 3, 25, 1, 27]], cache_bytes=cache_bytes)) == [27, 3, 25, 1, 27]
    assert sent == places[:4] + places[24:28]


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_reading_in_order_decodes_each_frame_once(made, sent, cache_bytes):
    episode = opened(made("h264 open groups"))
    sent.clear()
    assert numbers(read(episode, np.arange(40).reshape(-1, 4), cache_bytes=cache_bytes)) == list(range(40))
    assert len(sent) == 40


def test_an_epoch_in_lanes_decodes_each_frame_about_once(tmp_path, sent):
    for number in range(3):
        write_video(tmp_path / f"{number}.mp4", 120, options={"g": "60", "x264-params": "scenecut=0"})
    windows = ep.list_files(tmp_path) | ep.read_video() | ep.segment(4, stride=1) | ep.shuffle(lanes=2)
    assert len(windows) == 351
    sent.clear()
    for batch in windows | ep.batch(8) | ep.collate(workers=2):
        assert numbers(batch["image"]) == (batch["segment_id"][:, 1:].numpy() + np.arange(4)).tolist()
    assert 360 <= len(sent) < 360 * 1.3


@pytest.fixture
def decodes(tmp_path, monkeypatch):
    """Gives the count of frames that any process has decoded."""
    log, real = tmp_path / ".decoded", pool.Decoder.read

    def logged(self, steps, out):
        with open(log, "a") as file:
            file.write("." * len(steps))
        real(self, steps, out)

    monkeypatch.setattr(pool.Decoder, "read", logged)
    return lambda: log.stat().st_size


@pytest.mark.filterwarnings("ignore::episodepipes.DataWarning")
@pytest.mark.parametrize(("lanes", "cache_bytes", "most"), [(2, 2**30, 120), (None, 2**30, 240), (None, 2**18, None)])
def test_processes_share_their_frames(tmp_path, decodes, lanes, cache_bytes, most):
    for number in range(3):
        write_video(tmp_path / f"{number}.mp4", first=50 * number, options=B_FRAMES)
    steps = ep.list_files(tmp_path) | ep.read_video() | ep.segment(None) | ep.shuffle(lanes=lanes)
    batches = steps | ep.batch(4) | ep.collate(workers=3, executor="processes", cache_bytes=cache_bytes)
    for batch in batches:
        assert numbers(batch["image"]) == (batch["segment_id"].numpy() @ [50, 1]).tolist()
    assert decodes() >= 120 and decodes() <= (most or 120 * 12)


@pytest.mark.integration
def test_spawned_processes_share_their_frames(made, tmp_path):
    script = """
        import multiprocessing, sys, episodepipes as ep, videos
        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            steps = ep.source([sys.argv[1]]) | ep.read_video() | ep.segment(None) | ep.batch(4)
            print(sum((videos.numbers(b["image"]) for b in steps | ep.collate(workers=2, executor="processes")), []))
    """
    assert run_script(tmp_path, script, made("h264"))[0].strip() == str(list(range(40)))


def test_the_same_rows_fail_on_any_workers(made, tmp_path, workers):
    data, (place, size) = bytearray(made("mjpeg.avi").read_bytes()), packet_places(made("mjpeg.avi"))[30]
    data[place : place + size] = bytes(size)
    (tmp_path / "hole.avi").write_bytes(data)
    data, (place, size) = bytearray(made("h264").read_bytes()), packet_places(made("h264"))[23]
    data[place : place + size] = bytes(size)
    (tmp_path / "hole.mp4").write_bytes(data)
    steps = ep.list_files(tmp_path) | ep.read_video() | ep.segment(None) | ep.batch(5)
    with pytest.warns(ep.DataWarning):
        batches = list(steps | ep.collate(max_errors=20, **workers))
        alone = list(steps | ep.collate(max_errors=20, workers=0, cache_bytes=0))
    assert [batch["mask"].tolist() for batch in batches] == [batch["mask"].tolist() for batch in alone]
    for batch in batches:
        assert numbers(batch["image"][batch["mask"]]) == batch["segment_id"][batch["mask"], 1].tolist()


def test_a_long_group_is_cached_in_parts(made, monkeypatch):
    monkeypatch.setattr(groups, "_LARGEST_PAGE", 5 * 48 * 64 * 3)
    check_any_order(made("h264"), decoded(made("h264")))


def test_opening_an_mp4_decodes_only_its_start(made, sent):
    assert len(opened(made("h264"))) == 40 and len(sent) <= 4


def test_workers_and_pickles(made, workers):
    episode = opened(made("h264"))
    episode["image"][5]  # a decoder now waits in this process
    steps = np.random.default_rng(1).permutation(40)
    assert numbers(read(pickle.loads(pickle.dumps(episode)), steps.reshape(-1, 5), **workers)) == steps.tolist()


def test_through_fsspec(made, tmp_path):
    url = f"memory://{tmp_path.name}/a.mp4"
    fsspec.filesystem("memory").pipe_file(url, made("h264").read_bytes())
    check_any_order(url, decoded(made("h264")))


def test_waiting_decoders_are_bounded_and_closed(made, tmp_path, monkeypatch, no_gc):
    monkeypatch.setattr(pool, "_MEMORY", 8 * 2**20)
    live, real_open, real_close = set(), pool.Decoder.read, pool.Decoder.close
    monkeypatch.setattr(pool.Decoder, "read", lambda self, *a: (live.add(self), real_open(self, *a)))
    monkeypatch.setattr(pool.Decoder, "close", lambda self: (live.discard(self), real_close(self)))
    for number in range(12):
        shutil.copy(made("h264"), tmp_path / f"{number}.mp4")
    before = resources()
    for _ in ep.list_files(tmp_path) | ep.read_video() | ep.segment(20) | ep.batch(1) | ep.collate(workers=0):
        assert 0 < len(live) <= 3 and resources() <= before
    assert not live


def test_a_long_video_gets_no_decoder_for_each_lane(tmp_path, monkeypatch):
    """Opening one reads the whole index, so an epoch would grow with the square of the length."""
    write_mp4(tmp_path / "long.mp4", np.zeros((25_000, 16, 16, 3), np.uint8), {"g": "100", "preset": "ultrafast"})
    made, real = [], pool.Decoder.__init__
    monkeypatch.setattr(pool.Decoder, "__init__", lambda self, video: (made.append(self), real(self, video))[1])
    windows = ep.list_files(tmp_path) | ep.read_video() | ep.segment(20) | ep.shuffle(lanes=8, span=100) | ep.take(80)
    assert len(list(windows | ep.batch(8) | ep.collate(workers=0))) == 10 and len(made) == 1


@pytest.mark.integration
def test_thousands_of_videos_under_a_low_limit_on_open_files(tmp_path):
    data = write_video(tmp_path / "tiny.mp4", 3, height=16, width=32).read_bytes()
    for number in range(2000):
        (tmp_path / f"{number}.mov").write_bytes(data)
    script = """
        import gc, resource, av, episodepipes as ep
        from support import resources
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        windows = ep.list_files(".", "*.mov") | ep.read_video() | ep.segment(3) | ep.shuffle()
        rows = 0
        for batch in windows | ep.batch(250) | ep.collate(workers=2, cache_bytes=2**20):
            rows += len(batch["image"])
            assert sum(type(found) is av.container.InputContainer for found in gc.get_objects()) < 200
        print(rows)
    """
    assert run_script(tmp_path, script)[0].strip() == "2000"


@pytest.mark.parametrize("kind", ["h264", "faststart", "h264 fragments", "h264.mkv", "mpeg4.avi"])
def test_a_cut_video_is_refused_when_opened(made, tmp_path, kind):
    faststart = kind == "faststart" and write_video(tmp_path / "whole.mp4", muxer={"movflags": "faststart"})
    path = faststart or made(kind)
    data = path.read_bytes()
    for size in (packet_places(path)[30][0], packet_places(path)[-1][0], len(data) // 2):
        (cut := tmp_path / f"cut{size}{path.suffix}").write_bytes(data[:size])
        with pytest.raises(ep.DataError, match=rf"cut{size}.*cut short"):
            opened(cut)


@pytest.mark.parametrize("kind", ["h264", "h264.mkv", "hevc", "mpeg4", "mpeg4.avi", "av1", "h264 fragments"])
def test_a_hole_gives_an_error_or_the_right_frame(made, tmp_path, kind):
    whole, places = decoded(made(kind)), packet_places(made(kind))
    for lost in (0, 1, 14, 39):
        data, (place, size) = bytearray(made(kind).read_bytes()), places[lost]
        data[place - 8 * ("." in kind) : place + size] = bytes(size + 8 * ("." in kind))
        (path := tmp_path / f"hole{lost}{made(kind).suffix}").write_bytes(data)
        with pytest.raises(ep.DataError, match=f"hole{lost}"):
            opened(path)["image"][:]
        with suppress(ep.DataError):
            episode = opened(path)
            assert len(episode) == 40
            for step in range(39, -1, -1):
                with suppress(ep.DataError):
                    np.testing.assert_array_equal(read(episode, [[step]], cache_bytes=0)[0], whole[step])


def test_a_frame_that_the_decoder_passes_over_does_not_shift_the_others(made, tmp_path):
    data, (place, size) = bytearray(made("h264").read_bytes()), packet_places(made("h264"))[15]
    data[place + 4 : place + size] = (
        b"\x0c" + b"\xff" * (size - 6) + b"\x80"
    )  # filler, which is valid and shows nothing
    (path := tmp_path / "filler.mp4").write_bytes(data)
    episode = opened(path)
    with pytest.raises(ep.DataError, match=r"filler\.mp4: the video (decodes short|is damaged)"):
        read(episode, [[20]])
    assert numbers(read(episode, [[3, 30]])) == [3, 30]


def test_a_missing_codec_is_not_damage_and_is_never_skipped(made, tmp_path):
    data = made("h264").read_bytes()
    (tmp_path / "new.mp4").write_bytes(data[:40] + data[40:].replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzC"))
    with pytest.raises(ep.CodecError, match=r"new\.mp4: .*no decoder.*not damage"):
        list(ep.list_files(tmp_path) | ep.read_video(max_errors=5))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"some notes\n" * 50, "not an MP4"),
        (b"ffconcat version 1.0\nfile good.mp4\n", "not an MP4"),
    ],
)
def test_other_files_are_named_and_can_be_skipped(made, tmp_path, monkeypatch, data, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copy(made("h264"), "good.mp4")
    (tmp_path / "other.mp4").write_bytes(data)
    with pytest.warns(ep.DataWarning, match=rf"other\.mp4: .*{cause}"):
        assert [episode.id for episode in ep.list_files(tmp_path) | ep.read_video(max_errors=1)] == ["good.mp4"]


def test_a_failed_read_is_not_taken_for_damage(made, tmp_path, monkeypatch):
    episode = opened(shutil.copy(made("h264 large"), tmp_path))

    class Failing(io.FileIO):
        def read(self, count):
            raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("episodepipes.storage.file._Metered", Failing)
        with pytest.raises(ep.StorageError, match="Input/output error"):
            episode["image"][30]
    assert numbers(episode["image"][30]) == 30


def test_a_video_that_changes_under_a_waiting_decoder_is_refused(tmp_path):
    episode = opened(write_video(tmp_path / "a.mp4"))
    episode["image"][1]
    write_video(tmp_path / "a.mp4", 41)
    with pytest.raises(ep.StorageError, match="changed"):
        episode["image"][9]


def test_a_change_of_size_is_an_error(tmp_path):
    small, large = (write_video(tmp_path / f"{w}.avi", 4, "mjpeg", pixels="yuvj420p", width=w) for w in (32, 64))

    def then_large(packets):
        with av.open(str(large)) as container:
            return packets[:2] + [packet for packet in container.demux() if packet.size][2:]

    with pytest.raises(ep.DataError, match="frame 2 is 64x48, but the video starts as 32x48"):
        opened(remux(small, tmp_path / "both.avi", then_large))["image"][:]


def test_a_title_that_is_not_utf8(tmp_path):
    path = write_video(tmp_path / "a.mp4", 5)
    before, after = path.read_bytes().split(b"VideoHandler")
    path.write_bytes((before + b"Vid\xe9oHandler" + after).replace(b"Lavf", b"L\xe0vf"))
    assert numbers(support.opened(path, ep.read_video())["image"][:]) == [0, 1, 2, 3, 4]
