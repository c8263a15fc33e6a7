"""Shuffled samples of two 480x640 JPEG cameras and 16 steps of 500 Hz joints, from 20 MCAP files of a minute each."""

import os
import struct
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
from contest import INLINE, OURS
from mcap.reader import make_reader
from measure import on_two_threads, rows
from robot_frames import frames

import bags
import episodepipes as ep

RECORDINGS, SECONDS, FPS, SAMPLES, BATCH = 20, 60, 30, 1280, 32
COMPRESSION = os.environ.get("COMPRESSION", "none")  # which is rosbag2's default
CAMERAS = ["top", "wrist"]
PICTURE, JOINTS = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/JointState"


def write(folder: Path) -> None:
    """The recordings are hard links to one, which are indexed and cached apart but share the page cache."""

    def repeat(message: bags.Message, at: int) -> tuple:
        """The message's record, captured `at` some nanoseconds and logged a millisecond later."""
        key = id(message)
        payload = encoded[key] = encoded.get(key) or bags.encode(message)
        stamp = struct.pack("<iI", *divmod(bags.START + at, 10**9))
        return message.topic, bags.START + at + bags.MS, bags.kind_of(message.type), payload[:4] + stamp + payload[12:]

    jpegs = [
        simplejpeg.encode_jpeg(frame, 80, colorsubsampling="420")
        for frame, _ in zip(frames(480, 640), range(60), strict=False)
    ]
    encoded, numbers = {}, dict.fromkeys(["position", "velocity", "effort"], np.arange(7.0).tolist())
    joints = bags.stamped("/joint_states", JOINTS, 0, name=[f"joint_{k}" for k in range(7)], **numbers)
    records = [repeat(joints, k * 10**9 // 500) for k in range(500 * SECONDS)]
    shown = {
        name: [bags.stamped(f"/{name}", PICTURE, 0, format="jpeg", data=data) for data in jpegs] for name in CAMERAS
    }
    for messages in shown.values():
        records += [repeat(messages[k % len(jpegs)], k * 10**9 // FPS) for k in range(FPS * SECONDS)]
    (folder / "bags").mkdir()
    records.sort(key=lambda record: record[1])
    first = bags.write_raw(folder / "bags/0.mcap", records, COMPRESSION, chunk_size=768 * 1024)
    for number in range(1, RECORDINGS):
        os.link(first, folder / f"bags/{number}.mcap")
    np.save(folder / "jpegs.npy", np.array(jpegs, object))


def bare(folder: Path):
    jpegs, outs = np.load(folder / "jpegs.npy", allow_pickle=True), np.ones((2, 2 * BATCH, 480, 640, 3), np.uint8)

    def decode(thread: int) -> None:
        for count in range(SAMPLES):
            simplejpeg.decode_jpeg(jpegs[count % len(jpegs)], buffer=outs[thread, count % (2 * BATCH)])

    return lambda: on_two_threads(decode) or SAMPLES


def ours(folder: Path, **options):
    fields = [*CAMERAS, ep.Field("joint_states/position", range(16), pad="edge", mask="real")]
    steps = ep.open_dataset(folder / "bags") | ep.segment(None) | ep.shuffle() | ep.take(SAMPLES)
    return rows(steps | ep.batch(BATCH) | ep.collate(fields, **options), CAMERAS[0])


def seeking(folder: Path, joints: bool = True):
    """Two threads with open readers, which decode only the wanted messages."""
    paths, store, count = sorted((folder / "bags").iterdir()), bags.store_of(False), SAMPLES // 8
    readers = [[make_reader(path.open("rb")) for path in paths] for _ in range(2)]

    def seek(thread: int) -> None:
        rng = np.random.default_rng()
        for _ in range(count // 2):
            times = bags.START + bags.MS + (rng.integers(FPS * SECONDS - 16) + np.arange(16)) * 10**9 // FPS
            reader, first, last = readers[thread][rng.integers(RECORDINGS)], int(times[0]), int(times[-1])
            for _, _, message in reader.iter_messages([f"/{name}" for name in CAMERAS], first, first + 1):
                simplejpeg.decode_jpeg(store.deserialize_cdr(message.data, PICTURE).data)
            if joints:
                found = [
                    message for _, _, message in reader.iter_messages(["/joint_states"], first - 2 * bags.MS, last + 1)
                ]
                for place in np.searchsorted([message.log_time for message in found], times, "right"):
                    store.deserialize_cdr(found[place - 1].data, JOINTS)

    return lambda: on_two_threads(seek) or count


SIDES = {
    "bare decoding": bare,
    OURS: ours,
    INLINE: partial(ours, workers=0),
    "seeking with mcap": seeking,
    "seeking with mcap, pictures only": partial(seeking, joints=False),
}
