"""GR00T's `modality.json`, carried from the sources to the keys that are written."""

from collections.abc import Mapping, Sequence
from typing import Any

from episodepipes.extending import DataError, Episode, Schema
from episodepipes.formats.lerobot.features import element_names
from episodepipes.formats.lerobot.modality import MODALITY, SECTIONS, SLICED, key_of
from episodepipes.formats.lerobot.writing.features import NewFeature, source_entry

_CURE = "pass write_lerobot(modality=) the content that is right for the new dataset, or {} for no such file"


def carry_modality(episodes: Sequence[Episode], features: Mapping[str, NewFeature]) -> dict[str, Any]:
    """The entries of all sources, less those of keys that are not written. Empty if no source has the file."""
    merged: dict[str, Any] = {}
    for schema, where in {episode.schema: episode.location for episode in episodes}.items():
        for section, content in schema.tables.get(MODALITY, {}).items():
            entries = _follow_keys(section, content, schema, features) if section in SECTIONS else content
            earlier = merged.setdefault(section, entries)
            if earlier == entries:
                continue
            if section not in SECTIONS or _conflict(section, earlier, entries):
                raise DataError(f'{where}: its {MODALITY} has another "{section}" than those before it; {_CURE}.')
            merged[section] = earlier | entries
    return merged


def _conflict(section: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two unequal sections cannot both be true. A vector has only one division into groups."""
    if section in SLICED:
        return bool(first and second)
    return any(first[name] != second[name] for name in first.keys() & second.keys())


def _follow_keys(
    section: str, entries: Mapping[str, Any], schema: Schema, features: Mapping[str, NewFeature]
) -> dict[str, Any]:
    """A section's entries, each leading to its key's new name."""
    names = {feature.key: name for name, feature in features.items() if not schema[feature.key].stored_as}
    names |= {old: name for name, feature in features.items() if (old := schema[feature.key].stored_as)}
    followed = {}
    for group, entry in entries.items():
        if (name := names.get(key := key_of(section, group, entry))) is None:
            continue
        if section in SLICED and not _has_same_places(features[name], schema, entry):
            raise DataError(f'"{features[name].key}" no longer has the elements that {MODALITY} lists; {_CURE}.')
        followed[group] = entry if name == key else {**entry, "original_key": name}
    return followed


def _has_same_places(feature: NewFeature, schema: Schema, group: Mapping[str, Any]) -> bool:
    entry = source_entry(schema[feature.key]) or {}
    before, now = element_names(entry), list(feature.meaning.names or ())
    is_reordered = before != now and sorted(before) == sorted(now)
    end = group.get("end")
    return not is_reordered and (not isinstance(end, int) or end <= (feature.layout.shape or (1,))[-1])
