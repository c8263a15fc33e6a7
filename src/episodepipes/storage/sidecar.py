"""A sidecar's folder, on a disk or a store.

    manifest.json                     the version of this layout
    episodes-RECIPE-N.safetensors     the table of the episodes that a chain's reader N gives, or a cut or join after it
    KEY/EDITION/manifest.json         what the rows are
    KEY/EDITION/PACK.npy              rows of many episodes, or with a codec PACK.safetensors
    KEY/EDITION/PACK.pieces           a saved table of the `Piece`s in packs. It is written after them.
    KEY/EDITION/index.safetensors     which of those tables have each episode

Packs and their tables have names that no other writer takes, and never change. The other files are replaced in one
step, and it does no harm if an older writer wins. So no job waits for another, and a kill leaves nothing half done.
"""

import glob
import io
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from episodepipes.base.errors import DataError, StorageError
from episodepipes.base.names import digest
from episodepipes.base.per_process import PerProcess
from episodepipes.base.texts import Texts
from episodepipes.storage.atomic import clear_draft, write_errors
from episodepipes.storage.downloads import AT_ONCE
from episodepipes.storage.file import File, Location, below, is_absent, resolve
from episodepipes.storage.listing import Folder
from episodepipes.storage.saved_table import SavedTable, map_table, pack_table
from episodepipes.storage.writing import target

T = TypeVar("T")

VERSION = 1
_MANIFEST, _INDEX, PIECES = "manifest.json", "index.safetensors", ".pieces"


@dataclass(frozen=True)
class Edition:
    """One way in which a key was computed. `recipe` is what the library can see of that; `version` names the rest."""

    key: str
    version: str
    every: int
    recipe: str
    meaning: Mapping[str, Any] = field(default_factory=dict, compare=False)
    turn: int = field(default=0, compare=False)
    """Is highest for the edition whose job was begun last."""
    replaces: Sequence[str] = field(default=(), compare=False)
    """The folders of this version's editions that are of the same data. Those of other data are served beside it."""

    @cached_property
    def folder(self) -> str:
        key, version = (re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64] or "_" for name in (self.key, self.version))
        return f"{key}/{version}~{digest([self.key, self.version, str(self.every), self.recipe])}"


class Piece(NamedTuple):
    """The rows `start` to `stop` of a key that has `steps` steps, in the episode of this id, first step and length.

    They lie from row `at` in a `pack` of `pack_rows`, in this form. `sources` are what they were computed from,
    and `calls` has the row at which each call of the function stopped, with a checksum of what it was given.
    """

    episode: str
    first_step: int
    length: int
    steps: int
    start: int
    stop: int
    sources: Sequence[Mapping[str, Any]]
    stale: Sequence[int]
    shape: Sequence[int]
    dtype: str
    form: tuple[str | None, int]
    pack: str = ""
    at: int = 0
    pack_rows: int = 0
    witness: Mapping[str, Any] | None = None
    calls: Sequence[Sequence[int]] = ()


