"""Any steps of one video, upright."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    DataError,
    Ints,
    PerProcess,
    Session,
)
from episodepipes.formats.common.stored import bytes_of, runs
from episodepipes.formats.video import versions
from episodepipes.formats.video.demuxer import Demuxer
from episodepipes.formats.video.frames import start
from episodepipes.formats.video.index import Video
from episodepipes.formats.video.thinning import Thinner
from episodepipes.libraries import av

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
        self._demuxer = video.demux() if video.demux else Demuxer(video.file, video.stream)
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._thinner = Thinner()
        reformatter: Any = av.video.reformatter.VideoReformatter()
        options = versions.reformat_options(video.rounded)
        self._reformat = partial(reformatter.reformat, format=av.VideoFormat(video.pixels), **options)

    def leads_to(self, step: int) -> bool:
        """Whether going on from here is as quick as starting at the step's key frame."""
        if self._thinner.stopped:
            return False
        return self.step == step or (self.step < step and self.video.firsts[self._group(step)] <= self.step)

    @property
    def past_key(self) -> int:
        """How many steps a seek would have to decode again, to go on from here."""
        return 0 if self.step == self.video.length else self.step - self.video.firsts.item(self._group(self.step))

    def _group(self, step: int) -> int:
        return bisect_right(self.video.firsts, step) - 1  # searchsorted would give up the GIL

    def read(self, steps: Ints, out: Array) -> None:
        """Fill `out` with these ascending steps."""
        small = self.video.height * self.video.width < _SMALL
        try:
            with Session.current() as session, _turn.get() if small else nullcontext(), self._demuxer.attached(session):
                for first, rows in runs(steps, out):
                    self._read_run(first, rows, small)
        except BaseException as error:
            error.add_note(f"while decoding frames {steps[0]} to {steps[-1]}")
            self.close()
            raise

    def _read_run(self, first: int, out: Array, small: bool) -> None:
        self._thinner.stop = -1
        if not self.leads_to(first):
            after = self._group(first + len(out))
            if first != self.step and self.video.firsts[after] == first + len(out):  # whoever jumps seldom goes on
                self._thinner.stop = int(self.video.places[after])
            self._seek(first)
        video, reformat = self.video, self._reformat
        size, target, done = out[0].nbytes, bytes_of(out), 0
        line_size = size // video.height
        for frame in islice(self._frames_from(first), len(out)):
            if frame.height != video.height or frame.width != video.width:
                was = f"{video.width}x{video.height}"
                raise DataError(f"frame {first + done} is {frame.width}x{frame.height}, but the video starts as {was}")
            picture = reformat(frame)
            if small and not video.quarter_turns and (plane := picture.planes[0]).line_size == line_size:
                target[done * size : (done + 1) * size] = plane  # half the cost of going through NumPy
            else:
                pixels = np.atleast_3d(picture.to_ndarray())
                out[done] = np.rot90(pixels, video.quarter_turns) if video.quarter_turns else pixels
            done += 1
        if done < len(out):
            raise DataError(f"the video decodes short: it lists {video.length} frames, and has no frame {first + done}")
        self.step = first + done

    def _frames_from(self, step: int) -> Iterator[av.VideoFrame]:
        if self.step == step:
            return self._frames
        self._thinner.wanted = step
        for frame in self._frames:
            self.step += self._thinner.newly_dropped()
            if self.step == step:
                return chain([frame], self._frames)
            self.step += 1
        return self._frames

    def _seek(self, step: int) -> None:
        """Go to the step or before it. A group that starts too late, or not cleanly, gives way to earlier ones."""
        group, back = self._group(step), 1
        while not self._start_at(group) or self.step > step:
            group, back = max(group - back, 0), 2 * back

    def _start_at(self, group: int) -> bool:
        video, demuxer = self.video, self._demuxer
        try:
            packets = demuxer.packets_from(int(video.places[group]), int(video.hints[group]) if group else None)
            codec = demuxer.stream.codec_context
            packets = self._thinner.thin(packets, codec, int(video.firsts[group]))
            _, first, dropped, self._frames = start(codec, packets, opening=group == 0)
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
        # A file may call any frame a key, and a picture that is refreshed in strips does not recover exactly.
        return first.key_frame and first.pict_type == av.video.frame.PictureType.I and not first.is_corrupt

    def close(self) -> None:
        self.step, self._frames = self.video.length, iter(())
        self._demuxer.close()
