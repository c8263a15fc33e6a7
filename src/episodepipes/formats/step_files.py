"""Columns whose steps are each an npz file, as CALVIN's are."""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Needs, Span
from episodepipes.core.errors import DataError, MissingKeyError, quoted
from episodepipes.core.job import once_a_job
from episodepipes.formats.npz import NpzArray, read_arrays
from episodepipes.storage.fetcher import fetch_later
from episodepipes.storage.file import File, file_at, local_stamp
from episodepipes.storage.remote.store import Store
from episodepipes.storage.stepwise import StepwiseColumn

_LARGEST_STEP = 2**30
_MOST_KNOWN = 2**16  # distant files whose versions are remembered, as each costs a request


class StepFiles:
    """A folder that is never listed, since it may hold millions. All files have the layouts of the one at `model`."""

    def __init__(self, store: Store | None, folder: str, name: str, keys: Sequence[str] | None, model: int) -> None:
        self._store, self._folder, self._name, self._keys = store, folder, name, keys
        self._known: dict[int, File] = {}
        self.distant = store is not None and store.distant
        arrays = self._opened(model)
        self.layouts = {key: Layout(array.header.shape, array.header.native) for key, array in arrays.items()}
        # A folder's own version changes whenever a file in it is renamed, replaced or removed.
        self.token = next(iter(arrays.values())).file._stamp, local_stamp(os.stat(folder)) if store is None else None

    def _file(self, step: int) -> File:
        if self._store is None:
            return file_at(None, os.path.join(self._folder, self._name.format(step)))
        if (file := self._known.get(step)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known = {}
            file = self._known[step] = file_at(self._store, self._store.below(self._folder, self._name.format(step)))
        return file

    def _opened(self, step: int) -> dict[str, NpzArray]:
        def choose(present: list[str]) -> list[str]:
            if absent := [key for key in self._keys or () if key not in present]:
                raise MissingKeyError(f"{file}: no key {quoted(absent)}; it has {quoted(present)}.")
            return list(self._keys or present)

        return read_arrays(file := self._file(step), choose, _LARGEST_STEP, verify=True)

    def spans(self, key: str, step: int) -> list[Span]:
        return self._opened(step)[key].column(per_step=False)._needs_(0, 1)[0]

    def read(self, key: str, step: int, out: Array) -> None:
        arrays = once_a_job((self, step), partial(self._opened, step))
        if key not in arrays or (arrays[key].header.shape, arrays[key].header.native) != self.layouts[key]:
            raise DataError(f'{self._file(step)}: "{key}" is missing, or is not {self.layouts[key]} as in other steps.')
        out[...] = arrays[key].values()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_known": {}}


class StepFilesColumn(StepwiseColumn):
    def __init__(self, files: StepFiles, name: str, first: int, length: int, total: int) -> None:
        super().__init__(length, *files.layouts[name])
        self._files, self._name, self._first, self._total = files, name, first, total
        self._key_ = files.token, name, first, length

    def _steps_in_all(self) -> int:
        return self._total

    def _needs_(self, start: int, stop: int) -> Needs:
        for step in range(self._first + start, self._first + stop) if self._files.distant else ():
            fetch_later(partial(self._files.spans, self._name, step), once=(self._files, self._name, step))
        return [], not self._files.distant

    def _decode_steps(self, steps: Ints, out: Array) -> None:
        for row, step in enumerate(np.add(steps, self._first).tolist()):
            self._files.read(self._name, step, out[row, ...])
