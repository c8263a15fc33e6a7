"""The names of a new dataset's files, and what the job that writes one gives back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from episodepipes.extending import Episode, Tally, replacing, write_errors

DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEOS = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
IN_CHUNK = 1000  # files
_FEWEST, _MOST, _FILES = 1000, 10_000, 64  # steps in a file, and how many files are aimed at between the two


@dataclass(frozen=True)
class FinishedFile:
    """A file of steps, or a video of the `camera`. It is not `anew` if an earlier run had left it."""

    path: Path
    anew: bool
    camera: str | None
    rows: Any
    """Its columns of the table of episodes, as an Arrow table with "episode_index"."""
    totals: dict[str, Tally]


def place_file(number: int, prefix: str = "") -> dict[str, int]:
    """The chunk and the file index of a file, by its number."""
    return {f"{prefix}chunk_index": number // IN_CHUNK, f"{prefix}file_index": number % IN_CHUNK}


def group_into_files(episodes: Sequence[Episode], numbers: Sequence[int]) -> Iterator[list[int]]:
    """Group these episodes into a run for each file. LeRobot counts seconds in float32, so files must not be long."""
    size = min(max(sum(len(episodes[number]) for number in numbers) // _FILES, _FEWEST), _MOST)
    run, steps = [], 0
    for number in numbers:
        run.append(number)
        if (steps := steps + len(episodes[number])) >= size or number == numbers[-1]:
            yield run
            run, steps = [], 0


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    with write_errors(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(str(path)) as stream:
            yield stream


def write_json(path: Path, content: Any) -> None:
    with new_file(path) as stream:
        stream.write(json.dumps(content, indent=4).encode())
