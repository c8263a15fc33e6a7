"""A camera's files: copies of the videos that are kept whole, and new ones for all else."""

import hashlib
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from episodepipes.extending import Column, Computed, Episode, StepReader, Tally, base_of, identity_on_disk, write_errors
from episodepipes.formats.lerobot.depth import DepthCodes
from episodepipes.formats.lerobot.features import Feature
from episodepipes.formats.lerobot.further import FINAL
from episodepipes.formats.lerobot.writing.features import NewFeature, source_entry
from episodepipes.formats.lerobot.writing.files import FinishedFile, Version, new_file, place_file
from episodepipes.formats.lerobot.writing.pictures import Camera, sampled_steps
from episodepipes.formats.lerobot.writing.statistics import as_cells, merge_into, tally_pictures
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.formats.video.demuxer import Demuxer
from episodepipes.formats.video.index import Video
from episodepipes.formats.video.times import listed_times
from episodepipes.libraries import av, pa

ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264": ("libx264", {"g": "2", "crf": "30"}),
}
"""With LeRobot's settings."""
_PIXELS = "yuv420p"
_TOLERANCE = 5e-5  # seconds: half of what LeRobot allows a frame to be off


class _StreamFormat(NamedTuple):
    """What the files of a camera must have in common, since LeRobot joins them without decoding."""

    codec: str
    pixels: str | None


@dataclass(frozen=True)
class _VideoSettings:
    """What all files of the feature `name` share."""

    name: str
    feature: NewFeature
    camera: Camera
    fps: float
    codec: str
    options: Mapping[str, str]
    depth: DepthCodes | None
    version: Version


@dataclass(frozen=True)
class NewVideo:
    """The file `number` of a camera, which has the frames of these `episodes` in turn, final ones included."""

    settings: _VideoSettings
    number: int
    episodes: Mapping[int, Episode]
    original: Video | None
    """The video that it is a copy of."""

    @property
    def path(self) -> str:
        return self.settings.version.find_path(self.number, self.settings.name)

    def write(self, root: Path, reader: StepReader) -> FinishedFile:
        """A note beside the file says what it was made of, so that a later run can tell whether it will do."""
        path, digest, tallies = root / self.path, self._digest(), None
        note = path.with_suffix(".made")
        with write_errors(str(path)):
            is_done = note.exists() and note.read_text() == digest and path.exists()
            if not is_done:
                note.unlink(missing_ok=True)
                with new_file(path) as stream:
                    if self.original is None:
                        tallies = self._encode(stream, reader)
                    else:
                        with self.original.file.open() as source:
                            shutil.copyfileobj(source, stream)
                note.write_text(digest)
        tallies = tallies or [self._sample(number, reader) for number in self.episodes]
        rows = self._list_episodes(tallies)
        totals: dict[str, Tally] = {}
        for tally in tallies:
            merge_into(totals, {self.settings.name: tally})
        return FinishedFile(path, not is_done, self.settings.name, rows, totals)

    def describe(self, root: Path) -> dict[str, Any]:
        """The camera's "info" in `info.json`, from the written file."""
        with av.open(str(root / self.path)) as container:
            context = container.streams.video[0].codec_context
            info = {"codec": context.codec.canonical_name, "pix_fmt": context.pix_fmt, "fps": self.settings.fps}
        info |= zip(("height", "width", "channels"), self.settings.camera.layout.shape, strict=True)
        if (depth := self.settings.depth) is None:
            info["is_depth_map"] = False
        else:
            info |= depth._asdict()
        info = {f"video.{name}": value for name, value in info.items()} | {"has_audio": False}
        return info if depth is None else info | {"is_depth_map": True, "depth_unit": "mm"}

    def _column(self, number: int) -> Column:
        return self.episodes[number][self.settings.camera.key]

    def _digest(self) -> str:
        settings, ranges = self.settings, self.settings.camera.ranges
        content = [(identity_on_disk(self._column(number)), ranges and ranges[number]) for number in self.episodes]
        made_of = content, settings.fps, settings.codec, settings.options, self.original is None
        return hashlib.blake2b(ascii((made_of, settings.camera.channels_first)).encode()).hexdigest()

    def _encode(self, file: IO[bytes], reader: StepReader) -> list[Tally]:
        """Encode all frames, and give each episode's tally, so that no frame is read twice."""
        os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for each file
        camera, (encoder, usual), tallies = self.settings.camera, ENCODERS[self.settings.codec], []
        with av.open(file, "w", "mp4") as container:
            rate = Fraction(self.settings.fps).limit_denominator(1001)
            stream: Any = container.add_stream(encoder, rate, {**usual, **self.settings.options})
            stream.height, stream.width, _ = camera.layout.shape
            stream.pix_fmt = _PIXELS
            for number, episode in self.episodes.items():
                with reader.episode():
                    column, sample = self.settings.feature.checked_column(episode), []
                    for first, steps in reader.parts(column, len(column)):
                        frames = camera.convert(number, steps)
                        sample.append(camera.pick_sample(frames, first, sampled_steps(len(episode))))
                        for frame in frames:
                            container.mux(stream.encode(av.VideoFrame.from_numpy_buffer(frame, "rgb24")))
                tallies.append(tally_pictures(np.concatenate(sample)))
            container.mux(stream.encode())
        return tallies

    def _sample(self, number: int, reader: StepReader) -> Tally:
        camera, steps = self.settings.camera, np.array(sampled_steps(len(self.episodes[number])))
        with reader.episode():
            return tally_pictures(camera.thin_out(camera.convert(number, self._column(number)[steps])))

    def _list_episodes(self, tallies: Sequence[Tally]) -> Any:
        name, fps, rows = self.settings.name, self.settings.fps, []
        firsts = accumulate((len(self._column(number)) for number in self.episodes), initial=0)
        for (number, episode), first, tally in zip(self.episodes.items(), firsts, tallies, strict=False):
            row: dict[str, Any] = {"episode_index": number, **place_file(self.number, f"videos/{name}/")}
            row[f"videos/{name}/from_timestamp"] = first / fps
            row[f"videos/{name}/to_timestamp"] = (first + len(episode)) / fps
            if self.settings.feature.has_finals:
                row[FINAL + name] = len(self._column(number)) > len(episode)
            rows.append(row | as_cells({name: tally}, len(episode)))
        return pa.Table.from_pylist(rows)


