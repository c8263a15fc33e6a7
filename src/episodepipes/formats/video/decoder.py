"""Any steps of one video, as upright RGB."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from episodepipes.core.arrays import Array
from episodepipes.core.errors import DataError
from episodepipes.core.per_process import PerProcess
from episodepipes.formats.stored import bytes_of
from episodepipes.formats.video.demuxer import Demuxer
from episodepipes.formats.video.frames import start
from episodepipes.formats.video.index import Video

_RGB: Any = av.VideoFormat("rgb24")

# PyAV drops and retakes the GIL about ten times a frame. Below this many pixels that costs two threads more than the
# second one gains, so they take turns.
_SMALL = 96 * 96
_turn = PerProcess(threading.Lock)


class Decoder:
    """A place in a video, from which reading forwards needs no seek. One thread uses it at a time."""

    def __init__(self, video: Video) -> None:
        self.video = video
        self.step = video.length
        """The step that comes next."""
        self._demuxer = Demuxer(video.file, video.stream)
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._reformatter = VideoReformatter()

    def leads_to(self, step: int) -> bool:
        """Whether going on from here is as quick as starting at the step's key frame."""
        return self.step == step or (self.step < step and self.video.firsts[self._group(step)] <= self.step)

    @property
    def past_key(self) -> int:
        return self.step - int(self.video.firsts[self._group(self.step)])

    def _group(self, step: int) -> int:
        return int(self.video.firsts.searchsorted(step, "right")) - 1

    def read(self, steps: list[int], out: Array) -> None:
        """Fill `out` with these ascending steps."""
        video, step = self.video, steps[0]
        small = video.height * video.width < _SMALL
        target = bytes_of(out) if small and not video.quarter_turns else None
        try:
            with _turn.get() if small else nullcontext(), self._demuxer.attached():
                for row, step in enumerate(steps):
                    rgb = self._reformatter.reformat(self._frame(step), format=_RGB, threads=1)
                    if target is not None and (plane := rgb.planes[0]).line_size == 3 * video.width:
                        target[row * plane.buffer_size : (row + 1) * plane.buffer_size] = plane
                    else:
                        out[row] = np.rot90(rgb.to_ndarray(), video.quarter_turns)
        except BaseException as error:
            self.close()
            error.add_note(f"while decoding frame {step}")
            raise

    def _frame(self, step: int) -> av.VideoFrame:
        if not self.leads_to(step):
            self._seek(step)
        for frame in self._frames:
            self.step += 1
            if self.step > step:
                if (frame.height, frame.width) != (self.video.height, self.video.width):
                    was = f"{self.video.width}x{self.video.height}"
                    raise DataError(f"frame {step} is {frame.width}x{frame.height}, but the video starts as {was}")
                return frame
        raise DataError(f"the video decodes short: it ends after {self.step} of its {self.video.length} frames")

    def _seek(self, step: int) -> None:
        """Go to the step or before it. A group that starts too late, or not cleanly, gives way to earlier ones."""
        group, back = self._group(step), 1
        while not self._started(group) or self.step > step:
            group, back = max(group - back, 0), 2 * back

    def _started(self, group: int) -> bool:
        video, demuxer = self.video, self._demuxer
        if demuxer.stream is None:
            demuxer.open()
        try:
            packets = demuxer.packets_from(int(video.places[group]), int(video.hints[group]))
            key, first, dropped, self._frames = start(demuxer.stream.codec_context, packets, opening=group == 0)
        except (av.FFmpegError, DataError):
            if group == 0:
                raise
            return False
        if group == 0:
            if first.pts != video.first_time:
                raise DataError("the video is damaged: its first frames do not decode")
            self.step = 0
            return True
        self.step = int(video.firsts[group]) + len(dropped)
        return not first.is_corrupt and (first.key_frame or first.pts != key.pts)  # a file may call any frame a key

    def close(self) -> None:
        self.step, self._frames = self.video.length, iter(())
        self._demuxer.close()
