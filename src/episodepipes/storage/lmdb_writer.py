"""A new LMDB, which takes its place only when it is whole."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from episodepipes.base.errors import DataError, StorageError
from episodepipes.libraries import lmdb
from episodepipes.storage.atomic import replacing, write_errors

Pairs = Sequence[tuple[bytes, bytes]]


@contextmanager
def new_database(path: str, overwrite: bool) -> Iterator[Callable[[Pairs], None]]:
    """Write a database at `path`, through the function that this gives for adding keys and values."""
    with write_errors(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as draft:
            if os.path.exists(path) and not overwrite:
                raise StorageError(f"{path}: is there already; pass overwrite=True to replace it.")
            try:
                with lmdb.open(draft.name, subdir=False, lock=False, sync=False, map_size=2**24) as database:
                    yield partial(_put, database)
            except lmdb.Error as error:
                raise StorageError(f"{path}: cannot be written: {error}.") from error


def _put(database: lmdb.Environment, pairs: Pairs) -> None:
    while True:
        try:
            with database.begin(write=True) as writer:
                for key, value in pairs:
                    if not writer.put(key, value, overwrite=False) and writer.get(key) != value:
                        raise DataError(
                            f'Two values would have the key "{key.decode()}"; add {{episode}} to its template.'
                        )
            return
        except lmdb.MapFullError:
            database.set_mapsize(2 * database.info()["map_size"])
