"""The saved table of a list of files, from the disk cache or a sidecar. With it, only the wanted files are opened."""

# ruff: noqa: SLF001  # FileOpener is the base of a public stage, so its methods are not public

import json
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from episodepipes.base.errors import ChangedError, DataError
from episodepipes.base.session import Workspace
from episodepipes.chain.file_rows import make_rows
from episodepipes.chain.link import Link, Place
from episodepipes.chain.opening import INDEX, FileIndex, Opener, Unopened
from episodepipes.chain.report import Outcome
from episodepipes.chain.shared_index import describe_files, find_rows, name_index
from episodepipes.chain.sidecars import Keeper
from episodepipes.chain.together import work_together
from episodepipes.chain.view import ListedItems, View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.format import Format
from episodepipes.reading.naming import open_named
from episodepipes.runtime.run import Run
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import LocalFiles
from episodepipes.storage.remote.store import changed
from episodepipes.storage.saved_table import SavedTable, pack_table
from episodepipes.storage.sidecar import Sidecar

_LEAST_FILES = 256
"""Fewer files open so quickly that they are better all kept open."""
_MOST_OPEN = 2**14  # files, each of which takes some kilobytes


@dataclass(eq=False)
class FileOpener(Opener[File | Location]):
    """Opens files as a format says, and goes by their saved table where a later stage will hold all episodes."""

    format: Format

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kept: dict[Hashable, Episode | Several] = {}
        self._keeps_all = self.format.many or self._recipe() is None
        """Otherwise a file is opened again once it is forgotten."""

    @abstractmethod
    def _recipe(self) -> str | None:
        """A name for all that the episodes depend on beside their files, or None if each run must open them."""

    @abstractmethod
    def _seal(self, episode: Episode) -> int:
        """A number that differs if the episode's keys come from other content than before."""

    @cached_property
    def _open_lately(self) -> Callable[[Hashable], Episode | Several]:
        return lru_cache(_MOST_OPEN)(partial(open_named, self.format))

    def __getstate__(self) -> dict[str, Any]:
        # A column may refer to its reader, and must not bring all others along.
        return {name: value for name, value in vars(self).items() if name != "_open_lately"} | {"_kept": {}}

    def _open_(self, place: Place, start: int) -> View:
        view, incoming, found = super()._open_(place, start), place.link.incoming, None
        if place.gathered and incoming.fixed and incoming.listable and not (start or place.link.traits.workers):
            found = place.once(partial(self._index, place), INDEX)
        if place.gathered and not incoming.fixed:  # each epoch will ask for them all
            self._keeps_all = True
        if found is not None and found.items is not None:
            return replace(view, get=ListedItems(found.items))
        return view if found is None or found.errors else place.show_table(view, found.table)

    def _list_files(self, place: Place) -> Sequence[File]:
        """The files, if a table can be saved of them."""
        files = place.upstream().all_items() if self._recipe() is not None else []
        return files if isinstance(files, LocalFiles) or all(isinstance(file, File) for file in files) else []

    def _index(self, place: Place) -> FileIndex | None:
        """The table from a later stage's sidecar; or else that of files of one episode, from the disk cache.

        Files of many have their own there, which are only made side by side.
        """
        if not (files := self._list_files(place)):
            return None
        maker = _RowMaker(self, files, place.run.workspace)
        for stage in (link.stage for link in reversed(place.path) if isinstance(link.stage, Keeper)):
            if rows := find_rows(files, maker.recipe, stage._shelf_.sidecar, maker.make_rows, trust_copy=True):
                return maker.make_index(rows, str(stage._shelf_.sidecar))
        if not self.format.many:
            return maker.make_index(maker.make_rows()) if len(files) >= _LEAST_FILES else None
        if len(files) > 1 and not files[0].remote:
            work_together({(maker.recipe, file.identity): partial(self._examine, file) for file in files})
        return None

    def _episode(self, item: File | Location) -> Episode | Several:
        file = self.format.find(item, self.storage_options)
        if not self._keeps_all:
            return self._open_lately(file)
        if file not in self._kept:
            self._kept[file] = open_named(self.format, file)
        return self._kept[file]


