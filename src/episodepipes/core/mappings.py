"""An episode's columns and meta by key, each made or read only when it is asked for."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from episodepipes.base.errors import MissingKeyError, quoted
from episodepipes.core.column import Column


class Meta(Mapping[str, Any]):
    """What an episode holds once rather than per step. Each value is a column of one step, read when asked for."""

    def __init__(self, columns: Mapping[str, Column], location: str) -> None:
        self.columns = columns
        self._location = location

    def __getitem__(self, key: str) -> Any:
        if key not in self.columns:
            raise MissingKeyError(f'{self._location}: no meta key "{key}"; it has {quoted(self)}.')
        return self.columns[key][0]

    def __contains__(self, key: object) -> bool:
        return key in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def __repr__(self) -> str:
        return f"<meta {quoted(self)}>"


class LazyColumns(Mapping[str, Column]):
    """An episode's columns, each made by `make(key)` when it is first asked for. Their lengths are not checked."""

    def __init__(self, keys: Collection[str], make: Callable[[str], Column]) -> None:
        self._keys, self._make = keys, make
        self._made: dict[str, Column] = {}

    def __getitem__(self, key: str) -> Column:
        if key not in self._keys:
            raise KeyError(key)
        return self._made[key] if key in self._made else self._made.setdefault(key, self._make(key))

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # `make` may hold the index of a whole dataset
