"""Episodes from the files of any format."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from episodepipes.chain.describe import call_of
from episodepipes.chain.opening import OneByOne, Opener
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.reading.format import Format
from episodepipes.reading.naming import lacks_name, name_episode, name_table
from episodepipes.storage.file import File, Location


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

    def __str__(self) -> str:
        if self._name_ == "read":
            return super().__str__()
        return call_of(self._name_, self.format, *([f"max_errors={self.max_errors}"] if self.max_errors else []))

    def __ror__(self, pipe: Pipe[File | Location]) -> Pipe[Episode]:
        opened = super().__ror__(pipe)
        return opened | OneByOne("read") if self.format.many else opened

    def _episode(self, item: File | Location) -> Episode | Several:
        if (file := self.format.find(item, self.storage_options)) not in self._opened:
            self._opened[file] = self._check_found(self.format.open(file), file)
        return self._opened[file]

    def _check_found(self, found: object, file: Any) -> Episode | Several:
        if isinstance(found, Episode) and not self.format.many:
            return name_episode(found, file)
        if isinstance(found, Sequence) and self.format.many:
            if isinstance(found, EpisodeTable):
                return Several(name_table(found, file))
            if all(isinstance(episode, Episode) for episode in found):
                return Several(
                    [name_episode(one, file, k) if lacks_name(one.id) else one for k, one in enumerate(found)]
                )
        raise TypeError(
            f"{type(self.format).__name__}.open gave {type(found).__name__}; it gives an Episode, or a list of them "
            "if the format sets many = True."
        )
