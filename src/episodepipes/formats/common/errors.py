"""Errors that say which file is damaged, and how."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from episodepipes.extending import DataError, PipeError


@contextmanager
def naming(where: object, key: str | None = None) -> Iterator[None]:
    """Put the file or a place in it, and the key if there is one, before the message of a `DataError`."""
    try:
        try:
            yield
        except RecursionError:
            raise DataError("its values are nested too deeply") from None
    except DataError as error:
        place = where if key is None else f'{where}: "{key}"'
        raise type(error)(f"{place}: {error}.") from error.__cause__


@contextmanager
def understanding(writer: str) -> Iterator[None]:
    """Make a `DataError` of what goes wrong in code that picks a description apart and takes its form for granted."""
    try:
        yield
    except PipeError:
        raise
    except KeyError as error:
        raise DataError(f"it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError, IndexError, struct.error) as error:
        raise DataError(f"it is not as {writer} writes it ({error})") from error


def check_claim(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise DataError(
            f"its header claims {size:,} bytes, past the limit of {max_bytes:,}; if that is right, raise max_bytes="
        )


def placeholder(start: bytes) -> str | None:
    """Say what a file with these first bytes is, if it only stands in for the data."""
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data; run git lfs pull"
    return None if start else "the file is empty"
