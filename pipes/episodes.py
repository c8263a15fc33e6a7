"""Stages that change which keys an episode has. None of them reads anything."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from episodepipes.base.errors import DataError, functions, quoted
from episodepipes.chain.bases import Context, Map
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, expect_episode, keys_under, missing_key
from episodepipes.pipes.derived import Derivation, DerivedColumn, DerivedSteps


def _keys_under(episode: Episode, name: str) -> list[str]:
    found = keys_under(name, episode._all_columns_)
    if not found:
        raise missing_key(episode, name)
    return found


def _rekeyed(episode: Episode, names: Mapping[str, str]) -> Episode:
    """The episode with only the keys of `names`, under their new names."""

    def pick(columns: Mapping[str, Column]) -> dict[str, Column]:
        return {new: columns[old] for old, new in names.items() if old in columns}

    about = episode.about
    if about is not None and any(old != new for old, new in names.items()):
        about = replace(about, stored_as={new: about.original(old) for old, new in names.items()})
    return replace(episode, columns=pick(episode.columns), meta_columns=pick(episode.meta_columns), about=about)


class select(Map[Episode, Episode]):
    """Keep only these keys, per step or meta. "obs" also selects "obs/image". A missing key is an error.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"obs": {"x": [1], "y": [2]}, "reward": [0.0]})
    >>> list((ep.source([episode]) | ep.select("obs")).peek())
    ['obs/x', 'obs/y']
    """

    constant = True
    _any_thread_ = _stepwise_ = True

    def __init__(self, *keys: str | Sequence[str]) -> None:
        self.keys = [name for key in keys for name in ([key] if isinstance(key, str) else key)]
        if not self.keys:
            raise ValueError("select needs at least one key.")

    def _described_(self) -> str:
        return f"select({self.keys})"

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        return _rekeyed(episode, {key: key for name in self.keys for key in _keys_under(episode, name)})


@dataclass(eq=False)
class rename(Map[Episode, Episode]):
    """Rename keys or groups of keys, from old to new. A missing key, or two keys under one name, is an error.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"image": [1], "reward": [0.0]})
    >>> list((ep.source([episode]) | ep.rename({"image": "observation"})).peek())
    ['observation', 'reward']
    """

    names: Mapping[str, str]

    constant = True
    _any_thread_ = _stepwise_ = True

    def __post_init__(self) -> None:
        if not isinstance(self.names, Mapping):
            raise TypeError(f"rename takes a mapping from old names to new ones, not {self.names!r}.")

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        names = {key: key for key in episode._all_columns_}
        for old, new in self.names.items():
            names.update({key: new + key.removeprefix(old) for key in _keys_under(episode, old)})
        for new in names.values() if len(set(names.values())) < len(names) else ():
            if len(clashing := [old for old in names if names[old] == new]) > 1:
                raise DataError(f'{episode.location}: {quoted(clashing)} would all be named "{new}".')
        return _rekeyed(episode, names)


@dataclass(eq=False)
class derive(Map[Episode, Episode]):
    """Add the column `key`, computed as `function(*inputs)` from whole columns or meta values.

    It is computed when first read, and cached like any decoded block. The result needs one row for each step of
    the shortest per-step input. With `overwrite=False`, an episode that has such a column already keeps its own.
    `overwrite` may also be a function that says of each episode whether to compute the column.

    With `per_step=True` the function treats each step alone. It then gets only the steps that are read, and the
    stage can follow a live `ReplayBuffer`.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"reward": [1, 2, 3]})
    >>> (ep.source([episode]) | ep.derive("total", lambda reward: reward.cumsum(), ["reward"])).peek()["total"][:]
    array([1, 3, 6])
    """

    key: str
    function: Callable[..., Any]
    inputs: str | Sequence[str]
    _: KW_ONLY
    overwrite: bool | Callable[[Episode], bool] = True
    per_step: bool = False

    constant = True

    def __post_init__(self) -> None:
        functions(function=self.function)
        self._token, self._stepwise_ = uuid.uuid4().hex, self.per_step and not callable(self.overwrite)

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        if not (self.overwrite(episode) if callable(self.overwrite) else self.overwrite or self.key not in episode):
            return episode
        inputs = [self.inputs] if isinstance(self.inputs, str) else list(self.inputs)
        for name in inputs:
            if name not in episode and name not in episode.meta_columns:
                raise missing_key(episode, name)
        derivation = Derivation(episode, self.key, self.function, inputs)
        column = (DerivedSteps if self.per_step else DerivedColumn)(derivation, self._token)
        meta = {key: value for key, value in episode.meta_columns.items() if key != self.key}
        return replace(episode, columns={**episode.columns, self.key: column}, meta_columns=meta)
