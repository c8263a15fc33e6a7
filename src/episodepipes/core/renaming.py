"""Choosing, renaming and adding to an episode's keys, without making any column."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, keys_under, missing_key
from episodepipes.core.inference import infer, rename_in_schema
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.rows import base_of
from episodepipes.core.schema import Meaning, Schema


def find_keys(episode: Episode, name: str) -> list[str]:
    """The key of that name, per step or meta, or all keys in the group of that name. There must be one."""
    if not (found := keys_under(name, (*episode.columns, *episode.meta_columns))):
        raise missing_key(episode, name)
    return found


def rename_keys(episode: Episode, names: Mapping[str, str]) -> Episode:
    """The episode with only the keys of `names`, under their new names."""

    def pick(columns: Mapping[str, Column]) -> Mapping[str, Column]:
        olds = {new: old for old, new in names.items() if old in columns}
        if isinstance(columns, LazyColumns):
            return LazyColumns(olds, lambda new: columns[olds[new]])
        return {new: columns[old] for new, old in olds.items()}

    columns, meta = pick(episode.columns), pick(episode.meta_columns)
    schema = rename_in_schema(episode.schema, episode.keys(), names)
    return replace(episode, columns=columns, meta_columns=meta, schema=schema)


def add_columns(columns: Mapping[str, Column], added: Mapping[str, Column]) -> Mapping[str, Column]:
    """The columns of both, of which the added take the place of others under their keys."""
    if not isinstance(columns, LazyColumns):
        return {**columns, **added}
    return LazyColumns(dict.fromkeys([*columns, *added]), lambda key: (added if key in added else columns)[key])


def forget_keys(schema: Schema, keys: Iterable[str]) -> Schema:
    """`Schema.forget`, which first declares the roles that only the keys' stored names show."""
    roles = {key: Meaning(role=infer(key, schema[key]).role) for key in keys}
    return schema.amend({key: role for key, role in roles.items() if schema[key].stored_as}).forget(*roles)


def forget_replaced(before: Episode, after: Episode) -> Episode:
    """What a user's function made of an episode, with nothing declared of the columns that it replaced."""
    if after.schema is not before.schema or after.columns is before.columns or isinstance(after.columns, LazyColumns):
        return after
    kept = [key for key in after if key in before]
    replaced = [key for key in kept if base_of(after[key])[0] is not base_of(before[key])[0]]
    return replace(after, schema=forget_keys(after.schema, replaced)) if replaced else after
