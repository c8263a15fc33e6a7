"""What the table of episodes holds beyond LeRobot's own columns: each episode's meta, and its final rows.

A data file cannot hold a key's final row, since LeRobot would count it as a step. It is in the column "final/<key>".
For a video that column is only a flag, and the frame follows the episode's last.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodepipes.extending import Array, ByteRanges, Column, DataError, EncodedColumn, File, Ints, Session
from episodepipes.formats.common.errors import naming
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.tables.parquet_table import ParquetTable

FINAL = "final/"
STANDARD = re.compile(r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|stats|meta)/.*")
"""The names of LeRobot's own columns."""


class FurtherColumns:
    """The further columns of one Parquet file of episodes. They are read when one of its episodes is first made."""

    def __init__(self, file: File) -> None:
        self._file, self._columns = file, Lazy(self._read)

    def _read(self) -> dict[str, list[Any]]:
        with naming(self._file):
            table = ParquetTable(self._file)
            return {name: table.typed_cells(name) for name in table.names if is_further(name)}

    def __getitem__(self, row: int) -> Mapping[str, Any]:
        return {name: cells[row] for name, cells in self._columns().items()}


def is_further(name: str) -> bool:
    """pandas adds a column for its index."""
    return not STANDARD.fullmatch(name) and name != "__index_level_0__"


class WithFinalRow(EncodedColumn):
    """The rows of `steps`, and then `final`. `label` names them in messages."""

    unit = "step"

    def __init__(self, steps: Column, final: Any, label: str) -> None:
        row = np.empty((1, *steps.step_shape), steps.dtype)
        try:
            row[0] = final if row.dtype.hasobject else np.reshape(final, steps.step_shape)
        except (ValueError, TypeError) as error:
            raise DataError(f"{label}: its final row is unlike the others; pass final_rows=False.") from error
        super().__init__(len(steps) + 1, steps.step_shape, steps.dtype, identity=(steps, repr(row.tolist())))
        self._steps, self._final = steps, row

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        stop = min(rows[-1] + 1, len(self._steps))
        return [(self._steps, rows[0], stop)] if rows[0] < stop else []

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        count = int(rows.searchsorted(len(self._steps)))
        out[:count] = self._steps[rows[:count]]
        out[count:] = self._final
