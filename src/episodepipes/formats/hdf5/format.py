"""An HDF5 file as one episode, or as many."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from episodepipes.extending import (
    DataError,
    Episode,
    File,
    Layout,
    MissingKeyError,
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
    JpegRows,
    declared_length,
    episode_groups,
    once_an_episode,
    tell_convention,
    with_pictures,
)
from episodepipes.formats.hdf5.frames import StepDatasets
from episodepipes.libraries import h5py

_WORTH_KEEPING = 256  # episodes


class EpisodeGroup(NamedTuple):
    """One episode of a file with many."""

    path: str
    number: int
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

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("auto", "rgb", "bgr", None), jpeg=self.jpeg)
        if self.keys is not None and not isinstance(self.keys, Mapping):
            self.keys = [key.strip("/") for key in self.keys]
        for path in self.keys.values() if isinstance(self.keys, Mapping) else ():
            if "{" in path and Template(path).names != ["step"]:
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
            return self._list_arrays(file, root, "", file.url)

    def open(self, file: File) -> Episode | list[Episode]:
        if self.episodes is None:
            arrays = self.arrays(file)
            return self._make_episode(file.url, arrays, once_an_episode([arrays], [None]))
        groups, episodes = self._groups(file, self.episodes.strip("/")), []
        untimed = once_an_episode([group.arrays for group in groups], [group.length for group in groups])
        for path, number, length, arrays in groups:
            id = f"{file.id or file.name}/{path.rpartition('/')[2]}"
            episodes.append(
                self._make_episode(f"{file}, {path}", arrays, untimed, length, id=id, number=number, file=file)
            )
        return episodes

    def _groups(self, file: File, template: str) -> list[EpisodeGroup]:
        """Asking HDF5 takes milliseconds an episode, so what it says of many is kept on disk."""
        asked = self.keys, self.meta, self.optional, self.length_from, self.max_bytes, template, self.subset, self.jpeg
        if (data := file.recall(name := f"hdf5 1 {asked!r}")) is not None:
            return _unpack_groups(file, data)
        with file.headers_kept(), hdf5.opened(file) as root:
            numbers = episode_groups(file, root, template, self.subset)
            above = attributes_above(file, root, next(iter(numbers))) if self.keys is None else {}
            groups = [
                EpisodeGroup(
                    path,
                    number,
                    declared_length(root[path]),
                    above | self._list_arrays(file, root, f"{path}/", f"{file}, {path}"),
                )
                for path, number in numbers.items()
            ]
        if len(groups) >= _WORTH_KEEPING and (data := _pack_groups(groups)) is not None:
            file.remember(name, data)
        return groups

    def _list_arrays(self, file: File, root: h5py.File, prefix: str, location: str) -> dict[str, Stored]:
        found: dict[str, Stored]
        if isinstance(self.keys, Mapping):  # never lists a file of thousands of datasets in full
            self._choose_keys(location, list(self.keys))
            found = {name: self._find_array(file, root, prefix + path.lstrip("/")) for name, path in self.keys.items()}
        else:
            listed = list(hdf5.paths(root[prefix or "/"]))
            if len(owners := dict(listed)) < len(listed):
                raise DataError(f"{location}: an attribute and a dataset have one name; pass keys= as a mapping.")
            found = {
                path: attribute(file, *owners[path])
                if owners[path]
                else Dataset.at(file, root, prefix + path, self.max_bytes)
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


def _pack_groups(groups: list[EpisodeGroup]) -> bytes | None:
    """None if they hold something that only the file can describe."""
    with suppress(TypeError):
        plain = [[*group[:3], {key: _plain(one) for key, one in group.arrays.items()}] for group in groups]
        return zlib.compress(json.dumps(plain).encode())
    return None


def _plain(stored: Stored) -> list[Any]:
    if isinstance(stored, Dataset) and stored.whole.dtype.kind != "V":
        return ["dataset", stored.path, stored.whole.shape, stored.whole.dtype.str, stored.offset, stored.block]
    if isinstance(stored, JpegRows):
        return ["jpeg", _plain(stored.dataset), stored.swapped, stored.grey]
    if isinstance(stored, Attribute):
        return ["attribute", stored.owner, stored.name]
    if isinstance(stored, Held):
        value = stored.value
        return ["number", value.item(), value.dtype.str] if isinstance(value, np.number | np.bool_) else ["held", value]
    raise TypeError(stored)


def _unpack_groups(file: File, data: bytes) -> list[EpisodeGroup]:
    plain = json.loads(zlib.decompress(data))
    return [
        EpisodeGroup(path, number, length, {key: _stored(file, one) for key, one in arrays.items()})
        for path, number, length, arrays in plain
    ]


def _stored(file: File, plain: list[Any]) -> Any:
    match plain:
        case ["dataset", path, shape, dtype, offset, block]:
            return Dataset(file, path, Layout(tuple(shape), np.dtype(dtype)), offset, block)
        case ["jpeg", dataset, swapped, grey]:
            return JpegRows(_stored(file, dataset), swapped, tuple(grey))
        case ["attribute", owner, name]:
            return Attribute(file, owner, name)
        case ["number", value, dtype]:
            return Held(np.dtype(dtype).type(value))
    return Held(plain[1])
