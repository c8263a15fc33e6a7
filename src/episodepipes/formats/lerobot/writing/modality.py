"""GR00T's `modality.json`, carried from the sources to the keys that are written, and made for the others."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from episodepipes.extending import DataError, Episode, Pose, Schema
from episodepipes.formats.lerobot.features import element_names
from episodepipes.formats.lerobot.modality import FORMS, MODALITY, SECTIONS, SLICED, key_of
from episodepipes.formats.lerobot.writing.features import NewFeature, source_entry

_END_EFFECTORS = ("6d_rows", "rotvec")  # the forms that GR00T N1.6 takes in one group with their position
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


def complete_modality(
    carried: Mapping[str, Any], features: Mapping[str, NewFeature], videos: Collection[str]
) -> dict[str, Any]:
    """Add an entry for each video, state and action that has none, and one for the task."""
    modality = dict(carried) | {section: dict(carried.get(section, {})) for section in SECTIONS}
    listed = {key_of(section, *pair) for section in SECTIONS for pair in modality[section].items()}
    for name, feature in features.items():
        shape, is_vector = feature.layout.shape, feature.meaning.kind == "vector"
        if name in videos:
            section, entries = "video", {"": {"original_key": name}}
        elif is_vector and len(shape) < 2 and (section := _find_section(name, feature)):
            entries = _divide_vector(name, shape, feature.meaning.poses or ())
        else:
            continue
        for suffix, entry in entries.items() if name not in listed else ():
            group = _name_group(name) + suffix
            modality[section][name + suffix if group in modality[section] else group] = entry
    if not modality["annotation"]:
        modality["annotation"] = {"human.task_description": {"original_key": "task_index"}}
    return modality


def _find_section(name: str, feature: NewFeature) -> str:
    """The section that a vector belongs in, or nothing if it is neither a state nor an action."""
    return {"observation": "state", "action": "action"}.get(feature.meaning.role or name.split(".")[0], "")


def _name_group(key: str) -> str:
    return re.sub(r"^(observation\.images|observation|action)\.", "", key)


def _cover_vector(key: str, shape: Sequence[int]) -> dict[str, Any]:
    return {"start": 0, "end": shape[-1] if shape else 1, "original_key": key}


def _divide_vector(key: str, shape: Sequence[int], poses: Sequence[Pose]) -> dict[str, dict[str, Any]]:
    """The groups by the endings of their names: one for each pose or part of one, and one for each run between."""
    whole, types, parts = _cover_vector(key, shape), {form: name for name, form in FORMS.items()}, {}
    for number, pose in enumerate(poses):
        stem, (start, *_, last) = f"_{number}" if len(poses) > 1 else "", pose.rotation_places
        if pose.position == start - 3 and pose.form in _END_EFFECTORS:
            parts[f"{stem}_pose"] = whole | {"start": start - 3, "end": last + 1}
            continue
        if pose.position is not None:
            parts[f"{stem}_position"] = whole | {"start": pose.position, "end": pose.position + 3}
        known = {"rotation_type": types[pose.form]} if pose.form in types else {}
        parts[f"{stem}_rotation"] = whole | {"start": start, "end": last + 1} | known
    bounds = sorted({0, whole["end"], *(part[end] for part in parts.values() for end in ("start", "end"))})
    named = {part["start"]: (suffix, part) for suffix, part in parts.items()}
    return dict(
        named.get(start, (f"_from_{start}" if poses else "", whole | {"start": start, "end": end}))
        for start, end in pairwise(bounds)
    )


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
        if (key := key_of(section, group, entry)) == "task_index" and section == "annotation":
            followed[group] = entry  # every dataset gets that column anew
            continue
        if (name := names.get(key)) is None:
            continue
        before = (source_entry(schema[features[name].key]) or {}).get("shape") or [entry.get("end", 0)]
        if group == _name_group(key) and entry == _cover_vector(key, before):  # as `complete_modality` makes it
            entry = _cover_vector(key, features[name].layout.shape)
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
