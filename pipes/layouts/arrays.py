"""The layouts whose files hold named arrays or tables, of one episode or of many."""

import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from episodepipes.base.errors import DataError, DataWarning, quoted
from episodepipes.core.column import Column
from episodepipes.formats import hdf5
from episodepipes.formats.episode_lists import holds_list
from episodepipes.formats.mapped_tensordict import MappedTensorDict
from episodepipes.formats.npz import read_arrays
from episodepipes.formats.picture_files import PICTURE, rule_for
from episodepipes.formats.stored import BATCH_DIMS, Stored
from episodepipes.formats.whole import content
from episodepipes.libraries import h5py
from episodepipes.pipes.cut import cut, unstack
from episodepipes.pipes.layouts.flat import Guess, guess, padded_lengths
from episodepipes.pipes.layouts.found import Found, Recognised
from episodepipes.pipes.load_pictures import load_pictures
from episodepipes.pipes.read import Reader
from episodepipes.pipes.read_hdf5 import read_hdf5
from episodepipes.pipes.read_npz import read_npz
from episodepipes.pipes.read_pickle import read_pickle
from episodepipes.pipes.read_table import read_table
from episodepipes.pipes.read_torch import read_torch
from episodepipes.reading.pages import scratch_reading
from episodepipes.storage.file import File

_UDACITY = ["center", "left", "right", "steering", "throttle", "brake", "speed"]


def named_arrays(found: Found, name: str, layout: str, kind: Callable[..., Any], **chosen: Any) -> Recognised:
    """Read by `kind`, and divided if the files hold many episodes each. `layout` is the one that leaves them whole."""
    plain = found.reader(kind, **chosen)
    with scratch_reading():
        for file in _samples(found):
            with suppress(DataError):  # which the reader reports
                arrays = plain.arrays(plain.find(file, None))
                columns = {key: array.column(per_step=True) for key, array in arrays.items() if array.rows is not None}
                if (stacked := _stacked(found, arrays, columns)) is not None:
                    return found.read(f"{name}, with an episode in each row", plain | stacked)
                shown = _told(guess(columns, found.alone), file, layout)
                if shown.length_from is not None:
                    chosen |= {"length_from": shown.length_from, "meta": shown.meta, "optional": shown.meta}
                    return _cut(found, name, found.reader(kind, **chosen), shown)
    return found.read(name, plain)


def _samples(found: Found) -> list[File]:
    """The largest is the likeliest to hold several episodes."""
    return list(dict.fromkeys([max(found.files, key=lambda file: file.size), found.files[0]])) * found.guessing


def _told(shown: Guess, file: File, layout: str) -> Guess:
    if shown.doubt:
        warnings.warn(f"{file}: {shown.doubt.replace('{layout}', layout)}", DataWarning, stacklevel=1)
    return shown


def _cut(found: Found, name: str, reader: Any, shown: Guess) -> Recognised:
    if shown.cut is None:
        return found.read(name, reader)
    keys = next(iter(shown.cut.values()))
    name += f", cut by {quoted([keys] if isinstance(keys, str) else keys)}"
    return found.read(name, reader | cut(**shown.cut, max_errors=found.max_errors))


def _stacked(found: Found, arrays: Mapping[str, Stored], columns: Mapping[str, Column]) -> Any:
    """The stages for `[episodes, T, ...]`. A TensorDict says that it is so, and its rows may be environments."""
    if BATCH_DIMS not in arrays or arrays[BATCH_DIMS].column(per_step=False)[0] != 2:
        return (lengths := padded_lengths(columns)) and unstack(lengths, max_errors=found.max_errors)
    lengths = next((key for key in ("collector/mask", "mask") if key in columns), None) or padded_lengths(columns)
    rows = unstack(lengths, max_errors=found.max_errors)
    ends = [key for key in ("next/done", "done") if key in columns][:1]
    return rows | cut(ends=ends, max_errors=found.max_errors) if ends and not lengths else rows


