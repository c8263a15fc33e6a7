"""An episode, and a reference to some of its steps."""

from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, TypeVar, overload

import numpy as np

from episodepipes.base.errors import DataError, MissingKeyError, quoted
from episodepipes.core.arrays import Array, Layout, as_step
from episodepipes.core.column import ArrayColumn, Column, steps_of
from episodepipes.core.inference import infer, next_keys
from episodepipes.core.mappings import LazyColumns, Meta
from episodepipes.core.nesting import flattened
from episodepipes.core.rows import Rows
from episodepipes.core.schema import NO_SCHEMA, Meaning, Schema
from episodepipes.storage.file import File

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """Named lazy columns of one length, and `meta` for what is not per step.

    `id` names the episode relative to its dataset's root, and `location` names it in messages. `number` is its
    place among the episodes as first listed; filtering and shuffling keep it, and a batch's `segment_id` reports it.
    `file` is the file that a reader opened it from. A piece of an episode keeps the number, and says in `first_step`
    where it starts. A column may have one row more than `length` (a final observation), which only an offset reaches.
    After a `mix` of episodes, `source` is the place of the pipe that it came from.
    A number below -1 is a replay buffer's, and holds its mark.
    That buffer has dropped the steps before `kept_from`. `schema` has what the dataset declares of its keys
    (`about=` also sets it). If only a part of its file is whole, `lost` says why, and `max_errors` must allow it.

    `episode[a:b]`, `episode[mask]` and `episode[[0, 3, 4]]` are the episode of those steps, and read nothing.

    >>> episode = Episode.from_arrays({"obs": {"x": [0, 1, 2]}, "reward": [0.0, 0.5, 1.0]}, meta={"task": "walk"})
    >>> len(episode), list(episode.keys()), episode["obs/x"][1:], episode.meta["task"]
    (3, ['obs/x', 'reward'], array([1, 2]), 'walk')
    """

    id: str
    length: int
    columns: Mapping[str, Column]
    meta_columns: Mapping[str, Column] = field(default_factory=dict, kw_only=True)
    location: str = field(default="", kw_only=True)
    number: int = field(default=-1, kw_only=True)
    file: File | None = field(default=None, kw_only=True)
    first_step: int = field(default=0, kw_only=True)
    kept_from: int = field(default=0, kw_only=True)
    source: int = field(default=-1, kw_only=True)
    schema: Schema = field(default=NO_SCHEMA, kw_only=True)
    lost: str = field(default="", kw_only=True)
    about: InitVar[Schema | None] = field(default=None, kw_only=True)

    def __post_init__(self, about: Schema | None) -> None:
        if about is not None:
            object.__setattr__(self, "schema", about)
        if not self.location:
            object.__setattr__(self, "location", self.id or "episode")
        if type(self.columns) is not LazyColumns:
            for key, column in self.columns.items():
                if (rows := len(column)) - self.length not in (0, 1):
                    raise DataError(f'{self.location}: "{key}" has {rows} steps but the episode has {self.length}.')
        if both := [key for key in self.meta_columns if key in self.columns]:
            raise DataError(f"{self.location}: {quoted(sorted(both))} cannot be both per step and meta.")

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, Any],
        *,
        id: str = "",
        meta: Mapping[str, Any] | None = None,
        length_from: str | None = None,
    ) -> "Episode":
        """An episode over time-major arrays in memory, which are not copied. Nested keys are joined with "/"."""
        location = id or "episode"
        columns = {}
        for key, value in flattened(arrays):
            if isinstance(value, Column):
                columns[key] = value
            elif (array := np.asarray(value)).ndim:
                columns[key] = ArrayColumn(array)
            else:
                raise DataError(f'{location}: "{key}" has no time axis; pass it in meta=.')
        length = common_length({key: len(column) for key, column in columns.items()}, length_from, location)
        held = {key: ArrayColumn(as_step(value)[None]) for key, value in flattened(meta or {})}
        return cls(id, length, columns, meta_columns=held)

    @property
    def meta(self) -> Mapping[str, Any]:
        return Meta(self.meta_columns, self.location)

    @property
    def _all_columns_(self) -> dict[str, Column]:
        return {**self.columns, **self.meta_columns}

    def meaning(self, key: str) -> Meaning:
        """What a key means: what the schema declares, and the rest as its name, shape and dtype suggest."""
        column = self.meta_columns[key] if key in self.meta_columns else self[key]
        meaning = infer(key, self.schema[key], Layout(column.step_shape, column.dtype))
        following = next_keys(self.schema, self.keys()).get(key)
        return meaning if following == meaning.following else replace(meaning, following=following)

    def fresh(self, key: str) -> Array:
        """Mark a key's steps that are not stale. Only one with its own clock has others, which read as NaN or 0."""
        return self[key]._fresh_(np.arange(len(self[key])))

    def keys(self) -> KeysView[str]:
        """The per-step keys."""
        return self.columns.keys()

    @overload
    def __getitem__(self, key: str) -> Column: ...

    @overload
    def __getitem__(self, key: "slice | Sequence[int] | Array") -> "Episode": ...

    def __getitem__(self, key: Any) -> "Column | Episode":
        if not isinstance(key, str):
            if isinstance(key, slice):
                return self._slice_steps(range(self.length)[key])
            if np.ndim(key):
                return self._choose_steps(np.asarray(key))
        if key in self.meta_columns:
            raise MissingKeyError(f'{self.location}: "{key}" is not per step; it is in episode.meta.')
        if key not in self.columns:
            raise missing_key(self, key)
        return self.columns[key]

    def _choose_steps(self, chosen: Array) -> "Episode":
        """A column with a final row has for that the row after the last chosen step."""
        if chosen.ndim != 1 or chosen.dtype.kind in "OSU":
            raise TypeError(
                f"An episode takes a key, a slice, or a flat mask or list of steps, not {chosen.dtype} "
                f"{list(chosen.shape)}. To keep several keys, use select()."
            )
        steps = steps_of(chosen, self.length)
        first = int(steps[0]) if len(steps) else 0
        if (np.diff(steps) == 1).all():
            return self._slice_steps(range(first, first + len(steps)))
        rows = np.append(steps, steps[-1] + 1)

        def column(key: str) -> Column:
            return Rows(self.columns[key], rows if len(self.columns[key]) > self.length else steps, trimmed=True)

        columns = LazyColumns(self.columns.keys(), column)
        return replace(self, length=len(steps), columns=columns, first_step=self.first_step + first)

    def _slice_steps(self, steps: range) -> "Episode":
        """A column with a final row has the next row for that."""
        if steps.step != 1:
            raise ValueError("A slice of an episode has no step; use subsample() or resample().")

        def column(key: str) -> Column:
            rows = len(steps) + len(self.columns[key]) - self.length
            return Rows(self.columns[key], range(steps.start, steps.start + rows), trimmed=True)

        if len(steps) == self.length:
            return self
        columns = LazyColumns(self.columns.keys(), column)
        return replace(self, length=len(steps), columns=columns, first_step=self.first_step + steps.start)

    def __contains__(self, key: object) -> bool:
        return key in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<Episode {self.id!r}: {self.length} steps of {quoted(self.columns)}>"


