"""The values of an LMDB, one key a step, as lazy columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.errors import CodecError, DataError, MissingKeyError, PipeError, quoted
from episodepipes.core.job import count
from episodepipes.core.meter import MISSES, READ
from episodepipes.formats.codecs import Codec
from episodepipes.formats.key_templates import Label, Template
from episodepipes.storage.file import File
from episodepipes.storage.lmdb_handles import get_values, transaction
from episodepipes.storage.stepwise import StepwiseColumn


@dataclass(eq=False)
class Series:
    """All values of one template in one database. They share the layout of the first."""

    file: File
    template: Template
    codec: Codec
    first: bytes
    count: int

    @cached_property
    def token(self) -> str:
        return f"{self.file._stamp}\0{self.template.text}\0{self.codec.token}"

    @cached_property
    def layout(self) -> Layout:
        (data,) = fetch(self.file, [self.first])
        try:
            return self.codec.layout(data)
        except Exception as error:
            raise undecodable(self.file, self.first, error) from error

    def decode(self, keys: list[bytes], out: Array) -> None:
        values = fetch(self.file, keys)
        if len(values) > 2 and self.codec.decode_together(values, out):
            return
        for row, value in enumerate(values):
            try:
                self.codec.decode_into(value, out[row, ...])
            except Exception as error:
                raise undecodable(self.file, keys[row], error) from error


class LmdbColumn(StepwiseColumn):
    def __init__(self, series: Series, episode: Label, first: int, length: int) -> None:
        self._series, self._episode, self._first, self._length_ = series, episode, first, length
        self._skew_, self._key_ = series.codec.skew, (series.token, episode, first, length)

    def _layout_(self) -> Layout:
        return self._series.layout

    def _steps_in_all(self) -> int:
        return self._series.count

    def _keys(self, steps: list[int]) -> list[bytes]:
        return self._series.template.keys(self._episode, [self._first + step for step in steps])

    def _reads_with_(self, columns: Sequence[Column]) -> bool:
        return self._cache() is None and all(getattr(column, "_series", None) is self._series for column in columns)

    def _read_together_(self, columns: Sequence[Any], steps: Sequence[list[int]], out: Array) -> None:
        count(MISSES, len(columns))
        runs = zip(columns, steps, strict=True)
        self._series.decode([key for column, wanted in runs for key in column._keys(wanted)], out)

    def _decode_steps(self, steps: Ints, out: Array) -> None:
        self._series.decode(self._keys(steps.tolist()), out)

    def _step_(self, step: int) -> Any:
        """One step in its own shape, which need not be that of the others."""
        series = self._series
        key = series.template.key(self._episode, self._first + step)
        return decoded(series.file, key, fetch(series.file, [key])[0], series.codec)


def fetch(file: File, keys: list[bytes]) -> list[bytes]:
    values = get_values(file, keys)
    if None in values:
        raise MissingKeyError(f'{file}: no key "{keys[values.index(None)].decode()}"; {kinds_of_key(file)}.')
    count(READ, sum(map(len, values)))
    return values


def decoded(file: File, key: bytes, data: bytes, codec: Codec) -> Any:
    try:
        return codec.decode(data)[()]
    except Exception as error:
        raise undecodable(file, key, error) from error


def undecodable(file: File, key: bytes, error: Exception) -> PipeError:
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
