"""The conventions of robomimic, ALOHA, Minari and others within HDF5."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import (
    Column,
    DataError,
    File,
    MissingKeyError,
    natural,
    quoted,
)
from episodepipes.formats.common.episode_names import find_episode_names
from episodepipes.formats.common.named_arrays import length_key
from episodepipes.formats.common.pictures import SMALLEST_JPEG, Pictures, is_encoded_picture
from episodepipes.formats.common.stored import Stored
from episodepipes.formats.hdf5.access import open_member, opened
from episodepipes.formats.hdf5.columns import Dataset
from episodepipes.libraries import h5py

_LENGTHS = ("num_samples", "total_steps")  # robomimic's and Minari's
UNTIMED = ("compress_len",)  # ALOHA's is [cameras, T]


def episode_groups(file: File, root: h5py.File, template: str, subset: str | None) -> dict[str, int]:
    """The path of each episode's group, in order, with its number: its own, or else its place among all."""
    folder, _, name = template.rpartition("/")
    pattern, parent = re.compile("(.+)".join(map(re.escape, name.split("{episode}")))), root.get(folder or "/")
    names = (
        sorted(filter(pattern.fullmatch, _list_names(parent)), key=natural) if isinstance(parent, h5py.Group) else []
    )
    if not (names := [name for name in names if isinstance(open_member(parent, name), h5py.h5g.GroupID)]):
        there = parent if isinstance(parent, h5py.Group) else root
        raise DataError(f'{file}: no group is named like "{template}"; "{there.name}" has {quoted(there, 8)}.')
    labels = [pattern.sub(r"\1", name) for name in names]
    own = [int(label) for label in labels if label.isdecimal() and len(label) < 10]
    numbers = dict(zip(names, own if len(set(own)) == len(names) else range(len(names)), strict=True))
    chosen = set(names) if subset is None else _subset(file, root, subset)
    if absent := sorted(chosen - set(names), key=natural):
        raise DataError(f'{file}: the subset "{subset}" names {quoted(absent, 5)}, which it lacks.')
    return {f"{folder}/{name}".lstrip("/"): number for name, number in numbers.items() if name in chosen}


def _list_names(group: h5py.Group) -> list[str]:
    """List a group in one call, where iterating over it looks each name up by its place."""
    names: list[bytes] = []
    group.id.links.iterate(names.append)
    return [name.decode() for name in names]


def _subset(file: File, root: h5py.File, subset: str) -> set[str]:
    if not isinstance(listed := root.get(f"mask/{subset}"), h5py.Dataset):
        raise MissingKeyError(f'{file}: no subset "{subset}"; it has {quoted(root.get("mask", ()))}.')
    if not len(listed):
        raise DataError(f'{file}: the subset "{subset}" is empty.')
    return set(listed.asstr("utf-8")[()])


def declared_length(group: h5py.Group) -> int | None:
    attributes = group.attrs
    for name in _LENGTHS:
        if name in attributes and isinstance(value := attributes[name], int | np.integer):
            return int(value)
    return None


def once_an_episode(episodes: list[Mapping[str, Stored]], lengths: list[int | None]) -> set[str]:
    """The keys with one row however long their episode is. In an episode of one step, only the others can tell."""
    longer = [
        arrays
        for arrays, length in zip(episodes, lengths, strict=True)
        if (max((array.rows or 0 for array in arrays.values()), default=0) if length is None else length) > 1
    ]
    single = {key for arrays in longer for key, array in arrays.items() if array.rows == 1}
    return single - {key for arrays in longer for key, array in arrays.items() if array.rows != 1} | set(UNTIMED)


def with_pictures(stored: Stored, root: h5py.File, order: str | None) -> Stored:
    """A dataset whose rows are JPEGs or PNGs as those pictures.

    ALOHA has OpenCV encode RGB, which takes it for BGR. Minari stores one channel just where it declares `[H, W]`.
    """
    if order is None or not isinstance(stored, Dataset) or not stored.rows or not _holds_pictures(stored, root):
        return stored
    aloha = "compress" in root.attrs or UNTIMED[0] in root
    minari = "total_steps" in root[stored.path.partition("/")[0]].attrs
    return PictureRows(stored, order == "bgr" or (order == "auto" and aloha), () if minari else (3,))


def _holds_pictures(stored: Dataset, root: h5py.File) -> bool:
    shape, dtype = stored.whole
    if dtype == np.uint8 and len(shape) == 2 and shape[1] >= SMALLEST_JPEG:
        return is_encoded_picture(root[stored.path][0, :SMALLEST_JPEG])
    return dtype.hasobject and len(shape) == 1 and is_encoded_picture(root[stored.path][0])


@dataclass(frozen=True)
class PictureRows:
    dataset: Dataset
    swapped: bool
    grey: tuple[int, ...]

    @property
    def rows(self) -> int | None:
        return self.dataset.rows

    def column(self, *, per_step: bool) -> Column:
        rows, label = self.dataset.column(per_step=per_step), f'{self.dataset.file}: "{self.dataset.path}"'
        return Pictures(rows, label, swapped=self.swapped, grey=self.grey) if per_step else rows


class Convention(NamedTuple):
    title: str
    arguments: dict[str, Any]
    """The arguments of `read_hdf5`."""


def _find_numbered_groups(root: h5py.File) -> Convention | None:
    """Look for a group for each episode, at the top or in one of the usual groups. The actions give the length."""
    if length_key(root):
        return None
    for folder in ("", "data/", "episodes/", "demos/", "trajectories/"):
        parent = root.get(folder or "/")
        names = find_episode_names(parent) if isinstance(parent, h5py.Group) else []
        if not names or not isinstance(first := parent[names[0]], h5py.Group):
            continue
        word, lead = names[0].rstrip("0123456789"), length_key(first)
        if word or lead:  # bare numbers may as well be those of cameras
            lengths = (
                {"length_from": lead} if lead and isinstance(first[lead], h5py.Dataset) and first[lead].shape else {}
            )
            title = "ManiSkill" if folder + word == "traj_" else "HDF5, with a group for each episode"
            return Convention(title, {"episodes": f"{folder}{word}{{episode}}", **lengths})
    return None


def tell_convention(file: File, guessing: bool) -> Convention | None:
    """Tell from the names of a file's groups who wrote it."""
    with opened(file) as root:
        if any(re.fullmatch(r"demo_\d+", name) for name in getattr(root.get("data"), "keys", list)()):
            return Convention("robomimic", {"episodes": "data/demo_{episode}"})
        if any(re.fullmatch(r"episode_\d+", name) for name in root):
            return Convention("Minari", {"episodes": "episode_{episode}"})
        if guessing and (convention := _find_numbered_groups(root)):
            return convention
        if "frame_0_x" in root:
            keys = {"frame_bgr": "frame_{step}_x", "action": "frame_{step}_y"}
            return Convention("DIAMOND's recordings", {"keys": keys})
        return Convention("ALOHA", {}) if "observations/qpos" in root else None
