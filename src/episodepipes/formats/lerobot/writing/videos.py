"""A camera's files: copies of the videos that are kept whole, and new ones for all else."""

import hashlib
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Episode, StepReader, key_on_disk, replacing, write_errors
from episodepipes.formats.lerobot.writing.features import Feature
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.formats.video.demuxer import Demuxer
from episodepipes.formats.video.index import Video
from episodepipes.formats.video.times import listed_times
from episodepipes.libraries import av

ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264": ("libx264", {"g": "2", "crf": "30"}),
}
"""With LeRobot's settings."""
_PIXELS = "yuv420p"
_TOLERANCE = 5e-5  # seconds: half of what LeRobot allows a frame to be off
_FEWEST, _MOST, _FILES = 1000, 10_000, 64  # steps in a file, and how many files are aimed at between the two


def in_files(episodes: Sequence[Episode], numbers: Sequence[int]) -> Iterator[list[int]]:
    """These episodes in runs, one for each file. LeRobot counts seconds in float32, so files must not be long."""
    size = min(max(sum(len(episodes[number]) for number in numbers) // _FILES, _FEWEST), _MOST)
    run, steps = [], 0
    for number in numbers:
        run.append(number)
        if (steps := steps + len(episodes[number])) >= size or number == numbers[-1]:
            yield run
            run, steps = [], 0


class Written(NamedTuple):
    """A file of the dataset, and whether this run made it."""

    path: Path
    anew: bool


class _Encoding(NamedTuple):
    """What the files of a camera must have in common, since LeRobot joins them without decoding."""

    codec: str
    pixels: str | None


@dataclass(frozen=True)
class VideoFile:
    feature: Feature
    episodes: Mapping[int, Episode]
    firsts: Mapping[int, int]
    """Each episode's first frame in it."""
    codec: str
    original: Video | None = None

    def write(self, path: Path, fps: float, options: Mapping[str, str]) -> Written:
        """A note beside it says what it was made of, so that a later run can tell whether it will do."""
        encoder, usual = ENCODERS[self.codec]
        options = {**usual, **options}
        content = [(key_on_disk(episode[self.feature.key]._key_), len(episode)) for episode in self.episodes.values()]
        digest, note = (
            hashlib.blake2b(ascii((content, fps, encoder, options, self.original is None)).encode()).hexdigest(),
            path.with_suffix(".made"),
        )
        with write_errors(str(path)):
            if note.exists() and note.read_text() == digest and path.exists():
                return Written(path, anew=False)
            path.parent.mkdir(parents=True, exist_ok=True)
            note.unlink(missing_ok=True)
            with replacing(str(path)) as stream:
                if self.original is None:
                    self._encode(stream, fps, encoder, options)
                else:
                    with self.original.file.open() as source:
                        shutil.copyfileobj(source, stream)
            note.write_text(digest)
        return Written(path, anew=True)

    def _encode(self, file: Any, fps: float, encoder: str, options: Mapping[str, str]) -> None:
        os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for each file
        (height, width), rate = self.feature.size, Fraction(fps).limit_denominator(1001)
        with av.open(file, "w", "mp4") as container:
            stream: Any = container.add_stream(encoder, rate, dict(options))
            stream.height, stream.width, stream.pix_fmt = height, width, _PIXELS
            for episode in self.episodes.values():
                with StepReader().episode():
                    for _, frames in StepReader.parts(episode[self.feature.key], len(episode)):
                        for frame in np.ascontiguousarray(self.feature.upright(frames), np.uint8):
                            container.mux(stream.encode(av.VideoFrame.from_numpy_buffer(frame, "rgb24")))
            container.mux(stream.encode())


def files_of(episodes: Sequence[Episode], feature: Feature, fps: float, codec: str | None) -> list[VideoFile]:
    """One camera's files. With no `codec`, new ones get that of most of the files that can be copied."""
    firsts: defaultdict[Video, dict[int, int]] = defaultdict(dict)
    for number, episode in enumerate(episodes):
        base, first = episode[feature.key]._base_()
        if isinstance(base, FramesColumn):
            firsts[base.video][number] = first
    whole = {
        video: _encoding_of(video)
        for video, own in firsts.items()
        if _kept_whole(video, [(first, first + len(episodes[number])) for number, first in own.items()], fps)
    }
    if codec is None:
        usable = Counter(one.codec for one in whole.values() if one.codec in ENCODERS and one.pixels == _PIXELS)
        codec = max(ENCODERS, key=usable.__getitem__)
    if len(set(whole.values())) > 1 or sum(len(firsts[video]) for video in whole) < len(episodes):
        whole = {video: encoding for video, encoding in whole.items() if encoding == _Encoding(codec, _PIXELS)}
    files = [
        VideoFile(feature, {number: episodes[number] for number in firsts[video]}, firsts[video], codec, video)
        for video in whole
    ]
    copied = {number for file in files for number in file.episodes}
    for run in in_files(episodes, [number for number in range(len(episodes)) if number not in copied]):
        starts = np.cumsum([0, *(len(episodes[number]) for number in run)]).tolist()
        own = {number: episodes[number] for number in run}
        files.append(VideoFile(feature, own, dict(zip(run, starts, strict=False)), codec))
    return sorted(files, key=lambda file: min(file.episodes))


def _kept_whole(video: Video, spans: list[tuple[int, int]], fps: float) -> bool:
    """Whether the spans are all of the video's frames, and LeRobot would find each of them as it is here.

    They must be in order too: LeRobot's tools cut a file from its start, and deal the frames out by episode number.
    """
    whole = [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), video.length]
    plain = video.file.name.lower().endswith(".mp4") and not video.stream and not video.quarter_turns
    return whole and plain and bool(np.abs(listed_times(video) - np.arange(video.length) / fps).max() < _TOLERANCE)


def _encoding_of(video: Video) -> _Encoding:
    demuxer = Demuxer(video.file, video.stream)
    with demuxer.attached():
        demuxer.open()
        context = demuxer.stream.codec_context
        encoding = _Encoding(context.codec.canonical_name, context.pix_fmt)
    demuxer.close()
    return encoding


def info_of(path: Path, feature: Feature, fps: float) -> dict[str, Any]:
    with av.open(str(path)) as container:
        context = container.streams.video[0].codec_context
        about = {"codec": context.codec.canonical_name, "pix_fmt": context.pix_fmt, "fps": fps, "channels": 3}
    about |= {"height": feature.size[0], "width": feature.size[1], "is_depth_map": False}
    return {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