@dataclass(frozen=True, slots=True)
class Segment:
    """A reference to `length` steps of an episode from `start`. What hangs over either end is padding.

    `length=None` is one step with no time axis. A `masked` segment only fills a batch: all of it is padding.
    After a `mix`, `source` is the place of the pipe that it came from. After `consecutive`, `fresh` says whether its
    row starts anew.
    """

    episode: Episode
    start: int
    length: int | None
    masked: bool = False
    source: int = -1
    fresh: bool | None = None

    def __getitem__(self, key: str) -> Any:
        """Read the segment's real steps of one column, without padding."""
        stop = min(self.start + (1 if self.length is None else self.length), self.episode.length)
        return self.episode[key][max(self.start, 0) : 0 if self.masked else max(stop, 0)]

    def __reduce__(self) -> tuple[Any, ...]:
        """The default is far slower."""
        return Segment, (self.episode, self.start, self.length, self.masked, self.source, self.fresh)


@dataclass(frozen=True)
class Several:
    """The episodes of one file, on their way from a reader to the stage that gives them out singly."""

    episodes: Sequence[Episode]
    number: int = -1


def count_unreadable(episode: Episode, reach: int) -> int:
    """How many first steps would show padding in place of dropped steps, to a field that reads `reach` steps back."""
    return reach if episode.first_step == episode.kept_from > 0 else 0


def rate_of(episode: Episode) -> float:
    """An episode's steps a second, from its meta."""
    rate = np.asarray(episode.meta.get("fps", 0))
    if rate.size != 1 or rate.dtype.kind not in "iuf" or not 0 < rate < np.inf:
        raise DataError(
            f'{episode.location}: has no rate, as a meta "fps". Keep that key in select(), or add '
            "ep.declare(fps=...), or give the rate in resample(fps, source=)."
        )
    return float(rate.item())


def missing_key(episode: Episode, key: str) -> MissingKeyError:
    for name, meaning in episode.schema.meanings.items():
        if f"{key}/".startswith(f"{name}/") and (cause := (meaning.details or {}).get("left_out")):
            return MissingKeyError(f'{episode.location}: "{name}" is left out, as {cause}.')
    meta = f", and as meta {quoted(episode.meta_columns)}" if episode.meta_columns else ""
    return MissingKeyError(f'{episode.location}: no key "{key}"; it has {quoted(episode.columns)}{meta}.')


def common_length(lengths: Mapping[str, int], length_from: str | None, location: str) -> int:
    """The length of `length_from`, or else the one that all columns share."""
    if length_from is not None:
        if length_from not in lengths:
            raise MissingKeyError(f'{location}: no per-step key "{length_from}"; it has {quoted(lengths)}.')
        return lengths[length_from]
    if not lengths:
        raise DataError(f"{location}: holds nothing with a time axis.")
    shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    if lengths[shortest] != lengths[longest]:
        raise DataError(
            f'{location}: "{shortest}" has {lengths[shortest]} steps but "{longest}" has {lengths[longest]}; '
            "pass length_from= to choose one."
        )
    return lengths[shortest]


def numbered(item: T, number: int) -> T:
    """The item, with `number` if it is an episode that has none yet."""
    return replace(item, number=number) if isinstance(item, Episode | Several) and item.number == -1 else item


def expect_episode(item: object, stage: Any) -> Episode:
    if not isinstance(item, Episode):
        raise TypeError(f"{stage._name_} takes episodes, not {type(item).__name__}: put it straight after a reader.")
    return item


def keys_under(name: str, keys: Iterable[str]) -> list[str]:
    """The key `name` itself, or else all keys in the group of that name."""
    keys = list(keys)
    return [name] if name in keys else [key for key in keys if key.startswith(f"{name}/")]
