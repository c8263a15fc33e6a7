"""A list or an iterable as the start of a chain."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from episodepipes.base.errors import printable, redacted
from episodepipes.base.names import digest
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Link, Operation, Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, numbered
from episodepipes.core.table import EpisodeTable
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import LocalFiles, find_files, ids_of
from episodepipes.tensors.sources import NodeEpochs, is_node, seed_datapipe


class ListSource(Operation):
    """The items of a sequence. An episode that has no number gets its place for one."""

    _name_ = "source"

    def __init__(self, items: Sequence[Any]) -> None:
        self._mark = mark_of("source", listed=len(items))
        self._episodes: list[Episode] = []
        self.paths: dict[Any, int] = {}
        """The place of each bare path, which becomes the number of its episode."""
        if isinstance(items, list | tuple):  # is copied, since an index built on it is kept
            if items and all(isinstance(item, Episode) for item in items):
                items = EpisodeTable.of(list(items))
                self._mark |= summarise(items)
            else:
                items = self._note_items([numbered(item, number) for number, item in enumerate(items)])
        if isinstance(items, LocalFiles):
            self._mark["names"] = digest(items.ids)
        if isinstance(items, EpisodeTable):
            items = items.relabel(numbers=np.where(items.numbers == -1, np.arange(len(items)), items.numbers))
        self._items = items

    def _note_items(self, items: list[Any]) -> list[Any]:
        self.paths = {item: number for number, item in enumerate(items) if isinstance(item, str | PurePath)}
        if files := [item.id for item in items if isinstance(item, File)]:
            self._mark["names"] = digest(files)
        if episodes := [item for item in items if isinstance(item, Episode)]:
            self._episodes = episodes
            self._mark |= summarise(episodes)
        return items

    def _open_(self, place: Place, start: int) -> View:
        items = self._items
        if isinstance(items, LocalFiles):
            return NOTHING.listing(self._mark, items).resumed(start)

        def get(positions: Ints) -> list[Any]:
            return [numbered(items[position], position) for position in positions.tolist()]

        view = NOTHING.renumbered(self._mark, get, len(items))
        if isinstance(items, EpisodeTable):
            return place.show_table(view, items).resumed(start)
        place.run.share(place.link, self._episodes)
        return view.resumed(start)

    @property
    def url(self) -> str | None:
        """That of the first item, if it is a file."""
        first = self._items[0] if isinstance(self._items, list | LocalFiles) and self._items else None
        return first.url if isinstance(first, File) else None

    def __str__(self) -> str:
        start = f", from {printable(self.url)} on" if self.url else ""
        return f"source(<{len(self._items)} items{start}>)"


def trace_lineage(link: Link) -> frozenset[str | int]:
    """What a chain shares with others over the same data: its links' tokens, and digests of its sources' URLs."""
    links = list(link.walk())
    urls = [one.stage.url for one in links if isinstance(one.stage, ListSource | FileSource)]
    return frozenset([*(one.token for one in links), *(digest([redacted(os.fspath(url))]) for url in urls if url)])


def find_paths(link: Link) -> Mapping[Any, int]:
    """The places of the bare paths that the link's chain starts from."""
    source = link.stages[0]
    return source.paths if isinstance(source, ListSource) else {}


def number_of(item: Any, paths: Mapping[Any, int], position: int) -> int:
    """An item's place in its source, where that can be told, and otherwise its position."""
    number = getattr(item, "number", paths.get(item, -1) if isinstance(item, str | PurePath) else -1)
    return number if isinstance(number, int) and number >= 0 else position


class IterableSource(Operation):
    """The items of an iterable, which is gone through anew for each pass."""

    _name_ = "source"

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items
        self._passes = 0
        self._node = NodeEpochs(items) if is_node(items) else None

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream.as_stream("a source that is an iterable"), catalogue=False, blocking=True)

    def _open_(self, place: Place, start: int) -> View:
        return NOTHING.streamed(mark_of("source"), self._iterate(place)).resumed(start)

    def _iterate(self, place: Place) -> Generator[Any, None, None]:
        items = self._items
        if self._node is None and isinstance(items, Iterator) and self._passes:
            raise RuntimeError("The source is an iterator, and has been used; pass something re-iterable.")
        self._passes = mine = self._passes + 1
        if self._node is not None:
            self._node.start_epoch(place.turn)
        seed_datapipe(items, place.key)
        if hasattr(items, "set_epoch"):
            items.set_epoch(place.turn)
        for position, item in enumerate(items):
            yield numbered(item, position)
            if self._node is not None and self._passes != mine:
                raise RuntimeError("The source is a node, which has one position, and peek() or another pipe moved it.")


@dataclass(eq=False)
class FileSource(Operation):
    """The files below a folder, which is listed once."""

    url: Location = field(repr=False)
    pattern: str
    sort_key: Callable[[str], Any]
    storage_options: Mapping[str, Any] | None = field(repr=False)

    _name_ = "list_files"

    def __str__(self) -> str:
        return f"list_files({redacted(os.fspath(self.url))!r}, {self.pattern!r})"

    def _list(self) -> tuple[Sequence[File], Mark]:
        files = find_files(self.url, self.pattern, self.sort_key, self.storage_options)
        return files, mark_of("list_files", files=len(files), names=digest(ids_of(files)))

    def _open_(self, place: Place, start: int) -> View:
        files, mark = place.once(self._list)
        return NOTHING.listing(mark, files).resumed(start)
