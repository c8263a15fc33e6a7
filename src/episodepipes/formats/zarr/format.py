"""A store's episodes: by diffusion_policy's `meta/episode_ends`, by a group for each, or all as one."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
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
from episodepipes.formats.named_arrays import NamedArrays, length_key
from episodepipes.formats.stored import Held, Stored
from episodepipes.formats.whole import understanding
from episodepipes.formats.zarr.columns import ZarrArray
from episodepipes.formats.zarr.metadata import described
from episodepipes.formats.zarr.stores import InFolder, InZip, Store
from episodepipes.formats.zips import naming

ENDS = "meta/episode_ends"
INSIDE = re.compile(rf"(?<=\.zarr)/.*|/{ENDS}/.*|/(zarr\.json|\.zgroup)$")
"""Of the path of a file that shows a store, the part within the store."""
_EPISODE = re.compile(r"(episodes/)?((episode|ep|demo|traj)_?)?\d+(?=/)")


@dataclass(eq=False)
class Zarr(NamedArrays):
    _: KW_ONLY
    missing: Literal["warn", "fill", "error"] = "warn"

    many = True

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("warn", "fill", "error"), missing=self.missing)

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Any:
        if str(item).partition("?")[0].lower().endswith(".zip"):
            return super().find(item, storage_options)
        inside = INSIDE.search(item.url) if isinstance(item, File) else None
        return Folder.at(item, storage_options, inside[0][1:] if inside else "")

    def arrays(self, file: File | Folder) -> Mapping[str, Stored]:
        store = _Contents(file)
        return (
            {} if ENDS in store.paths or store.groups() else self._arrays(store, {path: path for path in store.paths})
        )

    def open(self, file: File | Folder) -> Sequence[Episode]:
        store = _Contents(file)
        if ENDS in store.paths:
            return self._by_ends(store)
        groups = store.groups()
        found = {name: self._arrays(store, paths) for name, paths in groups.items()}
        found = found or {"": self._arrays(store, {path: path for path in store.paths})}
        self._report(store, [array for arrays in found.values() for array in arrays.values()])
        return [
            self._sorted(
                f"{store.url}, {name}" if name else store.url,
                arrays,
                usual=length_key(arrays) if name else None,
                id=f"{store.id}/{name}".rstrip("/"),
            )
            for name, arrays in found.items()
        ]

    def _by_ends(self, store: "_Contents") -> Sequence[Episode]:
        paths = {re.sub("^data/", "", path): path for path in store.paths if path != ENDS}
        arrays, listed = self._arrays(store, paths), self._array(store, ENDS)
        self._report(store, [*arrays.values(), listed])
        once = [key for key in arrays if not paths.get(key, "").startswith("data/")]
        whole, ends = self._sorted(store.url, arrays, once, id=store.id), listed.column(per_step=False)[0]
        if (
            ends.ndim != 1
            or ends.dtype.kind not in "iu"
            or (np.diff(bounds := np.append(0, ends.astype(int))) < 0).any()
        ):
            raise DataError(f'{store.url}: "{ENDS}" is not a list of whole numbers that rise.')
        if bounds[-1] > len(whole):
            raise DataError(f'{store.url}: "{ENDS}" goes up to {bounds[-1]}, but there are {len(whole)} steps.')
        if bounds[-1] < len(whole):
            warnings.warn(
                f'{store.url}: the {len(whole) - bounds[-1]} steps beyond "{ENDS}" are taken for an episode.',
                DataWarning,
                stacklevel=1,
            )
            bounds = np.append(bounds, len(whole))
        return cut_up(whole, bounds, [key for key in once if arrays[key].rows == len(bounds) - 1])

    def _arrays(self, store: "_Contents", paths: Mapping[str, str]) -> dict[str, Stored]:
        """By key. The root's attributes are meta."""
        held = {key: Held(value) for key, value in store.attributes.items() if key not in paths}
        return {
            key: held.get(key) or self._array(store, paths[key]) for key in self._chosen(store.url, [*paths, *held])
        }

    def _array(self, store: "_Contents", path: str) -> ZarrArray:
        with naming(store.url, path), understanding("Zarr"):
            found = described(store.paths[path], self.max_bytes)
            return ZarrArray(store.entries, path, found, self.missing != "error", self.max_bytes)

    def _report(self, store: "_Contents", arrays: Sequence[Stored]) -> None:
        chunked = [array for array in arrays if isinstance(array, ZarrArray) and self.missing == "warn"]
        if lacking := [f'{count} of "{array.path}"' for array in chunked if (count := array.lacking())]:
            warnings.warn(
                f"{store.url}: some chunks are not there ({', '.join(lacking[:8])}), and read as the fill value. Zarr "
                'leaves out chunks that hold nothing else, but so does an unfinished copy. Pass missing="fill" if the '
                'store is whole, or missing="error".',
                DataWarning,
                stacklevel=1,
            )


class _Contents:
    """A store's arrays by path, each with its description, and the attributes of its root."""

    def __init__(self, place: File | Folder) -> None:
        self.entries: Store = InZip(place) if isinstance(place, File) else InFolder(place)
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

    def groups(self) -> dict[str, dict[str, str]]:
        """If each episode has one: its arrays' paths by key."""
        found: dict[str, dict[str, str]] = {}
        for path in sorted(self.paths, key=natural):
            if not (group := _EPISODE.match(path)):
                return {}
            found.setdefault(group[0], {})[path[group.end() + 1 :]] = path
        return found
