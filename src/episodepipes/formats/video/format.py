"""A video as an episode."""

from dataclasses import KW_ONLY, dataclass

from episodepipes.extending import Column, Episode, File, at_least
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.common.pictures import declare_pictures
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
