"""What the library raises and warns."""

import operator
import re
from collections.abc import Iterable

# "container@account" in an Azure URL, and "?" in an S3 key, are names.
_CREDENTIALS = re.compile(r"""(https?://)[^/\s]*@|(://)[^/\s:]*:[^/\s]*@""")
_QUERY = re.compile(r"""(https?://[^\s?]*)\?[^\s"']*[^\s"':,;.)]""")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def redacted(text: str) -> str:
    """A text without the passwords and signatures of its URLs."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub(r"\1\2", text)) if "://" in text else text


def printable(text: str) -> str:
    """A text with escapes for all that a terminal would obey: controls, line breaks and changes of direction."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Lines(str):
    """A message of several lines. In any other, a line break can only have come from the data, and is escaped."""

    @classmethod
    def of(cls, *lines: str) -> "Lines":
        return cls("\n".join(printable(redacted(line)) for line in lines))


def _make_safe(arguments: Iterable[object]) -> list[object]:
    return [printable(redacted(argument)) if type(argument) is str else argument for argument in arguments]


class PipeError(Exception):
    """The base of every error that data, storage, a codec, a saved state or a worker causes."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*_make_safe(arguments))


class DataError(PipeError, ValueError):
    """The data is damaged, unsafe or not what was asked for. Only this kind can be skipped."""


class MissingKeyError(DataError, KeyError):
    """An episode lacks a key."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class NotReadyError(DataError):
    """A buffer has too few steps so far. The iterator that raised it can be asked again."""


class StorageError(PipeError, OSError):
    """A file is absent, unreadable or changed, or memory cannot be had."""


class ChangedError(StorageError):
    """A file is no longer the one that was listed or opened."""


class UnsafeStoreError(StorageError):
    """No file of this store can be written safely."""


class CodecError(PipeError, RuntimeError):
    """A file needs a decoder that is not installed. The file itself may well be sound."""


class StateError(PipeError, ValueError):
    """A saved state does not belong to this pipe."""


class WorkerError(PipeError, RuntimeError):
    """A worker process died."""


class DataWarning(UserWarning):
    """Data is being left out, or read in a needlessly slow way."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*_make_safe(arguments))


def quoted(names: Iterable[object], limit: int = 30) -> str:
    """Names as a message shows them."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(f'"{printable(str(name))}"' for name in names[:limit]) + more or "none"


def none_or_at_least(least: int, **arguments: int | None) -> None:
    """Refuse any argument that is neither None nor a whole number from `least` up."""
    at_least(least, **{name: value for name, value in arguments.items() if value is not None})


def at_least(least: int, **arguments: int) -> None:
    """Refuse any argument that is not a whole number from `least` up."""
    for name, value in arguments.items():
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be a whole number, not {value!r}.")
        if operator.index(value) < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")


def one_of(choices: Iterable[object], **arguments: object) -> None:
    """Refuse any argument that is not among `choices`."""
    choices = list(choices)
    for name, value in arguments.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def lists_of_names(**arguments: object) -> None:
    """Refuse a single name, which would pass for a list of its letters."""
    for name, value in arguments.items():
        if isinstance(value, str):
            raise TypeError(f"{name} is a list of names; put the name in a list.")


def functions(**arguments: object) -> None:
    """Refuse any argument that cannot be called."""
    for name, value in arguments.items():
        if not callable(value):
            raise TypeError(f"{name} must be a function, not {value!r}.")
