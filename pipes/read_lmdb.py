"""Episodes from LMDB databases."""

import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from episodepipes.core.episode import Episode, common_length
from episodepipes.core.errors import DataError, StorageError
from episodepipes.formats.codecs import CodecSpec
from episodepipes.formats.key_templates import Template
from episodepipes.formats.lmdb_columns import LmdbColumn, Series, fetch
from episodepipes.formats.lmdb_index import Span, by_flag, by_label, check_nothing_outside, scan, scan_alike, single
from episodepipes.formats.lmdb_keys import Keys
from episodepipes.pipes.many_episodes import FolderReader
from episodepipes.storage.file import File, Location, as_file, file_at, resolve


@dataclass(eq=False)
class read_lmdb(FolderReader):
    """Open each LMDB (its folder, or its data file) as lazy episodes, where every step of a column has its own key.

    - `keys` maps each name to a key template. One with `{step}` is a column; any other is meta. `{episode}` and format
      specifications may appear too, as in "{episode}/obs/{step:05d}".
    - Episodes are told apart by `episode_key`, which stores each step's episode; by `done_key`, true on last steps; or
      by `{episode}` in the columns' templates. With none of these, a database is one episode.
    - Columns must have the same steps. Without those two keys, `length_from` lets the others have one step more.
    - `last_step_key` stores the last step's number, and is checked against the keys, which shows a lost tail.
    - `codec` decodes values, and `codecs` overrides it by name, or by template for the three keys above. A codec is
      "pickle" (restricted to arrays, tensors and plain data), "jpeg", "npy", "json", "text", "bytes", a function,
      or a sequence of these to apply in turn.
    - One in a store is downloaded whole into the disk cache. `storage_options` serves items that are URLs.


    >>> import lmdb, episodepipes as ep
    >>> with lmdb.open(str(folder)) as database, database.begin(write=True) as writer:
    ...     _ = writer.cursor().putmulti([(b"a/0", b"1.5"), (b"a/1", b"2.5"), (b"b/0", b"9.0")])
    >>> episodes = ep.source([folder]) | ep.read_lmdb({"reward": "{episode}/{step}"}, codec="json")
    >>> {episode.id: episode["reward"][:].tolist() for episode in episodes}
    {'a': [1.5, 2.5], 'b': [9.0]}
    """

    keys: Mapping[str, str]
    _: KW_ONLY
    codec: CodecSpec = "pickle"
    codecs: Mapping[str, CodecSpec] = field(default_factory=dict)
    episode_key: str | None = None
    done_key: str | None = None
    last_step_key: str | None = None
    length_from: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        keys = Keys(self.keys, self.codec, self.codecs, self.episode_key, self.done_key, self.last_step_key)
        self._templates, self._per_step, self._codecs = keys.templates, keys.per_step, keys.codecs
        if len(keys.markers) > 1:
            raise ValueError("Tell episodes apart in one way: episode_key, done_key, or {episode} in every column.")
        if self.length_from is not None and (keys.markers or self.length_from not in self._per_step):
            raise ValueError("length_from must name a column, and goes with neither episode_key nor done_key.")

    def _spans(self, file: File) -> dict[str, list[Span]]:
        """Each column's steps in each episode."""
        templates = {name: self._templates[name] for name in self._per_step}
        marker = self.episode_key or self.done_key
        if marker is None:
            return scan_alike(file, templates)
        (whole,) = scan(file, Template(marker))
        check_nothing_outside(file, whole, templates.values(), marker)
        spans = (by_label if self.episode_key else by_flag)(file, whole, Template(marker), self._codecs[marker])
        return dict.fromkeys(templates, spans)

    def _check_last_step(self, file: File, key: str, final: Span) -> None:
        stored = single(file, key.encode(), fetch(file, [key.encode()])[0], self._codecs[key])
        if str(stored) != str(found := final.first + final.length - 1):
            raise DataError(f'{file}: "{key}" says the last step is {stored}, but the keys end at {found}.')

    def _episodes(self, item: File | Location) -> list[Episode]:
        file = _data_file(item, self.storage_options)
        spans = self._spans(file)
        leading = spans[self.length_from or self._per_step[0]]
        if self.last_step_key is not None:
            self._check_last_step(file, self.last_step_key, leading[-1])
        series, steps = {}, sum(span.length for span in leading)
        for name, template in self._templates.items():
            first = template.key(leading[0].episode, leading[0].first)
            fetch(file, [first])  # a wrong template is reported now
            series[name] = Series(file, template, self._codecs[name], first, steps if name in spans else 0)
        folder = posixpath.dirname(file.id) if file.name == "data.mdb" else file.id
        episodes = []
        for number, (label, first_step, _) in enumerate(leading):
            id, location = f"{folder}/{label}" if folder else str(label), f"{file}, episode {label}"
            lengths = {name: found[number].length for name, found in spans.items()}
            columns = {name: LmdbColumn(series[name], label, first_step, size) for name, size in lengths.items()}
            meta = {name: LmdbColumn(series[name], label, first_step, 1) for name in series if name not in spans}
            length = common_length(lengths, self.length_from, location)
            episodes.append(Episode(id, length, columns, meta_columns=meta, location=location))
        return episodes


def _data_file(item: File | Location, storage_options: Mapping[str, Any] | None) -> File:
    if isinstance(item, str | os.PathLike) and not isinstance(item, File):
        store, path = resolve(item, storage_options)
        if store is None and os.path.isdir(path):
            return file_at(None, os.path.join(path, "data.mdb"))
        if store is not None and not path.endswith(".mdb"):
            with suppress(StorageError):  # a store has no sure way to tell a folder
                return file_at(store, store.below(path, "data.mdb"))
    return as_file(item, storage_options)
