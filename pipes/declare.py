"""Saying what a dataset's files leave unsaid."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from math import inf
from typing import Any, Literal, get_args

from episodepipes.base.errors import DataError, one_of
from episodepipes.base.names import as_names
from episodepipes.chain.context import Context
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import A
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.blending import check_straight
from episodepipes.core.clocks import SECOND, Way
from episodepipes.core.column import Column, held
from episodepipes.core.episode import Episode, missing_key
from episodepipes.core.origins import change_entries, note_origin, origin_of
from episodepipes.core.pose import Pose
from episodepipes.core.renaming import add_columns, find_keys, rename_keys
from episodepipes.core.schema import Kind, Meaning, Role, Schema
from episodepipes.core.timing import realign

_OF_BATCHES = ("kind", "channels", "pixels")


@dataclass(eq=False)
class declare(EpisodeMap):
    """Say what a key or a group of keys means, over what its format declares or its name suggests.

    The arguments are those of a `Meaning`, and any that are left out stay as they were. `fps` and `task` need no key:
    they set every episode's meta of that name. After `collate`, it sets an entry's `kind`, `channels` and `pixels`.

    No value changes, but those of a key with a clock of its own: a step gets its "latest" or "nearest" row, or with
    `align="linear"` a value between two. A row is `stale_after` so many seconds, or never if it is sent `on_change`.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"q": [[0.0, 1.5]]})])
    >>> episode = (episodes | ep.declare("q", names=["pan", "lift"], unit="rad") | ep.declare(fps=30)).peek()
    >>> episode.meaning("q"), float(episode.meta["fps"])
    (Meaning(kind='vector', names=('pan', 'lift'), unit='rad'), 30.0)
    """

    key: str | Sequence[str] = ()
    _: KW_ONLY
    kind: Kind | None = None
    role: Role | None = None
    names: Sequence[str] | None = None
    unit: str | None = None
    rotations: Sequence[int] | None = None
    poses: Sequence[Pose] | None = None
    channels: Literal["first", "last"] | None = None
    pixels: tuple[float, float] | None = None
    texts: Mapping[int, str] | Sequence[str] | None = None
    following: str | None = None
    align: Way | None = None
    on_change: bool = False
    stale_after: float | None = None
    fps: float | None = None
    task: str | None = None

    stepwise = True

    def __post_init__(self) -> None:
        self._keys = as_names(self.key)
        plain = ("kind", "role", "names", "unit", "rotations", "channels", "pixels", "following")
        texts = dict(enumerate(self.texts)) if isinstance(self.texts, Sequence) else self.texts
        poses = () if self.poses is None and self.rotations is not None and not self.rotations else self.poses
        self._meaning = Meaning(texts=texts, poses=poses, **{name: getattr(self, name) for name in plain})
        if self.fps is not None and not 0 < self.fps < inf:
            raise ValueError(f"fps must be above 0, not {self.fps}.")
        self._meta = {} if self.fps is None else {"fps": held(float(self.fps))}
        if self.task is not None:
            self._meta["task"] = held(self.task)
        one_of((None, *get_args(Way)), align=self.align)
        if self.stale_after is not None and (self.on_change or not self.stale_after >= 0):
            raise ValueError(f"stale_after is 0 or more seconds, and goes without on_change, not {self.stale_after}.")
        self._realigns = bool(self.align or self.on_change or self.stale_after is not None)
        if bool(self._keys) != bool(self._meaning.known() or self._realigns) or not (self._keys or self._meta):
            raise TypeError('declare takes a key and what it means, as in declare("q", unit="rad"); or fps= or task=.')

    def __ror__(self, pipe: Pipe[A]) -> Pipe[A]:
        return super().__ror__(pipe)  # type: ignore[operator, return-value]

    def edit(self, episode: Episode) -> Episode:
        keys = [key for name in self._keys for key in find_keys(episode, name)]
        for key in keys:
            self._check(episode, key)
        episode = replace(episode, schema=episode.schema.amend(dict.fromkeys(keys, self._meaning)))
        if self._realigns:
            realigned = {key: self._realign(episode, key) for key in keys}
            episode = replace(episode, columns=add_columns(episode.columns, realigned))
        if not self._meta:
            return episode
        replaced = {*self._meta, "tasks"} if self.task is not None else set(self._meta)
        episode = rename_keys(episode, {key: key for key in (*episode, *episode.meta) if key not in replaced})
        schema = episode.schema if self.task is None else _with_task(episode.schema, self.task)
        return replace(episode, meta_columns={**episode.meta_columns, **self._meta}, schema=schema)

    def _realign(self, episode: Episode, key: str) -> Column:
        seconds = inf if self.on_change else self.stale_after
        meaning = check_straight(episode, key) if self.align == "linear" else None
        if (
            column := realign(episode[key], self.align, None if seconds is None else seconds * SECOND, meaning)
        ) is None:
            cure = "Put declare straight after the reader" if episode[key]._timed_ else "Leave it out of this declare"
            raise DataError(f'{episode.location}: "{key}" is not rows with times of their own, to align anew. {cure}.')
        return column

    def _check(self, episode: Episode, key: str) -> None:
        if self.following and self.following not in episode:
            raise missing_key(episode, self.following)
        if self.names is None and not self.rotations and not self.poses:
            return
        shape = (episode[key] if key in episode else episode.meta_columns[key]).step_shape
        size, padded = shape[-1] if shape else 1, episode.schema[key].mask is not None
        if self.names and (len(self.names) > size or (len(self.names) < size and not padded)):
            raise DataError(f'{episode.location}: "{key}" has {size} elements, and is given {len(self.names)} names.')
        if not all(0 <= place < size for place in self.rotations or ()):
            raise DataError(f'{episode.location}: the rotations of "{key}" must be places from 0 to {size - 1}.')
        if beyond := [pose for pose in self._meaning.poses or () if max(pose.places) >= size]:
            raise DataError(f'{episode.location}: "{key}" has {size} elements, which is too few for {beyond[0]}.')

    def apply(self, item: Any, context: Context) -> Any:
        if not isinstance(item, Mapping):
            return super().apply(item, context)
        said = self._meaning.known()
        if self._meta or self._realigns or said.keys() - set(_OF_BATCHES):
            raise TypeError("Of a batch, declare sets only kind, channels and pixels; put it before segment.")

        def note(name: str) -> Any:
            return lambda entry: note_origin(entry[...], replace(origin_of(name, entry), **said))

        return change_entries(item, {name: note(name) for name in self._keys}, "declare")


@lru_cache(256)
def _with_task(schema: Schema, task: str) -> Schema:
    return replace(schema, tasks=[task])
