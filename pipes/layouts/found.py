"""What a layout is given, and what it gives."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from episodepipes.base.errors import DataError, quoted
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode
from episodepipes.pipes.layouts.named_folders import NamedFolders
from episodepipes.pipes.source import source
from episodepipes.storage.file import File

T = TypeVar("T")


class Recognised(NamedTuple):
    name: str
    episodes: Pipe[Episode]


@dataclass(frozen=True)
class Found:
    files: list[File]
    """Those that show the layout."""
    listing: list[File]
    named: NamedFolders
    max_errors: int
    verify: bool
    options: Mapping[str, Any]
    """The user's arguments for the reader."""
    guessing: bool
    """Whether to look for more than the layout that was asked for, such as several episodes in a file."""
    alone: bool
    """Whether the dataset is one file."""

    def reader(self, kind: Callable[..., T], **chosen: Any) -> T:
        accepted = inspect.signature(kind).parameters
        if unknown := self.options.keys() - accepted.keys():
            raise ValueError(f"This layout is read by {kind.__name__}, which takes no {quoted(sorted(unknown))}.")
        care = {"max_errors": self.max_errors, "verify": self.verify}
        return kind(**{name: value for name, value in care.items() if name in accepted} | chosen | dict(self.options))

    def read(self, name: str, stage: Any) -> Recognised:
        return Recognised(name, source(numbered(self.files)) | stage)

    def taking(self, *names: str) -> tuple[dict[str, Any], "Found"]:
        """Those options that are for something else than the reader, and the rest."""
        rest = {name: value for name, value in self.options.items() if name not in names}
        return {name: self.options[name] for name in names if name in self.options}, replace(self, options=rest)

    def usual(self, look: Callable[[File], T], otherwise: T) -> T:
        """What most of the first three sound files show. Damage is left for the reader to report."""
        shown: list[T] = []
        for file in self.files[:16]:
            with suppress(DataError):
                shown += [look(file)] if len(shown) < 3 else []
        return max(shown, key=shown.count, default=otherwise)


def numbered(files: list[File]) -> list[File]:
    return [replace(file, number=number) for number, file in enumerate(files)]
