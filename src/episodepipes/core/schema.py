"""What a dataset's keys mean, beyond their shapes and dtypes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from episodepipes.base.errors import one_of
from episodepipes.base.names import digest
from episodepipes.core.arrays import Array
from episodepipes.core.pose import Pose, as_poses
from episodepipes.storage.file import File

Kind = Literal["picture", "depth", "vector", "flag", "text", "index"]
Role = Literal[
    "observation", "next", "action", "reward", "discount",
    "first", "last", "terminal", "truncated", "continues", "success", "task", "other",
]  # fmt: skip

_SHARED = 1024  # changed schemas that are remembered, so that a dataset's episodes go on sharing one


@dataclass(frozen=True)
class Scale:
    """What `normalize` did to a key: its values are `(stored - centre) / spread`. `token` names both arrays."""

    centre: Array = field(compare=False)
    spread: Array = field(compare=False)
    token: str

    @staticmethod
    def of(centre: ArrayLike, spread: ArrayLike) -> "Scale":
        terms = np.stack([centre, spread], dtype=np.float64)
        return Scale(terms[0, ...], terms[1, ...], digest(terms.view(np.int64)))

    def as_plain(self) -> dict[str, Any]:
        """The scale as plain data, which `Meaning` takes in its place."""
        return {"centre": self.centre.tolist(), "spread": self.spread.tolist()}

    def then(self, later: "Scale") -> "Scale":
        """The one scale that does both."""
        size = max((*self.centre.shape[-1:], *later.centre.shape[-1:]), default=1)
        first = self.widen(size) if self.centre.ndim == 1 else self
        later = later.widen(size) if later.centre.ndim == 1 else later
        return Scale(first.centre + later.centre * first.spread, first.spread * later.spread, self.token + later.token)

    def widen(self, size: int) -> "Scale":
        """The scale of a vector that has at least `size` elements, of which those that were padded on are unscaled."""
        if not self.centre.ndim:
            return Scale(np.full(size, self.centre), np.full(size, self.spread), self.token)
        added = [(0, 0)] * (self.centre.ndim - 1) + [(0, max(size - self.centre.shape[-1], 0))]
        return Scale(np.pad(self.centre, added), np.pad(self.spread, added, constant_values=1), self.token)


UNSCALED = Scale(np.zeros(()), np.ones(()), "")


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What one key holds. None stands for what is not known.

    - `kind` is "picture", "depth", "vector" (numbers of any shape), "flag", "text", or "index" into `texts`.
    - `role` is "observation", "next" (observation), "action", "reward", "discount", "task" or "other"; or, of a flag,
      "first", "terminal", "truncated", "last" (for either), "continues" (until a terminal step) or "success".
    - `following` names the key with this one's next values, and `mask` the key that is false on its padding. Either is
      empty if that key was dropped, or no longer matches.
    - `names` are those of a vector's elements, and `rotations` the places among them that make up rotations.
      `former_names` are those from before a user's function replaced the key, and may or may not still hold.
    - `poses` says which of those rotations have a known form, and which positions go with them.
    - `channels` says whether a picture has them "first" or "last", and `pixels` which floats are black and white.
    - `scale` is what `normalize` did. `mixed` says that no one scale, padding or set of names holds for all steps.
    - `clock` names the stream whose times the key has, if it has its own.
    - `stored_as` is the key's name in the dataset's own tables, if it was renamed, and empty if it was computed.
    - `details` holds what a reader leaves for the writer of its format.
    """

    kind: Kind | None = None
    role: Role | None = None
    following: str | None = None
    mask: str | None = None
    names: Sequence[str] | None = None
    former_names: Sequence[str] | None = None
    unit: str | None = None
    rotations: Sequence[int] | None = None
    poses: Sequence[Pose] | None = None
    channels: Literal["first", "last"] | None = None
    pixels: tuple[float, float] | None = None
    texts: Mapping[int, str] | None = field(default=None, hash=False)
    scale: Scale | None = None
    mixed: bool | None = None
    clock: str | None = None
    stored_as: str | None = None
    details: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        one_of((None, *get_args(Kind)), kind=self.kind)
        one_of((None, *get_args(Role)), role=self.role)
        one_of((None, "first", "last"), channels=self.channels)
        if isinstance(self.scale, dict):
            object.__setattr__(self, "scale", Scale.of(**self.scale))
        if self.poses is not None:
            object.__setattr__(self, "poses", as_poses(self.poses))
        for name in ("names", "former_names", "rotations", "pixels"):
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} is a list, not {value!r}.")
            if value is not None:
                object.__setattr__(self, name, tuple(value))

    @property
    def is_image(self) -> bool:
        """Whether a step has a height and a width: a picture or a map of depth."""
        return self.kind in ("picture", "depth")

    @property
    def rotation_places(self) -> tuple[int, ...]:
        """The places of all rotations, in a pose or not."""
        posed = (place for pose in self.poses or () for place in pose.rotation_places)
        return tuple(sorted({*(self.rotations or ()), *posed}))

    @property
    def unposed_rotations(self) -> set[int]:
        """The places of the rotations whose form is not known."""
        return set(self.rotations or ()).difference(*(pose.rotation_places for pose in self.poses or ()))

    def known(self) -> dict[str, Any]:
        """The attributes that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def as_plain(self) -> dict[str, Any]:
        """The known attributes as plain data, which `Meaning` takes again. `details` are left out."""
        plain = replace(self, details=None).known()
        if self.scale:
            plain["scale"] = self.scale.as_plain()
        if self.poses:
            plain["poses"] = [dict(vars(pose)) for pose in self.poses]
        return plain

    def __str__(self) -> str:
        """The meaning in a few words, as `describe` and `inspect` show it."""
        words = [
            self.kind or "unknown kind",
            self.role,
            self.unit and f"in {self.unit}",
            self.names and str(list(self.names)),
            self.rotations and f"rotation at {list(self.rotations)}",
            self.poses and f"as {' and '.join(pose.form for pose in self.poses)}",
            self.channels == "first" and "channels first",
            self.following and f'next in "{self.following}"',
            self.mask is not None and "padded",
            self.scale and "scaled",
        ]
        return ", ".join(word for word in words if isinstance(word, str) and word)

    def __repr__(self) -> str:
        return f"Meaning({', '.join(f'{name}={value!r}' for name, value in self.known().items())})"


UNKNOWN = Meaning()


def find_conflict(key: str, meaning: Meaning, other: Meaning) -> str | None:
    """Why the steps of a key cannot be taken together with another dataset's, and the cure; or None if they can."""
    if meaning.unit and other.unit and meaning.unit != other.unit and not (meaning.scale and other.scale):
        return (
            f'"{key}" is in {meaning.unit}, and not in {other.unit}. Convert it with derive(), or, if the unit is '
            f'wrong, add ep.declare("{key}", unit="{other.unit}").'
        )
    if meaning.names and other.names and is_permuted(meaning.names, other.names):
        return (
            f'the elements of "{key}" are {list(meaning.names)}, and not {list(other.names)}. Put them in one order, '
            f'as merge() does; or, if the names are wrong, add ep.declare("{key}", names={list(other.names)}).'
        )
    forms = {pose.rotation: pose.form for pose in other.poses or ()}
    for pose in meaning.poses or ():
        if (form := forms.get(pose.rotation, pose.form)) != pose.form:
            return (
                f'the rotation in "{key}" is {pose.form}, and not {form}. Read both in one form, as with '
                f'ep.Field("{key}", rotation="{form}").'
            )
    return find_doubtful_order(key, meaning, other) or find_doubtful_order(key, other, meaning)


