"""One step of an episode, as nested mappings."""

from collections.abc import Iterator, Mapping, MutableMapping
from itertools import islice, repeat
from typing import Any

from episodepipes.base.errors import DataError, PipeError
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode


class _Walker:
    """A column's steps, which are mostly wanted in order."""

    def __init__(self, column: Column, failures: list[Exception], noted: list[int] | None) -> None:
        self.column, self._failures, self._noted = column, failures, noted
        self._steps: Iterator[Any] | None = None
        self._next = 0

    def at(self, step: int) -> Any:
        if self._noted is not None:
            self._noted.append(step)
        try:
            if self._steps is None:
                self._steps, self._next = self.column._walk_(step, len(self.column)), step
            if step < self._next:
                return self.column[step]
            value = next(islice(self._steps, step - self._next, None))
        except (PipeError, OSError) as error:
            self._failures.append(error)  # the function that asked may catch it, and it is not that one's fault
            raise
        self._next = step + 1
        return value


class _Tree(dict[str, "_Tree | _Walker"]):
    """Columns, nested at the slashes of their keys."""

    def __init__(self, walkers: Mapping[str, _Walker]) -> None:
        groups: dict[str, dict[str, _Walker]] = {}
        for key, walker in walkers.items():
            group, slash, rest = key.partition("/")
            if slash and group not in walkers:
                groups.setdefault(group, {})[rest] = walker
            else:
                self[key] = walker
        self.update({group: _Tree(inner) for group, inner in groups.items()})


class Record(MutableMapping[str, Any]):
    """Reads an entry when it is first asked for. It is no dict, since much of C would take one for empty."""

    __slots__ = ("_entries", "_step")

    def __init__(self, entries: dict[str, Any], step: int) -> None:
        self._entries, self._step = entries, step

    def __getitem__(self, name: str) -> Any:
        value = self._entries[name]
        if type(value) is _Walker:
            value = self._entries[name] = value.at(self._step)
        elif type(value) is _Tree:
            value = self._entries[name] = Record(dict(value), self._step)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def records(episode: Episode, merged: str | None, rows: int, noted: Mapping[str, list[int]]) -> Iterator[Record]:
    """The record of each of the first `rows` rows. It also has the entries of the dicts in the column `merged`.

    The keys in `noted` get there the steps at which they are read.
    """
    failures: list[Exception] = []
    walkers = {key: _Walker(episode[key], failures, noted.get(key)) for key in episode if key != merged}
    tree = _Tree(walkers)
    stored: Iterator[Any] = repeat({}) if merged is None else iter(episode[merged])
    for step in range(rows):
        if step == episode.length:
            tree = _Tree({key: walker for key, walker in walkers.items() if len(walker.column) > step})
        entries: Any = next(stored, {})
        if not isinstance(entries, dict):
            raise DataError(f'{episode.location}: step {step} of "{merged}" is {entries!r}, not a record.')
        yield Record({**tree, **entries}, step)
        if failures:
            raise failures[0]
