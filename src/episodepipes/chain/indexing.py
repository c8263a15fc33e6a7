"""The saved table of a list of files that hold one episode each. With it, only the files that are wanted are opened.

It is kept in parts, each for a run of files and named by their versions. So a change costs only its own part, and
ranks can each make some.
"""

# ruff: noqa: SLF001  # FileOpener is the base of a public stage, so its methods are not public

import json
import zlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.progress import SlowProgress
from episodepipes.base.session import Session, Workspace
from episodepipes.base.texts import Texts
from episodepipes.chain.link import Place
from episodepipes.chain.opening import INDEX, FileIndex, Opener
from episodepipes.chain.together import work_together
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.format import Format
from episodepipes.reading.naming import open_named
from episodepipes.storage import index
from episodepipes.storage.downloads import Downloader
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import LocalFiles, ids_of, stamp_files
from episodepipes.storage.remote.store import changed
from episodepipes.storage.saved_table import SavedTable

_LEAST_FILES = 256
"""Fewer files open so quickly that they are better all kept open."""
_MOST_OPEN = 2**14  # files, each of which takes some kilobytes
_PARTS = 512  # at most, on average
_LEAST_IN_PART = 64  # local files, on average
_DAMAGED = -1  # in place of a length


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
        return view if found is None or found.errors else place.show_table(view, found.table)

    def _index(self, place: Place) -> FileIndex | None:
        """The saved table of files of one episode. Files of many have their own, which are only made side by side."""
        if (recipe := self._recipe()) is None:
            return None
        files = place.upstream().all_items()
        if not (isinstance(files, LocalFiles) or all(isinstance(file, File) for file in files)):
            return None
        if not self.format.many:
            return _index_files(files, self, recipe, place.run.workspace) if len(files) >= _LEAST_FILES else None
        if len(files) > 1 and not files[0].remote:
            work_together({(recipe, file.identity): partial(self._examine, file) for file in files})
        return None

    def _episode(self, item: File | Location) -> Episode | Several:
        file = self.format.find(item, self.storage_options)
        if not self._keeps_all:
            return self._open_lately(file)
        if file not in self._kept:
            self._kept[file] = open_named(self.format, file)
        return self._kept[file]


def _index_files(files: Sequence[File], reader: FileOpener, recipe: str, workspace: Workspace) -> FileIndex:
    """Find or make the table. `recipe` names all that the episodes depend on beside their files."""
    parts = [_FileRun(files, places, reader, recipe) for places in _divide(files)]
    with Session(workspace), SlowProgress("Opening", len(files), "file") as progress:
        missing = [part for part in parts if not part.recall()]
        progress.advance(len(files) - sum(len(part.places) for part in missing))

        def finish(part: _FileRun, wait: Callable[[], object]) -> None:
            with progress.waiting():
                wait()
            progress.advance(len(part.places))

        if files[0].remote:
            for part, task in [(part, Downloader.of(workspace).submit(_FileRun.make, part)) for part in missing]:
                finish(part, task.result)
        else:
            work_together({part.key: partial(finish, part, part.make) for part in missing})
            for part in (part for part in missing if not part.table):
                finish(part, part.make)
    errors = {place: error for part in parts for place, error in part.errors.items()}
    return FileIndex(_join_parts(files, [part.table for part in parts], reader), errors)


