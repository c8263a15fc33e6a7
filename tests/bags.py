"""Recordings as `rosbags` and `mcap` write them. A value is its own time of capture, in seconds from the start."""

import io
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import av
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from mcap.writer import CompressionType, Writer
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START, MS = 1_700_000_000 * 10**9, 10**6
OWN_TYPES = {
    "lab/msg/Finger": "string label\nfloat32[] pads\ngeometry_msgs/Point tip",
    "lab/msg/Hand": "uint8 OPEN=1\nbool closed\nint16[3] counts\nFinger[] fingers\nfloat64[] none\nuint8 last",
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
}


class Message(NamedTuple):
    topic: str
    logged: int
    type: str
    fields: dict


@cache
def store_of(ros1):
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    for name, text in OWN_TYPES.items():
        store.register(get_types_from_msg(text, name))
    return store


def build(store, form, value):
    """The object of a `rosbags` type. What the dict `value` leaves out is zero, and a time is in nanoseconds."""
    node, detail = form
    if node.name == "BASE":
        return value if value is not None else "" if detail[0] == "string" else 0
    if node.name == "NAME":
        value = dict(zip(("sec", "nanosec"), divmod(value, 10**9), strict=True)) if isinstance(value, int) else value
        fields = {name: build(store, inner, (value or {}).get(name)) for name, inner in store.fielddefs[detail][1]}
        return store.types[detail](**fields)
    inner, length = detail
    value = [None] * length if value is None else value
    if inner[0].name == "BASE" and inner[1][0] != "string":
        return (
            np.frombuffer(value, np.uint8)
            if isinstance(value, bytes)
            else np.array([v or 0 for v in value], inner[1][0])
        )
    return [build(store, inner, item) for item in value]


def encode(message, ros1=False, **options):
    store = store_of(ros1)
    named = store.fielddefs["std_msgs/msg/Header"][1][-2][1][0]
    built = build(store, (named, message.type), message.fields)
    return bytes((store.serialize_ros1 if ros1 else store.serialize_cdr)(built, message.type, **options))


def write_raw(path, records, compression="zstd", counts=None, **options):
    """An MCAP of (topic, logged, (encoding, type, definition), payload). `counts` are sequence numbers, by `logged`."""
    with open(path, "wb") as file:
        writer = Writer(file, compression=CompressionType[compression.upper()], **{"chunk_size": 4096} | options)
        writer.start()
        channels = {}
        for topic, logged, kind, payload in records:
            if (topic, kind) not in channels:
                schema = writer.register_schema(kind[1], kind[0], kind[2])
                channels[topic, kind] = writer.register_channel(topic, kind[0], schema)
            writer.add_message(channels[topic, kind], logged, payload, logged, (counts or {}).get(logged, 0))
        writer.finish()
    return path


@cache
def kind_of(type, ros1=False):
    text, _ = store_of(ros1).generate_msgdef(type, ros_version=1 if ros1 else 2)
    return "ros1" if ros1 else "cdr", type.replace("/msg/", "/") if ros1 else type, text.encode()


def as_records(messages, ros1=False, **options):
    return [(one.topic, one.logged, kind_of(one.type, ros1), encode(one, ros1, **options)) for one in messages]


def write_mcap(path, messages, *, ros1=False, **options):
    return write_raw(path, as_records(messages, ros1), **options)


def _write_with(writer, messages, ros1):
    with writer:
        connections = {}
        for one in messages:
            if one.topic not in connections:
                connections[one.topic] = writer.add_connection(one.topic, one.type, typestore=store_of(ros1))
            writer.write(connections[one.topic], one.logged, encode(one, ros1))


def write_ros1(path, messages, compression=None):
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = 4096
    if compression:
        writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    _write_with(writer, messages, True)
    return path


def write_ros2(path, messages, storage="SQLITE3", compression=None):
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    _write_with(writer, messages, False)
    return path


def compress(picture, format="PNG"):
    Image.fromarray(picture).save(file := io.BytesIO(), format)
    return file.getvalue()


def stamped(topic, type, at, delay=1, epoch=START, **fields):
    """A message that was captured `at` some milliseconds, and logged after a `delay`."""
    stamp = 0 if epoch is None else epoch + at * MS
    return Message(topic, START + (at + delay) * MS, type, {"header": {"stamp": stamp, "frame_id": "f"}} | fields)


