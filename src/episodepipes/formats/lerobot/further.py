"""What the table of episodes holds beyond LeRobot's own columns: each episode's meta, and its final rows.

A data file cannot hold a key's final row, since LeRobot would count it as a step. It is in the column "final/<key>".
For a video that column is only a flag, and the frame follows the episode's last.
"""

import hashlib
import re
from functools import partial
from typing import Any

import numpy as np

from episodepipes.extending import Array, Column, Computed, DataError, File, Ints, Rows, layout_of
from episodepipes.formats.common.errors import naming
from episodepipes.formats.lerobot.metadata import read_json_lines
from episodepipes.formats.tables.parquet_table import ParquetTable

FINAL = "final/"
STANDARD = re.compile(r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|stats|meta)/.*")
"""The names of LeRobot's own columns."""


def read_further(file: File) -> dict[str, list[Any]]:
    """The further columns of one file of episodes."""
    with naming(file):
        if file.name.endswith(".jsonl"):
            rows = read_json_lines(file)
            names = dict.fromkeys(name for row in rows for name in row)
            return {name: [row.get(name) for row in rows] for name in names if is_further(name)}
        table = ParquetTable(file)
        return {name: table.typed_cells(name) for name in table.names if is_further(name)}


def is_further(name: str) -> bool:
    """pandas adds a column for its index."""
    return not STANDARD.fullmatch(name) and name != "__index_level_0__"


def append_final_row(steps: Column, final: Any, label: str) -> Column:
    """The rows of `steps` and then `final`, unless that is None. `label` names them in messages."""
    if final is None:
        return steps
    row = np.empty((1, *steps.step_shape), steps.dtype)
    try:
        row[0] = final if row.dtype.hasobject else np.reshape(final, steps.step_shape)
    except (ValueError, TypeError) as error:
        raise DataError(f"{label}: its final row is unlike the others; pass final_rows=False.") from error
    numbers = range(len(steps) + 1)
    inputs: list[Column | range] = [Rows(steps, np.minimum(numbers, len(steps) - 1)), numbers]
    token = hashlib.blake2b(ascii(row.tolist()).encode(), digest_size=16).hexdigest()
    return Computed(inputs, partial(_put_final_row, len(steps), row), token=token, layout=layout_of(row))


def _put_final_row(length: int, final: Array, rows: Array, numbers: Ints) -> Array:
    rows[numbers == length] = final
    return rows
