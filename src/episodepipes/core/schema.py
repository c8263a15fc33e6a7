"""What a dataset's keys mean, beyond their shapes and dtypes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np

from episodepipes.base.errors import one_of
from episodepipes.core.arrays import Array
from episodepipes.storage.file import File

Kind = Literal["picture", "depth", "vector", "flag", "text", "index"]
Role = Literal[
    "observation", "next", "action", "reward", "discount",
    "first", "last", "terminal", "truncated", "continues", "success", "other",
]  # fmt: skip

_SHARED = 1024  # changed schemas that are remembered, so that a dataset's episodes go on sharing one


@dataclass(frozen=True)
class Scale:
    """What `normalize` did to a key: its values are `(stored - centre) / spread`. `token` names both arrays."""

    centre: Array = field(compare=False)
    spread: Array = field(compare=False)
    token: str

    def then(self, later: "Scale") -> "Scale":
        """The one scale that does both."""
        return Scale(self.centre + later.centre * self.spread, self.spread * later.spread, self.token + later.token)


UNSCALED = Scale(np.zeros(()), np.ones(()), "")


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What one key holds. None stands for what is not known.

    - `kind` is "picture", "depth", "vector" (numbers of any shape), "flag", "text", or "index" into `texts`.
    - `role` is "observation", "action", "reward", "discount" or "other"; "next" for the next value of the key
      `next_of`; or, of a flag, "first", "last", "terminal", "truncated", "continues" or "success".
    - `names` are those of a vector's elements, and `rotations` the places among them that make up rotations.
    - `channels` says whether a picture has them "first" or "last", and `pixels` which floats are black and white.
    - `unpadded` is the shape of a step before `conform` padded it, and `scale` is what `normalize` did.
    - `stored_as` is the key's name in the dataset's own tables, if it was renamed.
    - `details` holds what a reader leaves for the writer of its format.
    """

    kind: Kind | None = None
    role: Role | None = None
    next_of: str | None = None
    names: Sequence[str] | None = None
    unit: str | None = None
    rotations: Sequence[int] | None = None
    channels: Literal["first", "last"] | None = None
    pixels: tuple[float, float] | None = None
    texts: Mapping[int, str] | None = field(default=None, hash=False)
    unpadded: tuple[int, ...] | None = None
    scale: Scale | None = None
    stored_as: str | None = None
    details: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        one_of((None, *get_args(Kind)), kind=self.kind)
        one_of((None, *get_args(Role)), role=self.role)
        one_of((None, "first", "last"), channels=self.channels)
        for name in ("names", "rotations", "pixels"):
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"{name} is a list, not {value!r}.")
            if value is not None:
                object.__setattr__(self, name, tuple(value))

    @property
    def is_image(self) -> bool:
        """Whether a step has a height and a width: a picture or a map of depth."""
        return self.kind in ("picture", "depth")

    def known(self) -> dict[str, Any]:
        """The attributes that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"Meaning({', '.join(f'{name}={value!r}' for name, value in self.known().items())})"


UNKNOWN = Meaning()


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

    def __getitem__(self, key: str) -> Meaning:
        """What is declared of a key, which may be nothing."""
        return self.meanings.get(key, UNKNOWN)

    def declare(self, meanings: Mapping[str, Meaning]) -> "Schema":
        """The schema in which these keys have these meanings, in place of their old ones."""
        return _declare(self, tuple(meanings.items()))

    def amend(self, meanings: Mapping[str, Meaning]) -> "Schema":
        """The schema in which what these meanings know overrules the old ones."""
        return _amend(self, tuple(meanings.items()))

    def forget(self, *keys: str) -> "Schema":
        """The schema in which nothing is declared of these keys, as after a user's function has replaced them."""
        return self.declare(dict.fromkeys(keys, UNKNOWN))

    def rename(self, names: Mapping[str, str]) -> "Schema":
        """The schema of only the keys in `names`, under their new names."""
        return _rename(self, tuple(names.items()))


NO_SCHEMA = Schema()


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
        if old != new:
            meaning = replace(meaning, stored_as=meaning.stored_as or old)
        if meaning.next_of is not None:
            meaning = replace(meaning, next_of=names.get(meaning.next_of))
        if meaning != UNKNOWN:
            meanings[new] = meaning
    return schema if meanings == schema.meanings else replace(schema, meanings=meanings)


def About(
    names: Mapping[str, Sequence[str]] | None = None, tasks: Sequence[str] = (), statistics: File | None = None
) -> Schema:
    """A `Schema` that declares no more of its keys than the `names` of their elements."""
    return Schema({key: Meaning(names=own) for key, own in (names or {}).items()}, tasks, statistics)
