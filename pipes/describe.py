"""What a dataset holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, Lines
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.core.episode import Episode, rate_of
from episodepipes.core.schema import Meaning, Schema
from episodepipes.formats.lerobot.columns import is_absent
from episodepipes.statistics.saved import Stats, parse_foreign_stats


class KeyDescription(NamedTuple):
    shape: tuple[int, ...]
    """Of one step."""
    dtype: np.dtype[np.generic]
    names: list[str] | None
    """Of its dimensions."""


@dataclass(frozen=True)
class Description:
    """What `describe` gives. `fps` is None unless all episodes have the same, and `stats` if none are stored.

    `schema` has each key's `Meaning`, and `cameras` lists the pictures and the maps of depth.
    """

    episodes: int
    steps: int
    keys: dict[str, KeyDescription]
    cameras: list[str]
    fps: float | None
    tasks: list[str]
    stats: Stats | None
    schema: dict[str, Meaning]

    def __str__(self) -> str:
        rate = "" if self.fps is None else f", {self.fps:g} a second"
        keys = (f"{name}: {key.dtype} {list(key.shape)} {self.schema[name]}".strip() for name, key in self.keys.items())
        return Lines.of(f"{self.episodes:,} episodes, {self.steps:,} steps{rate}, {len(self.tasks):,} tasks", *keys)


def describe(episodes: Pipe[Episode]) -> Description:
    """A dataset's keys and their meanings, rate, tasks and stored statistics, from its metadata and its first episode.

    Tasks and statistics are those of the files, whatever was filtered or changed since. A camera with no files is
    left out.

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
    holders: dict[str, Episode] = {}  # for each key, the first episode that has its file
    absent: list[str] = []
    for episode in walk(Pipe[Episode](episodes._link_)):  # which leaves the epoch of theirs as it is
        if not isinstance(episode, Episode):
            raise TypeError(f"describe takes a pipe of episodes, not of {type(episode).__name__}.")
        if first is None and len(episode):
            first, holders = episode, dict.fromkeys(episode, episode)
            absent = [key for key in episode if is_absent(episode[key])]
        for key in [key for key in absent if key in episode and not is_absent(episode[key])]:
            holders[key] = episode
            absent.remove(key)
        lengths.append(len(episode))
        rates.add(rate_of(episode) if "fps" in episode.meta else None)
        files.add(episode.schema.statistics)
        if id(episode.schema.tasks) not in seen:
            seen.add(id(episode.schema.tasks))
            tasks |= dict.fromkeys(episode.schema.tasks)
    if not first:
        raise DataError("No step reached describe: the stages before it left none.")
    keys, schema = {}, {}
    for key, found in holders.items():
        if not is_absent(column := found[key]):
            schema[key] = meaning = found.meaning(key)
            keys[key] = KeyDescription(column.step_shape, column.dtype, list(meaning.names) if meaning.names else None)
    cameras = [key for key, meaning in schema.items() if meaning.is_image]
    stats = _load_stored_stats(first.schema, keys) if len(files) == 1 else None
    fps = rates.pop() if len(rates) == 1 else None
    return Description(len(lengths), sum(lengths), keys, cameras, fps, list(tasks), stats, schema)


def _load_stored_stats(schema: Schema, keys: Iterable[str]) -> Stats | None:
    if schema.statistics is None:
        return None
    stored = parse_foreign_stats(schema.statistics()) if callable(schema.statistics) else Stats.load(schema.statistics)
    names = {key: schema[key].stored_as or key for key in keys}
    found = {key: stored[name] for key, name in names.items() if name in list(stored)}
    return Stats({key: summary._replace(names=schema[key].names) for key, summary in found.items()})
