"""All that differs between the releases of PyAV, from 15 on."""

from functools import cache
from typing import Any

from episodepipes.libraries import av

_ROUNDED = 0x42002  # SWS_BILINEAR | SWS_FULL_CHR_H_INT | SWS_ACCURATE_RND


@cache
def _major() -> int:
    return int(av.__version__.partition(".")[0])


def open_options() -> dict[str, Any]:
    """Before 19, a title that is not UTF-8 is an error unless these are given. From 19 on they are refused."""
    return {"metadata_errors": "replace"} if _major() < 19 else {}


def reformat_options(rounded: bool = False) -> dict[str, Any]:
    """From 17 on, converting colours starts threads unless it is told not to. `Video` explains `rounded`."""
    return ({"threads": 1} if _major() >= 17 else {}) | ({"interpolation": _ROUNDED} if rounded else {})


def header_entries(stream: Any) -> Any:
    """The packets that the file's header lists. Before 17 there is no way to ask, and this is None."""
    return stream.index_entries if _major() >= 17 else None


def pass_over(stream: Any) -> None:
    """Leave a stream's packets unread. Before 18 they are read, and then dropped."""
    if _major() >= 18:
        stream.discard = av.stream.Discard.all
