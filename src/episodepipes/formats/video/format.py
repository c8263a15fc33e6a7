"""A video as an episode, alone or joined with the arrays or the table that have its name."""

import posixpath
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.extending import Column, Episode, File, at_least
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat, Partner, stem_of
from episodepipes.formats.common.pictures import declare_pictures
from episodepipes.formats.npz.format import Npz
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.video.columns import FramesColumn, TimesColumn
from episodepipes.formats.video.index import open_video
from episodepipes.libraries import av


@dataclass(eq=False)
class Videos(KnownFormat):
    key: str = "image"
    _: KW_ONLY
    times: str | None = None
    stream: int = 0

    layout, title, sign, reader = "video", "videos", "*.mp4, *.mkv, ...", "read_video"
    suffixes = (".mp4", ".mkv", ".mov", ".webm", ".avi")
    indexed = True

    def __post_init__(self) -> None:
        at_least(0, stream=self.stream)
        if self.times == self.key:
            raise ValueError(f'The frames and their times cannot both be named "{self.key}".')

    def recipe(self) -> str | None:
        recipe = super().recipe()
        return recipe and f"{recipe} PyAV {av.__version__}"

    def open(self, file: File) -> Episode:
        video = open_video(file, self.stream)
        columns: dict[str, Column] = {self.key: FramesColumn(video)}
        if self.times is not None:
            columns[self.times] = TimesColumn(video)
        return Episode("", video.length, columns, location=file.url, schema=declare_pictures([self.key]))

    def accounts_for(self, own: Sequence[File], layout: str, others: Sequence[File]) -> bool:
        if layout == "npz":
            return set(map(stem_of, others)) <= set(map(stem_of, own))
        return super().accounts_for(own, layout, others)

    def arrange(self, found: Found) -> Arrangement:
        """Where the videos have partners, the user's options are for those and for the join."""
        stems = set(map(stem_of, found.files))
        beside = [file for file in found.listing if stem_of(file) in stems]
        alignment, rest = found.take_options("align", "shorten", "on", "tolerance")
        format: KnownFormat
        if found.guessing and (partners := Npz().recognise(beside)):
            format = Npz().allow_final_rows(replace(rest, files=partners))
        elif partners := Tables().recognise(beside):
            format = Tables()
        else:
            return super().arrange(found)
        partner = Partner(posixpath.splitext(partners[0].name)[1], rest.configure(format), alignment)
        return Arrangement(f"videos with {format.title}", found.files, replace(self), partner=partner)
