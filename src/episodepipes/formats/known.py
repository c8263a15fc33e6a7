"""The built-in formats, and choosing the one that a dataset is in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import filterfalse
from typing import Any, TypeGuard

from episodepipes.extending import (
    DataError,
    File,
    Format,
    Places,
    at_least,
    lists_of_names,
    one_of,
    quoted,
    select_files,
)
from episodepipes.formats.bags.format import Bags
from episodepipes.formats.calvin.format import Calvin
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.picture_files import PICTURE
from episodepipes.formats.diamond.format import Diamond
from episodepipes.formats.donkey.format import Donkey
from episodepipes.formats.folder.format import Folders
from episodepipes.formats.gr1.format import GR1
from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.formats.left_out import exclude_files, list_left_out, warn_of_left_out
from episodepipes.formats.lerobot.format import LeRobot
from episodepipes.formats.minari.format import MinariArrow
from episodepipes.formats.minerl.format import MineRlRecording, MineRlRelease
from episodepipes.formats.npz.format import Npz
from episodepipes.formats.pickle_lists.format import EpisodeLists, Npy
from episodepipes.formats.rlds.format import Rlds
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.tar.format import Tar
from episodepipes.formats.tensordict.format import MappedTensorDict
from episodepipes.formats.torch.format import TorchFile
from episodepipes.formats.video.format import Videos
from episodepipes.formats.zarr.format import Zarr

_FOLDERS = Folders()
FORMATS: tuple[KnownFormat, ...] = (
    *(LeRobot(), Calvin(), GR1, MineRlRelease(), MineRlRecording(), Diamond(), Npz(), TorchFile(), Hdf5(), Videos()),
    *(Tables(), Rlds(), Zarr(), MinariArrow(), Donkey(), MappedTensorDict(), Tar(), EpisodeLists(), Bags()),
    *(Npy(), _FOLDERS),
)
_FLAT = ("npz", "torch", "hdf5", "table", "pickle", "npy", "zarr", "tensordict")
"""The layouts that `layout="flat"` stands for."""
_PATTERNS = 'episodes= with a pattern for their folders or names, such as "*/*", or ["videos/*", "logs/run_*"]'

_Claims = dict[KnownFormat, Sequence[File]]
"""Formats, each with the files that it recognises."""


@dataclass(frozen=True)
class Recognised:
    """A dataset's format and files, before any is opened."""

    format: Format
    found: Found
    report: Callable[[Sequence[str]], None] | None = None
    """Is told the ids of the files that are left out."""

    def narrow(self, files: Sequence[File]) -> "Recognised":
        return replace(self, found=replace(self.found, files=files), report=None)

    def arrange(self) -> Arrangement:
        if isinstance(self.format, KnownFormat):
            arranged = self.format.arrange(self.found)
            if self.report is not None:
                ids = list_left_out(self.found.listing, self.found.files, self.format.also_reads)
                self.report(list(filterfalse(PICTURE.search, ids)) if arranged.pictures else ids)
            return arranged
        name = type(self.format).__name__
        if self.found.options:
            raise ValueError(f"Give {name} its arguments itself, and not {quoted(self.found.options)} beside it.")
        return Arrangement(name, self.found.files, self.format)


def is_listed(format: Format) -> TypeGuard[KnownFormat]:
    """Whether a format is of one of the classes in `FORMATS` itself, and not of a user's subclass."""
    return any(type(format) is type(known) for known in FORMATS)


def recognise_dataset(
    places: Places, layout: str | Format | None, options: Mapping[str, Any], max_errors: int, verify: bool = False
) -> Recognised:
    """Ask the formats that `layout` allows which files they recognise, and refuse unless one is left."""
    at_least(0, max_errors=max_errors)
    options = dict(options)
    lists_of_names(exclude=(exclude := options.pop("exclude", None)))

    list_all = cache(places.list_files)

    def list_files() -> Sequence[File]:
        return exclude_files(list_all(), exclude) if exclude else list_all()

    if isinstance(layout, Format):
        format, files, listing = _ask_one(layout, places, list_files())
    else:
        format, files, listing = _ask_all(layout, places, list_files, options)
    found = Found(files, listing, places, len(files) == 1, layout in (None, "flat"), options, max_errors, verify)
    found = replace(found, unfiltered=list_all() if listing else ())
    warn = partial(warn_of_left_out, places, format is _FOLDERS)
    return Recognised(format, found, warn if layout in (None, "folder") else None)