def _divide(files: Sequence[File]) -> list[range]:
    """Cut the files into runs. Their names choose the cuts, so that a file more or less moves no other run."""
    size = max(1 << (len(files) // _PARTS).bit_length(), 1 if files[0].remote else _LEAST_IN_PART)
    hashes = np.fromiter(map(zlib.crc32, ids_of(files).data.tobytes().split(b"\0")), np.uint32, len(files))
    cuts = np.union1d(np.flatnonzero(hashes % size == 0), [0, len(files)]).tolist()
    return [range(start, stop) for start, stop in pairwise(cuts)]


class _FileRun:
    """The rows of some files. No error is saved: a damaged file is opened again in each run, to find its own."""

    def __init__(self, files: Sequence[File], places: range, reader: FileOpener, recipe: str) -> None:
        self._files, self.places, self._reader = files, places, reader
        self.key = "episodes", recipe, stamp_files(files, places)
        self.table: SavedTable = {}
        self.errors: dict[int, DataError] = {}

    def recall(self) -> bool:
        """Take the saved rows, if there are any and their files were all sound."""
        if (table := index.recall(self.key)) is not None and _DAMAGED not in table["lengths"]:
            self.table = table
        return bool(self.table)

    def make(self) -> None:
        table = index.recall_or_make(self.key, self._open_all)
        for place in (np.flatnonzero(table["lengths"] == _DAMAGED) + self.places.start).tolist():
            if not isinstance(error := self.errors.get(place) or self._reader._examine(self._files[place]), DataError):
                index.keep(self.key, table := self._open_all())  # a codec was installed, say
                break
            self.errors[place] = error
        self.table = table

    def _open_all(self) -> SavedTable:
        ids, rows, outlines = [], [], dict[str, int]()
        self.errors = {}
        for place in self.places:
            if isinstance(found := self._reader._examine(self._files[place]), DataError):
                self.errors[place] = found
                rows.append((_DAMAGED, 0, 0))
                continue
            ids.append(found.id)
            outline = outlines.setdefault(json.dumps([list(found.columns), list(found.meta_columns)]), len(outlines))
            rows.append((found.length, outline, self._reader._seal(found)))
        lengths, kinds, seals = np.array(rows, np.int64).T
        return {
            "ids": Texts.of(ids),
            "lengths": lengths,
            "kinds": kinds,
            "seals": seals,
            "outlines": Texts.of(outlines),
        }


def _join_parts(files: Sequence[File], parts: list[SavedTable], reader: FileOpener) -> EpisodeTable:
    outlines: dict[str, int] = {}
    kinds = []
    for part in parts:
        shared = [outlines.setdefault(outline, len(outlines)) for outline in part["outlines"]]
        kinds.append(np.array(shared or [0], np.int64)[part["kinds"]])
    lengths, seals = (np.concatenate([part[name] for part in parts]) for name in ("lengths", "seals"))
    numbers = places = np.flatnonzero(lengths != _DAMAGED)
    if not isinstance(files, LocalFiles):
        own = np.array([file.number for file in files], np.int64)[places]
        numbers = np.where(own < 0, places, own)
    ids, lengths, groups = Texts.join(part["ids"] for part in parts), lengths[places], np.concatenate(kinds)[places]
    maker = _RowOpener(reader, files, places, lengths, seals[places], groups, list(map(json.loads, outlines)))
    table = EpisodeTable(ids, lengths, maker, numbers)
    table._groups = groups
    return table


@dataclass(frozen=True)
class _RowOpener:
    """Opens the file of a row. A file that has been replaced since it was listed serves if it has only gained keys."""

    reader: FileOpener
    files: Sequence[File]
    places: Ints
    lengths: Ints
    seals: Ints
    kinds: Ints
    outlines: list[list[list[str]]]
    """For each kind, the keys per step and those of meta."""

    def __call__(self, row: int) -> Episode:
        episode = self.reader._episode(file := self.files[self.places[row]])
        assert isinstance(episode, Episode)
        if [list(episode.columns), list(episode.meta_columns)] != (outline := self.outlines[self.kinds[row]]):
            keys, meta = outline
            if not (episode.columns.keys() >= set(keys) and episode.meta_columns.keys() >= set(meta)):
                raise changed(file.url)
            columns, held = {key: episode[key] for key in keys}, {key: episode.meta_columns[key] for key in meta}
            episode = replace(episode, columns=columns, meta_columns=held)
        if episode.length != self.lengths[row] or self.reader._seal(episode) != self.seals[row]:
            raise changed(file.url)
        return episode
