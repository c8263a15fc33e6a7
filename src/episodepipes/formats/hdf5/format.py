"""An HDF5 file as one episode, or as many."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from episodepipes.extending import (
    DataError,
    Episode,
    EpisodeTable,
    File,
    Layout,
    MissingKeyError,
    SavedTable,
    SlowProgress,
    Texts,
    one_of,
    quoted,
)
from episodepipes.formats.common.key_templates import Template
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays
from episodepipes.formats.common.stored import Held, Stored
from episodepipes.formats.flat.dividing import arrange_arrays
from episodepipes.formats.hdf5 import access as hdf5
from episodepipes.formats.hdf5.columns import Attribute, Dataset, attribute, attributes_above
from episodepipes.formats.hdf5.conventions import (
    PictureRows,
    declared_length,
    episode_groups,
    once_an_episode,
    tell_convention,
    with_pictures,
)
from episodepipes.formats.hdf5.frames import StepDatasets
from episodepipes.libraries import h5py


class EpisodeGroup(NamedTuple):
    """One episode of a file with many."""

    path: str
    length: int | None
    """If the file declares it."""
    arrays: Mapping[str, Stored]


@dataclass(eq=False)
class Hdf5(NamedArrays):
    _: KW_ONLY
    episodes: str | None = None
    subset: str | None = None
    jpeg: Literal["auto", "rgb", "bgr"] | None = "auto"

    layout, title, sign, reader = "hdf5", "HDF5", "*.hdf5, *.h5", "read_hdf5"
    suffixes = (".hdf5", ".h5")
    indexed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("auto", "rgb", "bgr", None), jpeg=self.jpeg)
        if self.keys is not None and not isinstance(self.keys, Mapping):
            self.keys = [key.strip("/") for key in self.keys]
        paths = self.keys.values() if isinstance(self.keys, Mapping) else ()
        if any("{" in path and Template(path).names != ["step"] for path in paths):
            raise ValueError("A path in keys may hold {step} and no other field.")
        if self.episodes is None and self.subset is not None:
            raise ValueError('subset picks among episodes, so it needs episodes=, such as "data/demo_{episode}".')
        if self.episodes is not None and (
            not isinstance(self.episodes, str) or self.episodes.rpartition("/")[2].count("{episode}") != 1
        ):
            raise ValueError('episodes is a path whose last part has {episode} in it, such as "data/demo_{episode}".')
        self.many = self.episodes is not None

    def arrange(self, found: Found) -> Arrangement:
        if (convention := found.poll_files(partial(tell_convention, guessing=found.guessing), None)) is None:
            return arrange_arrays(self, found)
        return Arrangement(convention.title, found.files, found.configure(self, **convention.arguments))

    def arrays(self, file: File) -> Mapping[str, Stored]:
        if self.episodes is not None:
            return {}
        with file.headers_kept(), hdf5.opened(file) as root:
            return self._list_arrays(file, root, root["/"], "", file.url)

    def open(self, file: File) -> Episode | EpisodeTable:
        if self.episodes is None:
            arrays = self.arrays(file)
            return self._make_episode(file.url, arrays, once_an_episode([arrays], [None]))
        asked = self.keys, self.meta, self.optional, self.length_from, self.max_bytes, self.subset, self.jpeg
        index = file.index(f"hdf5 {self.episodes!r} {asked!r}", partial(self._scan, file, self.episodes.strip("/")))
        ids = Texts.of(_id(file, path) for path in index["paths"])
        return EpisodeTable(ids, index["lengths"], partial(self._open_group, file, index), index["numbers"])

    def _scan(self, file: File, template: str) -> SavedTable:
        """Asking HDF5 is slow, so all that it says of each episode's arrays is kept."""
        with file.headers_kept(), hdf5.opened(file) as root:
            numbers = episode_groups(file, root, template, self.subset)
            above = self._find_shared(file, root, next(iter(numbers)))
            with SlowProgress(f"Indexing {file.name}", len(numbers), "episode") as progress:
                groups = [self._read_group(file, root, path, above) for path in progress.over(numbers)]
        untimed = once_an_episode([group.arrays for group in groups], [group.length for group in groups])
        return {
            "paths": Texts.of(numbers),
            "numbers": np.array(list(numbers.values()), np.int64),
            "lengths": np.array([len(self._assemble(file, group, untimed)) for group in groups], np.int64),
            "groups": Texts.of(map(_describe_group, groups)),
            "untimed": Texts.of(untimed),
        }

    def _find_shared(self, file: File, root: h5py.File, path: str) -> dict[str, Stored]:
        return attributes_above(file, root, path) if self.keys is None else {}

    def _read_group(self, file: File, root: h5py.File, path: str, above: dict[str, Stored]) -> EpisodeGroup:
        arrays = above | self._list_arrays(file, root, group := root[path], f"{path}/", f"{file}, {path}")
        return EpisodeGroup(path, declared_length(group), arrays)

    def _open_group(self, file: File, index: SavedTable, place: int) -> Episode:
        path = index["paths"][place]
        if described := index["groups"][place]:
            length, arrays = json.loads(described)
            group = EpisodeGroup(path, length, {key: _parse_stored(file, one) for key, one in arrays.items()})
        else:
            with hdf5.reading(file) as root:
                group = self._read_group(file, root, path, self._find_shared(file, root, path))
        return self._assemble(file, group, index["untimed"], number=int(index["numbers"][place]))

    def _assemble(self, file: File, group: EpisodeGroup, untimed: Collection[str], number: int = -1) -> Episode:
        named: dict[str, Any] = {"id": _id(file, group.path), "number": number, "file": file}
        return self._make_episode(f"{file}, {group.path}", group.arrays, untimed, group.length, **named)

    def _list_arrays(
        self, file: File, root: h5py.File, group: h5py.Group, prefix: str, location: str
    ) -> dict[str, Stored]:
        found: dict[str, Stored]
        if isinstance(self.keys, Mapping):  # never lists a file of thousands of datasets in full
            self._choose_keys(location, list(self.keys))
            found = {name: self._find_array(file, root, prefix + path.lstrip("/")) for name, path in self.keys.items()}
        else:
            listed = list(hdf5.paths(group))
            if len(owners := dict(listed)) < len(listed):
                raise DataError(f"{location}: an attribute and a dataset have one name; pass keys= as a mapping.")
            found = {
                path: attribute(file, *owners[path])
                if isinstance(owners[path], tuple)
                else Dataset.at(file, root, prefix + path, self.max_bytes, owners[path])
                for path in self._choose_keys(location, list(owners))
            }
        return {key: with_pictures(stored, root, self.jpeg) for key, stored in found.items()}

    def _find_array(self, file: File, root: h5py.File, path: str) -> Stored:
        if "{" in path:
            return StepDatasets(file, root, Template(path), self.max_bytes)
        if path not in root:
            folder, _, last = path.rpartition("/")
            if (owner := root.get(folder or "/")) is not None and last in owner.attrs:
                return attribute(file, owner, last)
            raise MissingKeyError(f'{file}: no dataset "{path}"; it has {quoted(root)} at the top.')
        return Dataset.at(file, root, path, self.max_bytes)


