"""Episodes from the files of any format."""

from dataclasses import dataclass
from typing import cast

from episodepipes.base.errors import DataError
from episodepipes.chain.describe import call_of
from episodepipes.chain.indexing import FileOpener
from episodepipes.chain.opening import OneByOne
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode, Several
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.known import is_listed
from episodepipes.reading.format import Format
from episodepipes.storage.file import File, Location


@dataclass(eq=False)
class read(FileOpener):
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

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            raise TypeError(f"read takes an instance of a Format, not {self.format!r}.")
        super().__post_init__()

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

    def _episode(self, item: File | Location) -> Episode | Several:
        found = super()._episode(item)
        if isinstance(found, Episode) and found.lost and not self.max_errors:
            raise DataError(f"{found.location}: {found.lost}. To read what is whole, pass max_errors=1.")
        return found

    def _recipe(self) -> str | None:
        """None for a user's format, whose code may be another in the next run."""
        return self.format.recipe() if is_listed(self.format) else None

    def _saves_work(self) -> bool:
        return cast(KnownFormat, self.format).saves_work

    def _seal(self, episode: Episode) -> int:
        return cast(KnownFormat, self.format).seal(episode)
