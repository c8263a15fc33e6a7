"""The names of a new dataset's files, and what the job that writes one gives back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from episodepipes.extending import Episode, Tally, replacing, write_errors

EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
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


@dataclass(frozen=True)
class Version:
    """How a version lays out its files. Unless episodes share them, a file has the number of its one episode."""

    name: str
    data: str
    videos: str
    shared: bool

    def find_path(self, number: int, camera: str | None = None) -> str:
        """Where a camera's video of that number lies, or else the data file."""
        places = place_file(number) if self.shared else {"episode_chunk": number // IN_CHUNK, "episode_index": number}
        return (self.data if camera is None else self.videos).format(video_key=camera, **places)

    def group_into_files(self, episodes: Sequence[Episode], numbers: Sequence[int]) -> Iterator[list[int]]:
        """Group these episodes into a run for each file. LeRobot counts seconds in float32, so none may be long."""
        size = min(max(sum(len(episodes[number]) for number in numbers) // _FILES, _FEWEST), _MOST)
        run, steps = [], 0
        for number in numbers:
            run.append(number)
            if (steps := steps + len(episodes[number])) >= size or number == numbers[-1] or not self.shared:
                yield run
                run, steps = [], 0


VERSIONS = {
    "3.0": Version(
        "v3.0",
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        shared=True,
    ),
    "2.1": Version(
        "v2.1",
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        shared=False,
    ),
}


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    with write_errors(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(str(path)) as stream:
            yield stream


def write_json(path: Path, content: Any) -> None:
    with new_file(path) as stream:
        stream.write(json.dumps(content, indent=4).encode())