def is_permuted(names: Sequence[str] | None, others: Sequence[str] | None) -> bool:
    """Whether both list the same elements, in two orders."""
    return bool(names and others and tuple(names) != tuple(others) and set(names) == set(others))


def find_doubtful_order(key: str, meaning: Meaning, other: Meaning) -> str | None:
    """Why a key that a function has replaced cannot be matched with another by place, and the cure; or None."""
    former, names = meaning.former_names, other.names or other.former_names
    if meaning.names or not (former and names and is_permuted(former, names)):
        return None
    return (
        f'"{key}" had the elements {list(former)} before a function replaced it, and meets {list(names)}. If the '
        f'function keeps their order, add ep.declare("{key}", names={list(former)}) after it.'
    )


@dataclass(frozen=True, eq=False)
class Schema:
    """What a dataset declares. Its episodes share one, and `Episode.meaning` infers what it leaves out.

    `tasks` lists the dataset's tasks, and `tables` holds its other tables by name. `statistics` is a file that
    `Stats.load` opens, or a function that gives such a file's content as a dict.

    >>> Schema({"qpos": Meaning(unit="rad")}).rename({"qpos": "state"})["state"]
    Meaning(unit='rad', stored_as='qpos')
    """

    meanings: Mapping[str, Meaning] = field(default_factory=dict)
    tasks: Sequence[str] = ()
    statistics: File | Callable[[], Mapping[str, Any]] | None = None
    tables: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(meanings: Mapping[str, Meaning]) -> "Schema":
        """A schema of just these meanings. Files that declare the same get the very same one."""
        return NO_SCHEMA.declare(meanings)

    def __getitem__(self, key: str) -> Meaning:
        """What is declared of a key, which may be nothing."""
        return self.meanings.get(key, UNKNOWN)

    def declare(self, meanings: Mapping[str, Meaning]) -> "Schema":
        """The schema in which these keys have these meanings, in place of their old ones."""
        return _declare(self, tuple(meanings.items()))

    def amend(self, meanings: Mapping[str, Meaning]) -> "Schema":
        """The schema in which what these meanings know overrules the old ones."""
        return _amend(self, tuple(meanings.items()))

    def join(self, other: "Schema") -> "Schema":
        """The schema of an episode that has the keys of both. The dataset's tables stay this one's."""
        return self.declare(other.meanings)

    def forget(self, *keys: str) -> "Schema":
        """The schema after a user's function has replaced these keys. They keep their roles, and nothing else."""
        return self.declare({key: _forget(self[key]) for key in keys})

    def rename(self, names: Mapping[str, str]) -> "Schema":
        """The schema of only the keys in `names`, under their new names."""
        return _rename(self, tuple(names.items()))


