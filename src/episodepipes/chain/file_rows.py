"""The episodes in a list of files, or of episodes that are cut or joined, as rows that can be saved.

`counts` has the number of episodes in each file, or `DAMAGED`. The other arrays have one entry for each episode, but
for `outlines`, which `kinds` point into.

The disk cache has them in parts, each for a run of files and named by their versions. So a change costs only its own
part, and ranks can each make some.
"""

# ruff: noqa: SLF001  # a reader is a public stage, so its methods are not public

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import digest
from episodepipes.base.progress import SlowProgress
from episodepipes.base.session import Session, Workspace
from episodepipes.base.texts import Texts
from episodepipes.chain.together import work_together
from episodepipes.core.arrays import Ints, ranges
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.storage import index
from episodepipes.storage.downloads import Downloader
from episodepipes.storage.file import File
from episodepipes.storage.file_set import StandIn
from episodepipes.storage.listing import LocalFiles, ids_of, stamp_files, take_files
from episodepipes.storage.saved_table import SavedTable

DAMAGED = -1
_OF_EPISODE = ("lengths", "numbers", "seals")
_PARTS = 512  # at most, on average
_LEAST_IN_PART = 64  # local files, on average


class Examiner(Protocol):
    """What is needed here of an `IndexedOpener`."""

    def _episode(self, item: Any) -> Episode | Several: ...

    def _examine(self, item: Any) -> Episode | Several | DataError: ...

    def _seal(self, episode: Episode) -> int: ...


@dataclass(frozen=True)
class Inputs:
    """The items of a stage that opens them: files, or a table of episodes."""

    items: Sequence[Any]
    ids: Texts
    files: Sequence[File]
    """For each item, the file whose version covers it."""
    numbers: Ints
    recipe: str
    """Names all that the stage's episodes depend on beside the files."""
    many: bool
    """Whether an item has several episodes."""

    @classmethod
    def of_files(cls, files: Sequence[File], recipe: str, many: bool) -> "Inputs":
        numbers, covering = np.arange(len(files)), files
        if not isinstance(files, LocalFiles):
            own = np.array([file.number for file in files])
            numbers = np.where(own < 0, numbers, own)
            covering = [file.folder if isinstance(file, StandIn) else file for file in files]
        return cls(files, ids_of(files), covering, numbers, recipe, many)

    def take(self, places: Ints) -> "Inputs":
        items = self.items
        items = items.take(places) if isinstance(items, EpisodeTable) else [items[place] for place in places.tolist()]
        ids, files = self.ids.take(places), take_files(self.files, places)
        return replace(self, items=items, ids=ids, files=files, numbers=self.numbers[places])


def make_rows(inputs: Inputs, reader: Examiner, workspace: Workspace) -> tuple[SavedTable, dict[int, DataError]]:
    """The rows, and the errors of the damaged files."""
    files, parts = inputs.files, [_FileRun(inputs, places, reader) for places in _divide(inputs)]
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
    return join_rows([part.table for part in parts]), errors


def _divide(inputs: Inputs) -> list[range]:
    """Cut the files into runs. Their names choose the cuts, so that a file more or less moves no other run."""
    files = inputs.files
    size = max(1 << (len(files) // _PARTS).bit_length(), 1 if inputs.many or files[0].remote else _LEAST_IN_PART)
    hashes = np.fromiter(map(zlib.crc32, inputs.ids.data.tobytes().split(b"\0")), np.uint32, len(files))
    cuts = np.union1d(np.flatnonzero(hashes % size == 0), [0, len(files)]).tolist()
    return [range(start, stop) for start, stop in pairwise(cuts)]


class _FileRun:
    """The rows of some files. No error is saved: a damaged file is opened again in each run, to find its own."""

    def __init__(self, inputs: Inputs, places: range, reader: Examiner) -> None:
        self._items, self.places, self._reader = inputs.items, places, reader
        names = digest(inputs.ids.cut(places.start, places.stop))
        self.key = "rows", inputs.recipe, names, stamp_files(inputs.files, places)
        self.table: SavedTable = {}
        self.errors: dict[int, DataError] = {}

    def recall(self) -> bool:
        """Take the saved rows, if there are any and their files were all sound."""
        if (table := index.recall(self.key)) is not None and DAMAGED not in table["counts"]:
            self.table = table
        return bool(self.table)

    def make(self) -> None:
        table = index.recall_or_make(self.key, self._open_all)
        for place in (np.flatnonzero(table["counts"] == DAMAGED) + self.places.start).tolist():
            if not isinstance(error := self.errors.get(place) or self._reader._examine(self._items[place]), DataError):
                index.keep(self.key, table := self._open_all())  # a codec was installed, say
                break
            self.errors[place] = error
        self.table = table

    def _open_all(self) -> SavedTable:
        ids, counts, rows, outlines = list[str](), list[int](), list[Any](), dict[str, int]()
        self.errors = {}
        for place in self.places:
            found = self._reader._examine(self._items[place])
            if isinstance(found, DataError):
                self.errors[place] = found
                counts.append(DAMAGED)
            elif isinstance(found, Episode):
                ids.append(found.id)
                counts.append(1)
                rows.append((found.length, -1, _number_outline(found, outlines), self._reader._seal(found)))
            else:
                table = EpisodeTable.of(found.episodes)
                _, firsts, groups = np.unique(table._groups, return_index=True, return_inverse=True)
                kinds = np.array([_number_outline(table[first], outlines) for first in firsts.tolist()], np.int64)
                ids += table.ids
                counts.append(len(table))
                rows += zip(table.lengths, table.numbers, kinds[groups], [0] * len(table), strict=True)
        arrays = zip(("lengths", "numbers", "kinds", "seals"), np.array(rows, np.int64).reshape(-1, 4).T, strict=True)
        texts = {"ids": Texts.of(ids), "outlines": Texts.of(outlines)}
        return {"counts": np.array(counts, np.int32), **texts, **dict(arrays)}


def _number_outline(episode: Episode, outlines: dict[str, int]) -> int:
    return outlines.setdefault(json.dumps([list(episode.columns), list(episode.meta_columns)]), len(outlines))


def join_rows(parts: Sequence[SavedTable]) -> SavedTable:
    outlines: dict[str, int] = {}
    kinds = []
    for part in parts:
        shared = [outlines.setdefault(outline, len(outlines)) for outline in part["outlines"]]
        kinds.append(np.array(shared, np.int64)[part["kinds"]])
    rows = {name: np.concatenate([part[name] for part in parts]) for name in ("counts", *_OF_EPISODE)}
    ids = Texts.join(part["ids"] for part in parts)
    return rows | {"ids": ids, "kinds": np.concatenate(kinds), "outlines": Texts.of(outlines)}


def take_rows(rows: SavedTable, places: Ints) -> SavedTable:
    counts = np.maximum(rows["counts"], 0)
    chosen = ranges((counts.cumsum() - counts)[places], counts[places])
    taken = {name: rows[name][chosen] for name in ("kinds", *_OF_EPISODE)}
    return taken | {"counts": rows["counts"][places], "ids": rows["ids"].take(chosen), "outlines": rows["outlines"]}
