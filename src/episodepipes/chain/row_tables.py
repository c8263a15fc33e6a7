"""From saved rows to a table of episodes, each of which is compared with its row when it is opened."""

# ruff: noqa: SLF001  # an examiner is a public stage, so its methods are not public

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from episodepipes.base.errors import ChangedError, DataError
from episodepipes.base.session import Workspace
from episodepipes.chain.file_rows import Examiner, Inputs, make_rows
from episodepipes.chain.opening import FileIndex, Unopened
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.storage.remote.store import changed
from episodepipes.storage.saved_table import SavedTable


class RowMaker:
    """Finds or makes the rows of a stage's inputs, and the table of their episodes."""

    def __init__(self, stage: Examiner, inputs: Inputs, workspace: Workspace) -> None:
        self._stage, self._inputs, self._workspace = stage, inputs, workspace
        self._errors: dict[int, DataError] = {}

    def make_rows(self, places: Ints | None = None) -> SavedTable:
        """The rows of the inputs at these places, or of all."""
        inputs = self._inputs if places is None else self._inputs.take(places)
        rows, errors = make_rows(inputs, self._stage, self._workspace)
        self._errors |= {at if places is None else int(places[at]): error for at, error in errors.items()}
        return rows

    def make_index(self, rows: SavedTable, sidecar: str | None = None) -> FileIndex:
        inputs, counts = self._inputs, np.maximum(rows["counts"], 0)
        places, own = np.arange(len(counts)).repeat(counts), inputs.numbers
        outlines = list(map(json.loads, rows["outlines"]))
        kept = {name: rows[name] for name in ("ids", "lengths", "seals", "kinds")}
        opener = _RowOpener(self._stage, inputs, places, **kept, outlines=outlines, sidecar=sidecar)
        table = EpisodeTable(rows["ids"], rows["lengths"], opener, rows["numbers"] if inputs.many else own[places])
        table._groups = rows["kinds"]
        if not inputs.many:
            return FileIndex(table, inputs.files, places, self._errors)
        items: list[Unopened | DataError] = []
        for place, (start, stop) in enumerate(pairwise([0, *counts.cumsum().tolist()])):
            ids, make = rows["ids"].cut(start, stop), partial(_open_from, opener, start)
            episodes = EpisodeTable(ids, table.lengths[start:stop], make, table.numbers[start:stop])
            items.append(self._errors.get(place) or Unopened(episodes, int(own[place]), rows["kinds"][start:stop]))
        return FileIndex(table, inputs.files, places, self._errors, items)


def _open_from(opener: "_RowOpener", start: int, place: int) -> Episode:
    return opener(start + place)


@dataclass(frozen=True)
class _RowOpener:
    """Opens the input of a row. A file that has been replaced since it was listed serves if it has only gained keys."""

    stage: Examiner
    inputs: Inputs
    places: Ints
    ids: Sequence[str]
    lengths: Ints
    seals: Ints
    kinds: Ints
    outlines: list[list[list[str]]]
    """For each kind, the keys per step and those of meta."""
    sidecar: str | None
    """Where the rows are from, if they may be those of another copy of the files."""
    divided: dict[int, Several] = field(default_factory=dict)
    """The inputs of many episodes that were opened, by their places."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"divided": {}}

    def __call__(self, row: int) -> Episode:
        place = int(self.places[row])
        found = self.divided.get(place) or self._open_input(place)
        if isinstance(found, Several):
            return self.divided.setdefault(place, found).episodes[row - int(self.places.searchsorted(place))]
        keys, meta = outline = self.outlines[self.kinds[row]]
        if [list(found.columns), list(found.meta_columns)] != outline:
            if not (found.columns.keys() >= set(keys) and found.meta_columns.keys() >= set(meta)):
                raise self._refuse(place)
            columns, held = {key: found[key] for key in keys}, {key: found.meta_columns[key] for key in meta}
            found = replace(found, columns=columns, meta_columns=held)
        if found.length != self.lengths[row]:
            raise self._refuse(place)
        if self.stage._seal(found) != self.seals[row]:
            with self.inputs.items[place].open():  # which raises, unless only the row is of another file
                pass
        return found

    def _open_input(self, place: int) -> Episode | Several:
        """What may be a copy gets all the checks that its original had."""
        item = self.inputs.items[place]
        found = self.stage._episode(item) if self.sidecar is None else self.stage._examine(item)
        if isinstance(found, DataError):
            raise found
        if isinstance(found, Several):
            table, rows = EpisodeTable.of(found.episodes), slice(*self.places.searchsorted([place, place + 1]))
            if list(table.ids) != self.ids[rows] or not np.array_equal(table.lengths, self.lengths[rows]):
                raise self._refuse(place)
        return found

    def _refuse(self, place: int) -> ChangedError:
        file = self.inputs.files[place]
        if self.sidecar is None:
            return changed(file.url)
        return ChangedError(f"{file}: is not as {self.sidecar} lists it; run its job, or `episodepipes index`, again.")
