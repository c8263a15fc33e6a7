"""Many texts in two arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray


class Texts(Sequence[str]):
    """A sequence of texts that takes no Python object for each, and can be saved by `File.index`.

    `data` is their UTF-8, with a zero byte after each. Text k starts at `bounds[k]`.

    >>> texts = Texts.join([Texts.of(["a", ""]), Texts.of(["ü"])])
    >>> list(texts), texts[-1]
    (['a', '', 'ü'], 'ü')
    """

    def __init__(self, data: NDArray[np.uint8], bounds: NDArray[np.int64]) -> None:
        self.data, self.bounds = data, bounds

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        if isinstance(texts, Texts):
            return texts
        listed = list(texts)
        data = np.frombuffer(_encode("\0".join([*listed, ""])), np.uint8)
        ends = np.flatnonzero(data == 0) + 1
        if len(ends) != len(listed):  # some have zeros of their own
            ends = np.cumsum([len(_encode(text)) + 1 for text in listed])
        return cls(data, np.concatenate([[0], ends], dtype=np.int64))

    @classmethod
    def join(cls, parts: Iterable[Sequence[str]]) -> "Texts":
        """The texts of each part in turn."""
        each = list(map(cls.of, parts)) or [cls.of([])]
        if len(each) == 1:
            return each[0]
        starts = np.cumsum([0, *(len(part.data) for part in each)])
        bounds = [part.bounds[1:] + start for part, start in zip(each, starts, strict=False)]
        return cls(np.concatenate([part.data for part in each]), np.concatenate([starts[:1], *bounds]))

    def take(self, places: NDArray[np.int64]) -> "Texts":
        """The texts at these places."""
        texts = self if len(places) < len(self) // 8 else list(self)  # decoding all at once is quicker for each
        return self.of(map(texts.__getitem__, places.tolist()))

    def cut(self, start: int, stop: int) -> "Texts":
        """The texts from `start` to `stop`."""
        bounds = self.bounds[start : stop + 1]
        return Texts(self.data[bounds[0] : bounds[-1]], bounds - bounds[0])

    def joined(self) -> str:
        """All texts in one, with a zero after each."""
        return _decode(self.data)

    @overload
    def __getitem__(self, place: int) -> str: ...
    @overload
    def __getitem__(self, place: slice) -> list[str]: ...
    def __getitem__(self, place: int | slice) -> str | list[str]:
        if isinstance(place, slice):
            return [self[one] for one in range(len(self))[place]]
        place = range(len(self))[place]
        return _decode(self.data[self.bounds.item(place) : self.bounds.item(place + 1) - 1])

    def __iter__(self) -> Iterator[str]:
        parts = self.joined().split("\0")[:-1]
        return iter(parts if len(parts) == len(self) else self[:])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Texts | list) and list(self) == list(other)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode(data: Any) -> str:
    return str(data, "utf-8", "surrogatepass")