def _ask_one(format: Format, places: Places, listing: Sequence[File]) -> tuple[Format, Sequence[File], Sequence[File]]:
    if not (files := list(format.recognise(listing))):
        raise DataError(f"{places}: {type(format).__name__} recognises none of its files. It holds {_sample(listing)}.")
    return format, files, listing


def _ask_all(
    layout: str | None, places: Places, list_files: Callable[[], Sequence[File]], options: Mapping[str, Any]
) -> tuple[Format, Sequence[File], Sequence[File]]:
    one_of((None, *dict.fromkeys(format.layout for format in FORMATS), "flat"), layout=layout)
    allowed = _FLAT if layout == "flat" else (layout,)
    formats = [format for format in FORMATS if layout is None or format.layout in allowed]
    listing: Sequence[File] = ()
    if not (claims := _find_markers([format for format in formats if format.too_large], places)):
        listing = list_files()
        claims = {one: files for one in formats if one is not _FOLDERS and (files := one.recognise(listing))}
        claims = _find_parts(layout, listing, claims, options) or _settle(claims)
    if not claims and layout == "folder":
        raise DataError(f"{places}: its paths show no episodes. It holds {_sample(listing)}. Pass {_PATTERNS}.")
    if not claims and not (claims := _find_markers([format for format in formats if not format.too_large], places)):
        signs = "; ".join(f"{format.sign} ({format.layout})" for format in formats)
        raise DataError(f"{places}: is in no known layout. It holds {_sample(listing)}, and none of: {signs}.")
    if len(claims) > 1:
        kinds = " and ".join(f"{format.layout} ({files[0].id})" for format, files in claims.items())
        raise DataError(
            f"{places}: holds {kinds}; choose one as the layout, or give a folder with just one. "
            f'If they are parts of the same episodes, pass layout="folder" and {_PATTERNS}.'
        )
    return *claims.popitem(), listing


def _find_parts(layout: str | None, listing: Sequence[File], claims: _Claims, options: Mapping[str, Any]) -> _Claims:
    """Claim for `Folders` the files that are parts of episodes, unless a format with a layout of its own is there."""
    if layout == "video":  # which brings the tables that have the videos' names
        both = Videos.suffixes + Tables.suffixes
        listing = select_files(listing, both, lambda url: url.lower().endswith(both))
    elif layout not in (None, "folder") or any(format.layout not in _FOLDERS.companions for format in claims):
        return {}
    sets = _FOLDERS.find_episodes(listing, options, guessing=layout != "folder")
    if layout == "video" and not any(files.id.lower().endswith(Videos.suffixes) for files in sets):
        return {}
    return {_FOLDERS: sets} if sets else {}


def _find_markers(formats: Sequence[KnownFormat], places: Places) -> _Claims:
    return {format: files for format in formats if (files := places.find_in_each(format.markers))}


def _settle(claims: _Claims) -> _Claims:
    """Keep the formats that are there in their own right. An incidental one is, if it is the first and all there is."""
    main = {format: files for format, files in claims.items() if not format.incidental}
    fallback = dict([claim for claim in claims.items() if claim[0] not in main][:1])
    rivals = main | fallback

    def is_accounted_for(format: KnownFormat) -> bool:
        others = (other for other in rivals if other is not format)
        return any(other.accounts_for(claims[other], format.layout, claims[format]) for other in others)

    return {format: files for format, files in main.items() if not is_accounted_for(format)} or fallback


def _sample(listing: Sequence[File]) -> str:
    return quoted((file.id for file in listing), 5)