NO_SCHEMA = Schema()


@lru_cache(_SHARED)
def _forget(old: Meaning) -> Meaning:
    following, mixed = None if old.following is None else "", True if old.scale else old.mixed
    former_names = old.names or old.former_names
    kept = Meaning(role=old.role, following=following, former_names=former_names, mixed=mixed, stored_as="")
    return replace(kept, rotations=old.rotation_places) if old.poses else kept  # refused until it is declared anew


@lru_cache(_SHARED)
def _declare(schema: Schema, meanings: tuple[tuple[str, Meaning], ...]) -> Schema:
    if all(schema[key] == meaning for key, meaning in meanings):
        return schema
    return replace(schema, meanings={**schema.meanings, **dict(meanings)})


@lru_cache(_SHARED)
def _amend(schema: Schema, meanings: tuple[tuple[str, Meaning], ...]) -> Schema:
    return schema.declare({key: replace(schema[key], **meaning.known()) for key, meaning in meanings})


@lru_cache(_SHARED)
def _rename(schema: Schema, pairs: tuple[tuple[str, str], ...]) -> Schema:
    names, meanings = dict(pairs), {}
    for old, new in pairs:
        meaning = schema[old]
        if old != new and meaning.stored_as is None:
            meaning = replace(meaning, stored_as=old)
        if meaning.following:
            meaning = replace(meaning, following=names.get(meaning.following, ""))
        if meaning.mask:
            meaning = replace(meaning, mask=names.get(meaning.mask, ""))
        if meaning != UNKNOWN:
            meanings[new] = meaning
    return schema if meanings == schema.meanings else replace(schema, meanings=meanings)


def About(
    names: Mapping[str, Sequence[str]] | None = None, tasks: Sequence[str] = (), statistics: File | None = None
) -> Schema:
    """A `Schema` that declares no more of its keys than the `names` of their elements."""
    return Schema({key: Meaning(names=own) for key, own in (names or {}).items()}, tasks, statistics)
