"""The values of an LMDB, one key a step, as lazy columns."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    CodecError,
    DataError,
    EncodedColumn,
    File,
    Ints,
    Layout,
    MissingKeyError,
    PipeError,
    Session,
    quoted,
)
from episodepipes.formats.common.key_templates import Label, Template
from episodepipes.formats.lmdb.codecs import Codec
from episodepipes.formats.lmdb.handles import get_values, transaction


@dataclass(eq=False)
class Series:
    """All values of one template in one database. They share the layout of the first."""

    file: File
    template: Template
    codec: Codec
    first: bytes

    @cached_property
    def token(self) -> str:
        return f"{self.file.identity}\0{self.template.text}\0{self.codec.token}"

    @cached_property
    def layout(self) -> Layout:
        (data,) = fetch(self.file, [self.first])
        try:
            return self.codec.layout(data)
        except Exception as error:
            raise describe_failure(self.file, self.first, error) from error

    def decode(self, keys: list[bytes], out: Array) -> None:
        values = fetch(self.file, keys)
        if len(values) > 2 and self.codec.decode_together(values, out):
            return
        for row, value in enumerate(values):
            try:
                self.codec.decode_into(value, out[row, ...])
            except Exception as error:
                raise describe_failure(self.file, keys[row], error) from error


class LmdbColumn(EncodedColumn):
    unit = "step"

    def __init__(self, series: Series, episode: Label, first: int, length: int) -> None:
        super().__init__(
            length, identity=(series.token, episode, first, length), blocks=1 if series.codec.costly else 64
        )
        self._series, self._episode, self._first = series, episode, first

    def layout(self) -> Layout:
        return self._series.layout

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        self._series.decode(self._series.template.keys(self._episode, (rows + self._first).tolist()), out)

    def __getitem__(self, index: Any) -> Any:
        """One step comes in its own shape, which need not be that of the others."""
        if not isinstance(index, int | np.integer):
            return super().__getitem__(index)
        series = self._series
        key = series.template.key(self._episode, self._first + range(len(self))[index])
        return decode_value(series.file, key, fetch(series.file, [key])[0], series.codec)


def fetch(file: File, keys: list[bytes]) -> list[bytes]:
    values = get_values(file, keys)
    if None in values:
        raise MissingKeyError(f'{file}: no key "{keys[values.index(None)].decode()}"; {kinds_of_key(file)}.')
    return values


def decode_value(file: File, key: bytes, data: bytes, codec: Codec) -> Any:
    try:
        return codec.decode(data)[()]
    except Exception as error:
        raise describe_failure(file, key, error) from error


def describe_failure(file: File, key: bytes, error: Exception) -> PipeError:
    if isinstance(error, CodecError):  # which is no damage, and so must not be skipped
        return CodecError(f"{file}: {error}")
    cause = str(error) if isinstance(error, DataError) else f"its codec raised {error!r}"
    return DataError(f'{file}: "{key.decode()}": {cause}.')


def kinds_of_key(file: File) -> str:
    """One key of each kind, found by jumping over those that differ from it only from its first digit on."""
    kinds: list[str] = []
    with transaction(file) as reader:
        cursor = reader.cursor()
        more = cursor.first()
        while more and len(kinds) < 30:
            key = bytes(cursor.key())
            kinds.append(key.decode(errors="replace"))
            stem = re.split(b"[0-9]", key)[0]
            more = cursor.set_range(stem + b":") if stem != key else cursor.next()  # ":" follows "9"
    return f"it has keys such as {quoted(kinds)}" if kinds else "the database is empty"
