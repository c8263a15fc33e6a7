"""Telling a dataset's layout from the names of its files."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from episodepipes.base.errors import DataError, StorageError, at_least, one_of, quoted, redacted
from episodepipes.formats.calvin.format import ANNOTATIONS, SPLITS
from episodepipes.formats.lerobot.metadata import INFO
from episodepipes.pipes.layouts import arrays, others
from episodepipes.pipes.layouts.found import Found, Recognised
from episodepipes.pipes.layouts.named_folders import NamedFolders
from episodepipes.pipes.layouts.places import files_of
from episodepipes.pipes.layouts.rlds import rlds
from episodepipes.pipes.layouts.zarr import zarr
from episodepipes.pipes.read import read
from episodepipes.pipes.read_calvin import read_calvin
from episodepipes.pipes.read_lerobot import read_lerobot
from episodepipes.pipes.read_tar import read_tar
from episodepipes.pipes.read_torch import read_torch
from episodepipes.pipes.source import source
from episodepipes.reading.format import Format
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import Folder


class _Layout(NamedTuple):
    sign: str
    pattern: str
    read: Callable[[Found], Recognised]
    beside: tuple[str, ...] = ()
    """The layouts that its other files would pass for."""

    def shown_by(self, file: File) -> bool:
        return bool(re.search(self.pattern, file.url, re.IGNORECASE))


def _plainly(name: str, reader: Callable[..., Any], **chosen: Any) -> Callable[[Found], Recognised]:
    return lambda found: found.read(name, found.reader(reader, **chosen))


_LAYOUTS = {
    "lerobot": _Layout(INFO, f"/{INFO}$", _plainly("LeRobot", read_lerobot), ("video", "table")),
    "calvin": _Layout(ANNOTATIONS, f"/{ANNOTATIONS}$", _plainly("CALVIN", read_calvin), ("npz", "table")),
    "gr1": _Layout("data.mdb", r"\.mdb$", others.gr1, ("table",)),
    "minerl": _Layout(
        "rendered.npz or univ.json", r"/(rendered\.npz|univ\.json)$", others.minerl, ("npz", "video", "table")
    ),
    "diamond": _Layout(
        "0.pt, 1.pt, ...",
        r"/\d+\.pt$",
        _plainly("DIAMOND", read_torch, meta=["info"], optional=["info"]),
        ("torch", "hdf5", "table"),
    ),
    "npz": _Layout("*.npz", r"\.npz$", arrays.npz, ("table",)),
    "torch": _Layout("*.pt", r"\.pth?$", arrays.torch, ("table",)),
    "hdf5": _Layout("*.hdf5, *.h5", r"\.(hdf5|h5)$", arrays.hdf5_files, ("table",)),
    "video": _Layout("*.mp4, *.mkv, ...", others.VIDEO, others.videos, ("table",)),
    "table": _Layout("*.csv, *.jsonl, *.parquet, ...", others.TABLE, arrays.tables),
    "rlds": _Layout("*.tfrecord-*", r"\.(tfrecords?|array_record|riegeli)(-[-\dof]+)?$", rlds, ("table",)),
    "zarr": _Layout(
        "*.zarr, *.zarr.zip", r"\.zarr(/|\.zip$)|/meta/episode_ends/|/zarr\.json$", zarr, ("table", "video")
    ),
    "minari": _Layout("data/*/part-0.arrow", r"/data/\d+/part-0\.(arrow|parquet)$", others.minari, ("table",)),
    "donkey": _Layout("*.catalog", r"\.catalog$", others.donkey, ("table",)),
    "tensordict": _Layout("*.memmap", r"\.memmap$", arrays.tensordict, ("table",)),
    "tar": _Layout("*.tar", r"\.(tar|tar\.(gz|bz2|xz|zst)|tgz)$", _plainly("tar shards", read_tar)),
    "pickle": _Layout("*.pkl", r"\.(pkl|pickle)$", arrays.pickled),
}
_FLAT = ("npz", "torch", "hdf5", "table", "pickle", "zarr", "tensordict")
_BY_THE_WAY = ("tar", "pickle")
"""Folders of other kinds often hold a backup or some statistics."""


class Located(NamedTuple):
    """A layout's files, none of which has been opened."""

    layout: str
    read: Callable[[Found], Recognised]
    found: Found

    def opened(self, files: list[File] | None = None) -> Recognised:
        return self.read(self.found if files is None else replace(self.found, files=files))


