"""Tar shards in WebDataset's convention, with each sample as an episode."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from episodepipes.extending import (
    DataError,
    Episode,
    EpisodeTable,
    File,
    Ints,
    Part,
    SavedTable,
    SlowProgress,
    Texts,
    natural,
    quoted,
)
from episodepipes.formats.common.named_arrays import NamedArrays, length_key
from episodepipes.formats.common.picture_files import PICTURE, Contents
from episodepipes.formats.common.pictures import Pictures
from episodepipes.formats.common.stored import Stored
from episodepipes.formats.tar.members import Frames, contents, key_of, list_members

TarMember = tuple[str, int, int]
"""A field of a sample, with its start and size."""
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_NUMBER = re.compile(r"([._-]?[-+]?\d+)")
_OF_TIME = re.compile(r"(.*[\W_])?(step|frame|time|t|f|image|img)?", re.IGNORECASE)
_OF_A_CAMERA = re.compile(r".*(cam|camera|view)", re.IGNORECASE)
_OFFSET_FROM_T = re.compile(r"(.*[._-])?t-(0|[1-9]\d*)(\D.*)?\.\w+", re.IGNORECASE)


@dataclass(eq=False)
class Tar(NamedArrays):
    layout, title, sign, reader = "tar", "tar shards", "*.tar", "read_tar"
    suffixes = (".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tgz")  # `open` says how to unpack the others
    many = incidental = indexed = True

    def arrays(self, file: File) -> Mapping[str, Stored]:
        return {}

    def open(self, file: File) -> EpisodeTable:
        asked = self.keys, self.meta, self.optional, self.length_from, self.max_bytes
        index = file.index(f"tar, frames first {asked!r}", partial(self._scan, file))
        ids = Texts.of(_id(file, name) for name in index["names"])
        return EpisodeTable(ids, index["lengths"], partial(self._open_sample, file, index))

    def _scan(self, file: File) -> SavedTable:
        """A sample has many frames and may be made for each window, so their order is found only here."""
        samples = _samples(list_members(file))
        frames = [self._sort_frames(own, f"{file}, {name}") for name, own in samples.items()]
        members = [member for own in samples.values() for member in own]
        index = {
            "names": Texts.of(samples),
            "frames": Texts.of(map(json.dumps, frames)),
            "first members": np.cumsum([0, *map(len, samples.values())], dtype=np.int64),
            "fields": Texts.of(field for field, *_ in members),
            "places": np.array([place for _, *place in members], np.int64),
        }
        with SlowProgress(f"Opening {file.name}", len(samples), "episode") as progress:
            lengths = [len(self._open_sample(file, index, number)) for number in progress.over(range(len(samples)))]
        return index | {"lengths": np.array(lengths, np.int64)}

    def _sort_frames(self, members: list[TarMember], location: str) -> dict[str, int]:
        """Move a sample's frames to the front, key by key and in the order of time. Gives each key's count."""
        if len(others := {member[0]: member for member in members}) < len(members):
            raise DataError(f"{location}: two of its members have one name; give each sample a name of its own.")
        groups, frames = group_frames(others), list[TarMember]()
        for key, numbers in groups.items():
            frames += map(others.pop, order_frames(numbers, location) if self._is_wanted(f"{key}.png") else numbers)
        members[:] = [*frames, *others.values()]
        return {key: len(numbers) for key, numbers in groups.items()}

    def _open_sample(self, file: File, index: SavedTable, number: int) -> Episode:
        name, (first, stop) = index["names"][number], index["first members"][number : number + 2].tolist()
        location, arrays = f"{file}, {name}", dict[str, Stored]()
        bounds = index["fields"].bounds[first : stop + 1]  # only the sample's own rows, since it may be pickled
        fields = Texts(index["fields"].data[bounds[0] : bounds[-1]], bounds - bounds[0])
        part_at, done = partial(_make_part, file, name, fields, index["places"][first:stop]), 0
        for key, count in json.loads(index["frames"][number]).items():
            rows = Contents(count, partial(part_at, done), (part_at(done), count))
            arrays[key], done = Frames(Pictures(rows, location), location), done + count
        for place in range(done, len(fields)):
            if self._is_wanted(field := fields[place]):
                found = contents(part_at(place), field, self.max_bytes)
                arrays |= {f"{field}/{key}" if key in arrays else key: array for key, array in found.items()}
        arrays = {key: arrays[key] for key in self._choose_keys(location, list(arrays))}
        timed = {key: array.rows for key, array in arrays.items() if array.rows is not None}
        frames = [key for key in timed if isinstance(arrays[key], Frames)]
        usual = min([*filter(None, [length_key(timed)]), *frames], key=timed.__getitem__, default=None)
        return self._make_episode(location, arrays, usual=usual, id=_id(file, name))

    def _is_wanted(self, field: str) -> bool:
        """Whether to open a sample's field. A bare npz or pickle may hold any key."""
        asked = {name.partition("/")[0] for name in (*(self.keys or ()), *self.meta, self.length_from or "")}
        return self.keys is None or key_of(field) in (*asked, "npz", "pkl", "pickle", "pyd", "pt", "pth")


