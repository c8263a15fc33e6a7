"""Episodes from LeRobot datasets."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from episodepipes.formats.lerobot.format import LeRobot
from episodepipes.pipes.read import read


def read_lerobot(
    *,
    episodes: Iterable[int] | None = None,
    keys: Collection[str] | None = None,
    timestamps: bool = True,
    final_rows: bool = True,
    verify: bool = False,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each LeRobot dataset (v2.0, v2.1 or v3.0), by its folder or its meta/info.json, as lazy episodes.

    Only the metadata is read now. The keys are its features, with pictures as `[H, W, 3]` uint8 RGB and depth as
    `[H, W, 1]` millimetres, and "task", the text of each step. An episode's number is its `episode_index`, and its
    meta holds "fps", "robot_type" and "tasks", and any further columns of the table of episodes.

    - `episodes` lists the indexes to open; by default all. One that has no data file is an error.
    - `keys` leaves all others out. A camera with no files is an error now if it is named, and otherwise when read.
    - A row gets the frame at its "timestamp", and is an error if there is none. With `timestamps=False`, row i gets
      the episode's frame i.
    - A key has the final row that `write_lerobot` kept for it, unless `final_rows` is off.
    - `verify=True` checks "index" against the table of episodes, by which LeRobot's own reader cuts its chunks.

    A misplaced file or row is found if only one can be meant. An episode that is missing from `episodes.jsonl` is an
    error unless `episodes` leaves it out, and a wrong "length" is one when the episode is read.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_lerobot
    >>> write_lerobot(folder, [4, 6])
    >>> episode = (ep.source([folder]) | ep.read_lerobot(episodes=[1])).peek()
    >>> episode.number, episode["observation.images.top"][:2].shape, episode["task"][0]
    (1, (2, 64, 64, 3), 'follow ball 1')
    """
    format = LeRobot(episodes=episodes, keys=keys, timestamps=timestamps, final_rows=final_rows, verify=verify)
    return read(format, max_errors=max_errors, storage_options=storage_options)