def located(
    url: Location | Sequence[Location],
    layout: str | Format | None,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    verify: bool = False,
) -> Located:
    at_least(0, max_errors=max_errors)
    if not isinstance(layout, Format):
        one_of((None, *_LAYOUTS, "flat"), layout=layout)
    if not (places := [url] if isinstance(url, str | os.PathLike) else list(url)):
        raise ValueError("open_dataset needs at least one place.")
    where, guessing = ", ".join(redacted(str(place)) for place in places), layout in (None, "flat")

    def found(files: list[File], listing: list[File]) -> Found:
        named = NamedFolders(Folder.at(place, storage_options).url for place in places)
        return Found(files, listing, named, max_errors, verify, options or {}, guessing, alone=len(files) == 1)

    def calvin(found: Found) -> Recognised:
        return Recognised("CALVIN", source(places) | found.reader(read_calvin, storage_options=storage_options))

    marks = [posixpath.join(folder, ANNOTATIONS) for folder in ("", *SPLITS)]
    if layout in (None, "calvin") and _in_each(places, storage_options, marks):  # which is too large to list
        return Located("calvin", calvin, found([], []))
    listing = files_of(places, storage_options)
    holds = quoted((file.id for file in listing), 5)
    if isinstance(layout, Format):
        name = type(layout).__name__
        if not (files := list(layout.recognise(listing))):
            raise DataError(f"{where}: {name} recognises none of its files. It holds {holds}.")
        return Located(name, _plainly(name, read, format=layout), found(files, listing))
    sought = {name: _LAYOUTS[name] for name in (_LAYOUTS if layout is None else _FLAT if guessing else [layout])}
    shown = _shown(sought, listing)
    if not shown and layout in (None, "zarr") and (groups := _in_each(places, storage_options, [".zgroup"])):
        shown = {"zarr": groups}
    if not shown:
        signs = "; ".join(f"{one.sign} ({name})" for name, one in sought.items())
        raise DataError(f"{where}: is in no known layout. It holds {holds}, and none of: {signs}.")
    if len(shown) > 1:
        kinds = " and ".join(f"{name} ({files[0].id})" for name, files in shown.items())
        raise DataError(f"{where}: holds {kinds}; choose one as the layout, or give a folder with just one.")
    ((name, files),) = shown.items()
    return Located(name, _LAYOUTS[name].read, found(files, listing))


def _in_each(places: Sequence[Location], options: Mapping[str, Any] | None, paths: list[str]) -> list[File]:
    """One of these files in each place, or else none. Some servers forbid what is missing."""
    found = []
    with suppress(StorageError):  # a real fault shows in the listing
        for folder in (Folder.at(place, options) for place in places):
            if (file := next(filter(None, map(folder.find, paths)), None)) is None:
                break
            found.append(file)
    return found if len(found) == len(places) else []


def _shown(sought: Mapping[str, _Layout], listing: list[File]) -> dict[str, list[File]]:
    """The layouts that are there in their own right, each with the files that show it."""
    shown = {name: files for name, one in sought.items() if (files := list(filter(one.shown_by, listing)))}
    passed = {name for other in shown for name in _LAYOUTS[other].beside}
    if "video" in shown and {*map(others.stem, shown.get("npz", ()))} <= {*map(others.stem, shown["video"])}:
        passed.add("npz")
    if minor := [name for name in _BY_THE_WAY if name in shown][:1]:
        stems = tuple(map(others.stem, shown[minor[0]]))
        notes = all(file.name.endswith(".json") or file.id.startswith(stems) for file in shown.get("table", ()))
        if notes and shown.keys() <= {"table", *_BY_THE_WAY}:
            return {minor[0]: shown[minor[0]]}
    return {name: files for name, files in shown.items() if name not in (*passed, *_BY_THE_WAY)}
