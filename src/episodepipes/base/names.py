"""Ordering names, and shortening them."""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def natural(text: str) -> tuple[list[str | int], str]:
    """A sort key by which "2.npz" comes before "10.npz"."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", text))], text


def digest(*parts: Iterable[str] | NDArray[np.int64]) -> str:
    """A short name for ids and lengths, for the fingerprint."""
    hasher = hashlib.blake2b(digest_size=6)
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(part.astype("<i8").tobytes())
        else:
            hasher.update("\0".join(part).encode(errors="surrogatepass"))
    return hasher.hexdigest()
