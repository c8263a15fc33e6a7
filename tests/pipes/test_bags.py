import base64
import builtins
import io
import json
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.extending import Pose
from episodepipes.formats.bags.topic import Topic

pytest.importorskip("rosbags")

from mcap.writer import IndexType

import bags
from bags import (
    ENCODERS,
    MS,
    START,
    Message,
    as_protobuf,
    camera,
    encode_frames,
    joints,
    robot,
    stamped,
    write_mcap,
    write_raw,
    write_ros1,
    write_ros2,
)

FRAMES = np.arange(55, 1000, 100)


def opened(path, **options):
    return ep.open_dataset(path, **options).peek()


def check_robot(episode, frames=FRAMES):
    latest = frames // 10 / 100
    assert episode["camera"][:][:, 0, 0].tolist() == [[at // 10, 9, 0] for at in frames]
    np.testing.assert_allclose(episode["joint_states/position"][:], np.stack([latest, latest + 100], 1))
    np.testing.assert_allclose(episode["command/linear"][:][:, 0], frames // 50 / 20)


def write_split(path, messages):
    """The second file has other ids for its channels."""
    path.mkdir()
    write_mcap(path / "run_0.mcap", messages[:60])
    write_mcap(path / "run_1.mcap", messages[60:][::-1])
    (path / "metadata.yaml").write_text(
        "rosbag2_bagfile_information:\n  relative_file_paths:\n    - run/run_0.mcap\n    - run/run_1.mcap\n"
    )
    return path


def write_old_sqlite(path, messages):
    with closing(sqlite3.connect(next(write_ros2(path, messages).glob("*.db3")))) as database:
        database.execute("DROP TABLE message_definitions")
    return path


def as_mcap(**options):
    return lambda path, messages: write_mcap(path.with_suffix(".mcap"), messages, **options)


def as_ros1(compression=None):
    return lambda path, messages: write_ros1(path.with_suffix(".bag"), messages, compression)


CONTAINERS = {
    "zstd": as_mcap(),
    "lz4": as_mcap(compression="lz4"),
    "plain": as_mcap(compression="none"),
    "unchunked": as_mcap(use_chunking=False),
    "unindexed": as_mcap(index_types=IndexType.NONE),
    "chunks indexed": as_mcap(index_types=IndexType.CHUNK),
    "bare summary": as_mcap(repeat_channels=False, repeat_schemas=False),
    "ros1 in mcap": as_mcap(ros1=True),
    "big-endian": lambda path, m: write_raw(path.with_suffix(".mcap"), bags.as_records(m, little_endian=False)),
    "ros1": as_ros1(),
    "ros1 bz2": as_ros1("BZ2"),
    "ros1 lz4": as_ros1("LZ4"),
    "ros2 mcap": lambda path, messages: write_ros2(path, messages, "MCAP"),
    "sqlite": write_ros2,
    "sqlite, zstd for each message": lambda path, messages: write_ros2(path, messages, compression="MESSAGE"),
    "sqlite without definitions": write_old_sqlite,
    "split": write_split,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_episode(name, tmp_path):
    path = CONTAINERS[name](tmp_path / "run", robot())
    (episode,) = ep.open_dataset(tmp_path)
    check_robot(episode)
    assert (episode.id, episode.meta["fps"]) == (path.name, 10)
    assert set(episode) == {"camera", "joint_states/position", "command/linear", "command/angular", "timestamp"}
    assert episode.meaning("joint_states/position").names == ("shoulder", "elbow")


def test_a_bag_that_is_compressed_whole_is_refused_with_the_cure(tmp_path):
    with pytest.raises(ep.DataError, match="zstd -d"):
        opened(write_ros2(tmp_path / "run", robot(), compression="FILE"))


def test_a_users_own_metadata_does_not_join_recordings(tmp_path):
    for number in range(2):
        write_mcap(tmp_path / f"run_{number}.mcap", robot())
    (tmp_path / "metadata.yaml").write_text("robot: ours")
    assert [episode.id for episode in ep.open_dataset(tmp_path, layout="bag")] == ["run_0.mcap", "run_1.mcap"]


@pytest.mark.parametrize("name", ["zstd", "plain", "unchunked", "ros1", "ros1 lz4", "sqlite", "split"])
def test_a_killed_recorders_file_is_refused_or_gives_what_is_whole(name, tmp_path):
    path = CONTAINERS[name](tmp_path / "run", robot(2500))
    last = max(file for file in tmp_path.rglob("*.*") if file.suffix != ".yaml")
    last.write_bytes(last.read_bytes()[: last.stat().st_size * 2 // 3])
    with pytest.raises(ep.DataError, match=r"cut short.*repairs that.*max_errors=1"):
        opened(path)
    with pytest.warns(ep.DataWarning, match="cut short"):
        (episode,) = ep.open_dataset(path, max_errors=1)
    assert 3 < len(episode) < 25
    check_robot(episode[:4], FRAMES[:4])


def test_each_cut_recording_counts_against_max_errors(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.mcap").write_bytes(write_mcap(tmp_path / f"{name}.mcap", robot()).read_bytes()[:-9])
    with pytest.raises(ep.DataError, match="More than max_errors=1"):
        list(ep.open_dataset(tmp_path, max_errors=1))


def test_a_ros1_chunk_that_was_never_closed_is_read(tmp_path):
    data = bytearray(write_ros1(tmp_path / "run.bag", robot()).read_bytes())
    (tmp_path / "run.bag").unlink()
    struct.pack_into("8x", data, data.index(b"index_pos=") + 10)
    header = data.index(b"size=", data.index(b"compression=none")) + 9
    (size,) = struct.unpack_from("<I", data, header)
    (tmp_path / "run.bag.active").write_bytes(data[: header - 4] + bytes(8) + data[header + 4 :][:size])
    with pytest.warns(ep.DataWarning, match="rosbag reindex"):
        (episode,) = ep.open_dataset(tmp_path, max_errors=1, clock="joint_states")
    assert episode["joint_states/position"][:2, 0].tolist() == [0, 0.01]


def test_a_missing_part_or_an_unmerged_log_is_not_passed_over(tmp_path):
    (write_split(tmp_path / "a", robot()) / "run_1.mcap").unlink()
    (write_ros2(tmp_path / "b", robot()) / "b.db3-wal").write_bytes(b"pages")
    for name, cause in (("a", "run_1.mcap"), ("b", "wal_checkpoint")):
        with pytest.raises(ep.DataError, match=cause):
            opened(tmp_path / name)


def test_a_file_that_its_folder_does_not_list_is_refused(tmp_path):
    write_mcap(write_split(tmp_path / "run", robot()) / "run_2.mcap", robot())
    with pytest.raises(ep.DataError, match=r'does not list "run_2\.mcap"'):
        opened(tmp_path)
    check_robot(opened(tmp_path, exclude=["run/run_2.mcap"]))


def test_a_plain_chunks_checksum_is_checked(tmp_path):
    data = write_mcap(path := tmp_path / "a.mcap", robot(), compression="none").read_bytes()
    path.write_bytes(data.replace(struct.pack("<d", 100.55), struct.pack("<d", 7)))
    with pytest.raises(ep.DataError, match="checksum"):
        opened(path)


@pytest.mark.parametrize("epoch", [START - 10**17, 0, START + 10**10], ids=["replayed", "simulated", "ahead"])
def test_stamps_on_another_clock_still_align(epoch, tmp_path):
    log = [Message("/rosout", START + at * MS, "rcl_interfaces/msg/Log", {"stamp": START + at * MS}) for at in (5, 900)]
    check_robot(opened(write_mcap(tmp_path / "a.mcap", robot(epoch=epoch) + log)))


@pytest.mark.parametrize("epoch", [None, 5 * 10**9], ids=["zero", "since boot"])
def test_a_camera_with_unusable_stamps_goes_by_its_logging(epoch, tmp_path):
    messages = [joints(at) for at in range(0, 1100, 10)] + [camera(at, epoch=epoch) for at in FRAMES.tolist()]
    found = opened(write_mcap(tmp_path / "a.mcap", messages))["joint_states/position"][:, 0]
    np.testing.assert_allclose(found, (FRAMES + 35) / 1000)


def test_joints_that_come_in_several_messages_are_joined_while_each_is_fresh(tmp_path):
    messages = [joints(at, velocity=[1, 2]) for at in range(0, 1000, 10)] + [camera(at) for at in FRAMES.tolist()]
    messages += [joints(at, ["grip"]) for at in range(103, 600, 20)]
    episode = opened(path := write_mcap(tmp_path / "a.mcap", messages))
    assert episode.meaning("joint_states/position").names == ("shoulder", "elbow", "grip")
    assert episode.fresh("joint_states/position").tolist() == [False] + [True] * 6 + [False] * 3
    np.testing.assert_allclose(episode["joint_states/position"][2], [0.25, 100.25, 200.243])
    np.testing.assert_allclose(episode["joint_states/velocity"][2], [1, 2, np.nan])
    chosen = opened(path, joints={"/joint_states": ["elbow", "shoulder"]})
    np.testing.assert_allclose(chosen["joint_states/position"][9], [100.95, 0.95])
    with pytest.raises(ep.DataError, match='not "wrist"'):
        opened(path, joints={"joint_states": ["wrist"]})


def test_all_recordings_have_the_first_ones_order_of_joints(tmp_path):
    write_mcap(tmp_path / "0.mcap", [joints(at) for at in (0, 10)])
    write_mcap(tmp_path / "1.mcap", [joints(at, ["elbow", "shoulder"]) for at in (0, 10)])
    for episode in ep.open_dataset(tmp_path, clock="joint_states"):
        assert episode["joint_states/position"][0].tolist() == [0, 100]


@pytest.mark.parametrize("ros1", [False, True])
def test_each_frame_of_tf_is_a_pose_with_its_own_times(ros1, tmp_path):
    def transforms(topic, at, *frames):
        transform = {"translation": {"x": at / 1000}, "rotation": {"w": 1}}
        listed = [{"header": {"stamp": START + at * MS}, "child_frame_id": f, "transform": transform} for f in frames]
        return Message(topic, START + (at + 9) * MS, "tf2_msgs/msg/TFMessage", {"transforms": listed})

    messages = [transforms("/tf", at, *["hand", "foot"][: 2 if at < 300 else 1]) for at in range(0, 1000, 10)]
    messages += [transforms("/tf", 5), transforms("/tf_static", 0, "lens"), *map(camera, FRAMES.tolist())]
    episode = opened(write_mcap(tmp_path / "a.mcap", messages, ros1=ros1))
    assert episode["tf/hand"][3].tolist() == [0.35, 0, 0, 0, 0, 0, 1]
    assert episode.meaning("tf/hand").poses == (Pose(position=0, rotation=3, form="quat_xyzw"),)
    assert episode.meaning("tf/hand/rotation").rotations == (0, 1, 2, 3)
    assert episode.fresh("tf/foot/translation").sum() == 3 and episode.fresh("tf_static/lens").all()


@pytest.mark.parametrize("name", ["zstd", "ros1"])
def test_nested_types_and_lists_of_any_length(name, tmp_path):
    def hand(step):
        fingers = [{"label": "é" * k, "pads": [step] * step, "tip": {"y": k}} for k in range(2)]
        return {"closed": step == 1, "counts": [step, -1, 2], "fingers": fingers, "last": step}

    messages = [Message("/hand", START + step, "lab/msg/Hand", hand(step)) for step in range(3)]
    messages += [Message("/seen", START + n, "geometry_msgs/msg/Polygon", {"points": [{"z": 1}] * n}) for n in range(3)]
    episode = opened(CONTAINERS[name](tmp_path / "a", messages), clock="hand")
    assert episode["hand/closed"][:].tolist() == [False, True, False] and episode["hand/last"][:].tolist() == [0, 1, 2]
    assert episode["hand/counts"][2].tolist() == [2, -1, 2] and episode["hand/counts"].dtype == np.int16
    assert episode["hand/fingers/tip"][1].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert episode["hand/fingers/label"][1].tolist() == ["", "é"]
    assert [pads.tolist() for pads in episode["hand/fingers/pads"][:]] == [[[], []], [[1], [1]], [[2, 2], [2, 2]]]
    assert [len(points) for points in episode["seen/points"][:]] == [0, 1, 2]


def test_large_messages_are_read_singly(tmp_path):
    clouds = [
        stamped("/cloud", "sensor_msgs/msg/PointCloud2", n, width=n, data=bytes([n]) * (40_000 + n)) for n in range(3)
    ]
    episode = opened(write_mcap(tmp_path / "a.mcap", clouds), clock="cloud")
    assert episode["cloud/width"][:].tolist() == [0, 1, 2]
    assert episode["cloud/data"][2].tobytes() == b"\2" * 40_002


def test_types_that_an_old_bag_lacks_can_be_supplied(tmp_path):
    path = write_old_sqlite(tmp_path / "a", [*robot(), Message("/hand", START, "lab/msg/Hand", {"last": 7})])
    with pytest.raises(ep.DataError, match=r'does not define "lab/Hand"; pass types='):
        opened(path)["hand/last"]
    assert opened(path, types=bags.OWN_TYPES, clock="hand")["hand/last"][0] == 7
    with pytest.raises(ep.DataError, match="longer than its type"):
        opened(path, types={"lab/Hand": "bool closed"}, clock="hand")


def test_idl_definitions(tmp_path):
    idl = (
        "=" * 80
        + "\nIDL: lab/msg/A\nmodule lab {\n module msg {\n struct A { octet a; sequence<double> b; };\n };\n};\n"
    )
    record = "/a", START, ("cdr", "lab/msg/A", idl.encode()), b"\0\1\0\0" + struct.pack("<B3xId", 3, 1, 0.5)
    episode = opened(write_raw(tmp_path / "a.mcap", [record]), clock="a")
    assert (episode["a/a"][0], episode["a/b"][0].tolist()) == (3, [0.5])


BOMB = "".join(f"T{n + 1} a\nT{n + 1} b\n====\nMSG: lab/T{n + 1}\n" for n in range(30))


@pytest.mark.parametrize(
    ("kind", "payload", "cause"),
    [
        (("flatbuffer", "A", b""), b"", 'in "flatbuffer"'),
        (("ros1", "lab/A", b"A again"), b"", "nested too deeply"),
        (("ros1", "lab/A", BOMB.encode()), b"", "more than 262,144 fields"),
        (("ros1", "lab/A", b"B[] b\n====\nMSG: lab/B\n"), b"\xff" * 4, "more than 262,144 fields"),
        (("ros1", "lab/A", b"float64[] x"), b"\xff" * 4, "shorter than its type"),
        (("cdr", "lab/A", b"wstring x"), b"", "wstring"),
        (("protobuf", "A", b"\xff"), b"", "malformed"),
        (("json", "A", b""), b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_topic_that_cannot_be_read_is_an_error_only_if_it_is_asked_for(kind, payload, cause, tmp_path):
    episodes = ep.open_dataset(
        write_raw(tmp_path / "a.mcap", [*bags.as_records(robot()), ("/odd", START, kind, payload)])
    )
    assert (episodes | ep.segment(2) | ep.batch(2) | ep.collate()).peek()["camera"].shape == (2, 2, 16, 16, 3)
    with pytest.raises(ep.DataError, match=f'"odd" is left out, as .*{cause}'):
        (episodes | ep.select("odd/x")).peek()


def test_a_chunk_may_not_claim_more_than_max_bytes(tmp_path):
    with pytest.raises(ep.DataError, match="max_bytes"):
        opened(write_mcap(tmp_path / "a.mcap", robot()), max_bytes=100)


def test_nothing_in_a_recording_is_run(tmp_path, monkeypatch):
    definition = b"string lower_case=''' + 1/0 + '''\r\nuint8 class # a keyword\r\n"
    path = write_raw(tmp_path / "a.mcap", [("/a", START, ("ros1", "lab/A", definition), b"\7")])
    check_robot(opened(write_old_sqlite(tmp_path / "first", robot())))  # which imports all that is needed
    old = write_old_sqlite(tmp_path / "second", robot())
    for name in ("exec", "eval", "compile"):
        monkeypatch.delattr(builtins, name)
    found = opened(path, clock="a")["a/class"][0], len(opened(old)["command/linear"][:])
    monkeypatch.undo()
    assert found == (7, 10)
    with closing(sqlite3.connect(old / "second.db3")) as database:
        database.executescript("ALTER TABLE messages RENAME TO m; CREATE VIEW messages AS SELECT * FROM m")
    with pytest.raises(ep.DataError, match="lacks the tables"):
        opened(old)


RGB = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
DEPTH = (1000 + 300 * RGB[..., :1].astype(np.uint16)).astype(np.uint16)


def raw(encoding, stored, padding=0, **fields):
    lines = np.pad(np.ascontiguousarray(stored).reshape(4, -1).view(np.uint8), [(0, 0), (0, padding)])
    return "Image", {
        "encoding": encoding,
        "height": 4,
        "width": 6,
        "step": lines.shape[1],
        "data": lines.tobytes(),
    } | fields


def compressed(format, picture, header=b""):
    return "CompressedImage", {"format": format, "data": header + bags.compress(picture)}


@pytest.mark.parametrize(
    ("message", "expected", "unit"),
    [
        (raw("rgb8", RGB, padding=2), RGB, None),
        (raw("bgra8", np.dstack([RGB[..., ::-1], RGB[..., 0]])), RGB, None),
        (raw("mono8", RGB[..., 0]), RGB[..., :1], None),
        (raw("16UC1", DEPTH.astype(">u2"), is_bigendian=1), DEPTH, "mm"),
        (raw("32FC1", DEPTH.astype("f4")), DEPTH.astype("f4"), "m"),
        (
            raw("bayer_rggb8", np.tile(np.uint8([[200, 100], [100, 50]]), (2, 3))),
            0 * RGB + np.uint8([200, 100, 50]),
            None,
        ),
        (raw("yuv422", np.tile(np.uint8([128, 235]), (4, 6))), 0 * RGB + 255, None),
        (compressed("png", RGB), RGB, None),
        (compressed("16UC1; compressedDepth png", DEPTH[..., 0], bytes(12)), DEPTH, "mm"),
        (
            compressed("32FC1; compressedDepth", DEPTH[..., 0], struct.pack("<iff", 0, 50, -2)),
            50 / (DEPTH + np.float32(2)),
            "m",
        ),
    ],
)
def test_pictures(message, expected, unit, tmp_path):
    messages = [stamped("/eye", f"sensor_msgs/msg/{message[0]}", at, **message[1]) for at in (0, 10)]
    episode = opened(write_mcap(tmp_path / "a.mcap", messages))
    np.testing.assert_array_equal(episode["eye"][1], expected, strict=True)
    assert (episode.meaning("eye").kind, episode.meaning("eye").unit) == ("depth" if unit else "picture", unit)


@pytest.mark.parametrize("format", ENCODERS)
def test_video_in_protobuf_starts_at_its_first_key_frame(format, tmp_path):
    packets = list(enumerate(encode_frames(format, 20)))[2:]
    records = [as_protobuf("/eye", "CompressedVideo", 50 * k + 5, 30, data=data, format=format) for k, data in packets]
    records += [as_protobuf("/arm", "State", at, tip={"x": at}, q=[at, 0], mode=at % 20) for at in range(0, 1000, 10)]
    episode, order = opened(write_raw(tmp_path / "a.mcap", records)), np.random.default_rng(0).permutation(14)
    assert [round(episode["eye"][step].mean() / 10) - 2 for step in order] == list(order + 6)
    assert episode["arm/tip"][:2].tolist() == [[300, 0, 0], [350, 0, 0]] and episode["arm/mode"][:2].tolist() == [0, 10]
    assert (episode["arm/q"].dtype, episode["arm/q"][0].tolist()) == (np.float32, [300, 0])


def test_a_protobuf_field_is_a_key_if_any_message_sets_it(tmp_path):
    records = [as_protobuf("/a", "State", at, **({"tip": {"x": 1}} if at == 1 else {})) for at in range(3)]
    episode = opened(write_raw(tmp_path / "a.mcap", [*records, as_protobuf("/b", "State", 0)]), clock="a")
    np.testing.assert_array_equal(episode["a/tip"][:, 0], [np.nan, 1, np.nan])
    assert "b/mode" in episode and "b/tip" not in episode


def test_a_key_frame_need_not_repeat_the_parameter_sets(tmp_path):
    packets = encode_frames("h264", 9)
    packets[6] = packets[6][packets[6].index(b"\0\0\1\x65") :]
    messages = [
        stamped("/eye", "sensor_msgs/msg/CompressedImage", 50 * k, format="h264", data=data)
        for k, data in enumerate(packets)
    ]
    assert round(opened(write_mcap(tmp_path / "a.mcap", messages))["eye"][8].mean() / 10) == 10


@pytest.mark.parametrize("name", ["plain", "ros1", "big-endian", "sqlite, zstd for each message"])
def test_a_jpeg_is_as_pillow_decodes_it_whatever_comes_before(name, tmp_path):
    data = bags.compress(RGB, "JPEG")
    headers = [{"stamp": START + k, "frame_id": "f" * k} for k in (1, 2, 600)] + [{"stamp": START + 0xFFD8FF}]
    fields = {"format": "rgb8; jpeg compressed bgr8", "data": data}
    messages = [
        stamped("/eye", "sensor_msgs/msg/CompressedImage", k, header=one, **fields) for k, one in enumerate(headers)
    ]
    assert (opened(CONTAINERS[name](tmp_path / "a", messages))["eye"][:] == Image.open(io.BytesIO(data))).all()


def test_json(tmp_path):
    def record(topic, at, **fields):
        stamp = dict(zip(("sec", "nsec"), divmod(START + at * MS, 10**9), strict=True))
        return topic, START + (at + 9) * MS, ("json", "", b""), json.dumps({"timestamp": stamp} | fields).encode()

    records = [
        record("eye", at, format="png", data=base64.b64encode(bags.compress(RGB)).decode()) for at in (0, 10, 20)
    ]
    records += [record("arm", 0, q=[0, 0.5], on=True, say="a"), record("arm", 10, q=[1, None], on=False, say="bc", x=2)]
    records += [record("arm", 20, say="", on=True, q=[2, 3], x=None)]
    episode = opened(write_raw(tmp_path / "a.mcap", records))
    assert (episode["eye"][1] == RGB).all() and episode["arm/say"][:].tolist() == ["a", "bc", ""]
    np.testing.assert_array_equal(episode["arm/q"][:], [[0, 0.5], [1, np.nan], [2, 3]])
    np.testing.assert_array_equal(episode["arm/x"][:], [np.nan, 2, np.nan])
    assert episode["arm/on"].dtype == bool


@pytest.mark.parametrize("name", ["zstd", "split"])
def test_a_second_run_reads_only_the_pictures_that_it_wants(name, tmp_path, monkeypatch):
    check_robot(opened(path := CONTAINERS[name](tmp_path / "run", robot())))
    read, asked = Topic._read_from_chunk, []
    monkeypatch.setattr(Topic, "_read_from_chunk", lambda self, *given: asked.extend(given[0]) or read(self, *given))
    episode = opened(path)
    assert episode["joint_states/position"][3, 0] == 0.35 and not asked
    assert episode["camera"][3][0, 0, 0] == 35 and [entry[0] for entry in asked] == [START + 395 * MS]


@pytest.mark.parametrize("name", ["zstd", "ros1", "sqlite", "split"])
def test_from_a_store(name, tmp_path, cloud):
    (tmp_path / "data").mkdir()
    CONTAINERS[name](tmp_path / "data/run", robot())
    check_robot(opened(cloud.publish(tmp_path / "data"), storage_options=cloud.options))


def make_cameras(count):
    """Two cameras of 768 KiB a picture, and joints."""
    rng, fields = np.random.default_rng(0), {"encoding": "rgb8", "height": 512, "width": 512, "step": 1536}
    messages = [
        stamped(topic, "sensor_msgs/msg/Image", 100 * k + at, 90 - at, data=rng.bytes(512 * 1536), **fields)
        for k in range(count)
        for topic, at in (("/a", 35), ("/b", 5))
    ]
    return sorted([*messages, *map(joints, range(0, 100 * count, 10))], key=lambda one: one.logged)


@pytest.mark.parametrize(
    ("write", "share"),
    [(as_mcap(compression="none", enable_crcs=False, chunk_size=2**21), 0.4), (as_ros1(), 0.4), (as_mcap(), 1)],
    ids=["plain", "ros1", "zstd"],
)
def test_batches_from_a_store_fetch_no_byte_twice_and_of_plain_pictures_only_stamps(write, share, tmp_path, http):
    def read(episodes):
        batches = episodes | ep.segment(1) | ep.take(4) | ep.batch(2)
        return list(batches | ep.collate(["a", "b", "joint_states/position"], output="numpy"))

    path = write(tmp_path / "0", make_cameras(24))
    write(tmp_path / "1", make_cameras(2))
    episodes = ep.open_dataset(http.publish(tmp_path))
    http.proxy.set()
    len(episodes | ep.segment(1))
    opening, batches, reading = http.proxy.set(), read(episodes), http.proxy.set()
    assert all(name.endswith(path.name) for _, name, _ in reading)
    assert sum(size for _, name, size in opening + reading if name.endswith(path.name)) <= share * path.stat().st_size
    np.testing.assert_equal([dict(one) for one in batches], [dict(one) for one in read(ep.open_dataset(tmp_path))])
    assert batches[1]["joint_states/position"][:, 0, 0].tolist() == [0.23, 0.33] and batches[0]["mask"].all()


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_large_pictures_stamp_is_read_from_its_start(name, tmp_path):
    messages = [one for one in make_cameras(6) if one.topic != "/b"]
    episode = opened(CONTAINERS[name](tmp_path / "run", messages))
    assert episode["joint_states/position"][:, 0].tolist() == [0.03, 0.13, 0.23, 0.33, 0.43, 0.53]


def test_only_the_wanted_chunks_are_fetched(tmp_path, http):
    noise = np.random.default_rng(0).integers(0, 256, (120, 256, 256, 3), np.uint8)
    fields = {"encoding": "rgb8", "height": 256, "width": 256, "step": 768}
    messages = [
        stamped("/eye", "sensor_msgs/msg/Image", 100 * k, data=one.tobytes(), **fields) for k, one in enumerate(noise)
    ]
    messages += [joints(at, ["elbow", "grip"][: 1 + (5000 < at < 6000)]) for at in range(0, 12_000, 50)]
    path = write_mcap(tmp_path / "a.mcap", sorted(messages, key=lambda one: one.logged), chunk_size=2**20)
    url = http.publish(tmp_path)
    http.proxy.set()
    episode = opened(url, storage_options=http.options)
    assert (episode["eye"][70] == noise[70]).all() and http.proxy.downloaded() < path.stat().st_size / 3
    with pytest.raises(ep.DataError, match=r"joints=\{\"/joint_states\": \['elbow', 'grip'\]\}"):
        episode["joint_states/position"][0]


@pytest.mark.parametrize(
    "stamp",
    [
        lambda at: min(at, 700),
        lambda at: at // 500 * 500,
        lambda at: at + 1000,
        lambda at: at - 300 * (at >= 700),
        lambda at: at - 90 * (at >= 200),
    ],
    ids=["stuck", "coarse", "after its logging", "set back late", "set back early"],
)
def test_a_wrong_stamp_does_not_move_a_value_in_time(stamp, tmp_path):
    messages = [joints(at, header={"stamp": START + stamp(at) * MS}) for at in range(0, 1000, 10)]
    episode = opened(write_mcap(tmp_path / "a.mcap", [*messages, *map(camera, FRAMES.tolist())]))
    np.testing.assert_allclose(episode["joint_states/position"][:, 0], FRAMES // 10 / 100)


def test_stamps_that_are_all_a_little_ahead_still_align(tmp_path):
    check_robot(opened(write_mcap(tmp_path / "a.mcap", robot(epoch=START + 500 * MS))))


def test_a_message_that_is_sent_again_goes_stale(tmp_path):
    messages = [joints(min(at, 500))._replace(logged=START + at * MS) for at in range(0, 4000, 10)]
    episode = opened(write_mcap(tmp_path / "a.mcap", [*messages, *map(camera, range(55, 4000, 100))]))
    assert episode.fresh("joint_states/position").tolist() == [True] * 5 + [False] * 35


@pytest.mark.parametrize("unit", [10**9, 10**6, 1])
def test_a_stamp_may_be_a_plain_number(unit, tmp_path):
    def record(at):
        fields = {"timestamp": (START + at * MS) / unit, "x": at}
        return "arm", START + (at + 90) * MS, ("json", "", b""), json.dumps(fields).encode()

    records = [*bags.as_records(map(camera, FRAMES.tolist())), *map(record, range(0, 1000, 5))]
    assert opened(write_raw(tmp_path / "a.mcap", records))["arm/x"][:].tolist() == FRAMES.tolist()


def test_a_frame_is_stale_while_it_has_another_parent(tmp_path):
    def cup(at):
        header = {"stamp": START + at * MS, "frame_id": "hand" if 300 < at < 600 else "table"}
        listed = [{"header": header, "child_frame_id": "cup"}]
        return Message("/tf", START + at * MS, "tf2_msgs/msg/TFMessage", {"transforms": listed})

    episode = opened(write_mcap(tmp_path / "a.mcap", [*map(cup, range(0, 1000, 5)), *map(camera, FRAMES.tolist())]))
    assert episode.fresh("tf/cup").tolist() == [True] * 3 + [False] * 3 + [True] * 4


def test_one_place_never_holds_different_joints(tmp_path):
    for number, names in enumerate([("shoulder", "elbow"), ("shoulder", "grip")]):
        write_mcap(tmp_path / f"{number}.mcap", [joints(50, names), joints(60, names), camera(55), camera(65)])
    with pytest.raises(ep.DataError, match=r'"grip", and the first recording.*joints='):
        (ep.open_dataset(tmp_path) | ep.batch(2) | ep.collate(["joint_states/position"])).peek()
    episodes = ep.open_dataset(tmp_path, joints={"/joint_states": ["shoulder"]})
    assert [episode["joint_states/position"][0].tolist() for episode in episodes] == [[0.05]] * 2
    with pytest.raises(ep.DataError, match='joints= names "arm"'):
        opened(tmp_path, joints={"/arm": ["shoulder"]})


def test_video_with_frames_out_of_order(tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, "h264", ("libx264", {"x264-params": "bframes=2:b-adapt=0:keyint=7:scenecut=0:qp=5"}))
    packets = zip([0, 3, 1, 2, 6, 4, 5, 7, 10, 8, 9, 13, 11, 12], encode_frames("h264", 14), strict=True)
    records = [
        as_protobuf("/eye", "CompressedVideo", 50 * shown, 200 + 50 * (k - shown), data=data, format="h264")
        for k, (shown, data) in enumerate(packets)
    ]
    episode, order = opened(write_raw(tmp_path / "a.mcap", records)), np.random.default_rng(0).permutation(14)
    assert [round(episode["eye"][step].mean() / 10) - 2 for step in order] == list(order)
    assert episode["timestamp"][:].tolist() == list(np.arange(14) / 20)


def test_the_command_converts_the_fresh_stretches(tmp_path, capsys):
    messages = [one for one in robot() if one.topic == "/camera" or one.logged - START > 100 * MS]
    messages = [one for one in messages if one.topic != "/command" or one.logged - START < 300 * MS]
    command = ["convert", str(write_mcap(tmp_path / "a.mcap", messages)), str(tmp_path / "out"), "--to", "npz"]
    assert main(command) == 2 and "--fresh and --on-change" in capsys.readouterr().err
    assert main([*command, "--fresh", "--on-change", "command", "--rename", "command/linear=action"]) == 0
    assert opened(tmp_path / "out")["action"][:, 0].tolist() == [0.15] + [0.25] * 8


@pytest.mark.parametrize("swapped", [False, True])
def test_protobuf_publishers_must_agree_on_their_fields_and_on_nothing_else(tmp_path, swapped):
    records = [as_protobuf("/a", "State", at, tip={"x": 1, "y": 2}) for at in range(4)]
    topic, logged, (encoding, kind, definition), payload = records[2]
    files = bags.descriptor_pb2.FileDescriptorSet.FromString(definition)
    files.file[0].options.java_package = "another"
    if swapped:
        x, y, _ = files.file[0].message_type[0].field
        x.name, y.name = "y", "x"
    records[2] = topic, logged, (encoding, kind, files.SerializeToString()), payload
    episode = opened(write_raw(tmp_path / "a.mcap", [*records, as_protobuf("/b", "State", 0)]), clock=1000)
    if swapped:
        with pytest.raises(ep.PipeError, match="publishers disagree"):
            episode["a/tip"]
    else:
        assert episode["a/tip"][:].tolist() == [[1, 2, 0]] * 4
