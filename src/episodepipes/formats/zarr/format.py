"""A store's episodes: by diffusion_policy's `meta/episode_ends`, by a group for each, or all as one."""

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from episodepipes.extending import (
    DataError,
    DataWarning,
    Episode,
    File,
    Folder,
    Location,
    cut_up,
    natural,
    one_of,
)
from episodepipes.formats.common.episode_names import EPISODE_WORD
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays, length_key
from episodepipes.formats.common.stored import Held, Stored
from episodepipes.formats.flat.dividing import arrange_arrays
from episodepipes.formats.zarr.columns import ZarrArray
from episodepipes.formats.zarr.finding import ENDS, find_groups, find_members, path_in_group, refuse_cameras
from episodepipes.formats.zarr.metadata import Described, parse_array
from episodepipes.formats.zarr.stores import InFolder, InZip, ZarrStore

_EPISODE = re.compile(rf"(episodes/)?({EPISODE_WORD})?\d+(?=/)")
_NAMED_EPISODE = re.compile(rf"(.*?/)??({EPISODE_WORD}\d+|episodes/\d+)(?=/)")
"""An episode's group at any depth, or beside other arrays. A bare number could there be a camera's."""
_MISSING = "it is missing"
_MISSING_OR_FILL = (
    f"{_MISSING}. Zarr leaves out a chunk that holds only the fill value, but so does an unfinished copy; "
    'if the store is whole, pass missing="fill"'
)


@dataclass(eq=False)
class Zarr(NamedArrays):
    _: KW_ONLY
    missing: Literal["auto", "fill", "warn", "error"] = "auto"
    tail: Literal["error", "keep", "drop"] = "error"

    layout, title, sign, reader = "zarr", "Zarr", "*.zarr, *.zarr.zip", "read_zarr"
    also_reads = r"(^|/)([\d.c]+|zarr\.json)$"
    companions = ("table", "video", "bag")
    markers = (".zgroup",)
    many = True

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("auto", "fill", "warn", "error"), missing=self.missing)
        one_of(("error", "keep", "drop"), tail=self.tail)

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        return find_groups(find_members(files))

    def arrange(self, found: Found) -> Arrangement:
        if found.guessing and "keys" not in found.options:
            refuse_cameras(found.listing)
        groups = find_groups(find_members(found.listing) or found.files, found.places.named_above)
        return arrange_arrays(self, replace(found, files=groups, alone=len(groups) == 1))

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Any:
        if str(item).partition("?")[0].lower().endswith(".zip"):
            return super().find(item, storage_options)
        return Folder.at(item, storage_options, path_in_group(item) if isinstance(item, File) else "")

    def arrays(self, file: File | Folder) -> Mapping[str, Stored]:
        store = _StoreContents(file)
        if store.buffers() or store.groups():
            return {}
        return self._arrays(store, {path: path for path in store.paths})

    def open(self, file: File | Folder) -> Sequence[Episode]:
        store = _StoreContents(file)
        if buffers := store.buffers():
            each = [self._by_ends(store, prefix) for prefix in buffers]
            return each[0] if len(each) == 1 else [episode for episodes in each for episode in episodes]
        groups = store.groups() or {"": {path: path for path in store.paths}}
        grouped = {path for paths in groups.values() for path in paths.values()}
        shared = {path: path for path in store.paths if path not in grouped}
        found = {name: self._arrays(store, shared | paths) for name, paths in groups.items()}
        self._report(store, [array for arrays in found.values() for array in arrays.values()])
        return [
            self._make_episode(
                f"{store.url}, {name}" if name else store.url,
                arrays,
                shared.keys() - groups[name].keys(),
                usual=length_key(key for key in arrays if key in groups[name]) if name else None,
                id=f"{store.id}/{name}".rstrip("/"),
            )
            for name, arrays in found.items()
        ]

    def _by_ends(self, store: "_StoreContents", prefix: str) -> Sequence[Episode]:
        """Cut up the arrays whose paths start with `prefix`."""
        own = (path for path in store.paths if path.startswith(prefix) and path != prefix + ENDS)
        paths = {path.removeprefix(prefix).removeprefix("data/"): path for path in own}
        arrays, listed = self._arrays(store, paths), self._array(store, prefix + ENDS)
        self._report(store, [*arrays.values(), listed])
        once = [key for key in arrays if not paths.get(key, "").startswith(f"{prefix}data/")]
        location, id = (f"{name}/{prefix}".rstrip("/") for name in (store.url, store.id))
        whole, ends = self._make_episode(location, arrays, once, id=id), listed.column(per_step=False)[0]
        if ends.dtype == bool and ends.shape == (len(whole),):  # a flag for each step
            ends = np.union1d(np.flatnonzero(ends) + 1, len(whole))
        if (
            ends.ndim != 1
            or ends.dtype.kind not in "iu"
            or (np.diff(bounds := np.append(0, ends.astype(int))) < 0).any()
        ):
            raise DataError(f'{location}: "{ENDS}" is not a list of whole numbers that rise.')
        if bounds[-1] > len(whole):
            raise DataError(f'{location}: "{ENDS}" goes up to {bounds[-1]}, but there are {len(whole)} steps.')
        if bounds[-1] < len(whole) and self.tail == "error":
            raise DataError(
                f'{location}: {len(whole) - bounds[-1]} steps lie beyond "{ENDS}". Pass tail="keep" if they are an '
                'episode, or tail="drop" if they are spare room or an unfinished recording.'
            )
        if bounds[-1] < len(whole) and self.tail == "keep":
            bounds = np.append(bounds, len(whole))
        return cut_up(whole, bounds, [key for key in once if arrays[key].rows == len(bounds) - 1])

    def _arrays(self, store: "_StoreContents", paths: Mapping[str, str]) -> dict[str, Stored]:
        """By key. The root's attributes are meta."""
        held = {key: Held(value) for key, value in store.attributes.items() if key not in paths}
        return {
            key: held.get(key) or self._array(store, paths[key])
            for key in self._choose_keys(store.url, [*paths, *held])
        }

    def _array(self, store: "_StoreContents", path: str) -> ZarrArray:
        with naming(store.url, path), understanding("Zarr"):
            found = parse_array(store.paths[path], self.max_bytes)
            return ZarrArray(store.entries, path, found, self._refusal(path, found), self.max_bytes)

    def _refusal(self, path: str, array: Described) -> str | None:
        """Give the error for a chunk that is not there, or None if it reads as the fill value."""
        if self.missing in ("fill", "warn"):
            return None
        if self.missing == "error" or f"/{path}".endswith(f"/{ENDS}"):
            return _MISSING
        one_number = math.prod(array.shape[1:]) == 1 and array.dtype.kind in "biuf"
        return None if one_number else _MISSING_OR_FILL  # flags and rewards are often zero for a whole chunk

    def _report(self, store: "_StoreContents", arrays: Sequence[Stored]) -> None:
        chunked = [array for array in arrays if isinstance(array, ZarrArray) and self.missing == "warn"]
        if lacking := [f'{count} of "{array.path}"' for array in chunked if (count := array.count_lacking())]:
            warnings.warn(
                f"{store.url}: some chunks are not there ({', '.join(lacking[:8])}), and read as the fill value.",
                DataWarning,
                stacklevel=1,
            )


