"""What is known of a video once it is opened: its length, its picture, and where decoding can start."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import dropwhile
from typing import Literal

import numpy as np

from episodepipes.extending import DataError, File, Ints, Layout, SavedTable
from episodepipes.formats.video import versions
from episodepipes.formats.video.demuxer import Demuxer
from episodepipes.formats.video.frames import start, time_of
from episodepipes.formats.video.structure import check_whole
from episodepipes.libraries import av

KEY, DISCARD = 1, 2  # FFmpeg's flags for an entry of an index
_NUMBERS = ("length", "height", "width", "quarter_turns", "first_time", "orphans")
_OF_GROUPS = ("firsts", "places", "hints")

PacketEntry = tuple[int, int, int, int]
"""A packet's time of decoding, place in the file, flags and size."""


@dataclass(frozen=True, eq=False)
class Video:
    """It holds three numbers for each group of frames, and none for a frame.

    A group is a key frame and the packets up to the next. Some of them may be shown before the key frame, and need
    the group before, so a group's first steps are not always reached from its own key frame.
    """

    file: File
    stream: int
    length: int
    height: int
    width: int
    quarter_turns: int
    """Anticlockwise, to stand upright."""
    first_time: int
    firsts: Ints
    """Each group's first step."""
    places: Ints
    """Each key frame's byte in the file."""
    hints: Ints
    """For each group, a time to seek to."""
    orphans: int
    """Frames at the start that were built on others which the file lacks. They are not steps."""
    pixels: Literal["rgb24", "gray12le"] = "rgb24"
    """What its frames are converted to."""
    demux: Callable[[], Demuxer] | None = None
    """Gives its packets, if the file is no video but has them in messages."""
    rounded: bool = False
    """Whether colours are rounded. FFmpeg's usual conversion, which is far quicker, gives up to 3 levels less."""

    @property
    def layout(self) -> Layout:
        sides = (self.width, self.height) if self.quarter_turns % 2 else (self.height, self.width)
        if self.pixels == "rgb24":
            return Layout((*sides, 3), np.dtype(np.uint8))
        return Layout((*sides, 1), np.dtype(np.uint16))


def open_video(file: File, number: int, *, shared: bool = False) -> Video:
    """A video that is remote, or `shared` by many episodes, is opened once, and then known from the index on disk."""
    if not (shared or file.remote):
        return _open_stream(file, number)

    def describe() -> SavedTable:
        video = _open_stream(file, number)
        numbers = np.array([getattr(video, name) for name in _NUMBERS], np.int64)
        return {"numbers": numbers, **{name: getattr(video, name) for name in _OF_GROUPS}}

    index = file.index(f"video {number}, PyAV {av.__version__}", describe)
    numbers = dict(zip(_NUMBERS, index["numbers"].tolist(), strict=True))
    return Video(file, number, **numbers, **{name: index[name] for name in _OF_GROUPS})


def _open_stream(file: File, number: int) -> Video:
    """From an MP4's header and first frame. Where no packets are listed, the file is read through once, undecoded."""
    demuxer = Demuxer(file, number)
    with demuxer.attached():
        listed = check_whole(demuxer.source)
        demuxer.open()
        header = versions.header_entries(demuxer.stream)
        entries = [(entry.timestamp, entry.pos, entry.flags, entry.size) for entry in header or () if entry.size]
        if (end := max((place + size for _, place, _, size in entries), default=0)) > file.size:
            raise DataError(f"the file is cut short: it has {file.size:,} of at least {end:,} bytes")
        if not listed or header is None:
            entries = _read_through(demuxer, entries)
        video = _build_index(demuxer, number, np.array(entries, np.int64).reshape(-1, 4))
    demuxer.close()
    return video


def _read_through(demuxer: Demuxer, promised: list[PacketEntry]) -> list[PacketEntry]:
    # A damaged key frame does not look like one, and if it is the first, its group would pass for a cut-off start.
    keys = {place for _, place, flags, _ in promised if flags & KEY} or {demuxer.first_key()}
    entries = []
    for packet in demuxer.packets():
        flags = KEY * (packet.is_keyframe or packet.pos in keys) + DISCARD * packet.is_discard
        entries.append((time_of(packet) if packet.dts is None else packet.dts, packet.pos, flags, packet.size))
    if len(entries) < len(promised):
        raise DataError(f"the video is damaged: {len(entries)} of the {len(promised)} frames that it lists are there")
    if not promised and entries and demuxer.stream.container.format.name == "avi":
        # Its header counts ticks, of which a frame may take several. A lost frame moves all later ones forward.
        times = [time for time, *_ in entries]
        if times[-1] + max(np.diff(times), default=demuxer.stream.frames) < demuxer.stream.frames:
            raise DataError("the video is damaged: it ends before its header says it does")
    demuxer.open()
    return entries


def _build_index(demuxer: Demuxer, number: int, entries: Ints) -> Video:
    if not (entries[:, 2] & KEY).any():
        raise DataError("the video has no key frame" if len(entries) else "the video has no frames")
    opening = np.argmax(entries[:, 2] & KEY)
    orphans = int(np.count_nonzero(entries[:opening, 2] & DISCARD == 0))
    times, places, flags, _ = entries[opening:].T
    packets = dropwhile(lambda packet: packet.pos != places[0], demuxer.packets())
    key, first, dropped, _ = start(demuxer.stream.codec_context, packets, opening=True)
    assert first.pts is not None
    if max(dropped, default=key.pts - 1) >= key.pts or first.is_corrupt:
        raise DataError("the video is damaged: its first frames do not decode")

    orphans += sum(time >= 0 for time in dropped)  # those before 0 were never meant to be shown
    shown = flags & DISCARD == 0
    keys = np.flatnonzero(flags & KEY)
    firsts = np.maximum((shown.cumsum() - shown)[keys] - len(dropped), 0)
    hints = times[np.append(keys[1:], len(times)) - 1]
    # An edit list can name a packet twice, and then its place does not tell which is meant.
    usable = shown[keys] & (firsts > 0) & (places[keys] > np.maximum.accumulate(places)[keys - 1])
    usable[0] = True
    length, turns = int(shown.sum()) - len(dropped), round(first.rotation / 90) % 4
    groups = firsts[usable], places[keys[usable]], hints[usable]
    return Video(demuxer.source.file, number, length, first.height, first.width, turns, first.pts, *groups, orphans)
