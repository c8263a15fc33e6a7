"""Episodes as the keys and values of a new LMDB, which takes its place only when it is whole."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import NamedTuple

from episodepipes.extending import (
    DataError,
    Episode,
    PipeError,
    Schema,
    StorageError,
    replacing,
    write_errors,
)
from episodepipes.formats.common.notes import Note, encode_note
from episodepipes.formats.lmdb.keys import Keys, name_note
from episodepipes.libraries import lmdb

_FIRST_MAP_SIZE = 2**24  # bytes, which are doubled whenever they are full


class EncodedEpisode(NamedTuple):
    length: int
    values: dict[str, list[bytes]]
    """For each name, the value of each step, or the one value of its meta."""
    schema: Schema
    location: str


def encode_episode(episode: Episode, keys: Keys) -> EncodedEpisode:
    if not len(episode):
        raise DataError(f"{episode.location}: has no steps, so nothing would show it; filter() it out.")
    values = {name: _encode_key(episode, name, keys) for name in keys.templates}
    return EncodedEpisode(len(episode), values, Schema.of(episode.schema.meanings), episode.location)


def _encode_key(episode: Episode, name: str, keys: Keys) -> list[bytes]:
    column = episode.meta_columns[name] if name in episode.meta_columns else episode[name]
    if (name in episode) != (name in keys.per_step):
        raise DataError(f'{episode.location}: the template of "{name}" must have {{step}} just if it is per step.')
    if name in episode and len(column) > len(episode) and not keys.nested:
        raise DataError(f'{episode.location}: "{name}" has a final row, which needs {{episode}} in the templates.')
    if keys.codecs[name].is_jpeg and episode.meaning(name).kind == "depth":
        raise DataError(
            f'{episode.location}: "{name}" is depth, which JPEG would spoil. Give it another codec, or, if it is a '
            f'picture, add ep.declare("{name}", kind="picture").'
        )
    try:
        return [keys.codecs[name].encode(value) for value in column]
    except PipeError:
        raise
    except Exception as error:
        raise DataError(f'{episode.location}: the codec of "{name}" raised {error!r}.') from error


def write_database(path: str, episodes: Iterable[EncodedEpisode], keys: Keys, overwrite: bool) -> None:
    """Write the episodes, with steps that count from 0 in each if the keys name it, and otherwise over them all."""
    stop, schema = 0, Schema.of({})
    with _create_database(path, overwrite) as database:
        for number, episode in enumerate(episodes):
            if number and not (keys.nested or keys.markers):
                raise ValueError("Tell episodes apart: give episode_key, done_key, or {episode} in every column.")
            first = 0 if keys.nested else stop
            _put_pairs(database, _list_pairs(episode, number, first, keys))
            stop, schema = first + episode.length, schema.amend(episode.schema.meanings)
        if not stop:
            raise DataError("No episode reached write_lmdb: the stages before it left none.")
        _put_pairs(database, _list_notes(schema, keys))
        if keys.last_step_key:
            _put_pairs(database, [(keys.last_step_key.encode(), keys.codecs[keys.last_step_key].encode(stop - 1))])


def _list_notes(schema: Schema, keys: Keys) -> list[tuple[bytes, bytes]]:
    """Other programs may take every value for a pickle, so notes are written only where `relative_to` needs them."""
    meanings = {name_note(template): schema[name] for name, template in keys.templates.items()}
    named = [meaning.names for meaning in meanings.values() if meaning.names]
    reordered = any(set(a) <= set(b) and list(a) != list(b[: len(a)]) for a, b in permutations(named, 2))
    if not reordered and not any(meaning.poses for meaning in meanings.values()):
        return []
    return [(key, note) for key, meaning in meanings.items() if (note := encode_note(Note(meaning)))]


def _list_pairs(episode: EncodedEpisode, number: int, first: int, keys: Keys) -> list[tuple[bytes, bytes]]:
    values = dict(episode.values)
    if keys.episode_key:
        values[keys.episode_key] = [keys.codecs[keys.episode_key].encode(number)] * episode.length
    if keys.done_key:
        going, done = map(keys.codecs[keys.done_key].encode, (False, True))
        values[keys.done_key] = [going] * (episode.length - 1) + [done]
    templates = keys.templates | keys.markers
    return [(templates[name].key(number, first + t), data) for name in values for t, data in enumerate(values[name])]


@contextmanager
def _create_database(path: str, overwrite: bool) -> Iterator[lmdb.Environment]:
    with write_errors(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as draft:
            if os.path.exists(path) and not overwrite:
                raise StorageError(f"{path}: is there already; pass overwrite=True to replace it.")
            try:
                with lmdb.open(draft.name, subdir=False, lock=False, sync=False, map_size=_FIRST_MAP_SIZE) as database:
                    yield database
            except lmdb.Error as error:
                raise StorageError(f"{path}: cannot be written: {error}.") from error


def _put_pairs(database: lmdb.Environment, pairs: Sequence[tuple[bytes, bytes]]) -> None:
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
