"""Videos whose frames show their own number, as a row of black and white bars."""

import struct
from fractions import Fraction

import av
import numpy as np

_QUIET = {"libx265": {"x265-params": "log-level=none"}}


def painted(count, height=48, width=64, first=0):
    numbers = first + np.arange(count)
    bars = (numbers[:, None] >> np.arange(width) * 8 // width) & 1
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = 32 + 190 * bars[:, None, :, None]
    texture = np.random.default_rng(0).integers(0, 255, (height - height // 2, width + count, 3))
    for step in range(count):  # which moves, so that frames depend on each other
        frames[step, height // 2 :] = texture[:, step : step + width]
    return frames


def numbers(frames):
    """The number that each frame shows, modulo 256."""
    frames = np.asarray(frames)
    centres = (2 * np.arange(8) + 1) * frames.shape[-2] // 16
    return ((frames[..., 2, centres, 1] > 127) << np.arange(8)).sum(-1).tolist()


def write_video(
    path,
    count=40,
    codec="libx264",
    *,
    options=None,
    times=None,
    pixels="yuv420p",
    rate=20,
    rotation=0,
    muxer=None,
    **paint,
):
    """`times` are in milliseconds."""
    frames = painted(count, **paint)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer) as container:
        options = {"g": "12", **_QUIET.get(codec, {}), **(options or {})}
        stream = container.add_stream(
            codec,
            25 if "mpeg1" in codec else rate,
            options,
            height=frames.shape[1],
            width=frames.shape[2],
            pix_fmt=pixels,
        )
        stream.codec_context.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for step, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts = step if times is None else int(times[step])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if rotation:
        _turn(path, rotation)
    return path


def _turn(path, degrees):
    """Sets the matrix in an MP4's track header, which older PyAV cannot."""
    data = bytearray(path.read_bytes())
    cos, sin = (round(function(np.radians(degrees))) << 16 for function in (np.cos, np.sin))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cos, -sin, 0, sin, cos)
    path.write_bytes(data)


def remux(path, target, change):
    """A copy of the packets that `change` gives, undecoded."""
    with av.open(str(path)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux() if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return target


def decoded(path):
    """By PyAV alone, from the start."""
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def packet_places(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]
