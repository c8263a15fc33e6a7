"""Episodes from the files of any format."""

import re
from collections.abc import Generator, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import summary
from episodepipes.chain.describe import call_of
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import Stage
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.pipes.opening import Opener
from episodepipes.reading.format import Format
from episodepipes.storage.file import File, Location
from episodepipes.storage.remote.store import any_remote

_NAMED_IN_STATES = ("read_lerobot", "read_calvin", "read_lmdb")
"""A saved state has these readers' episodes under the reader's name, and those of any other under "episodes"."""


@dataclass(eq=False)
class read(Opener[File | Location]):
    """Open each file as `format` says. Remote files are opened many at a time, and a slow start shows its progress.

    Up to `max_errors` damaged files are skipped. `storage_options` serves items that are URLs.

    >>> import episodepipes as ep
    >>> class Sizes(ep.Format):
    ...     def open(self, file):
    ...         return ep.Episode.from_arrays({"size": [file.size]})
    >>> _ = (folder / "a").write_text("abc")
    >>> (ep.list_files(folder) | ep.read(Sizes())).peek()["size"][:]
    array([3])
    """

    format: Format

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.format, Format):
            raise TypeError(f"read takes an instance of a Format, not {self.format!r}.")
        self._opened: dict[Hashable, Episode | Several] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}  # a column may refer to its reader, and must not bring all others along

    @property
    def _name_(self) -> str:
        """A built-in format is read under the name that the user calls, such as `read_npz`."""
        return (isinstance(self.format, KnownFormat) and self.format.reader) or "read"

    def _described_(self) -> str:
        if self._name_ == "read":
            return super()._described_()
        return call_of(self._name_, self.format, *([f"max_errors={self.max_errors}"] if self.max_errors else []))

    def _parts_(self) -> tuple[Stage[Any, Any], ...]:
        mark = self._name_ if self._name_ in _NAMED_IN_STATES else "episodes"
        return (*super()._parts_(), OneByOne(mark)) if self.format.many else super()._parts_()

    def _episode(self, item: File | Location) -> Episode | Several:
        if (file := self.format.find(item, self.storage_options)) not in self._opened:
            self._opened[file] = self._checked(self.format.open(file), file)
        return self._opened[file]

    def _checked(self, found: object, file: Any) -> Episode | Several:
        if isinstance(found, Episode) and not self.format.many:
            return _named(found, file)
        if isinstance(found, Sequence) and self.format.many:
            if isinstance(found, EpisodeTable):
                return Several(_name_table(found, file))
            if all(isinstance(episode, Episode) for episode in found):
                return Several([_named(one, file, k) if _lacks_name(one.id) else one for k, one in enumerate(found)])
        raise TypeError(
            f"{type(self.format).__name__}.open gave {type(found).__name__}; it gives an Episode, or a list of them "
            "if the format sets many = True."
        )


def _lacks_name(id: str) -> bool:
    """Whether an id is empty, or is that of a piece which `cut_up` took from an episode with none."""
    return re.fullmatch(r"(/\d+)*", id) is not None


def _complete_id(id: str, file: Any, k: int | None) -> str:
    if not _lacks_name(id):
        return id
    name = (file.id or file.name) if isinstance(file, File) else str(file)
    return name if k is None else name + (id or f"/{k}")


def _name_table(table: EpisodeTable, file: Any) -> EpisodeTable:
    """Name a table's episodes after their file, if they have no names. None of them is made."""
    if not len(table) or not _lacks_name(table.ids[0]):
        return table
    ids = [_complete_id(id, file, k) for k, id in enumerate(table.ids)]
    return EpisodeTable(ids, table.lengths, partial(_make_named, table, file), table.numbers)


def _make_named(table: EpisodeTable, file: Any, k: int) -> Episode:
    return _named(table[k], file, k)


def _named(episode: Episode, file: Any, k: int | None = None) -> Episode:
    """Episode `k` of the file, or its only one."""
    location = str(file) if k is None else f"{file}, episode {k}"
    unplaced = episode.location == episode.id or episode.location.partition(", ")[0] == "episode"
    return replace(
        episode,
        id=_complete_id(episode.id, file, k),
        location=location if unplaced else episode.location,
        number=getattr(file, "number", -1) if k is None else episode.number,
        file=file if isinstance(file, File) else None,
    )


class OneByOne(Stage[Several, Episode]):
    """Episode k of item f has the number f * 2**32 + k, where k is the episode's own number if it has one."""

    _name_ = "episodes"
    _helper_ = True

    def __init__(self, mark: str) -> None:
        self._mark = mark

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        traits = replace(self._recounted_(upstream), weight=1)
        return traits if upstream.indexable and upstream.catalogue else traits.as_stream(self._mark)

    def _view_(self, upstream: View, place: Place) -> View:
        def tables() -> Generator[tuple[EpisodeTable, Ints], None, None]:
            with closing(place.values(upstream)) as items:
                for item in items:
                    table = EpisodeTable.of(item.episodes)
                    yield table, item.number * 2**32 + np.where(table.numbers < 0, np.arange(len(table)), table.numbers)

        def stream() -> Generator[Episode, None, None]:
            with closing(tables()) as each:
                for table, numbers in each:
                    yield from table.relabel(numbers=numbers)

        def index() -> tuple[EpisodeTable, str]:
            with SlowProgress("Opening", upstream.size, "file") as progress:  # remote files have a bar already
                found = list(tables() if any_remote() else progress.over(tables()))
            parts, numbers = [table for table, _ in found], [numbers for _, numbers in found]
            table = EpisodeTable.concatenate(parts).relabel(numbers=np.concatenate([np.empty(0, np.int64), *numbers]))
            return table, f"{self._mark} of {summary(table, np.cumsum([0, *map(len, parts)]))}"

        if not place.link.traits.indexable:
            return replace(upstream.streamed(self._mark, stream()), table=None)
        table, mark = place.once(index)
        return place.show_table(upstream.listing(mark, table), table)
