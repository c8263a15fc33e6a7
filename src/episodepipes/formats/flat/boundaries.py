"""What columns of flags and of numbers say about where episodes lie."""

from dataclasses import dataclass

import numpy as np

from episodepipes.extending import Array, DataError, Ints

_WORDS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0", ""], False)


def read_flags(values: Array, location: str, key: str) -> Array:
    """One flag a step, from numbers, from words such as "yes", or from several agents' flags that agree."""
    if values.dtype.kind in "OU":
        words = [str(value).strip().lower() for value in values.flat]
        if _WORDS.keys() >= set(words):
            values = np.array([_WORDS[word] for word in words], bool).reshape(values.shape)
    if values.size > len(values):
        each = values.reshape(len(values), -1)
        if (each == each[:, :1]).all():
            values = each[:, 0]
    if values.size != len(values) or (values.dtype != bool and not np.isin(values, (0, 1)).all()):
        raise DataError(f'{location}: "{key}" must hold one flag a step, true or false; derive() one.')
    return values.reshape(-1).astype(bool)


@dataclass(frozen=True)
class Stretches:
    """The runs of equal values in a column."""

    starts: Ints
    lengths: Ints
    labels: Ints
    """The same for stretches of the same value. They count from 0."""

    @classmethod
    def of(cls, values: Array, logs: Ints | None = None) -> "Stretches":
        """Values in different `logs` count as different."""
        if logs is None:
            logs = np.zeros(len(values), np.int64)
        firsts = np.diff(logs, prepend=-1) != 0
        firsts[1:] |= (values[1:] != values[:-1]).any(tuple(range(1, values.ndim)))
        starts, known = np.flatnonzero(firsts), dict[tuple[int, str], int]()
        heads = zip(logs[starts].tolist(), map(repr, values[starts].tolist()), strict=True)
        labels = np.array([known.setdefault(head, len(known)) for head in heads], np.int64)
        return cls(starts, np.diff(starts, append=len(values)), labels)

    def label_rows(self) -> Ints:
        return np.repeat(self.labels, self.lengths)

    @property
    def count(self) -> int:
        """How many different values there are."""
        return int(self.labels.max(initial=-1)) + 1

    @property
    def recur(self) -> bool:
        """Whether any value comes back after another."""
        return self.count < len(self.labels)

    @property
    def interrupted(self) -> Array:
        """For each stretch: whether its value comes back later."""
        places, latest = np.arange(len(self.labels)), np.zeros(self.count, np.int64)
        np.maximum.at(latest, self.labels, places)
        interrupted: Array = places < latest[self.labels]
        return interrupted

    @property
    def take_turns(self) -> bool:
        """Whether the values alternate row by row, as in the log of a vector environment."""
        turns = self.lengths[self.interrupted]
        return len(turns) >= max(self.count / 2, 2) and bool((turns == 1).all())
