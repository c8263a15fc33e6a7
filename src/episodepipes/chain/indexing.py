"""Stages that go by a saved table, from the disk cache or a sidecar. With it, only the wanted files are opened.

A reader has a table for its files. A stage that cuts or joins has one of its own, for the episodes of the table before.
"""

# ruff: noqa: SLF001  # these are the bases of public stages, so their methods are not public

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, cast

import numpy as np

from episodepipes.base.texts import Texts
from episodepipes.chain.file_rows import Inputs
from episodepipes.chain.link import Link, Place
from episodepipes.chain.opening import INDEX, FileIndex, KeepsRows, OneByOne, Opener
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.chain.row_tables import RowMaker
from episodepipes.chain.shared_index import find_rows, list_tables, save_rows
from episodepipes.chain.sidecars import Keeper
from episodepipes.chain.stage import A
from episodepipes.chain.together import work_together
from episodepipes.chain.view import ListedItems, View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several, expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.format import Format
from episodepipes.reading.naming import open_named
from episodepipes.runtime.run import Run
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import LocalFiles, take_files
from episodepipes.storage.sidecar import Sidecar

_LEAST_FILES = 256
"""Fewer files open so quickly that they are better all kept open."""
_MOST_OPEN = 2**14  # files, each of which takes some kilobytes


class IndexedOpener(Opener[A]):
    """Goes by the saved table of what it gives, where a later stage will hold all episodes."""

    def _recipe(self) -> str | None:
        """A name for all that the episodes depend on beside the stage's items, or None if each run must open those."""
        return None

    def _seal(self, episode: Episode) -> int:
        """A number that differs if the episode's keys come from other content than before."""
        return 0

    @abstractmethod
    def _list_inputs(self, place: Place, upstream: View) -> Inputs | None:
        """The stage's items, if a table can be saved of them."""

    def _needs_table(self, place: Place) -> bool:
        """Whether the stage's own table can serve only beside that of the stage before."""
        return False

    def _open_(self, place: Place, start: int) -> View:
        incoming = place.link.incoming
        wanted = place.gathered and incoming.fixed and incoming.listable and not (start or place.link.traits.workers)
        upstream = place.upstream(start, gathered=wanted and self._needs_table(place), rows=place.rows)
        view = self._open_each(place, upstream)
        found = place.once(partial(self._find_index, place, upstream), INDEX) if wanted else None
        if found is not None and found.items is not None:
            return replace(view, get=ListedItems(found.items))
        return view if found is None or found.errors else place.show_table(view, found.table)

    def _find_index(self, place: Place, upstream: View) -> FileIndex | None:
        """The table from a later stage's sidecar, or else from the disk cache."""
        if (inputs := self._list_inputs(place, upstream)) is None:
            return None
        maker = RowMaker(self, inputs, place.run.workspace)
        for sidecar in _list_sidecars(place):
            if rows := find_rows(inputs, sidecar, maker.make_rows, trust_copy=True):
                return maker.make_index(rows, str(sidecar))
        return self._index_locally(inputs, maker)

    def _index_locally(self, inputs: Inputs, maker: RowMaker) -> FileIndex | None:
        return None


@dataclass(eq=False)
class FileOpener(IndexedOpener[File | Location]):
    """Opens files as a format says."""

    format: Format

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kept: dict[Hashable, Episode | Several] = {}
        self._keeps_all = self.format.many or self._recipe() is None
        """Otherwise a file is opened again once it is forgotten."""

    @abstractmethod
    def _saves_work(self) -> bool:
        """Whether opening a file of many episodes leaves an index of that file in the disk cache."""

    @cached_property
    def _open_lately(self) -> Callable[[Hashable], Episode | Several]:
        return lru_cache(_MOST_OPEN)(partial(open_named, self.format))

    def __getstate__(self) -> dict[str, Any]:
        # A column may refer to its reader, and must not bring all others along.
        return {name: value for name, value in vars(self).items() if name != "_open_lately"} | {"_kept": {}}

    def _open_(self, place: Place, start: int) -> View:
        if place.gathered and not place.link.incoming.fixed:  # each epoch will ask for them all
            self._keeps_all = True
        return super()._open_(place, start)

    def _list_inputs(self, place: Place, upstream: View) -> Inputs | None:
        if (recipe := self._recipe()) is None or not (files := upstream.all_items()):
            return None
        are_listed = isinstance(files, LocalFiles) or all(isinstance(file, File) for file in files)
        return Inputs.of_files(files, recipe, self.format.many) if are_listed else None

    def _index_locally(self, inputs: Inputs, maker: RowMaker) -> FileIndex | None:
        """Files of many episodes have their own tables in the disk cache, which are only made side by side."""
        files: Sequence[File] = inputs.items
        if not inputs.many:
            return maker.make_index(maker.make_rows()) if len(files) >= _LEAST_FILES else None
        if len(files) > 1 and not files[0].remote and self._saves_work():
            work_together({(inputs.recipe, file.identity): partial(self._examine, file) for file in files})
        return None

    def _episode(self, item: File | Location) -> Episode | Several:
        file = self.format.find(item, self.storage_options)
        if not self._keeps_all:
            return self._open_lately(file)
        if file not in self._kept:
            self._kept[file] = open_named(self.format, file)
        return self._kept[file]


