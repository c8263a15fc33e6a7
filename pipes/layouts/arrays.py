"""The layouts whose files hold named arrays or tables, of one episode or of many."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.names import keys_named
from episodepipes.core.column import Column
from episodepipes.formats.common.picture_files import PICTURE, rule_for
from episodepipes.formats.common.stored import BATCH_DIMS, Stored
from episodepipes.formats.common.whole import content
from episodepipes.formats.hdf5 import access as hdf5
from episodepipes.formats.npz.format import read_arrays
from episodepipes.formats.pickle_lists.format import holds_list, suggest_names
from episodepipes.formats.tensordict.format import MappedTensorDict
from episodepipes.formats.usual_names import ACTIONS, REWARDS
from episodepipes.libraries import h5py
from episodepipes.pipes.cut import cut
from episodepipes.pipes.layouts.flat import guess_flat
from episodepipes.pipes.layouts.found import Found, Recognised
from episodepipes.pipes.layouts.guess import Guess, Sample, call
from episodepipes.pipes.layouts.stacked import guess_stacked, guess_tensordict
from episodepipes.pipes.load_pictures import load_pictures
from episodepipes.pipes.read import Reader
from episodepipes.pipes.read_hdf5 import read_hdf5
from episodepipes.pipes.read_npz import read_npz
from episodepipes.pipes.read_pickle import read_pickle
from episodepipes.pipes.read_table import read_table
from episodepipes.pipes.read_torch import read_torch
from episodepipes.pipes.unstack import unstack
from episodepipes.reading.pages import scratch_reading
from episodepipes.storage.file import File

_UDACITY = ["center", "left", "right", "steering", "throttle", "brake", "speed"]


def named_arrays(found: Found, name: str, layout: str, kind: Callable[..., Any], **chosen: Any) -> Recognised:
    """Read by `kind`, and divided if the files hold many episodes each. `layout` is the one that leaves them whole."""
    plain = found.reader(kind, **chosen)
    for file in _samples(found):
        shown = Guess()
        with scratch_reading(), suppress(DataError):  # which the reader reports
            shown = _guess_arrays(plain.arrays(plain.find(file, None)), found.alone)
        _refuse_doubt(found, shown, file, layout)
        if shown.length_from is not None:
            chosen |= {"length_from": shown.length_from, "meta": shown.meta, "optional": shown.meta}
        if shown != Guess():
            return _divide(found, name, found.reader(kind, **chosen), shown)
    return found.read(name, plain)


def _samples(found: Found) -> list[File]:
    """The files to guess from. The largest is the likeliest to hold several episodes."""
    if not found.guessing:
        return []
    return list(dict.fromkeys([max(found.files, key=lambda file: file.size), found.files[0]]))


def _guess_arrays(arrays: Mapping[str, Stored], alone: bool) -> Guess:
    columns = {key: array.column(per_step=True) for key, array in arrays.items() if array.rows is not None}
    sample = Sample(columns, alone)
    if BATCH_DIMS not in arrays:
        return guess_stacked(sample) or guess_flat(sample)
    return guess_tensordict(sample) if arrays[BATCH_DIMS].column(per_step=False)[0] == 2 else guess_flat(sample)


def _refuse_doubt(found: Found, shown: Guess, file: File, layout: str) -> None:
    """Refuse a file that can be read in several ways, and give the line for each."""
    if shown.doubt is None:
        return
    whole = call("open_dataset", "url", layout=layout, **found.options)
    if layout == "pickle" and not file.name.lower().endswith((".pkl", ".pickle")):
        whole = f"list_files(url) | {call('read_pickle', **found.options)}"
    lines = {case: f"{whole} | {stages}" if stages else whole for case, stages in shown.doubt.choices.items()}
    raise DataError(
        f"{file}: {shown.doubt.cause}. " + " ".join(f"If {case}, use {line}." for case, line in lines.items())
    )


def _divide(found: Found, name: str, stages: Any, shown: Guess) -> Recognised:
    if shown.unstack is not None:
        name += (
            ", with environments on the second axis"
            if "time_first" in shown.unstack
            else ", with an episode in each row"
        )
        stages |= unstack(**shown.unstack, max_errors=found.max_errors)
    if shown.cut is not None:
        rule = next(iter(shown.cut.values()))
        keys = [rule] if isinstance(rule, str) else [key for key in rule if isinstance(key, str)]
        name += f", cut by {quoted(keys)}" if keys else ", cut where the observations jump"
        stages |= cut(**shown.cut, max_errors=found.max_errors)
    return found.read(name, stages)


def shorter_key(file: File) -> str | None:
    arrays = read_arrays(file, lambda keys: keys, 2**62, False)
    rows = {key: array.rows for key, array in arrays.items() if array.rows is not None}
    action = next((key for key in rows if key in keys_named((*ACTIONS, *REWARDS), rows)), None)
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
    for file in _samples(found):
        columns: Mapping[str, Column] = {}
        with scratch_reading(), suppress(DataError):  # which the reader reports
            columns = reader.open(file).columns
            names = [key for key, column in columns.items() if _names_pictures(file, column)]
            stages = reader | load_pictures(names) if names else reader
            shown = guess_stacked(sample := Sample(columns, found.alone)) or guess_flat(sample)
        _refuse_unnamed_steps(file, columns)
        _refuse_doubt(found, shown, file, "table")
        if shown.cut is not None or shown.unstack is not None:
            break
    return _divide(found, "tables", stages, shown)


def _refuse_unnamed_steps(file: File, columns: Mapping[str, Column]) -> None:
    """Refuse JSON whose rows are transitions as lists, which end in a flag that nothing would cut by."""
    if (
        list(columns) != ["value"]
        or not len(columns["value"])
        or not file.name.lower().endswith((".json", ".jsonl", ".ndjson"))
    ):
        return
    first = columns["value"][0]
    if not isinstance(first, list) or len(first) < 3:
        return
    if isinstance(first[0], list | dict) and isinstance(first[-1], bool | int | float):
        raise DataError(f"{file}: its rows are steps whose parts have no names; pass {suggest_names('header', first)}.")


def _names_pictures(file: File, column: Column) -> bool:
    if not len(column) or column.step_shape or not column.dtype.hasobject:
        return False
    return any(isinstance(name, str) and PICTURE.search(name.strip()) and rule_for(file, name) for name in column[:3])
