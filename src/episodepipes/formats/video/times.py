"""When each frame of a video is shown, in seconds."""

from collections.abc import Iterable
from itertools import dropwhile

import numpy as np

from episodepipes.extending import Array, DataError
from episodepipes.formats.video import versions
from episodepipes.formats.video.demuxer import Demuxer, Packet
from episodepipes.formats.video.frames import time_of
from episodepipes.formats.video.index import DISCARD, Video


def frame_times(video: Video) -> Array:
    """Reads the whole file, undecoded."""
    demuxer = Demuxer(video.file, video.stream)
    with demuxer.attached():
        demuxer.open()
        times = _find_shown(dropwhile(lambda packet: packet.pos != video.places[0], demuxer.packets()))
        if len(times) < video.length:
            raise DataError(f"the video decodes short: {len(times)} of its {video.length} frames are there")
        unit = demuxer.stream.time_base
    demuxer.close()
    seconds: Array = times[len(times) - video.length :].astype(np.float64) * unit.numerator / unit.denominator
    return seconds


def listed_times(video: Video) -> Array:
    """`frame_times`, from the header and the last group of frames where those are enough."""
    demuxer = Demuxer(video.file, video.stream)
    with demuxer.attached():
        demuxer.open()
        unit, times = float(demuxer.stream.time_base), _from_header(demuxer, video)
    demuxer.close()
    return frame_times(video) if times is None else times * unit


def _from_header(demuxer: Demuxer, video: Video) -> Array | None:
    """The header lists times of decoding. Those of showing run a constant behind them only if no frame was dropped.

    A gap shows among the listed times, unless it is among the last few frames or only the times of showing have it.
    Either way the last group is then shown later than the header suggests.
    """
    entries = versions.header_entries(demuxer.stream) or ()
    listed = np.array([entry.timestamp for entry in entries if entry.size and not entry.flags & DISCARD])
    if len(listed) != video.length or len(listed) < 2:
        return None
    times: Array = listed - listed[0] + video.first_time
    slack = np.diff(times).min() / 4
    if np.ptp(np.diff(times)) > slack:
        return None
    last = _find_shown(demuxer.packets_from(int(video.places[-1]), int(video.hints[-1])))
    agrees = 0 < len(last) <= len(times) and np.abs(times[-len(last) :] - last).max() <= slack
    return times if agrees else None


def _find_shown(packets: Iterable[Packet]) -> Array:
    return np.sort([time_of(packet) for packet in packets if not packet.is_discard])
