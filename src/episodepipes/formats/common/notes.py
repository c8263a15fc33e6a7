"""What an array has no place for, as JSON: in the comment of a zip's member, or under a key of its own in an LMDB."""

import json
from functools import lru_cache
from typing import NamedTuple

from episodepipes.extending import DataError, Meaning

_VERSION = 1
_START = b'{"episodepipes": '
_KEPT = ("names", "unit", "rotations", "poses")  # what no name or shape shows


class Note(NamedTuple):
    meaning: Meaning
    is_bfloat16: bool = False
    """Whether the values were that, and are stored as float32."""


NO_NOTE = Note(Meaning())


def encode_note(note: Note) -> bytes:
    plain = {name: value for name, value in note.meaning.as_plain().items() if name in _KEPT}
    if note.is_bfloat16:
        plain["dtype"] = "bfloat16"
    return json.dumps({"episodepipes": _VERSION, **plain}).encode() if plain else b""


@lru_cache(1024)  # a dataset's files have the same ones
def decode_note(comment: bytes) -> Note:
    if not comment.startswith(_START):
        return NO_NOTE
    try:
        plain = json.loads(comment)
        if plain["episodepipes"] == _VERSION:
            meaning = Meaning(**{name: plain.get(name) for name in _KEPT})
            hash(meaning)
            return Note(meaning, plain.get("dtype") == "bfloat16")
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"its note is damaged ({error})") from error
    raise DataError(f"its note has version {plain['episodepipes']!r}; upgrade episodepipes")