def shorter_key(file: File) -> str | None:
    arrays = read_arrays(file, lambda keys: keys, 2**62, False)
    rows = {key: array.rows for key, array in arrays.items() if array.rows is not None}
    action = next((key for key in rows if re.match("act(ions?)?$|rewards?$", key)), None)
    return action if action and {count - rows[action] for count in rows.values()} == {0, 1} else None


def npz(found: Found) -> Recognised:
    """Observations may have a row more than the actions, and no other difference is guessed at."""
    if found.guessing and found.usual(holds_list, False):
        return pickled(found)
    return named_arrays(found, "npz", "npz", read_npz, length_from=found.usual(shorter_key, None))


def torch(found: Found) -> Recognised:
    if found.guessing and found.usual(holds_list, False):
        return pickled(found)
    return named_arrays(found, "torch", "torch", read_torch)


def pickled(found: Found) -> Recognised:
    return named_arrays(found, "pickles", "pickle", read_pickle)


@dataclass(eq=False)
class read_tensordict(Reader, MappedTensorDict):
    """Open each folder from `TensorDict.memmap`, by its `meta.json`."""


def tensordict(found: Found) -> Recognised:
    described = {file.url.removesuffix("meta.json"): file for file in found.listing if file.name == "meta.json"}
    roots = [file for folder, file in described.items() if re.sub("[^/]*/$", "", folder) not in described]
    if not roots:
        raise DataError(f"{found.files[0]}: has no meta.json beside it, which says what a TensorDict holds.")
    return named_arrays(replace(found, files=roots, alone=len(roots) == 1), "TensorDict", "tensordict", read_tensordict)


def _hdf5_kind(guessing: bool, file: File) -> tuple[str, dict[str, Any]]:
    with hdf5.opened(file) as root:
        if any(re.fullmatch(r"demo_\d+", name) for name in getattr(root.get("data"), "keys", list)()):
            return "robomimic", {"episodes": "data/demo_{episode}"}
        if any(re.fullmatch(r"episode_\d+", name) for name in root):
            return "Minari", {"episodes": "episode_{episode}"}
        if guessing and any(re.fullmatch(r"traj_\d+", name) for name in root):
            first = root[next(name for name in root if re.fullmatch(r"traj_\d+", name))]
            lengths = {"length_from": "actions"} if isinstance(first.get("actions"), h5py.Dataset) else {}
            return "ManiSkill", {"episodes": "traj_{episode}", **lengths}
        if "frame_0_x" in root:
            return "DIAMOND's recordings", {"keys": {"frame_bgr": "frame_{step}_x", "action": "frame_{step}_y"}}
        return "ALOHA" if "observations/qpos" in root else "HDF5", {}


def hdf5_files(found: Found) -> Recognised:
    name, arguments = found.usual(partial(_hdf5_kind, found.guessing), ("HDF5", dict[str, Any]()))
    if name != "HDF5":
        return found.read(name, found.reader(read_hdf5, **arguments))
    return named_arrays(found, name, "hdf5", read_hdf5)


def _is_udacitys(file: File) -> bool:
    """Its simulator writes no header."""
    cells = content(file).partition(b"\n")[0].split(b",") if file.name == "driving_log.csv" else []
    return len(cells) == len(_UDACITY) and cells[0].lower().endswith(b".jpg")


def tables(found: Found) -> Recognised:
    headless = found.guessing and found.usual(_is_udacitys, False)
    reader = found.reader(read_table, **({"header": _UDACITY} if headless else {}))
    stages: Any = reader
    shown = Guess()
    with scratch_reading():
        for file in _samples(found):
            with suppress(DataError):
                with warnings.catch_warnings(action="ignore"):  # which the reader gives in its turn
                    columns = reader.open(file).columns
                names = [key for key, column in columns.items() if _names_pictures(file, column)]
                stages = reader | load_pictures(names) if names else reader
                if (shown := _told(guess(columns, found.alone), file, "table")).cut is not None:
                    break
    return _cut(found, "tables", stages, shown)


def _names_pictures(file: File, column: Column) -> bool:
    if not len(column) or column.step_shape or not column.dtype.hasobject:
        return False
    return any(isinstance(name, str) and PICTURE.search(name.strip()) and rule_for(file, name) for name in column[:3])