def plan_videos(
    episodes: Sequence[Episode],
    name: str,
    feature: NewFeature,
    fps: float,
    codec: str | None,
    options: Mapping[str, Any],
    version: Version,
) -> list[NewVideo]:
    """A feature's files, or none if it goes into the data files. Depth is a video only if all of it is copied.

    With no `codec` and no `options`, new files get the codec of most of the files that can be copied.
    """
    if (camera := feature.camera) is None or not (camera.is_depth or camera.can_be_encoded):
        return []
    copies = _find_whole_videos(episodes, camera, fps)
    if not version.shared:  # which also knows no videos of depth
        copies = {video: own for video, own in copies.items() if len(own) == 1 and not camera.is_depth}
    formats = {video: _read_format(video) for video in copies}
    if codec is None:
        usable = Counter(one.codec for one in formats.values() if one.pixels == _PIXELS and not options)
        codec = max(ENCODERS, key=usable.__getitem__)
    depths = {_find_depth_codes(episode, camera.key) for episode in episodes} if camera.is_depth else {None}
    is_all_copied = len(set(formats.values())) == len(depths) == 1 and sum(map(len, copies.values())) == len(episodes)
    if camera.is_depth and (not is_all_copied or None in depths):
        return []
    if not is_all_copied:
        copies = {video: own for video, own in copies.items() if formats[video] == _StreamFormat(codec, _PIXELS)}
    files: list[tuple[list[int], Video | None]] = [(numbers, video) for video, numbers in copies.items()]
    others = sorted(set(range(len(episodes))).difference(*copies.values()))
    files += [(numbers, None) for numbers in version.group_into_files(episodes, others)]
    as_text = {option: str(value) for option, value in options.items()}
    settings = _VideoSettings(name, feature, camera, fps, codec, as_text, depths.pop(), version)
    return [
        NewVideo(settings, place, {number: episodes[number] for number in numbers}, original)
        for place, (numbers, original) in enumerate(sorted(files))
    ]


def _find_depth_codes(episode: Episode, key: str) -> DepthCodes | None:
    entry = source_entry(episode.schema[key])
    return None if entry is None else Feature.parse(entry).depth


def _find_whole_videos(episodes: Sequence[Episode], camera: Camera, fps: float) -> dict[Video, list[int]]:
    """The videos that can be copied, each with the numbers of its episodes."""
    spans: defaultdict[Video, dict[int, range]] = defaultdict(dict)
    for number, episode in enumerate(episodes):
        base, first = base_of(column := episode[camera.key])
        if camera.is_depth and isinstance(base, Computed) and isinstance(base.inputs[0], FramesColumn):
            base = base.inputs[0]  # the codes that the reader turns into millimetres
        if isinstance(base, FramesColumn) and (base.dtype != np.uint8) == camera.is_depth:
            spans[base.video][number] = range(first, first + len(column))
    return {video: list(own) for video, own in spans.items() if _is_kept_whole(video, list(own.values()), fps)}


def _is_kept_whole(video: Video, spans: list[range], fps: float) -> bool:
    """Whether the spans are all of the video's frames, and LeRobot would find each of them as it is here.

    They must be in order too: LeRobot's tools cut a file from its start, and deal the frames out by episode number.
    """
    whole = [0, *(span.stop for span in spans)] == [*(span.start for span in spans), video.length]
    plain = video.file.name.lower().endswith(".mp4") and not video.stream and not video.quarter_turns
    return whole and plain and bool(np.abs(listed_times(video) - np.arange(video.length) / fps).max() < _TOLERANCE)


def _read_format(video: Video) -> _StreamFormat:
    demuxer = Demuxer(video.file, video.stream)
    with demuxer.attached():
        demuxer.open()
        context = demuxer.stream.codec_context
        found = _StreamFormat(context.codec.canonical_name, context.pix_fmt)
    demuxer.close()
    return found
