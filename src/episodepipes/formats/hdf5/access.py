"""Opening an HDF5 file, and what is in it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np

from episodepipes.extending import (
    CodecError,
    DataError,
    File,
    Layout,
    PipeError,
    Session,
    collector_paused,
)
from episodepipes.formats.common.errors import placeholder
from episodepipes.formats.hdf5.watched import Watched
from episodepipes.libraries import h5py

_DEEPEST = 64


@contextmanager
def opened(file: File) -> Iterator[h5py.File]:
    """Open an HDF5 file through a Python file, so that HDF5 takes no lock and shares nothing with a user's handles."""
    stream = Watched(file)
    with stream.attached(), _hdf5_errors(file, stream):
        stream.read(1)  # h5py reads under a lock that all threads share, so wait for a remote file before that
        with h5py.File(stream, "r") as root:
            yield root


@contextmanager
def _hdf5_errors(file: File, stream: Watched) -> Iterator[None]:
    try:
        with collector_paused() if file.remote else nullcontext():
            yield
    except (PipeError, MemoryError):
        raise
    except Exception as error:  # h5py reports damage as an OSError, KeyError, RuntimeError, ValueError or TypeError
        stream.seek(0)
        cause = placeholder(stream.read(64)) or f"not an HDF5 file, or cut short or damaged ({error})"
        raise DataError(f"{file}: {cause}.") from error


@contextmanager
def reading(file: File) -> Iterator[h5py.File]:
    """The open file, which a job keeps while it reads from it: opening costs as much as reading several frames."""
    with Session.current() as session, session.hold("hdf5", _Latest).use(file) as root:
        yield root


class _Latest(AbstractContextManager["_Latest"]):
    """One HDF5 file, parsed but without a descriptor between uses."""

    def __init__(self) -> None:
        self._stream: Watched | None = None
        self._root: h5py.File | None = None

    @contextmanager
    def use(self, file: File) -> Iterator[h5py.File]:
        if self._stream is None or self._stream.file != file:
            self.__exit__()
            self._stream = Watched(file)
        try:
            with self._stream.attached(), _hdf5_errors(file, self._stream):
                self._root = self._root or h5py.File(self._stream, "r")
                yield self._root
        except BaseException:
            self.__exit__()  # what it has parsed may come from a failed read
            raise

    def __exit__(self, *_: object) -> None:
        if self._root is not None:
            self._root.close()
        self._stream = self._root = None


def paths(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each attribute's path with its owner and name, and each other member's with what `open_member` gives."""
    if prefix.count("/") > _DEEPEST:
        raise ValueError(f"its groups are nested more than {_DEEPEST} deep, or hold themselves")
    if h5py.h5a.get_num_attrs(group.id):
        yield from ((prefix + name, (group, name)) for name in group.attrs)
    for name in group:
        if isinstance(member := open_member(group, name), h5py.h5g.GroupID):
            yield from paths(h5py.Group(member), f"{prefix}{name}/")
        else:
            yield prefix + name, member


def open_member(group: h5py.Group, name: str) -> Any:
    """The low-level id of one of a group's members, which costs a fraction of `group[name]`.

    None for a link that leads nowhere, or to another file.
    """
    if group.id.links.get_info(encoded := name.encode()).type != h5py.h5l.TYPE_EXTERNAL:
        with suppress(KeyError):
            return h5py.h5o.open(group.id, encoded)
    return None


def dataset_at(file: File, root: h5py.File, path: str) -> h5py.Dataset:
    """The dataset, if all of its data is in this file and can be decoded."""
    if isinstance(root.get(path, getlink=True), h5py.ExternalLink):
        raise _kept_elsewhere(file, path)
    if not isinstance(dataset := root.get(path), h5py.Dataset):
        raise DataError(f'{file}: "{path}" is missing, or is not a dataset.')
    check_storage(file, path, dataset.id.get_create_plist())
    return dataset


def check_storage(file: File, path: str, storage: h5py.h5p.PropDCID) -> None:
    """Refuse a dataset whose data is in other files, or cannot be decoded."""
    if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
        raise _kept_elsewhere(file, path)
    for number, *_, name in map(storage.get_filter, range(storage.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise CodecError(
                f'{file}: "{path}" needs the HDF5 filter {number} {name.decode(errors="replace")}, which is not '
                "installed; the file is not damaged. Importing hdf5plugin adds the common filters."
            )


def _kept_elsewhere(file: File, path: str) -> DataError:
    return DataError(f'{file}: "{path}" keeps its data in other files, which are not followed; leave it out of keys=.')


def layout_at(stored: np.dtype[Any], shape: tuple[int, ...]) -> Layout:
    text = h5py.check_string_dtype(stored) or stored.hasobject
    dtype = np.dtype(object) if text else stored.base.newbyteorder("=")
    return Layout(shape + stored.shape, np.dtype(dtype.str) if dtype.metadata else dtype)  # h5py marks enums so


def values_of(dataset: h5py.Dataset, rows: Any) -> Any:
    text = h5py.check_string_dtype(dataset.dtype)  # what is marked as ASCII is often a JPEG, and stays bytes
    return (dataset.asstr() if text and text.encoding == "utf-8" else dataset)[rows]


def place_of(dataset: h5py.h5d.DatasetID, kind: h5py.h5t.TypeID, dtype: np.dtype[Any]) -> int | None:
    """Where a dataset's elements lie in the file, if they do so just as in memory."""
    if dtype.kind not in "iuf" or not dtype.isnative or not dataset.get_storage_size():
        return None
    offset: int | None = dataset.get_offset()
    return offset if kind == _type_in_memory(dtype.str) else None


@cache
def _type_in_memory(dtype: str) -> h5py.h5t.TypeID:
    return h5py.h5t.py_create(np.dtype(dtype))
