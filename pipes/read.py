"""Episodes from the files of any format."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, cast

from episodepipes.chain.describe import call_of
from episodepipes.chain.indexing import LEAST_FILES, FileIndex, index_files
from episodepipes.chain.link import Place
from episodepipes.chain.opening import INDEX, OneByOne, Opener
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.together import work_together
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode, Several
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.known import is_listed
from episodepipes.reading.format import Format
from episodepipes.reading.naming import open_named
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import LocalFiles

_MOST_OPEN = 2**14  # files, each of which takes some kilobytes


@dataclass(eq=False)
class read(Opener[File | Location]):
    """Open each file as `format` says. Remote files are opened many at a time, and a slow start shows its progress.

    Up to `max_errors` damaged files are skipped. `storage_options` serves items that are URLs. What a built-in format
    finds in many files is saved in the disk cache, and a later run opens only those that it reads.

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
        self._kept: dict[Hashable, Episode | Several] = {}
        self._keeps_all = self.format.many or self._recipe() is None
        """Otherwise a file is opened again once it is forgotten."""

    @cached_property
    def _open_lately(self) -> Callable[[Hashable], Episode | Several]:
        return lru_cache(_MOST_OPEN)(partial(open_named, self.format))

    def __getstate__(self) -> dict[str, Any]:
        # A column may refer to its reader, and must not bring all others along.
        return {name: value for name, value in vars(self).items() if name != "_open_lately"} | {"_kept": {}}

    @property
    def _name_(self) -> str:
        """A built-in format is read under the name that the user calls, such as `read_npz`."""
        return (isinstance(self.format, KnownFormat) and self.format.reader) or "read"

    def __str__(self) -> str:
        if self._name_ == "read":
            return super().__str__()
        return call_of(self._name_, self.format, *([f"max_errors={self.max_errors}"] if self.max_errors else []))

    def __ror__(self, pipe: Pipe[File | Location]) -> Pipe[Episode]:
        opened = super().__ror__(pipe)
        return opened | OneByOne("read") if self.format.many else opened

    def _open_(self, place: Place, start: int) -> View:
        view, incoming, index = super()._open_(place, start), place.link.incoming, None
        if place.gathered and incoming.fixed and incoming.listable and not (start or place.link.traits.workers):
            index = place.once(partial(self._index, place), INDEX)
        if place.gathered and not incoming.fixed:  # each epoch will ask for them all
            self._keeps_all = True
        return view if index is None or index.errors else place.show_table(view, index.table)

    def _index(self, place: Place) -> FileIndex | None:
        """The saved table of files of one episode. Files of many have their own, which are only made side by side."""
        if (recipe := self._recipe()) is None:
            return None
        files = place.upstream().all_items()
        if not (isinstance(files, LocalFiles) or all(isinstance(file, File) for file in files)):
            return None
        if not self.format.many:
            return index_files(files, self, recipe, place.run.workspace) if len(files) >= LEAST_FILES else None
        if len(files) > 1 and not files[0].remote:
            work_together({(recipe, file.identity): partial(self._examine, file) for file in files})
        return None

    def _recipe(self) -> str | None:
        """None for a user's format, whose code may be another in the next run."""
        return self.format.recipe() if is_listed(self.format) else None

    def _seal(self, episode: Episode) -> int:
        return cast(KnownFormat, self.format).seal(episode)

    def _episode(self, item: File | Location) -> Episode | Several:
        file = self.format.find(item, self.storage_options)
        if not self._keeps_all:
            return self._open_lately(file)
        if file not in self._kept:
            self._kept[file] = open_named(self.format, file)
        return self._kept[file]
