"""The built-in formats, and choosing the one that a dataset is in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from episodepipes.extending import DataError, File, Format, Places, at_least, one_of, quoted
from episodepipes.formats.calvin.format import Calvin
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.diamond.format import Diamond
from episodepipes.formats.donkey.format import Donkey
from episodepipes.formats.gr1.format import GR1
from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.formats.lerobot.format import LeRobot
from episodepipes.formats.minari.format import MinariArrow
from episodepipes.formats.minerl.format import MineRlRecording, MineRlRelease
from episodepipes.formats.npz.format import Npz
from episodepipes.formats.pickle_lists.format import EpisodeLists
from episodepipes.formats.rlds.format import Rlds
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.tar.format import Tar
from episodepipes.formats.tensordict.format import MappedTensorDict
from episodepipes.formats.torch.format import TorchFile
from episodepipes.formats.video.format import Videos
from episodepipes.formats.zarr.format import Zarr

FORMATS: tuple[KnownFormat, ...] = (
    *(LeRobot(), Calvin(), GR1, MineRlRelease(), MineRlRecording(), Diamond(), Npz(), TorchFile(), Hdf5(), Videos()),
    *(Tables(), Rlds(), Zarr(), MinariArrow(), Donkey(), MappedTensorDict(), Tar(), EpisodeLists()),
)
_FLAT = ("npz", "torch", "hdf5", "table", "pickle", "zarr", "tensordict")
"""The layouts that `layout="flat"` stands for."""

_Claims = dict[KnownFormat, Sequence[File]]
"""Formats, each with the files that it recognises."""


@dataclass(frozen=True)
class Recognised:
    """A dataset's format and files, before any is opened."""

    format: Format
    found: Found

    def narrow(self, files: Sequence[File]) -> "Recognised":
        return replace(self, found=replace(self.found, files=files))

    def arrange(self) -> Arrangement:
        if isinstance(self.format, KnownFormat):
            return self.format.arrange(self.found)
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
    format, files, listing = _ask_one(layout, places) if isinstance(layout, Format) else _ask_all(layout, places)
    guessing = layout in (None, "flat")
    return Recognised(format, Found(files, listing, places, len(files) == 1, guessing, options, max_errors, verify))


def _ask_one(format: Format, places: Places) -> tuple[Format, Sequence[File], Sequence[File]]:
    listing = places.list_files()
    if not (files := list(format.recognise(listing))):
        raise DataError(f"{places}: {type(format).__name__} recognises none of its files. It holds {_sample(listing)}.")
    return format, files, listing


def _ask_all(layout: str | None, places: Places) -> tuple[Format, Sequence[File], Sequence[File]]:
    one_of((None, *dict.fromkeys(format.layout for format in FORMATS), "flat"), layout=layout)
    allowed = _FLAT if layout == "flat" else (layout,)
    formats = [format for format in FORMATS if layout is None or format.layout in allowed]
    listing: Sequence[File] = ()
    if not (claims := _find_markers([format for format in formats if format.too_large], places)):
        listing = places.list_files()
        claims = _settle({format: files for format in formats if (files := format.recognise(listing))})
    if not claims and not (claims := _find_markers([format for format in formats if not format.too_large], places)):
        signs = "; ".join(f"{format.sign} ({format.layout})" for format in formats)
        raise DataError(f"{places}: is in no known layout. It holds {_sample(listing)}, and none of: {signs}.")
    if len(claims) > 1:
        kinds = " and ".join(f"{format.layout} ({files[0].id})" for format, files in claims.items())
        raise DataError(f"{places}: holds {kinds}; choose one as the layout, or give a folder with just one.")
    return *claims.popitem(), listing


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
