"""Episodes from videos."""

from collections.abc import Mapping
from typing import Any

from episodepipes.formats.video.format import Videos
from episodepipes.pipes.read import read


def read_video(
    key: str = "image",
    *,
    times: str | None = None,
    stream: int = 0,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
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
    format = Videos(key, times=times, stream=stream)
    return read(format, max_errors=max_errors, storage_options=storage_options)
