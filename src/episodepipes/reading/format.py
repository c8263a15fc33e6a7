"""The contract for a way of storing episodes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from episodepipes.core.episode import Episode
from episodepipes.storage.file import File, Location, as_file


class Format(ABC):
    """How to tell a dataset's files and open them, for `read(format)` and `open_dataset(layout=format)`.

    - `suffixes` are the endings of its files' names. For any other rule, override `recognise`.
    - Set `many` if a file holds several episodes.

    >>> import numpy as np, episodepipes as ep
    >>> class Rewards(Format):
    ...     suffixes = (".txt",)
    ...     def open(self, file):
    ...         with file.open() as stream:
    ...             return Episode.from_arrays({"reward": np.loadtxt(stream)})
    >>> _ = (folder / "run.txt").write_text("0\\n1\\n")
    >>> ep.open_dataset(folder, layout=Rewards()).peek()
    <Episode 'run.txt': 2 steps of "reward">
    """

    suffixes: tuple[str, ...] = ("",)
    many: bool = False

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        """Those to open, among all that are below a folder."""
        return [file for file in files if file.name.endswith(self.suffixes)]

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Hashable:
        """What `open` is to get for a listed file, a path or a URL: the `File`, unless this gives a `Folder`, say."""
        return as_file(item, storage_options)

    @abstractmethod
    def open(self, file: Any) -> Episode | Sequence[Episode]:
        """Its episode, or with `many` a list or an `EpisodeTable`. Read only headers, and raise `DataError` on damage.

        It is called once for each file, perhaps on many threads. An episode with no id is named after the file.
        """
