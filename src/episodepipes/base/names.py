"""Matching names, ordering them, and shortening them."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from episodepipes.base.texts import Texts

_NUMBER = re.compile("[0-9]+")


def keys_named(names: Iterable[str], keys: Iterable[str]) -> list[str]:
    """The keys that spell one of the names, whatever their case and separators, in the order of the names.

    >>> keys_named(["episode_id", "done"], ["x", "DONE", "Episode ID"])
    ['Episode ID', 'DONE']
    """
    return list(_keys_named(tuple(names), tuple(keys)))


@lru_cache(maxsize=1024)  # stages ask for each episode, and a dataset's episodes have the same keys
def _keys_named(names: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    wanted = list(map(_strip_spelling, names))
    places = {key: wanted.index(bare) for key in keys if (bare := _strip_spelling(key)) in wanted}
    return tuple(sorted(places, key=lambda key: (places[key], key not in names)))


def _strip_spelling(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def as_names(given: str | Iterable[str] | None) -> list[str]:
    """An argument that may be one name, several or None, as a list."""
    if given is None:
        return []
    return [given] if isinstance(given, str) else list(given)


def natural(text: str) -> str:
    """A sort key by which "2.npz" comes before "10.npz"."""
    return f"{_NUMBER.sub(_lead_with_width, text)}\0\0{text}"  # one text sorts far faster than a list of parts


def _lead_with_width(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return f"\0{chr(len(digits) + 1)}{digits}"


def digest(*parts: Iterable[str] | NDArray[np.int64]) -> str:
    """A short name for ids and lengths, for the fingerprint."""
    hasher = hashlib.blake2b(digest_size=6)
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(part.astype("<i8").tobytes())
        elif isinstance(part, Texts):
            hasher.update(part.data[:-1].data)
        else:
            hasher.update("\0".join(part).encode(errors="surrogatepass"))
    return hasher.hexdigest()