def _id(file: File, name: str) -> str:
    return f"{file.id or file.name}/{name}"


def _make_part(file: File, name: str, fields: Texts, places: Ints, first: int, step: int = 0) -> Part:
    """The member of a sample that lies `step` places after its member `first`."""
    return Part.of(file, f"{name}.{fields[first + step]}", *places[first + step].tolist())


def _samples(members: Iterable[tuple[str, int, int]]) -> dict[str, list[TarMember]]:
    """Group the members whose names agree up to the first dot of their last part, wherever in the tar they lie."""
    samples: dict[str, list[TarMember]] = {}
    for name, start, size in members:
        if (found := _NAME.fullmatch(name.removeprefix("./"))) and not re.match("__[^/]*__(/|$)", name):
            samples.setdefault(found[1], []).append((found[2], start, size))
    return samples


def group_frames(fields: Iterable[str]) -> dict[str, dict[str, str]]:
    """The pictures that are frames, such as "wrist_001.jpg", by key. Each has its number, with what leads it."""
    alike: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for field in sorted(filter(PICTURE.search, fields), key=natural):
        parts = _NUMBER.split(field.rpartition(".")[0])  # texts, with a number between each two
        alike.setdefault(tuple(parts[::2]), {})[field] = parts
    groups: dict[str, dict[str, str]] = {}
    for names in alike.values():
        if (place := _find_time(list(names.values()))) is not None:
            for field, parts in names.items():
                key = "".join(parts[:place] + parts[place + 1 :]).lstrip("._-")
                groups.setdefault(key or "image", {})[field] = parts[place]
    return groups


def _find_time(names: list[list[str]]) -> int | None:
    """The place of the number that counts frames, among the parts of names that differ only in their numbers."""
    ranks = {}
    for place in range(1, len(names[0]), 2):
        before, numbers = names[0][place - 1], {parts[place] for parts in names}
        digits = {number.lstrip("._-+") for number in numbers}
        padded = any(len(number) > 1 and number.startswith("0") for number in digits)
        of_camera = bool(_OF_A_CAMERA.fullmatch(before)) and max(map(len, digits)) < 3
        apart = not numbers & digits or bool(_OF_TIME.fullmatch(before))
        ends_name = place == len(names[0]) - 2 and not names[0][-1]
        if ends_name or (not of_camera and (padded or (apart and len(numbers) > 1))):
            ranks[place] = not of_camera, len(numbers) > 1, padded, len(numbers), place
    return max(ranks, key=ranks.__getitem__, default=None)


def order_frames(frames: Mapping[str, str], location: str) -> list[str]:
    """Put frames in the order of time. A hyphen that every one of them has is a separator, and any other is a minus."""
    hyphenated = all(number.startswith("-") for number in frames.values())
    if len(frames) > 1 and all(map(_OFFSET_FROM_T.fullmatch, frames)):
        raise DataError(
            f"{location}: in {quoted(frames, 3)} the hyphen may be a minus or a separator, so time may run either way; "
            'name them like "t_-1" or "t_1", or leave them out of keys=.'
        )
    times = {int(number[1:] if hyphenated else number.lstrip("._")): field for field, number in frames.items()}
    if len(times) < len(frames):
        raise DataError(f"{location}: two of {quoted(frames, 5)} have one number; leave them out of keys=.")
    return [times[time] for time in sorted(times)]
