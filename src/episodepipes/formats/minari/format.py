"""Minari's Arrow storage: `data/metadata.json`, and for each episode `data/<id>/part-0.arrow` or `.parquet`."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    Episode,
    File,
    Ints,
    Session,
    as_steps,
    held,
    lists_of_names,
    select_files,
)
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.common.named_arrays import named_keys
from episodepipes.formats.common.pictures import Pictures, declare_pictures
from episodepipes.formats.common.whole import content
from episodepipes.libraries import pa, pq

_EPISODE_FILE = re.compile(r"/data/\d+/part-0\.(arrow|parquet)$", re.IGNORECASE)
_WITH_FINAL_ROW = ("observations", "infos")


class _Leaf(NamedTuple):
    path: tuple[str, ...]
    shape: tuple[int, ...] | None
    """Of a step, where the space or the field says it."""
    encoded: bool


@dataclass(eq=False, kw_only=True)
class MinariArrow(KnownFormat):
    keys: Collection[str] | None = None

    layout, title, sign = "minari", "Minari's Arrow", "data/*/part-0.arrow"
    also_reads = r"metadata\.json$"
    indexed, stands_in = True, ".*"

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        self._spaces: dict[str, dict[str, Any]] = {}

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        return select_files(files, ("part-0.",), _EPISODE_FILE.search)

    def open(self, file: File) -> Episode:
        spaces = self._spaces_of(file)
        with naming(described := file.sibling("metadata.json")), understanding("Minari"):
            meta = json.loads(content(described))
            length = int(meta["total_steps"])
        with naming(file), understanding("Minari"), file.headers_kept(), file.open() as stream:
            schema = pq.read_schema(stream) if file.name.endswith(".parquet") else pa.ipc.open_file(stream).schema
            leaves = [leaf for field in schema for leaf in _leaves(field, spaces.get(field.name), ())]
        columns: dict[str, Column] = {}
        for leaf in leaves:
            key = "/".join(leaf.path)
            rows = _ArrowColumn(file, leaf, length + 1 if leaf.path[0] in _WITH_FINAL_ROW else length)
            columns[key] = Pictures(rows, f'{file}: "{key}"', grey=()) if leaf.encoded else rows
        columns = {key: columns[key] for key in named_keys(self.keys or columns, columns, file)}
        meta = {key: held(value) for key, value in meta.items() if key not in columns}
        schema = declare_pictures(key for key, column in columns.items() if isinstance(column, Pictures))
        return Episode(posixpath.dirname(file.id), length, columns, meta_columns=meta, location=file.url, schema=schema)

    def _spaces_of(self, file: File) -> dict[str, Any]:
        if (root := posixpath.dirname(posixpath.dirname(file.url))) not in self._spaces:
            with naming(described := file.sibling("../metadata.json")), understanding("Minari"):
                text = json.loads(content(described))
                self._spaces[root] = {
                    f"{name}s": json.loads(text[f"{name}_space"]) for name in ("observation", "action")
                }
        return self._spaces[root]


def _leaves(field: Any, space: dict[str, Any] | None, above: tuple[str, ...]) -> Iterator[_Leaf]:
    path = *above, field.name
    if pa.types.is_struct(field.type):
        inner = space["subspaces"] if space else {}
        inner = {str(place): one for place, one in enumerate(inner)} if isinstance(inner, list) else inner
        for child in field.type:
            yield from _leaves(child, inner.get(child.name), path)
    elif space is None:
        sizes = (field.metadata or {}).get(b"shape")
        yield _Leaf(path, None if sizes is None else tuple(int(size) for size in sizes.split(b",") if size), False)
    else:
        shape = space.get("shape", np.shape(space["nvec"]) if "nvec" in space else None)
        shape = np.atleast_1d(space["n"]).tolist() if space["type"] == "MultiBinary" else shape
        encoded = pa.types.is_binary(field.type)
        yield _Leaf(path, None if shape is None or encoded else tuple(shape), encoded)


class _ArrowColumn(EncodedColumn):
    """One leaf of an episode's table, without the row of padding that ends most columns."""

    def __init__(self, file: File, leaf: _Leaf, length: int) -> None:
        super().__init__(length, identity=(file, leaf, length))
        self._file, self._leaf = file, leaf

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._file, 0, self._file.size)]

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        top, *inner = self._leaf.path
        with naming(self._file), understanding("Minari"):
            column = session.once(("minari", self._file), self._table)[top].combine_chunks()
            for name in inner:
                column = column.field(name)
            if len(column) not in (len(self), len(self) + 1):
                raise DataError(f'"{top}" has {len(column)} rows, where the episode needs {len(self)}')
            column = column[: len(self)]
            listed = pa.types.is_fixed_size_list(column.type)
            values = as_steps((column.flatten() if listed else column).to_numpy(zero_copy_only=False))
            if (shape := self._leaf.shape) is None:
                shape = (-1,) if listed else ()
            return values.reshape(len(self), *shape)

    def _table(self) -> Any:
        source = pa.BufferReader(content(self._file))
        try:
            table = (
                pq.read_table(source) if self._file.name.endswith(".parquet") else pa.ipc.open_file(source).read_all()
            )
            table.validate(full=True)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"it is damaged ({error})") from error
        return table