def camera(at, topic="/camera", side=16, **options):
    data = compress(np.full((side, side, 3), (at // 10 % 256, 9, 0), np.uint8))
    return stamped(
        topic, "sensor_msgs/msg/CompressedImage", at, 40, format="rgb8; png compressed bgr8", data=data, **options
    )


def joints(at, names=("shoulder", "elbow"), **options):
    position = [at / 1000 + {"shoulder": 0, "elbow": 100, "grip": 200}[name] for name in names]
    return stamped("/joint_states", "sensor_msgs/msg/JointState", at, name=names, position=position, **options)


def robot(duration=1000, **options):
    """A camera at 10 Hz that comes 40 ms late, joints at 100 Hz in changing order, and commands with no header."""
    messages = [camera(at, **options) for at in range(55, duration, 100)]
    messages += [joints(at, ("shoulder", "elbow")[:: -1 if at % 30 else 1], **options) for at in range(0, duration, 10)]
    messages += [
        Message("/command", START + at * MS, "geometry_msgs/msg/Twist", {"linear": {"x": at / 1000}})
        for at in range(0, duration, 50)
    ]
    return sorted(messages, key=lambda message: message.logged)


def make_protobuf():
    """The definition of two types, and their classes."""
    file = descriptor_pb2.FileDescriptorProto(name="lab.proto", package="lab", syntax="proto3")
    file.dependency.append("google/protobuf/timestamp.proto")
    stamp = "timestamp", 11, ".google.protobuf.Timestamp", 1
    types = {
        "Vector": [(axis, 1, None, 1) for axis in "xyz"],
        "State": [stamp, ("tip", 11, ".lab.Vector", 1), ("q", 2, None, 3), ("mode", 5, None, 1)],
        "CompressedVideo": [stamp, ("data", 12, None, 1), ("format", 9, None, 1)],
    }
    for name, fields in types.items():
        declared = file.message_type.add(name=name)
        for number, (field, kind, inner, label) in enumerate(fields, 1):
            declared.field.add(name=field, number=number, type=kind, type_name=inner, label=label)
    files = descriptor_pb2.FileDescriptorSet(file=[file])
    timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(files.file[1]), pool.Add(file)
    return files.SerializeToString(), {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"lab.{name}")) for name in types
    }


def as_protobuf(topic, type, at, delay=1, **fields):
    definition, classes = PROTOBUF
    seconds, nanos = divmod(START + at * MS, 10**9)
    payload = classes[type](timestamp={"seconds": seconds, "nanos": nanos}, **fields).SerializeToString()
    return topic, START + (at + delay) * MS, ("protobuf", f"lab.{type}", definition), payload


PROTOBUF = make_protobuf()
ENCODERS = {
    "h264": ("libx264", {"x264-params": "bframes=0:keyint=6:scenecut=0", "qp": "5"}),
    "h265": (
        "libx265",
        {"x265-params": "bframes=0:keyint=6:scenecut=0:repeat-headers=1:qp=5:log-level=none:pools=none"},
    ),
    "av1": ("libsvtav1", {"svtav1-params": "keyint=6:pred-struct=1:lp=1", "crf": "5", "preset": "12"}),
    "vp9": ("libvpx-vp9", {"g": "6", "lossless": "1", "lag-in-frames": "0"}),
}


def encode_frames(format, count):
    encoder = av.CodecContext.create(ENCODERS[format][0], "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options = 64, 64, "yuv420p", ENCODERS[format][1]
    encoder.time_base = Fraction(1, 20)
    frames = [av.VideoFrame.from_ndarray(np.full((64, 64, 3), 20 + 10 * k, np.uint8)) for k in range(count)]
    for step, frame in enumerate(frames):
        frame.pts = step
    return [bytes(packet) for frame in [*frames, None] for packet in encoder.encode(frame)]


def write_sample(folder):
    """Pictures and video, in an MCAP file and a ROS 2 folder."""
    packets = enumerate(encode_frames("h264", 8))
    video = [
        stamped("/eye", "sensor_msgs/msg/CompressedImage", 50 * k, format="h264", data=data) for k, data in packets
    ]
    write_mcap(folder / "a.mcap", robot(400) + video)
    write_ros2(folder / "b", robot(400))