class Sidecar:
    """The folder as it was when first looked at, or last refreshed. Only the methods `write...` change it."""

    def __init__(self, location: Location, storage_options: Mapping[str, Any] | None) -> None:
        self._store, self._path = resolve(location, storage_options)
        self._folder, self._lock = Folder(self._path, self._store), PerProcess(threading.RLock)
        self.refresh()

    def __str__(self) -> str:
        return self._folder.url

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def refresh(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self.look = uuid.uuid4().hex
        """Names this look at the folder."""

    def _once(self, name: Hashable, make: Callable[[], T]) -> T:
        if name not in (known := self._known):
            with self._lock.get():
                if name not in known:
                    known[name] = make()
        value: T = known[name]
        return value

    @property
    def files(self) -> Mapping[str, File]:
        return self._once("files", self._list_files)

    def _list_files(self) -> dict[str, File]:
        try:
            files = {file.id: file for file in self._folder.files()}
        except StorageError as error:
            if not is_absent(error):
                raise
            return {}
        if _MANIFEST in files and (version := _load_json(files[_MANIFEST]).get("episodepipes_sidecar")) != VERSION:
            problem = f"is of version {version}; upgrade episodepipes" if version else "is damaged, or not a sidecar's"
            raise DataError(f"{files[_MANIFEST]}: {problem}.")
        return files

    def check_exists(self) -> None:
        if _MANIFEST not in self.files:
            raise StorageError(f"{self}: is no sidecar. To make one, call run() on a pipe that ends in ep.sidecar().")

    @property
    def editions(self) -> Sequence[Edition]:
        """Those whose manifests are sound, the latest first."""
        return self._once("editions", self._load_editions)

    def _load_editions(self) -> list[Edition]:
        editions = []
        for name in (name for name in self.files if name.endswith(f"/{_MANIFEST}")):
            written = _load_json(self.files[name])
            if written.pop("checksum", None) != digest([json.dumps(written)]):
                raise DataError(f"{self.files[name]}: is damaged. Delete it, and run its job again.")
            editions.append(Edition(**written))
        return sorted(editions, key=lambda edition: (edition.turn, edition.folder), reverse=True)

    def find_pieces(self, edition: Edition, episode: str) -> list[Piece]:
        """All that is stored under an episode's id, the newest first. None of it is known to be sound or current."""
        places = range(*self._index(edition)["hashes"].searchsorted([number := _hash_id(episode), number + 1]))
        return [piece for piece in self.load_pieces(edition, reversed(places)) if piece.episode == episode]

    def load_pieces(self, edition: Edition, places: Iterable[int] | None = None) -> Iterator[Piece]:
        """Those at some places of the index, or all."""
        index = self._index(edition)
        for at in range(len(index["hashes"])) if places is None else places:
            name = f"{edition.folder}/{index['tables'][index['owners'][at]]}"
            if table := self._once(name, partial(self.load_table, name)):
                yield Piece(**json.loads(table["pieces"][index["places"][at]]))

    def _index(self, edition: Edition) -> SavedTable:
        return self._once(edition, partial(self._join_tables, edition))

    def _join_tables(self, edition: Edition) -> SavedTable:
        """The saved index, with the tables that it lacks."""
        prefix, none = f"{edition.folder}/", np.empty(0, np.int32)
        saved = self.load_table(prefix + _INDEX) or {"hashes": none, "owners": none, "places": none, "tables": []}
        listed = {name.removeprefix(prefix) for name in self.files if name.startswith(prefix) and name.endswith(PIECES)}
        if not (further := sorted(listed.difference(tables := list(saved["tables"])))):
            return saved
        parts = [(saved["hashes"], saved["owners"], saved["places"])]
        with ThreadPoolExecutor(AT_ONCE if self._folder.remote else 1) as threads:
            for name, table in zip(further, threads.map(self.load_table, [prefix + n for n in further]), strict=True):
                if table is not None:
                    places = np.arange(len(table["hashes"]), dtype=np.int32)
                    parts.append((table["hashes"], np.full_like(places, len(tables)), places))
                    tables.append(name)
        hashes, owners, places = map(np.concatenate, zip(*parts, strict=True))
        order = hashes.argsort(kind="stable")
        return {"hashes": hashes[order], "owners": owners[order], "places": places[order], "tables": Texts.of(tables)}

    def load_table(self, name: str) -> SavedTable | None:
        """None if it is absent or damaged."""
        return _load(self.files[name], map_table) if name in self.files else None

    def write(self, name: str, parts: Iterable[Any]) -> None:
        place = target(self._store, below(self._store, self._path, name))
        with write_errors(place.url), place.write() as stream:
            stream.writelines(parts)

    def write_manifest(self) -> None:
        """Make the folder a sidecar, and remove what killed writers left."""
        if _MANIFEST not in self.files:
            self.write(_MANIFEST, [json.dumps({"episodepipes_sidecar": VERSION}).encode()])
        for draft in [] if self._store else glob.glob(os.path.join(glob.escape(self._path), "*", "*", ".*.tmp")):
            with suppress(OSError):
                clear_draft(os.path.join(os.path.dirname(draft), os.path.basename(draft)[1 : -len(".tmp")]))

    def write_edition(self, edition: Edition) -> None:
        """Make this the edition of its key that readers get."""
        latest = next((other for other in self.editions if other.key == edition.key), None)
        if latest is None or (latest, json.dumps(latest.meaning)) != (edition, json.dumps(edition.meaning)):
            written = asdict(replace(edition, turn=latest.turn + 1 if latest else 0))
            written["checksum"] = digest([json.dumps(written)])
            self.write(f"{edition.folder}/{_MANIFEST}", [json.dumps(written, indent=1).encode()])

    def write_pieces(self, edition: Edition, pieces: Sequence[Piece]) -> None:
        hashes = np.array([_hash_id(piece.episode) for piece in pieces], np.int64)
        table = {"hashes": hashes, "pieces": Texts.of(json.dumps(piece._asdict()) for piece in pieces)}
        self.write(f"{edition.folder}/{name_pack()}{PIECES}", pack_table(table))

    def write_index(self, edition: Edition) -> None:
        """Spare readers the opening of every table."""
        index, saved = self._index(edition), self.load_table(name := f"{edition.folder}/{_INDEX}")
        if len(index["tables"]) > (len(saved["tables"]) if saved else 0):
            self.write(name, pack_table(index))


def name_pack() -> str:
    """A name that no other writer takes, and that sorts by time."""
    return f"{time.time_ns() // 1000:014x}{uuid.uuid4().hex[:16]}"


def _hash_id(episode: str) -> int:
    return int(digest([episode]), 16)


def _load(file: File, parse: Callable[[IO[bytes]], T]) -> T:
    """Parse what is there now, since another job may have replaced it."""

    def load() -> T:
        with file.open_latest() as (stream, _):
            return parse(io.BytesIO(stream.read()) if file.remote else stream)

    return file.following(load)


def _load_json(file: File) -> dict[str, Any]:
    """Empty if it is damaged."""
    with suppress(ValueError, TypeError):
        return dict(_load(file, json.load))
    return {}