class _StoreContents:
    """A store's arrays by path, each with its description, and the attributes of its root."""

    def __init__(self, place: File | Folder) -> None:
        self.entries: ZarrStore = InZip(place) if isinstance(place, File) else InFolder(place)
        self.url, self.id, self.paths, self.attributes = self.entries.url, self.entries.id, {}, {}
        for name in sorted(name for name in self.entries.names if name.endswith((".zarray", ".zattrs", "zarr.json"))):
            path, _, last = name.rpartition("/")
            if last in (".zarray", "zarr.json") or name == ".zattrs":
                with naming(self.url, name), understanding("Zarr"):
                    text = json.loads(self.entries.read(name))
                    if not path:
                        self.attributes = dict(text if last == ".zattrs" else text.get("attributes", {}))
                    elif text.get("node_type", "array") == "array":
                        self.paths[path] = text
        if not self.paths:
            raise DataError(
                f"{self.url}: is no Zarr group with arrays. If it is a copy, see that it has the hidden .zarray files."
            )

    def buffers(self) -> list[str]:
        """List the groups that have `episode_ends`, each as the start of its arrays' paths."""
        if ENDS in self.paths:
            return [""]
        return sorted((path.removesuffix(ENDS) for path in self.paths if path.endswith(f"/{ENDS}")), key=natural)

    def groups(self) -> dict[str, dict[str, str]]:
        """If each episode has a group: its arrays' paths by key."""
        pattern = _EPISODE if all(map(_EPISODE.match, self.paths)) else _NAMED_EPISODE
        if length_key(path for path in self.paths if not pattern.match(path)):  # the steps lie outside those groups
            return {}
        found: dict[str, dict[str, str]] = {}
        for path in sorted(self.paths, key=natural):
            if group := pattern.match(path):
                found.setdefault(group[0], {})[path[group.end() + 1 :]] = path
        return found
