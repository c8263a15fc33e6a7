"""CALVIN as it is published: an npz file for each step, and a file of annotations that makes episodes of them."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

from episodepipes.extending import (
    Array,
    ByteRanges,
    DataError,
    EncodedColumn,
    Episode,
    File,
    Folder,
    Ints,
    Layout,
    Location,
    ManyFiles,
    Meaning,
    MissingKeyError,
    Schema,
    Session,
    held,
    lists_of_names,
    quoted,
)
from episodepipes.formats.common import npy
from episodepipes.formats.common.errors import naming
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.whole import content
from episodepipes.formats.npz.arrays import NpzArray, read_arrays

_LARGEST_STEP = 2**30
_MOST_KNOWN = 2**16  # remote files whose versions are remembered, as each costs a request


ANNOTATIONS = "lang_annotations/auto_lang_ann.npy"
_STEP_FILE = "episode_{:07d}.npz"
SPLITS = ("training", "validation")

_POSE = ("x", "y", "z", "roll", "pitch", "yaw")
_SCHEMA = Schema(
    {
        "actions": Meaning(role="action", names=(*_POSE, "gripper")),
        "rel_actions": Meaning(role="action", names=[*(f"delta_{name}" for name in _POSE), "gripper"]),
        "robot_obs": Meaning(names=(*_POSE, "gripper_width", *(f"joint_{k}" for k in range(7)), "gripper")),
        **dict.fromkeys(["depth_static", "depth_gripper"], Meaning(kind="depth", unit="m")),
    }
)
"""As CALVIN's documentation lays its arrays out."""


class _Annotation(NamedTuple):
    first: int
    length: int
    meta: dict[str, Any]


@dataclass(eq=False)
class Calvin(KnownFormat):
    keys: Sequence[str] | None = None
    _: KW_ONLY
    annotations: str = ANNOTATIONS

    layout, title, sign, reader = "calvin", "CALVIN", ANNOTATIONS, "read_calvin"
    also_reads = r"episode_\d+\.npz$|ep_\w+\.npy$"
    suffixes = (f"/{ANNOTATIONS}",)
    companions = ("npz", "table")
    markers = (ANNOTATIONS, *(f"{split}/{ANNOTATIONS}" for split in SPLITS))
    many = too_large = True

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)

    def arrange(self, found: Found) -> Arrangement:
        return Arrangement(self.title, found.files if found.listing else found.places.given, found.configure(self))

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Folder:
        return Folder.at(item, storage_options, self.annotations)

    def open(self, file: Folder) -> list[Episode]:
        for splits in ([""], SPLITS):
            found = {split: file.find(posixpath.join(split, self.annotations)) for split in splits}
            if labelled := {split: list(_read_annotations(one)) for split, one in found.items() if one is not None}:
                break
        else:
            raise DataError(f"{file}: has no {self.annotations}, neither itself nor in {' or '.join(SPLITS)}.")
        episodes: list[Episode] = []
        for split, rows in labelled.items():
            if not rows:
                continue
            files = StepFiles(file.folder(split), self.keys, rows[0].first)
            for number, (first, length, meta) in enumerate(rows):
                columns = files.columns(first, length)
                id, location = posixpath.join(file.id, split, str(number)), f"{found[split]}, annotation {number}"
                meta = {key: held(value) for key, value in meta.items()}
                episodes.append(
                    Episode(
                        id, length, columns, meta_columns=meta, location=location, number=len(episodes), schema=_SCHEMA
                    )
                )
        return episodes


def _read_annotations(file: File) -> Iterator[_Annotation]:
    """Read a file of annotations, in which the stored end is the last step."""
    with naming(file):
        stored: Any = npy.loads(content(file))
        try:
            language, ranges = stored[()]["language"], stored[()]["info"]["indx"]
            named = {"instruction": list(map(str, language["ann"])), "task": list(map(str, language["task"]))}
            if len(language.get("emb", ())):
                named["embedding"] = list(language["emb"])
            for (first, last), *values in zip(ranges, *named.values(), strict=True):
                if not 0 <= int(first) <= int(last) < 2**40:
                    raise ValueError(f"a range goes from {first} to {last}")
                yield _Annotation(int(first), int(last) + 1 - int(first), dict(zip(named, values, strict=True)))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"these are not CALVIN's annotations ({error!r})") from error


class StepFiles:
    """A folder that is never listed, since it may hold millions. All files have the layouts of the one at `model`."""

    def __init__(self, folder: Folder, keys: Sequence[str] | None, model: int) -> None:
        self.folder, self._keys = folder, keys
        self._known: dict[int, File] = {}
        arrays = self._open_step(model)
        self.layouts = {key: Layout(array.header.shape, array.header.native) for key, array in arrays.items()}

    def columns(self, first: int, length: int) -> dict[str, "StepFilesColumn"]:
        """Make the columns of the episode that starts at the step `first`."""
        own_files = ManyFiles(self._file, range(first, first + length))
        return {key: StepFilesColumn(self, key, first, length, own_files) for key in self.layouts}

    def _file(self, step: int) -> File:
        if not self.folder.remote:
            return self.folder.file(_STEP_FILE.format(step))
        if (file := self._known.get(step)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known = {}
            file = self._known[step] = self.folder.file(_STEP_FILE.format(step))
        return file

    def _open_step(self, step: int) -> dict[str, NpzArray]:
        def choose(present: list[str]) -> list[str]:
            if absent := [key for key in self._keys or () if key not in present]:
                raise MissingKeyError(f"{file}: no key {quoted(absent)}; it has {quoted(present)}.")
            return list(self._keys or present)

        return read_arrays(file := self._file(step), choose, _LARGEST_STEP, verify=True)

    def byte_range(self, key: str, step: int) -> tuple[File, int, int]:
        return self._open_step(step)[key].byte_range

    def read(self, key: str, step: int, out: Array, session: Session) -> None:
        arrays = session.once((self, step), partial(self._open_step, step))
        if key not in arrays or (arrays[key].header.shape, arrays[key].header.native) != self.layouts[key]:
            raise DataError(f'{self._file(step)}: "{key}" is missing, or is not {self.layouts[key]} as in other steps.')
        out[...] = arrays[key].values()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_known": {}}


@dataclass(frozen=True)
class _Finder:
    """Opens a remote step, to find one array's bytes."""

    files: StepFiles
    key: str
    step: int

    def __call__(self) -> list[tuple[File, int, int]]:
        return [self.files.byte_range(self.key, self.step)]


class StepFilesColumn(EncodedColumn):
    unit = "step"

    def __init__(self, files: StepFiles, name: str, first: int, length: int, own_files: ManyFiles) -> None:
        super().__init__(length, *files.layouts[name], identity=(own_files, name), blocks=1)
        self._files, self._name, self._first = files, name, first

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        if not self._files.folder.remote:
            return []
        return [_Finder(self._files, self._name, step) for step in (rows + self._first).tolist()]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        for row, step in enumerate((rows + self._first).tolist()):
            self._files.read(self._name, step, out[row, ...], session)
