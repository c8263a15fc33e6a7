"""A video's frames and their times, as columns."""

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    EncodedColumn,
    Ints,
    Session,
)
from episodepipes.formats.video.index import Video
from episodepipes.formats.video.pool import pool_of
from episodepipes.formats.video.times import frame_times

_READ_ON = 32 * 1024  # bytes by which FFmpeg reads past a packet
_CHEAP = 15  # frames in a block


def decode_frames(video: Video, rows: Ints, out: Array, session: Session) -> None:
    pool = pool_of(session)
    decoder = pool.take(video, int(rows[0]))
    decoder.read(rows, out)
    pool.put(decoder)


class GroupsColumn(EncodedColumn):
    """Frames in groups, wherever their packets lie."""

    unit, spans_groups = "prefix", True

    def __init__(self, video: Video, identity: object) -> None:
        is_plain = (np.diff(video.firsts, append=video.length) > 0).all()  # as is usual, and then needs no copy
        starts = video.firsts if is_plain else np.unique(np.append(video.firsts, video.length))[:-1]
        super().__init__(video.length, *video.layout, identity=identity, blocks=starts)
        self._video, self.cheap_below = video, _CHEAP * video.layout.nbytes

    @property
    def video(self) -> Video:
        return self._video

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        decode_frames(self._video, rows, out, session)


class FramesColumn(GroupsColumn):
    """The frames of a video file."""

    def __init__(self, video: Video) -> None:
        super().__init__(video, (video.file, video.stream, video.pixels))

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        video = self._video
        first, last = video.firsts.searchsorted(rows[[0, -1]], "right").tolist()
        end = video.places[last] + _READ_ON if last < len(video.places) else video.file.size
        return [(video.file, video.places[first - 1], end)]


class TimesColumn(EncodedColumn):
    def __init__(self, video: Video) -> None:
        super().__init__(video.length, (), np.float64, identity=(video.file, video.stream))
        self._video = video

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._video.file, 0, self._video.file.size)]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> Array:
        return frame_times(self._video)
