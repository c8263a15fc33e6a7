"""The episodes of an LMDB."""

import os
import posixpath
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from episodepipes.extending import (
    DataError,
    Episode,
    File,
    Folder,
    Location,
    Schema,
    Slice,
    StorageError,
    common_length,
)
from episodepipes.formats.common.key_templates import Template
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.common.notes import decode_note
from episodepipes.formats.lmdb.codecs import CodecSpec
from episodepipes.formats.lmdb.columns import LmdbColumn, Series, fetch
from episodepipes.formats.lmdb.handles import get_values
from episodepipes.formats.lmdb.index import (
    KeySpan,
    by_flag,
    by_label,
    check_nothing_outside,
    decode_single,
    scan,
    scan_alike,
)
from episodepipes.formats.lmdb.keys import Keys, name_note


@dataclass(eq=False)
class Lmdb(KnownFormat):
    keys: Mapping[str, str]
    _: KW_ONLY
    codec: CodecSpec = "pickle"
    codecs: Mapping[str, CodecSpec] = field(default_factory=dict)
    episode_key: str | None = None
    done_key: str | None = None
    last_step_key: str | None = None
    length_from: str | None = None

    title, reader = "LMDB", "read_lmdb"
    suffixes = (".mdb",)
    many = True

    def __post_init__(self) -> None:
        keys = Keys(self.keys, self.codec, self.codecs, self.episode_key, self.done_key, self.last_step_key)
        self._templates, self._per_step, self._codecs = keys.templates, keys.per_step, keys.codecs
        if len(keys.markers) > 1:
            raise ValueError("Tell episodes apart in one way: episode_key, done_key, or {episode} in every column.")
        if self.length_from is not None and (keys.markers or self.length_from not in self._per_step):
            raise ValueError("length_from must name a column, and goes with neither episode_key nor done_key.")

    def _spans(self, file: File) -> dict[str, list[KeySpan]]:
        """Each column's steps in each episode."""
        templates = {name: self._templates[name] for name in self._per_step}
        marker = self.episode_key or self.done_key
        if marker is None:
            return scan_alike(file, templates)
        (whole,) = scan(file, Template(marker))
        check_nothing_outside(file, whole, templates.values(), marker)
        spans = (by_label if self.episode_key else by_flag)(file, whole, Template(marker), self._codecs[marker])
        return dict.fromkeys(templates, spans)

    def _check_last_step(self, file: File, key: str, final: KeySpan) -> None:
        stored = decode_single(file, key.encode(), fetch(file, [key.encode()])[0], self._codecs[key])
        if str(stored) != str(found := final.first + final.length - 1):
            raise DataError(f'{file}: "{key}" says the last step is {stored}, but the keys end at {found}.')

    def _read_schema(self, file: File) -> Schema:
        notes = zip(self._templates, get_values(file, list(map(name_note, self._templates.values()))), strict=True)
        try:
            return Schema.of({name: decode_note(bytes(note)).meaning for name, note in notes if note})
        except DataError as error:
            raise DataError(f"{file}: {error}.") from error

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Hashable:
        if not isinstance(item, File) and not os.fspath(item).endswith(".mdb"):
            with suppress(StorageError):  # a store has no sure way to tell a folder
                return Folder.at(item, storage_options).file("data.mdb")
        if not isinstance(item, File) and os.path.isdir(item):
            item = os.path.join(item, "data.mdb")
        return super().find(item, storage_options)

    def open(self, file: File) -> list[Episode]:
        spans = self._spans(file)
        leading = spans[self.length_from or self._per_step[0]]
        if self.last_step_key is not None:
            self._check_last_step(file, self.last_step_key, leading[-1])
        series = {}
        for name, template in self._templates.items():
            key = template.key(leading[0].episode, leading[0].first)
            fetch(file, [key])  # a wrong template is reported now
            series[name] = Series(file, template, self._codecs[name], key)
        folder = posixpath.dirname(file.id) if file.name == "data.mdb" else file.id
        # Steps that are numbered over the whole database make one column, so that a batch is read in one go.
        first, stop = leading[0].first, leading[-1].first + leading[-1].length
        marked = self.episode_key or self.done_key
        spanning = {name: LmdbColumn(series[name], 0, first, stop - first) for name in spans if marked}
        episodes, schema = [], self._read_schema(file)
        for number, (label, first_step, _) in enumerate(leading):
            id, location = f"{folder}/{label}" if folder else str(label), f"{file}, episode {label}"
            lengths = {name: found[number].length for name, found in spans.items()}
            columns = {
                name: Slice(spanning[name], first_step - first, size)
                if marked
                else LmdbColumn(series[name], label, first_step, size)
                for name, size in lengths.items()
            }
            meta = {name: LmdbColumn(series[name], label, first_step, 1) for name in series if name not in spans}
            length = common_length(lengths, self.length_from, location)
            episodes.append(Episode(id, length, columns, meta_columns=meta, location=location, schema=schema))
        return episodes
