"""Episodes from videos."""

from dataclasses import KW_ONLY, dataclass

from episodepipes.core.column import Column
from episodepipes.core.errors import at_least
from episodepipes.formats.video.columns import FramesColumn, TimesColumn
from episodepipes.formats.video.index import open_video
from episodepipes.pipes.reader import Contents, Reader
from episodepipes.storage.file import File


@dataclass(eq=False)
class read_video(Reader):
    """Open each video as a lazy episode whose `key` holds its frames, as upright `[H, W, 3]` uint8 RGB.

    Any step, read in any order, is the frame that decoding from the start gives. A batch decodes each group of frames
    once, and only as far as it needs. A video that is cut or damaged is an error, never a shorter episode.

    - `times` names a further column, of when each frame is shown, in seconds.
    - `stream` picks among several video streams.
    - Up to `max_errors` files that cannot be opened are skipped, each with a warning and an entry in `pipe.skipped`.

    >>> import av, numpy as np, episodepipes as ep
    >>> with av.open(folder / "walk.mp4", "w") as video:
    ...     stream = video.add_stream("h264", rate=10, width=32, height=16)
    ...     for frame in [*map(av.VideoFrame.from_ndarray, np.zeros((5, 16, 32, 3), np.uint8)), None]:
    ...         video.mux(stream.encode(frame))
    >>> episode = (ep.list_files(folder, "*.mp4") | ep.read_video("image", times="time")).peek()
    >>> episode["image"][1:3].shape, episode["time"][1:3]
    ((2, 16, 32, 3), array([0.1, 0.2]))
    """

    key: str = "image"
    _: KW_ONLY
    times: str | None = None
    stream: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(0, stream=self.stream)
        if self.times == self.key:
            raise ValueError(f'The frames and their times cannot both be named "{self.key}".')

    def _contents(self, file: File) -> Contents:
        video = open_video(file, self.stream)
        columns: dict[str, Column] = {self.key: FramesColumn(video)}
        if self.times is not None:
            columns[self.times] = TimesColumn(video)
        return video.length, columns, {}
