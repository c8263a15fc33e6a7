"""Episodes to an LMDB."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from episodepipes.base.errors import StorageError
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor, Map, Stream
from episodepipes.chain.context import Context
from episodepipes.chain.link import Helper
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.chain.traits import Traits
from episodepipes.core.aligning import ConflictCheck
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.freshness import settle_stale
from episodepipes.formats.lmdb.codecs import CodecSpec
from episodepipes.formats.lmdb.keys import Keys
from episodepipes.formats.lmdb.writer import EncodedEpisode, encode_episode, write_database
from episodepipes.reading.reader import keep_reader
from episodepipes.storage.file import Location, resolve


@dataclass(eq=False)
class write_lmdb(Stream[Episode, Outcome]):
    """Write all episodes into one new LMDB in the local `folder`, which `read_lmdb` opens with the same arguments.

    Episodes are numbered from 0. Steps count from 0 in each episode if the columns' templates have `{episode}`, and
    otherwise over the whole database, which then needs `episode_key` or `done_key`. The codec "tensor" pickles an array
    as a torch tensor, and "jpeg" has quality 75; a function is applied to the value on its way in.

    The database appears only when it is whole, and one that is there already is an error unless `overwrite` is set.
    `workers` encode side by side.

    >>> import episodepipes as ep
    >>> keys = {"reward": "{episode}/{step}"}
    >>> print((ep.source([ep.Episode.from_arrays({"reward": [1, 2]})]) | ep.write_lmdb(folder, keys)).run())
    1 written, 0 skipped, 0 busy, 0 failed
    >>> (ep.source([folder]) | ep.read_lmdb(keys)).peek()["reward"][:]
    array([1, 2])
    """

    folder: Location
    keys: Mapping[str, str]
    _: KW_ONLY
    codec: CodecSpec = "pickle"
    codecs: Mapping[str, CodecSpec] = field(default_factory=dict)
    episode_key: str | None = None
    done_key: str | None = None
    last_step_key: str | None = None
    overwrite: bool = False
    workers: int | None = None
    executor: Executor = "threads"

    def __post_init__(self) -> None:
        store, self._folder = resolve(self.folder)
        if store is not None:
            raise StorageError(f"{self.folder}: an LMDB is written to a disk; upload it afterwards.")
        self._keys = Keys(self.keys, self.codec, self.codecs, self.episode_key, self.done_key, self.last_step_key)
        if len({template.text for template in self._keys.templates.values()}) < len(self.keys):
            raise ValueError("Two keys have one template, so one would replace the other.")

    def __ror__(self, pipe: Pipe[Episode]) -> Pipe[Outcome]:
        encoded: Pipe[Any] = pipe | _Encode(self._keys, self.workers, self.executor)
        return super().__ror__(encoded)

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.sharded or upstream.endless:
            raise TypeError("write_lmdb writes one database of all episodes, so its pipe must be whole, and end.")
        return replace(super()._traits_(upstream), catalogue=False)

    def run(self, items: Iterator[Any], context: Context) -> Iterator[Outcome]:
        path = os.path.join(self._folder, "data.mdb")
        with SlowProgress("Writing", None, "episode") as progress:
            write_database(path, progress.over(_refuse_conflicts(items)), self._keys, self.overwrite)
        yield Outcome("written", path)


def _refuse_conflicts(episodes: Iterator[EncodedEpisode]) -> Iterator[EncodedEpisode]:
    """The database will not say what its keys hold, so all episodes must agree on that."""
    conflicts = ConflictCheck()
    for episode in episodes:
        conflicts.check(episode.schema, episode.values, episode.location)
        yield episode


@dataclass(eq=False)
class _Encode(Helper, Map[Episode, EncodedEpisode]):
    keys: Keys
    workers: int | None
    executor: Executor

    _name_ = "write_lmdb"

    def apply(self, item: Episode, context: Context) -> EncodedEpisode:
        with keep_reader().episode():
            return encode_episode(settle_stale(expect_episode(item, self), self._name_, self.keys.templates), self.keys)
