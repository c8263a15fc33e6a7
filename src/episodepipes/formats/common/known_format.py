"""What a built-in format adds to `Format`, so that `open_dataset` can choose it and give it its arguments."""

import posixpath
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from episodepipes.extending import DataError, Episode, File, Format, Location, Places, quoted, select_files

T = TypeVar("T")
F = TypeVar("F", bound="KnownFormat")

_FILES_ASKED = 3
_FILES_TRIED = 16  # of which damaged ones are passed over


@dataclass(frozen=True)
class Partner:
    """The arguments of a `join` that keeps all of the episode's steps, with a file in the episode's folder."""

    path: str
    format: Format
    alignment: Mapping[str, Any]


@dataclass(frozen=True)
class Arrangement:
    """How a dataset's files become episodes. `open_dataset` makes a stage of each field that is set, in this order."""

    title: str
    """The layout in words, as `inspect` shows it."""
    files: Sequence[File | Location]
    format: Format
    may_skip_files: bool = True
    """Whether `max_errors` applies to the reader."""
    check: Callable[[Episode], None] | None = None
    """Is shown each episode that the reader opens. Its `repr` must name all that it goes by."""
    partner: Partner | None = None
    pictures: Sequence[str] = ()
    """The keys for `load_pictures`."""
    count_filled: Callable[[Episode], int] | None = None
    """Gives the rows of a file that are in use."""
    unstack: Mapping[str, Any] | None = None
    cut: Mapping[str, Any] | None = None
    choose_cut: Callable[[Episode], Mapping[str, Any]] | None = None
    """Gives each file's own arguments in place of `cut`. Its `repr` must name all that it goes by."""


@dataclass(frozen=True)
class Found:
    """The files that a format has recognised, and what the user asked of them."""

    files: Sequence[File]
    listing: Sequence[File]
    """All files of the places, or none if the format was found by its markers and is too large to list."""
    places: Places
    alone: bool
    """Whether the dataset is one file."""
    guessing: bool
    """Whether to look for more than the layout that was asked for, such as several episodes in a file."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The user's arguments for the reader."""
    max_errors: int = 0
    verify: bool = False
    unfiltered: Sequence[File] = ()
    """The listing with the files that `exclude=` has taken out of it."""

    def configure(self, format: F, **chosen: Any) -> F:
        """Copy a format with the `chosen` arguments, and with the user's, which win."""
        accepted = {argument.name for argument in fields(format)}
        if unknown := self.options.keys() - accepted:
            reader = format.reader or type(format).__name__
            raise ValueError(f"This layout is read by {reader}, which takes no {quoted(sorted(unknown))}.")
        if self.verify and "verify" in accepted:
            chosen["verify"] = True
        return replace(format, **chosen | dict(self.options))

    def take_options(self, *names: str) -> tuple[dict[str, Any], "Found"]:
        """Split off the options that are for something else than the reader."""
        rest = {name: value for name, value in self.options.items() if name not in names}
        return {name: self.options[name] for name in names if name in self.options}, replace(self, options=rest)

    def poll_files(self, ask: Callable[[File], T], otherwise: T) -> T:
        """Give the commonest answer of the first few sound files. Damage is left for the reader to report."""
        answers: list[T] = []
        for file in self.files[:_FILES_TRIED]:
            with suppress(DataError):
                answers.append(ask(file))
            if len(answers) == _FILES_ASKED:
                break
        return max(answers, key=answers.count, default=otherwise)


@dataclass(eq=False)
class KnownFormat(Format):
    """A format that `open_dataset` asks unbidden. Its fields are the arguments of its reader."""

    layout: ClassVar[str]
    """Its name in `open_dataset(layout=)`."""
    title: ClassVar[str]
    sign: ClassVar[str]
    """The files that show it, for the error that lists what was looked for."""
    reader: ClassVar[str | None] = None
    """The name of its public stage, if it has one."""
    companions: ClassVar[tuple[str, ...]] = ("table",)
    """The layouts that its other files would pass for."""
    also_reads: ClassVar[str | None] = None
    """A pattern that is found in the ids of the dataset's files that `recognise` does not give."""
    incidental: ClassVar[bool] = False
    """Whether its files often lie in datasets of other formats, as a backup or some statistics do."""
    markers: ClassVar[tuple[str, ...]] = ()
    """Paths within a folder that show the format where a listing cannot: they are hidden, or it is `too_large`."""
    too_large: ClassVar[bool] = False
    indexed: ClassVar[bool] = False
    """Whether a file's episodes depend on no other file, but for those that it stands for."""
    saves_work: ClassVar[bool] = True
    """With `many`: whether `open` keeps its work by `File.index`."""
    stands_in: ClassVar[str | None] = None
    """A pattern for the names of the files that are read with others from their folder, a `Partner` included."""

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        """Match `suffixes` against the whole URL, in any case, so that one may name the file's folder too."""
        return select_files(files, self.suffixes, lambda url: url.lower().endswith(self.suffixes))

    def recipe(self) -> str | None:
        """Name the format with its arguments, alike in every run. None if each run must open all files itself."""
        if not self.indexed or getattr(self, "verify", False):
            return None
        return write_recipe(self)

    def seal(self, episode: Episode) -> int:
        """A checksum of an episode's keys, for a format that opens a file which was replaced after it was listed."""
        return 0

    def accounts_for(self, own: Sequence[File], layout: str, others: Sequence[File]) -> bool:
        """Whether `others`, which pass for another layout, belong to the dataset of this format's `own` files."""
        if layout not in self.companions:
            return False
        if not self.incidental:
            return True
        stems = tuple(map(stem_of, own))
        return all(file.name.endswith(".json") or file.id.startswith(stems) for file in others)

    def arrange(self, found: Found) -> Arrangement:
        """Decide how the recognised files are read. It may look into a few of them."""
        return Arrangement(self.title, found.files, found.configure(self))


def write_recipe(instance: Any) -> str | None:
    """Name a format or a stage with the arguments that decide its episodes. None unless those are plain data."""
    names = [one.name for one in fields(instance) if one.name not in ("max_errors", "storage_options")]
    with suppress(TypeError):
        return f"{type(instance).__qualname__} {_as_plain({name: getattr(instance, name) for name in names})!r}"
    return None


def _as_plain(value: Any) -> Any:
    """An argument as data whose `repr` tells it from any other, or else a `TypeError`."""
    if isinstance(value, str | int | float | np.dtype | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(_as_plain, value))
    if isinstance(value, dict | Mapping):  # late, as the first test against an abstract class visits all its subclasses
        return {key: _as_plain(one) for key, one in value.items()}
    if isinstance(value, Set):
        return _as_plain(sorted(value))
    if isinstance(value, type):
        return np.dtype(value)
    raise TypeError(value)


def stem_of(file: File) -> str:
    return posixpath.splitext(file.id)[0]
