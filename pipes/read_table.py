"""Episodes from logs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from episodepipes.formats.tables.format import Tables
from episodepipes.pipes.read import read


def read_table(
    columns: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    *,
    records: str | None = None,
    dtypes: Mapping[str, DTypeLike] = {},
    missing: float | None = None,
    format: Literal["csv", "json", "jsonl", "parquet"] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: int | Sequence[str] | None = None,
    short_rows: bool = False,
    encoding: str = "utf-8-sig",
    max_bytes: int = 2 * 2**30,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each CSV, JSON, JSON lines or Parquet file as an episode of one step a row.

    - `columns` lists the columns to read; by default all, or none if `records` is given. As a mapping it renames
      them, and makes one vector of a list of names, or of a pattern such as "joint_*".
    - `records` names a column that holds each whole row, as a dict.
    - Numbers in text are float64 and Parquet keeps its types, unless `dtypes` gives a key another; `str` keeps text.
    - A missing number is an error, unless `missing` gives a value for it, such as NaN.
    - `format` is told by the suffix. In a CSV file, the `delimiter`, the `decimal` mark and the `header` (a line
      number from 1, or the names, if the file has none) are worked out, and an error asks for one that is in doubt.
    - A CSV row that is shorter than the header is an error, unless `short_rows` says that it lacks its last values.
    - `header` also names the parts of JSON rows that are lists.
    - A text file of more than `max_bytes` is refused. Up to `max_errors` damaged files are skipped.

    A pattern must match the same names in every file. A number type in `dtypes` also reads numbers that JSON holds as
    text. A Parquet column changes its type if `missing` does not fit it, and a CSV column that is empty throughout is
    "" unless `missing` is given. A JSON row that is not an object is the column "value".

    In CSV, the delimiter is a comma, a semicolon, a tab, a bar, or spaces between numbers. Numbers that can be read
    only one way decide the decimal mark for the rest; any "1.5" makes it the point, except in a file of semicolons. If
    only some rows are short, they pass where the columns that they lack hold text or `missing` is given.

    >>> import episodepipes as ep
    >>> _ = (folder / "log.csv").write_text("Run 7\\nx;y;reward\\n1,5;2;0\\n\\n3;4;1\\n")
    >>> episode = (ep.list_files(folder) | ep.read_table({"action": ["x", "y"], "reward": "reward"})).peek()
    >>> episode["action"][:].tolist(), episode["reward"][:].tolist()
    ([[1.5, 2.0], [3.0, 4.0]], [0.0, 1.0])
    """
    chosen = Tables(
        columns,
        records=records,
        dtypes=dtypes,
        missing=missing,
        format=format,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        short_rows=short_rows,
        encoding=encoding,
        max_bytes=max_bytes,
    )
    return read(chosen, max_errors=max_errors, storage_options=storage_options)
