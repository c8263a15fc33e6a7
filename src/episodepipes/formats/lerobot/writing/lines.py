"""The tables of v2.1, which are JSON lines."""

import json
from base64 import b64encode
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from episodepipes.formats.lerobot.further import is_further
from episodepipes.formats.lerobot.writing.files import new_file
from episodepipes.libraries import pa

_KINDS = ("min", "max", "mean", "std", "count")  # of an episode's statistics


def write_episode_lines(root: Path, table: Any, as_json: Collection[str]) -> dict[str, Any]:
    """Write v3.0's table of episodes as v2.1's two files. Gives the notes that a reader needs to get the same back.

    `as_json` names the columns that hold JSON as text.
    """
    columns = {name: table[name].to_pylist() for name in ("episode_index", "tasks", "length")}
    notes: dict[str, Any] = {"json": [], "dtypes": {}}
    for name in filter(is_further, table.column_names):
        cells, dtype = table[name].to_pylist(), _find_dtype(table[name].type)
        if name in as_json:
            cells = [cell and json.loads(cell) for cell in cells]
        elif dtype is not None:
            notes["dtypes"][name] = dtype
        if dtype == "base64":
            cells = [None if cell is None else b64encode(cell).decode() for cell in cells]
        try:
            json.dumps(cells, allow_nan=False)
        except ValueError:  # LeRobot's parser may refuse a NaN, and takes any text
            cells = [None if cell is None else json.dumps(cell) for cell in cells]
            notes["json"].append(name)
        columns[name] = cells
    rows = (zip(columns, cells, strict=True) for cells in zip(*columns.values(), strict=True))
    write_lines(root / "meta/episodes.jsonl", ({name: cell for name, cell in row if cell is not None} for row in rows))
    each = (row for batch in table.to_batches(1024) for row in batch.to_pylist())
    write_lines(root / "meta/episodes_stats.jsonl", map(_nest_statistics, each))
    return notes


def _find_dtype(kind: Any) -> str | None:
    """What JSON would forget of an Arrow type: which numbers it holds, or that it holds bytes."""
    while pa.types.is_list(kind):
        kind = kind.value_type
    if pa.types.is_binary(kind):
        return "base64"
    return None if pa.types.is_string(kind) else str(pa.array([], kind).to_numpy(zero_copy_only=False).dtype)


def _nest_statistics(row: Mapping[str, Any]) -> dict[str, Any]:
    """LeRobot refuses a dataset in which a key with "image" in its name has statistics of other than 3 colours."""
    names = dict.fromkeys(column.split("/")[1] for column in row if column.startswith("stats/"))
    kept = [name for name in names if "image" not in name or np.shape(row[f"stats/{name}/mean"]) == (3, 1, 1)]
    stats = {name: {kind: row[f"stats/{name}/{kind}"] for kind in _KINDS} for name in kept}
    return {"episode_index": row["episode_index"], "stats": stats}


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with new_file(path) as stream:
        stream.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