class EpisodeOpener(IndexedOpener[Episode]):
    """Looks into episodes. With a recipe it must read only what their files' versions cover, and keep first steps."""

    def _needs_table(self, place: Place) -> bool:
        recipe = _join_recipes(place.link)
        return recipe is not None and any(list_tables(sidecar, recipe) for sidecar in _list_sidecars(place))

    def _list_inputs(self, place: Place, upstream: View) -> Inputs | None:
        if (recipe := _join_recipes(place.link)) is None or not (table := upstream.episodes):
            return None
        earlier = place.before
        while isinstance(earlier.stage, KeepsRows):
            earlier = cast(Link, earlier.upstream)
        index: FileIndex | None = earlier.memo.get(INDEX)
        if index is None:
            return None
        files, many = take_files(index.files, index.places), isinstance(self, Divider)
        numbers = _make_room(table.numbers) if many else table.numbers
        return Inputs(table, Texts.of(table.ids), files, numbers, recipe, many)


class Divider(EpisodeOpener):
    """A stage that makes several episodes of each."""

    @abstractmethod
    def _table(self, episode: Episode) -> EpisodeTable: ...

    def __ror__(self, pipe: Pipe[Episode]) -> Pipe[Episode]:
        return super().__ror__(pipe) | OneByOne(self._name_)

    def _episode(self, item: Episode) -> Several:
        episode = expect_episode(item, self)
        return Several(self._table(episode), int(_make_room(np.array(episode.number))))


def _make_room(numbers: Ints) -> Ints:
    """Shorten the numbers of episodes that are themselves of many, to make room for those of their pieces."""
    file, place = np.divmod(numbers, 2**32)
    return np.where(file > 0, 2**30 + (file * 2**20 + place) % 2**30, numbers)


def _list_sidecars(place: Place) -> list[Sidecar]:
    """Those of the later stages, the nearest first."""
    return [link.stage._shelf_.sidecar for link in reversed(place.path) if isinstance(link.stage, Keeper)]


def _join_recipes(link: Link | None) -> str | None:
    """The recipes of the stages from a reader up to this link, or None unless all have one."""
    if link is None or not isinstance(stage := link.stage, IndexedOpener | KeepsRows):
        return None
    own = stage._recipe()
    if own is None or isinstance(stage, FileOpener):
        return own
    earlier = _join_recipes(link.upstream)
    return earlier and earlier + (own and f" | {own}")


def _forget_tables(link: Link) -> Link:
    """The chain with no memory, from its reader on, of the tables that earlier passes went by."""
    upstream = cast(Link, link.upstream)
    return Link(link.stage, upstream if isinstance(link.stage, FileOpener) else _forget_tables(upstream))


def save_indexes(link: Link, sidecar: Sidecar) -> list[Outcome]:
    """Bring up to date the tables in the sidecar of a link, for each reader before it that has all of its files."""
    outcomes, reader = [], -1
    for one in link.walk():
        stage, incoming = one.stage, one.incoming
        reader += isinstance(stage, FileOpener)
        is_whole = incoming.fixed and incoming.listable and not incoming.sharded
        if not (isinstance(stage, IndexedOpener) and is_whole and _join_recipes(one)):
            continue
        with Run() as run:
            place = Place(_forget_tables(one), run, 0, 0, 0, path=(link,))
            if inputs := stage._list_inputs(place, place.upstream(gathered=isinstance(stage, EpisodeOpener))):
                maker = RowMaker(stage, inputs, run.workspace)
                rows = find_rows(inputs, sidecar, maker.make_rows, trust_copy=False) or maker.make_rows()
                outcomes.append(save_rows(inputs, rows, sidecar, reader))
    sidecar.refresh()
    return outcomes