def _id(file: File, path: str) -> str:
    return f"{file.id or file.name}/{path.rpartition('/')[2]}"


def _describe_group(group: EpisodeGroup) -> str:
    """A group's length and arrays as JSON, or "" if it holds something that only the file can describe."""
    with suppress(TypeError):
        return json.dumps([group.length, {key: _describe_stored(one) for key, one in group.arrays.items()}])
    return ""


def _describe_stored(stored: Stored) -> list[Any]:
    if isinstance(stored, Dataset) and stored.whole.dtype.kind != "V":
        return ["dataset", stored.path, stored.whole.shape, stored.whole.dtype.str, stored.offset, stored.block]
    if isinstance(stored, PictureRows):
        return ["jpeg", _describe_stored(stored.dataset), stored.swapped, stored.grey]
    if isinstance(stored, Attribute):
        return ["attribute", stored.owner, stored.name]
    if isinstance(stored, Held):
        value = stored.value
        return ["number", value.item(), value.dtype.str] if isinstance(value, np.number | np.bool_) else ["held", value]
    raise TypeError(stored)


def _parse_stored(file: File, plain: list[Any]) -> Any:
    match plain:
        case ["dataset", path, shape, dtype, offset, block]:
            return Dataset(file, path, Layout(tuple(shape), np.dtype(dtype)), offset, block)
        case ["jpeg", dataset, swapped, grey]:
            return PictureRows(_parse_stored(file, dataset), swapped, tuple(grey))
        case ["attribute", owner, name]:
            return Attribute(file, owner, name)
        case ["number", value, dtype]:
            return Held(np.dtype(dtype).type(value))
    return Held(plain[1])
