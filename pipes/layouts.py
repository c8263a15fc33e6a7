"""Telling a dataset's layout from its files, and the chain that reads each."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from episodepipes.base.errors import DataError, at_least, one_of, quoted
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode
from episodepipes.formats import hdf5
from episodepipes.formats.lerobot.metadata import INFO
from episodepipes.formats.lmdb_columns import kinds_of_key
from episodepipes.formats.lmdb_handles import get_values
from episodepipes.formats.npz import read_arrays
from episodepipes.formats.step_files import ANNOTATIONS, SPLITS
from episodepipes.pipes.join import join
from episodepipes.pipes.list_files import list_files
from episodepipes.pipes.read import read
from episodepipes.pipes.read_calvin import read_calvin
from episodepipes.pipes.read_hdf5 import read_hdf5
from episodepipes.pipes.read_lerobot import read_lerobot
from episodepipes.pipes.read_lmdb import read_lmdb
from episodepipes.pipes.read_npz import read_npz
from episodepipes.pipes.read_table import read_table
from episodepipes.pipes.read_torch import read_torch
from episodepipes.pipes.read_video import read_video
from episodepipes.pipes.source import source
from episodepipes.reading.format import Format
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import Folder

T = TypeVar("T")


class Recognised(NamedTuple):
    name: str
    episodes: Pipe[Episode]


class _Found(NamedTuple):
    files: list[File]
    """Those that show the layout."""
    listing: list[File]
    max_errors: int
    verify: bool

    @property
    def care(self) -> dict[str, Any]:
        """The arguments of a reader of zip files."""
        return {"max_errors": self.max_errors, "verify": self.verify}

    def usual(self, look: Callable[[File], T], otherwise: T) -> T:
        """What most of the first three sound files show. Damage is left for the reader to report."""
        shown: list[T] = []
        for file in self.files[:16]:
            with suppress(DataError):
                shown += [look(file)] if len(shown) < 3 else []
        return max(shown, key=shown.count, default=otherwise)


def _gr1(found: _Found) -> Recognised:
    if None in get_values(file := found.files[0], [b"cur_step", b"cur_episode_0"]):
        raise DataError(f"{file}: is not GR-1's LMDB, so give read_lmdb its key templates; {kinds_of_key(file)}.")
    cameras = ("rgb_static", "rgb_gripper")
    keys = {name: name + "_{step}" for name in (*cameras, "abs_action", "rel_action", "robot_obs", "scene_obs")}
    keys |= {name: name + "_{episode}" for name in ("inst", "inst_token", "inst_emb")}
    keys = {name: key for name, key in keys.items() if get_values(file, [key.format(step=0, episode=0).encode()])[0]}
    jpegs = {name: ("pickle", "jpeg") for name in cameras if name in keys}
    reader = read_lmdb(keys, codecs=jpegs, episode_key="cur_episode_{step}", last_step_key="cur_step")
    return Recognised("GR-1's LMDB", source(found.files) | reader)


def _minerl(found: _Found) -> Recognised:
    released = [file for file in found.files if file.name == "rendered.npz"]
    logs = _numbered(released or found.files)
    errors = found.max_errors
    reader = read_npz(length_from="reward", **found.care) if released else read_table(records="tick", max_errors=errors)
    frames = join("recording.mp4", read_video("pov"), align="end", shorten=False, max_errors=errors)
    return Recognised("MineRL", source(logs) | reader | frames)


def _shorter_key(file: File) -> str | None:
    arrays = read_arrays(file, lambda keys: keys, 2**62, False)
    rows = {key: array.rows for key, array in arrays.items() if array.rows is not None}
    action = next((key for key in rows if re.match("act(ions?)?$|rewards?$", key)), None)
    return action if action and {count - rows[action] for count in rows.values()} == {0, 1} else None


def _npz(found: _Found) -> Recognised:
    """Observations may have a row more than the actions, and no other difference is guessed at."""
    reader = read_npz(length_from=found.usual(_shorter_key, None), **found.care)
    return Recognised("npz", source(found.files) | reader)


def _hdf5_kind(file: File) -> tuple[str, dict[str, Any]]:
    with hdf5.opened(file) as root:
        if any(re.fullmatch(r"demo_\d+", name) for name in getattr(root.get("data"), "keys", list)()):
            return "robomimic", {"episodes": "data/demo_{episode}"}
        if any(re.fullmatch(r"episode_\d+", name) for name in root):
            return "Minari", {"episodes": "episode_{episode}"}
        if "frame_0_x" in root:
            return "DIAMOND's recordings", {"keys": {"frame_bgr": "frame_{step}_x", "action": "frame_{step}_y"}}
        return "ALOHA" if "observations/qpos" in root else "HDF5", {}


def _hdf5(found: _Found) -> Recognised:
    name, arguments = found.usual(_hdf5_kind, ("HDF5", dict[str, Any]()))
    return Recognised(name, source(found.files) | read_hdf5(**arguments, max_errors=found.max_errors))


def _video(found: _Found) -> Recognised:
    videos = source(found.files) | read_video(max_errors=found.max_errors)
    stems = {posixpath.splitext(file.id)[0] for file in found.files}
    for stem, suffix in (posixpath.splitext(file.id) for file in found.listing if _LAYOUTS["table"].shown_by(file)):
        if stem in stems:
            return Recognised("videos with tables", videos | join(suffix, read_table(), max_errors=found.max_errors))
    return Recognised("videos", videos)


def _plainly(name: str, reader: Callable[[_Found], Any]) -> Callable[[_Found], Recognised]:
    return lambda found: Recognised(name, source(found.files) | reader(found))


class _Layout(NamedTuple):
    sign: str
    pattern: str
    read: Callable[[_Found], Recognised]
    beside: tuple[str, ...] = ()
    """The layouts that its other files would pass for."""

    def shown_by(self, file: File) -> bool:
        return bool(re.search(self.pattern, file.url, re.IGNORECASE))


_LAYOUTS = {
    "lerobot": _Layout(INFO, f"/{INFO}$", _plainly("LeRobot", lambda _: read_lerobot()), ("video", "table")),
    "calvin": _Layout(ANNOTATIONS, f"/{ANNOTATIONS}$", _plainly("CALVIN", lambda _: read_calvin()), ("npz", "table")),
    "gr1": _Layout("data.mdb", r"\.mdb$", _gr1, ("table",)),
    "minerl": _Layout("rendered.npz or univ.json", r"/(rendered\.npz|univ\.json)$", _minerl, ("npz", "video", "table")),
    "diamond": _Layout(
        "0.pt, 1.pt, ...",
        r"/\d+\.pt$",
        _plainly("DIAMOND", lambda found: read_torch(meta=["info"], optional=["info"], **found.care)),
        ("torch", "hdf5", "table"),
    ),
    "npz": _Layout("*.npz", r"\.npz$", _npz, ("table",)),
    "torch": _Layout("*.pt", r"\.pth?$", _plainly("torch", lambda found: read_torch(**found.care)), ("table",)),
    "hdf5": _Layout("*.hdf5, *.h5", r"\.(hdf5|h5)$", _hdf5, ("table",)),
    "video": _Layout("*.mp4, *.mkv, ...", r"\.(mp4|mkv|mov|webm|avi)$", _video, ("table",)),
    "table": _Layout(
        "*.csv, *.jsonl, *.parquet, ...",
        r"\.(csv|tsv|json|jsonl|ndjson|parquet|pq)$",
        _plainly("tables", lambda found: read_table(max_errors=found.max_errors)),
    ),
}


def recognised(
    url: Location,
    layout: str | Format | None,
    max_errors: int = 0,
    options: Mapping[str, Any] | None = None,
    *,
    verify: bool = False,
) -> Recognised:
    at_least(0, max_errors=max_errors)
    if isinstance(layout, Format):
        return _own(url, layout, max_errors, options)
    one_of((None, *_LAYOUTS), layout=layout)
    root = Folder.at(url, options)
    for folder in ("", *SPLITS) if layout in (None, "calvin") else ():  # which is too large to list
        if root.find(posixpath.join(folder, ANNOTATIONS)):
            return Recognised("CALVIN", source([url]) | read_calvin(storage_options=options))
    listing = list(list_files(url, storage_options=options))
    sought = _LAYOUTS if layout is None else {layout: _LAYOUTS[layout]}
    shown = {name: files for name, one in sought.items() if (files := list(filter(one.shown_by, listing)))}
    names = [name for name in shown if not any(name in _LAYOUTS[other].beside for other in shown)]
    if not names:
        signs = "; ".join(f"{one.sign} ({name})" for name, one in sought.items())
        holds = quoted((file.id for file in listing), 5)
        raise DataError(f"{os.fspath(url)}: is in no known layout. It holds {holds}, and none of: {signs}.")
    if len(names) > 1:
        kinds = " and ".join(f"{name} ({shown[name][0].id})" for name in names)
        raise DataError(f"{os.fspath(url)}: holds {kinds}; choose one as the layout, or give a folder with just one.")
    return _LAYOUTS[names[0]].read(_Found(_numbered(shown[names[0]]), listing, max_errors, verify))


def _own(url: Location, format: Format, max_errors: int, options: Mapping[str, Any] | None) -> Recognised:
    name, listing = type(format).__name__, list(list_files(url, storage_options=options))
    if not (files := list(format.recognise(listing))):
        holds = quoted((file.id for file in listing), 5)
        raise DataError(f"{os.fspath(url)}: {name} recognises none of its files. It holds {holds}.")
    return Recognised(name, source(_numbered(files)) | read(format, max_errors=max_errors))


def _numbered(files: list[File]) -> list[File]:
    return [replace(file, number=number) for number, file in enumerate(files)]
