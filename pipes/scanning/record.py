"""One step of an episode, as nested dicts."""

from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any

from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.errors import DataError, PipeError


class _Walker:
    """A column's steps, which are mostly wanted in order."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self._steps: Iterator[Any] | None = None
        self._next = 0

    def at(self, step: int) -> Any:
        if self._steps is None:
            self._steps, self._next = self.column._walk(step, len(self.column)), step
        if step < self._next:
            return self.column[step]
        value = next(islice(self._steps, step - self._next, None))
        self._next = step + 1
        return value


Tree = dict[str, "Tree | _Walker"]


class Record(dict[str, Any]):
    """A dict that reads an entry when it is first asked for by name. Going through all of it reads all."""

    __slots__ = ("_failures", "_step", "_tree")

    _tree: Tree
    _step: int
    _failures: list[BaseException]

    def __missing__(self, name: str) -> Any:
        branch = self._tree[name]
        if isinstance(branch, dict):
            self[name] = _record((), branch, self._step, self._failures)
        else:
            try:
                self[name] = branch.at(self._step)
            except (PipeError, OSError) as error:
                self._failures.append(error)  # the function may catch it, and it is not the function's fault
                raise
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tree or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter({**dict.fromkeys(super().__iter__()), **self._tree})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __ne__(self, other: object) -> bool:
        return self.copy() != other

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _record(entries: Any, tree: Tree, step: int, failures: list[BaseException]) -> Record:
    record = Record(entries)
    record._tree, record._step, record._failures = tree, step, failures
    return record


def _tree(walkers: Mapping[str, _Walker]) -> Tree:
    tree: Tree = {}
    for key, walker in walkers.items():
        branch, (*groups, leaf) = tree, key.split("/")
        if any("/".join(groups[:depth]) in walkers for depth in range(1, len(groups) + 1)):
            groups, leaf = [], key  # its group's name is a key too
        for group in groups:
            branch = branch.setdefault(group, {})  # type: ignore[assignment]
        branch[leaf] = walker
    return tree


def records(episode: Episode, merged: str | None, rows: int) -> Iterator[Record]:
    """The record of each of the first `rows` rows. It also has the entries of the dicts in the column `merged`."""
    walkers = {key: _Walker(column) for key, column in episode.columns.items() if key != merged}
    tree = _tree(walkers)
    failures: list[BaseException] = []
    stored: Iterator[Any] = repeat({}) if merged is None else iter(episode[merged])
    for step in range(rows):
        if step == len(episode):
            tree = _tree({key: walker for key, walker in walkers.items() if len(walker.column) > step})
        entries: Any = next(stored, {})
        if not isinstance(entries, dict):
            raise DataError(f'{episode.location}: step {step} of "{merged}" is {entries!r}, not a record.')
        yield _record(entries, tree, step, failures)
        if failures:
            raise failures[0]
