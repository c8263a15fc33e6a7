"""What a dataset holds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, Lines
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode, rate_of
from episodepipes.core.schema import Meaning
from episodepipes.statistics.saved import Stats


class Key(NamedTuple):
    shape: tuple[int, ...]
    """Of one step."""
    dtype: np.dtype[np.generic]
    names: list[str] | None
    """Of its dimensions."""


@dataclass(frozen=True)
class Description:
    """What `describe` gives. `fps` is None unless all episodes have the same, and `stats` if none are stored."""

    episodes: int
    steps: int
    keys: dict[str, Key]
    cameras: list[str]
    fps: float | None
    tasks: list[str]
    stats: Stats | None
    schema: dict[str, Meaning]

    def __str__(self) -> str:
        rate = "" if self.fps is None else f", {self.fps:g} a second"
        keys = (f"{name}: {key.dtype} {list(key.shape)} {key.names or ''}".strip() for name, key in self.keys.items())
        return Lines.of(f"{self.episodes:,} episodes, {self.steps:,} steps{rate}, {len(self.tasks):,} tasks", *keys)


def describe(episodes: Pipe[Episode]) -> Description:
    """A dataset's keys, cameras, rate, tasks and stored statistics, from its metadata and its first episode.

    Tasks and statistics are those of the files, whatever was filtered or changed since.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_lerobot
    >>> write_lerobot(folder, [4, 6])
    >>> found = ep.describe(ep.open_dataset(folder))
    >>> found.steps, found.fps, found.cameras, found.keys["action"].shape, found.tasks[0]
    (10, 20.0, ['observation.images.top'], (2,), 'follow ball 0')
    """
    if episodes._link_.traits.endless:
        raise TypeError("describe needs a pipe that ends.")
    first, lengths, rates, tasks, files = None, [], set(), dict[str, None](), set()
    seen: set[int] = set()
    for episode in Pipe[Episode](episodes._link_):  # which leaves the epoch of theirs as it is
        if not isinstance(episode, Episode):
            raise TypeError(f"describe takes a pipe of episodes, not of {type(episode).__name__}.")
        first = first or episode  # the first that has steps
        lengths.append(len(episode))
        rates.add(rate_of(episode) if "fps" in episode.meta else None)
        files.add(episode.schema.statistics)
        if id(episode.schema.tasks) not in seen:
            seen.add(id(episode.schema.tasks))
            tasks |= dict.fromkeys(episode.schema.tasks)
    if not first:
        raise DataError("No step reached describe: the stages before it left none.")
    schema = {key: first.meaning(key) for key in first}
    keys = {key: Key(*first[key]._layout_(), names_of(first, key)) for key in first}
    cameras = [key for key, meaning in schema.items() if meaning.is_image]
    stats = None
    if len(files) == 1 and (statistics := first.schema.statistics) is not None:
        stored = Stats._of_(statistics()) if callable(statistics) else Stats.load(statistics)
        names = {key: meaning.stored_as or key for key, meaning in schema.items()}
        stats = stored._renamed_({key: name for key, name in names.items() if name in list(stored)})
    return Description(
        len(lengths), sum(lengths), keys, cameras, rates.pop() if len(rates) == 1 else None, list(tasks), stats, schema
    )


def names_of(episode: Episode, key: str) -> list[str] | None:
    names = episode.schema[key].names
    return list(names) if names and episode[key].step_shape == (len(names),) else None
