"""What each kind of part holds."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    ManyFiles,
    Meaning,
    Session,
    as_steps,
    flattened,
    held,
    layout_of,
    quoted,
    take_files,
)
from episodepipes.formats.common import npy, pickles
from episodepipes.formats.common.errors import check_claim, naming, understanding
from episodepipes.formats.common.picture_files import Contents
from episodepipes.formats.common.pictures import Pictures
from episodepipes.formats.common.stored import Held, Stored, in_memory
from episodepipes.formats.common.whole import content
from episodepipes.formats.folder.labels import drop_label
from episodepipes.formats.folder.names import EACH_STEP, names_times, stem_of, suffix_of, tell_kind
from episodepipes.formats.folder.stamps import group_stamped
from episodepipes.formats.hdf5.conventions import tell_convention
from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.formats.npz.arrays import all_arrays
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.tables.json_table import UnevenListsError
from episodepipes.formats.tar.format import group_frames, order_frames
from episodepipes.formats.tar.members import Frames, NpyFile, contents, from_torch
from episodepipes.formats.video.format import Videos

_MOST_LOOSE = 8  # pictures beside the frames, such as goals; more must be frames too
_HEADER = re.compile(rb"(\xef\xbb\xbf)?((#.*\n)*# ?time|[a-z].*\n(?=-?\d.*\n-?\d)).*", re.IGNORECASE)  # in a text file


@dataclass(frozen=True, eq=False)
class PartArray:
    """One array of a part."""

    key: str
    path: str
    """The key with the name of its part before it, which serves where another part has the same key."""
    part: str
    array: Stored
    numbers: tuple[int, ...] = ()
    """Of a file for each step: the numbers in their names."""

    @property
    def rows(self) -> int:
        return self.array.rows or 0


def name_part(name: str) -> str:
    """The key of a part that is one array: its name without the suffix."""
    return stem_of(name).removesuffix(EACH_STEP).rstrip("/") or ("image" if tell_kind(name) == "camera" else "value")


def open_part(name: str, files: Sequence[File], label: str, tables: Tables, max_bytes: int) -> list[PartArray]:
    if name.endswith(EACH_STEP):
        return list(_open_pictures(name, files, label, max_bytes))
    numbers: tuple[int, ...] = ()
    if stem_of(name).endswith(EACH_STEP):
        places = {file.name: place for place, file in enumerate(files)}
        if run := next((run for run in group_stamped(places).values() if len(run.names) == len(files)), None):
            files = take_files(files, np.array([places[name] for name in run.names]))
        else:
            numbers = tuple(int(re.findall(r"\d+", stem_of(name))[-1]) for name in places)
        first = _load(files[0], max_bytes)
        arrays: Mapping[str, Stored] = {key: _Ready(_Loaded(files, key, [first[key]], max_bytes)) for key in first}
        if run and run.times and not any(map(names_times, first)):
            arrays = {**arrays, "timestamp": in_memory(run.times)}
    else:
        with files[0].headers_kept():
            arrays = _open_file(files[0], tables, max_bytes)
    own, stem = name_part(name), stem_of(name).removesuffix(EACH_STEP).rstrip("/")
    prefix = stem or suffix_of(name)[1:]
    return [PartArray(key or own, f"{prefix}/{key}" if key else own, name, one, numbers) for key, one in arrays.items()]


def _open_pictures(name: str, files: Sequence[File], episode_label: str, max_bytes: int) -> Iterator[PartArray]:
    """Each run of pictures, and the times in their names. A picture that is in no run is meta."""
    folder, places = posixpath.dirname(name), {file.name: place for place, file in enumerate(files)}
    if episode_label and len(bare := {drop_label(one, episode_label): at for one, at in places.items()}) == len(places):
        places = bare
    stamped = group_stamped(places)
    runs: list[tuple[str, list[str], list[float], tuple[int, ...]]] = [
        (word, *run, ()) for word, run in stamped.items()
    ]
    for word, run in group_frames(places.keys() - {field for one in stamped.values() for field in one.names}).items():
        if len(run) > 1:
            order = order_frames(run, posixpath.dirname(files[0].url))
            runs.append((word, order, [], tuple(int(run[field].lstrip("._-+")) for field in order)))
    for word, order, times, numbers in runs:
        is_plain = word in ("", "im", "image", "img", "frame", "step", posixpath.basename(folder))
        key = (folder or "image") if is_plain else posixpath.join(folder, word)
        if times:
            yield PartArray(f"{key}/timestamp", f"{key}/timestamp", name, in_memory(times))
        own = partial(_pick_file, files, np.array([places.pop(field) for field in order]))
        rows = Contents(len(order), own, ManyFiles(own, range(len(order))))
        label = f'{posixpath.dirname(files[0].url)}: "{key}"'
        yield PartArray(key, key, name, Frames(Pictures(rows, label), label), numbers)
    if len(places) > _MOST_LOOSE:
        raise DataError(
            f"{posixpath.dirname(files[0].url)}: the names of {quoted(places, 3)} show no order of frames. Name them "
            "alike but for one number or time."
        )
    for field, place in places.items():
        key = posixpath.join(folder, stem_of(field))
        yield PartArray(key, key, name, contents(files[place], "png", max_bytes)["image"])


def _pick_file(files: Sequence[File], places: Ints, step: int) -> File:
    return files[places.item(step)]


def _open_file(file: File, tables: Tables, max_bytes: int) -> Mapping[str, Stored]:
    """A file's arrays by key. The key of a file that is one array is empty."""
    suffix = suffix_of(file.name)
    if suffix in Videos.suffixes:
        return {"": contents(file, "mp4", max_bytes)["image"]}
    if suffix in Hdf5.suffixes:
        if (convention := tell_convention(file, guessing=True)) and "episodes" in convention.arguments:
            raise DataError(f'{file}: holds many episodes; to read those alone, pass layout="hdf5".')
        return Hdf5(max_bytes=max_bytes).arrays(file)
    if suffix == ".npz":
        return contents(file, "npz", max_bytes)
    if suffix == ".npy" and not (array := NpyFile(file, max_bytes)).is_nested:
        return {"": array}
    if suffix == ".txt" and file.size and (start := _HEADER.match(content(file))):
        spaced = None if re.search(rb"[,;\t]", start[0].rpartition(b"\n")[2]) else " "
        tables = replace(tables, format="csv", delimiter=tables.delimiter or spaced)
    if suffix in Tables.suffixes or (suffix == ".txt" and tables.format):
        with suppress(UnevenListsError):
            table = tables.open(file)
            columns = {
                "" if key == "value" else key: _Ready(table[key], table.schema.meanings.get(key)) for key in table
            }
            return columns | {key: Held(value) for key, value in table.meta.items()}
    return {
        key: _Ready(_Loaded([file], key, value, max_bytes)) if _has_rows(value) else Held(value)
        for key, value in _load(file, max_bytes).items()
    }


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _load(file: File, max_bytes: int) -> dict[str, Any]:
    """All that a file holds, of a kind that can only be read whole."""
    suffix = suffix_of(file.name)
    if suffix == ".npz":
        return {key: array.values() for key, array in all_arrays(file).items()}
    with naming(file), understanding("its suffix suggests"):
        check_claim(file.size, max_bytes)
        if suffix in (".pt", ".pth"):
            return dict(_spread(from_torch(file, max_bytes), ""))
        if suffix == ".txt":
            return {"": _parse_text(content(file).decode("utf-8-sig") if file.size else "", file.name)}
        if suffix == ".json":
            return dict(_spread(json.loads(content(file), parse_int=_parse_whole), ""))
        return dict(_spread((npy.loads if suffix == ".npy" else pickles.loads)(content(file)), ""))


