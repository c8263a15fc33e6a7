"""Episodes to an LMDB."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from episodepipes.base.errors import DataError, PipeError, StorageError
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor, Map, Stream
from episodepipes.chain.context import Context
from episodepipes.chain.link import Helper
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.chain.traits import Traits
from episodepipes.core.episode import Episode, expect_episode, missing_key
from episodepipes.formats.lmdb.codecs import CodecSpec
from episodepipes.formats.lmdb.format import Keys
from episodepipes.reading.reader import StepReader
from episodepipes.storage.file import Location, resolve
from episodepipes.storage.lmdb_writer import new_database


class _Encoded(NamedTuple):
    length: int
    location: str
    values: dict[str, list[bytes]]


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
        path, keys, steps = os.path.join(self._folder, "data.mdb"), self._keys, 0
        with new_database(path, self.overwrite) as put, SlowProgress("Writing", None, "episode") as progress:
            for number, episode in enumerate(progress.over(items)):
                if number and not (keys.nested or keys.markers):
                    raise ValueError("Tell episodes apart: give episode_key, done_key, or {episode} in every column.")
                put(self._pairs(episode, number, 0 if keys.nested else steps))
                steps = episode.length + (0 if keys.nested else steps)
            if not steps:
                raise DataError("No episode reached write_lmdb: the stages before it left none.")
            if self.last_step_key:
                put([(self.last_step_key.encode(), keys.codecs[self.last_step_key].encode(steps - 1))])
        yield Outcome("written", path)

    def _pairs(self, episode: _Encoded, number: int, first: int) -> list[tuple[bytes, bytes]]:
        keys, values = self._keys, dict(episode.values)
        if self.episode_key:
            values[self.episode_key] = [keys.codecs[self.episode_key].encode(number)] * episode.length
        if self.done_key:
            going, done = map(keys.codecs[self.done_key].encode, (False, True))
            values[self.done_key] = [going] * (episode.length - 1) + [done]
        templates = keys.templates | keys.markers
        return [
            (templates[name].key(number, first + t), data) for name in values for t, data in enumerate(values[name])
        ]


@dataclass(eq=False)
class _Encode(Helper, Map[Episode, _Encoded]):
    keys: Keys
    workers: int | None
    executor: Executor

    _name_ = "write_lmdb"

    def apply(self, item: Episode, context: Context) -> _Encoded:
        if not len(episode := expect_episode(item, self)):
            raise DataError(f"{episode.location}: has no steps, so nothing would show it; filter() it out.")
        with StepReader().episode():
            return _Encoded(
                len(episode), episode.location, {name: self._values(episode, name) for name in self.keys.templates}
            )

    def _values(self, episode: Episode, name: str) -> list[bytes]:
        if name not in episode and name not in episode.meta_columns:
            raise missing_key(episode, name)
        if (name in episode) != (name in self.keys.per_step):
            raise DataError(f'{episode.location}: the template of "{name}" must have {{step}} just if it is per step.')
        column = episode[name] if name in episode else episode.meta_columns[name]
        if name in episode and len(column) > len(episode) and not self.keys.nested:
            raise DataError(f'{episode.location}: "{name}" has a final row, which needs {{episode}} in the templates.')
        try:
            return [self.keys.codecs[name].encode(value) for value in column]
        except PipeError:
            raise
        except Exception as error:
            raise DataError(f'{episode.location}: the codec of "{name}" raised {error!r}.') from error