def save_indexes(link: Link, sidecar: Sidecar) -> list[Outcome]:
    """Bring up to date the sidecar's table for each reader of a chain that has all of its files."""
    outcomes = []
    for number, one in enumerate(one for one in link.walk() if isinstance(one.stage, FileOpener)):
        reader, incoming = cast(FileOpener, one.stage), one.incoming
        with Run() as run:
            is_whole = incoming.fixed and incoming.listable and not incoming.sharded
            if not (files := reader._list_files(Place(one, run, 0, 0, 0)) if is_whole else []):
                continue
            maker = _RowMaker(reader, files, run.workspace)
            rows = find_rows(files, maker.recipe, sidecar, maker.make_rows, trust_copy=False) or maker.make_rows()
        name = f"{name_index(maker.recipe)}{number}.safetensors"
        parts = pack_table(dict(sorted({**rows, **describe_files(files)}.items())))
        saved = sidecar.load_table(name)
        if is_new := saved is None or pack_table(dict(sorted(saved.items())))[0] != parts[0]:  # which has the checksum
            sidecar.write(name, parts)
        outcomes.append(Outcome("written" if is_new else "skipped", f"{sidecar}/{name}"))
    sidecar.refresh()
    return outcomes


class _RowMaker:
    """Finds or makes the rows of a reader's files, and the table of their episodes."""

    def __init__(self, reader: FileOpener, files: Sequence[File], workspace: Workspace) -> None:
        self._reader, self._files, self._workspace = reader, files, workspace
        self.recipe = cast(str, reader._recipe())
        self._errors: dict[int, DataError] = {}

    def make_rows(self, places: Ints | None = None) -> SavedTable:
        """The rows of the files at these places, or of all."""
        files = self._files if places is None else [self._files[place] for place in places.tolist()]
        rows, errors = make_rows(files, self._reader, self.recipe, self._workspace)
        self._errors |= {at if places is None else int(places[at]): error for at, error in errors.items()}
        return rows

    def make_index(self, rows: SavedTable, sidecar: str | None = None) -> FileIndex:
        files, counts = self._files, np.maximum(rows["counts"], 0)
        places, many = np.arange(len(files)).repeat(counts), self._reader.format.many
        outlines = list(map(json.loads, rows["outlines"]))
        kept = {name: rows[name] for name in ("ids", "lengths", "seals", "kinds")}
        opener = _RowOpener(self._reader, files, places, **kept, outlines=outlines, sidecar=sidecar)
        own = np.arange(len(files)) if isinstance(files, LocalFiles) else np.array([file.number for file in files])
        own = np.where(own < 0, np.arange(len(files)), own)
        table = EpisodeTable(rows["ids"], rows["lengths"], opener, rows["numbers"] if many else own[places])
        table._groups = rows["kinds"]
        if not many:
            return FileIndex(table, self._errors)
        items: list[Unopened | DataError] = []
        for place, (start, stop) in enumerate(pairwise([0, *counts.cumsum().tolist()])):
            ids, make = rows["ids"].cut(start, stop), partial(_open_from, opener, start)
            episodes = EpisodeTable(ids, table.lengths[start:stop], make, table.numbers[start:stop])
            items.append(self._errors.get(place) or Unopened(episodes, int(own[place]), rows["kinds"][start:stop]))
        return FileIndex(table, self._errors, items)


def _open_from(opener: "_RowOpener", start: int, place: int) -> Episode:
    return opener(start + place)


@dataclass(frozen=True)
class _RowOpener:
    """Opens the file of a row. A file that has been replaced since it was listed serves if it has only gained keys."""

    reader: FileOpener
    files: Sequence[File]
    places: Ints
    ids: Sequence[str]
    lengths: Ints
    seals: Ints
    kinds: Ints
    outlines: list[list[list[str]]]
    """For each kind, the keys per step and those of meta."""
    sidecar: str | None
    """Where the rows are from, if they may be those of another copy of the files."""

    def __call__(self, row: int) -> Episode:
        found = self.reader._episode(file := self.files[place := self.places[row]])
        if isinstance(found, Several):
            start, stop = self.places.searchsorted([place, place + 1]).tolist()
            episode: Episode | None = found.episodes[row - start] if len(found.episodes) == stop - start else None
            if episode is None or (episode.id, episode.length) != (self.ids[row], self.lengths[row]):
                raise self._refuse(file)
            return episode
        keys, meta = outline = self.outlines[self.kinds[row]]
        if [list(found.columns), list(found.meta_columns)] != outline:
            if not (found.columns.keys() >= set(keys) and found.meta_columns.keys() >= set(meta)):
                raise self._refuse(file)
            columns, held = {key: found[key] for key in keys}, {key: found.meta_columns[key] for key in meta}
            found = replace(found, columns=columns, meta_columns=held)
        if found.length != self.lengths[row]:
            raise self._refuse(file)
        if self.reader._seal(found) != self.seals[row]:
            with file.open():  # which raises, unless it is the file that was listed, and only the row is of another
                pass
        return found

    def _refuse(self, file: File) -> ChangedError:
        if self.sidecar is None:
            return changed(file.url)
        return ChangedError(f"{file}: is not as {self.sidecar} lists it; run its job, or `episodepipes index`, again.")
