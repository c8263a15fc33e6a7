"""The frame of each row, in a video that other episodes may share and that is opened on first use."""

from dataclasses import replace
from functools import partial

import numpy as np

from episodepipes.extending import (
    Array,
    Column,
    Computed,
    DataError,
    File,
    Ints,
    Layout,
    Rows,
    Slice,
    match_times,
)
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.lerobot.columns import DataFile
from episodepipes.formats.lerobot.depth import DepthCodes, in_millimetres
from episodepipes.formats.lerobot.episodes import Listed
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.formats.video.index import open_video
from episodepipes.formats.video.times import listed_times
from episodepipes.libraries import av

_PLACE = Layout((), np.dtype(np.int64))
_MOST_LAG = 2  # frames: recorders stamp a row as its step ends, and B-frames delay a video's start by up to two


class VideoFile:
    """A camera's video, of colours or with `depth` of its codes."""

    def __init__(self, file: File, fps: float, depth: DepthCodes | None, starts: Array) -> None:
        """`starts` are the times at which its episodes start, in order, if they share it."""
        self.file, self._fps, self._depth, self._opened = file, fps, depth, Lazy(self._open)
        self._near, self._starts = 0.5 / fps, starts

    def _open(self) -> tuple[Column, Array]:
        """The frames, and when each is shown. What a shared video has for each frame is mapped from the index."""
        video = open_video(self.file, 0, shared=(shared := len(self._starts) > 1))
        frames: Column = FramesColumn(video if self._depth is None else replace(video, pixels="gray12le"))
        frames = frames if self._depth is None else in_millimetres(frames, self._depth)
        if not shared:
            return frames, listed_times(video)
        return frames, self.file.index(f"times, PyAV {av.__version__}", lambda: {"shown": listed_times(video)})["shown"]

    def column(self, episode: Listed, data: DataFile | None, name: str, has_final: bool) -> Column:
        """Each row's frame, by the timestamps in `data`. Without that, row i has the episode's frame i.

        With `has_final`, the frame after the last row's is the final row.
        """
        length = episode.length + 1 if has_final else episode.length
        frames, shown = self._opened()
        start = episode.clips[name].time or 0.0
        later = self._starts[self._starts.searchsorted(start, "right") :]
        first, stop = shown.searchsorted(np.array([start, later[0] if len(later) else np.inf]) - self._near).tolist()
        own = shown[first:stop] - start
        if data is None:
            if len(own) < length:
                raise DataError(
                    f"{self.file}: has {len(own)} frames of episode {episode.index}, which has {episode.length} "
                    f'steps; leave it out of episodes=, or "{name}" out of keys=.'
                )
            return Slice(frames, first, length)
        times = self._times(episode, data)
        if has_final:
            times = np.append(times, times[-1] + 1 / self._fps)
        places = self._nearest(own, times)
        if len(places) and places[0] >= 0 and (np.diff(places) == 1).all():  # as is usual, and needs no array
            return Slice(frames, first + int(places[0]), length)
        label = f'{self.file}: "{name}" of episode {episode.index}'
        places = np.where(places < 0, -1, first + places)
        check = partial(_check_places, places, times, label)
        return Rows(frames, Computed([range(len(places))], check, token=places.tobytes(), layout=_PLACE))

    def _times(self, episode: Listed, data: DataFile) -> Array:
        if not data.has("timestamp"):
            return np.arange(episode.length) / self._fps
        times: Array = data.column(episode.index, episode.length, "timestamp")[:]
        if times.dtype.kind not in "iuf" or times.size != len(times):
            raise DataError(f'{data.file}: "timestamp" is not one number a row; pass timestamps=False.')
        return times.reshape(-1).astype(np.float64)

    def _nearest(self, shown: Array, times: Array) -> Ints:
        """For each time, the place of the frame that is shown within half a step of it, or -1."""
        if 0 < len(shown) == len(times):  # with a frame for each row, a small constant lag is the clocks' alone
            lags = times - shown
            if np.ptp(lags) < self._near and abs(lags[0]) < _MOST_LAG / self._fps + self._near:
                return np.arange(len(times))
        places, found = match_times(shown, times, "nearest", np.nextafter(self._near, 0))
        return np.where(found, places, -1)


def _check_places(places: Ints, times: Array, label: str, rows: Ints) -> Ints:
    """The places of these rows' frames. A row at -1 has none, which is an error only for whoever wants that row."""
    if len(lacking := rows[places[rows] < 0]):
        raise DataError(
            f"{label}: row {lacking[0]} is at {times[lacking[0]]:.4f} s, and no frame of the episode "
            "is near that time. Leave the episode out of episodes=, or mask such rows with collate(max_errors=). "
            "If row i belongs to frame i whatever its time, pass timestamps=False."
        )
    return places[rows]
