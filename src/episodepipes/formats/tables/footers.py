"""The footer of one row group, cut from that of its Parquet file.

LeRobot gives each episode a row group. Parsed, a footer takes about 700 bytes for each column of each group, and
pyarrow parses only whole ones. So a large footer's bytes are kept in the index, with where each group starts in them.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from episodepipes.extending import File, SavedTable
from episodepipes.formats.tables.pages import as_varint
from episodepipes.libraries import pa, pq

_MAGIC = b"PAR1"
_LARGE = 2**16  # bytes
_KEPT = 64  # parsed footers
_FIRST_COLUMN = rb"\x26[\x80-\xff]{0,9}[\x00-\x7f]\x1c\x15[\x00-\x0e]\x19"  # an offset, a type and a list of encodings


def has_large_footer(file: File) -> bool:
    return file.size > _LARGE and _count_bytes(file) > _LARGE


def _count_bytes(file: File) -> int:
    with file.open() as stream:
        stream.seek(file.size - 8)
        end = stream.read(8)
    return int.from_bytes(end[:4], "little") if end[4:] == _MAGIC else 0


def _read_footer(file: File) -> bytes:
    size = _count_bytes(file)
    with file.open() as stream:
        stream.seek(file.size - 8 - size)
        return stream.read(size)


def split_footer(file: File, parsed: Any) -> SavedTable:
    """A footer's bytes and where its groups start, or nothing if its writer has put them in a way that is not known.

    To walk all fields in Python would take many times as long as pyarrow does. So the starts are searched for, and
    believed if there are just as many as groups.
    """
    data, count = _read_footer(file), parsed.num_row_groups
    starts = [found.start() for found in re.finditer(re.escape(_list_of(parsed.num_columns)) + _FIRST_COLUMN, data)]
    if count < 2 or len(starts) != count or not data.endswith(_list_of(count), 0, starts[0]):
        return {}
    return {"footer": np.frombuffer(data, np.uint8), "footer starts": np.array(starts, np.int64)}


def cut_footer(index: SavedTable, group: int) -> Any:
    """A parsed footer whose first group is this one. The file's last group follows, as its end is not known."""
    data, starts = index["footer"], index["footer starts"]
    head = data[: starts[0] - len(_list_of(len(starts)))]
    own = data[starts[group] : starts[min(group + 1, len(starts) - 1)]]
    return _parse(b"".join([head, _list_of(2 if len(own) else 1), own, data[starts[-1] :]]))


def _parse(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC))


@lru_cache(_KEPT)
def whole_footer(file: File) -> Any:
    """The parsed footer of a file that is sound, and has been opened before."""
    return _parse(_read_footer(file))


def _list_of(count: int) -> bytes:
    """In Thrift's compact protocol, the start of a list of so many structs, as the next field."""
    return b"\x19" + (bytes([count << 4 | 12]) if count < 15 else b"\xfc" + as_varint(count))
