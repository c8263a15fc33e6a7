"""A TensorDict that was saved as a folder, with `meta.json` and a file of bare numbers for each entry."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from episodepipes.extending import Column, DataError, File
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays
from episodepipes.formats.common.shapes import check_shape
from episodepipes.formats.common.stored import BATCH_DIMS, Held, RangeColumn, Stored
from episodepipes.formats.common.whole import content
from episodepipes.formats.flat.dividing import arrange_arrays

_META = "meta.json"


@dataclass(eq=False)
class MappedTensorDict(NamedArrays):
    layout, title, sign = "tensordict", "TensorDict", "*.memmap"
    also_reads = r"(\.memmap|meta\.json)$"
    suffixes = (".memmap",)
    indexed, stands_in = True, ".*"

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        """Give the outermost descriptions. With none, give the files of numbers, which `arrange` refuses."""
        if not (numbers := super().recognise(files)):
            return []
        described = {file.url.removesuffix(_META): file for file in files if file.name == _META}
        return [file for folder, file in described.items() if re.sub("[^/]*/$", "", folder) not in described] or numbers

    def arrange(self, found: Found) -> Arrangement:
        if (first := found.files[0]).name != _META:
            raise DataError(f"{first}: has no {_META} beside it, which says what a TensorDict holds.")
        return arrange_arrays(self, found)

    def arrays(self, file: File) -> dict[str, Stored]:
        found = dict(_entries(file, ""))
        return {key: found[key] for key in self._choose_keys(file, list(found))}


def _entries(file: File, prefix: str) -> Iterator[tuple[str, Stored]]:
    with naming(file), understanding("tensordict"):
        described = json.loads(content(file))
        if "NonTensor" in described.get("_type", ""):
            yield prefix.removesuffix("/"), Held(described.get("data"))
            return
        if not prefix:
            yield BATCH_DIMS, Held(len(described["shape"]))
        for key, entry in described.items():
            if not isinstance(entry, dict):
                continue
            if "/" in key or key.startswith("."):
                raise DataError(f"the key {key!r} would lead out of its folder")
            if "dtype" in entry:
                dtype = np.dtype(entry["dtype"].removeprefix("torch."))
                yield prefix + key, _Bare(file.sibling(f"{key}.memmap"), tuple(map(int, entry["shape"])), dtype)
            else:
                yield from _entries(file.sibling(f"{key}/{_META}"), f"{prefix}{key}/")


class _Bare:
    def __init__(self, file: File, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> None:
        check_shape(shape, file.size)
        if dtype.kind not in "biufc" or file.size != math.prod(shape) * dtype.itemsize:
            raise DataError(f"{file.name} has {file.size:,} bytes, which is not {dtype} {list(shape)}")
        self._file, self._shape, self._dtype, self.rows = file, shape, dtype, shape[0] if shape else None

    def column(self, *, per_step: bool) -> Column:
        return RangeColumn(self._file, self._file.name, 0, self._shape if per_step else (1, *self._shape), self._dtype)