def _parse_whole(text: str) -> float:
    """As in a table, a whole number is a float unless that would round it."""
    return float(text) if len(text) < 16 else int(text)


def _parse_text(text: str, name: str) -> Any:
    """Give numbers, or else the text. A damaged log must not pass for a note."""
    lines = [line for line in text.replace(",", " ").splitlines() if line.partition("#")[0].strip()]
    try:
        return np.loadtxt(lines) if lines else text.strip()
    except ValueError as error:
        if tell_kind(name) != "note" and re.fullmatch(r"[\d\s.eE+-]+", lines[0]):
            raise DataError(f"its numbers are no table: {str(error).partition(';')[0].rstrip('.')}") from error
        return text.strip()


def _spread(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts. A list of dicts, or a dict of them by their times, gives a list for each leaf."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, Mapping) and value and all(isinstance(time, int) and time > 10**9 for time in value):
        value = [
            {"timestamp": time, **(row if isinstance(row, dict) else {"value": row})} for time, row in value.items()
        ]
    if isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        rows = [dict(flattened(row)) for row in value]
        value = {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _spread(inner, posixpath.join(key, str(name)))
    else:
        yield key, value


class _Ready:
    """A column that may as well be meta."""

    def __init__(self, column: Column, meaning: Meaning | None = None) -> None:
        self._column, self.rows, self.meaning = column, len(column), meaning

    def column(self, *, per_step: bool) -> Column:
        if per_step:
            return self._column
        values = self._column[:]
        return held(values.tolist() if values.dtype.hasobject else values)


class _Loaded(EncodedColumn):
    """An entry of one file that is loaded whole, or of a file for each step. Only the layout of `first` is kept."""

    def __init__(self, files: Sequence[File], key: str, first: Any, max_bytes: int) -> None:
        values, each = as_steps(first), len(files) > 1
        identity = ManyFiles(files.__getitem__, range(len(files))) if each else files[0], key
        super().__init__(len(files) if each else len(values), *layout_of(values), identity=identity)
        self._files, self._name, self._max_bytes, self.unit = files, key, max_bytes, "step" if each else "block"

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(file, 0, file.size) for file in self._list_files(rows)]

    def _list_files(self, rows: Ints) -> Sequence[File]:
        return [self._files[row] for row in rows.tolist()] if self.unit == "step" else self._files

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        targets = out[:, None] if self.unit == "step" else [out]
        for file, target in zip(self._list_files(rows), targets, strict=True):
            value: Any = session.once(("loaded", file), partial(_load, file, self._max_bytes)).get(self._name)
            values = as_steps([value] if self.unit == "step" else value)
            if values.shape != target.shape or not np.can_cast(values.dtype, target.dtype):
                raise DataError(f'{file}: "{self._name}" is {layout_of(values)}, where the first is {layout_of(out)}.')
            target[...] = values
