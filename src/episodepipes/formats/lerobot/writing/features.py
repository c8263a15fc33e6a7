"""What each key becomes, which is settled for all episodes before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodepipes.extending import Column, Computed, DataError, Episode, Layout, Lines, Meaning, Rows, StepReader
from episodepipes.formats.lerobot.features import COUNTED, ENTRY, element_names
from episodepipes.formats.lerobot.writing.pictures import Camera, find_camera

_MOST_AXES = 5  # of an array in Hugging Face's `datasets`


@dataclass(frozen=True)
class NewFeature:
    """One key of the episodes, with the layout and the meaning that they all agree on."""

    key: str
    layout: Layout
    meaning: Meaning
    names: Any
    """As `info.json` has them."""
    camera: Camera | None
    has_finals: bool
    """Whether any episode has a final row of it."""

    @property
    def is_text(self) -> bool:
        return self.layout.dtype.kind in "OU"

    @property
    def is_index(self) -> bool:
        return self.meaning.kind == "index" and self.meaning.texts is not None

    def checked_column(self, episode: Episode) -> Column:
        """The key in an episode. Only what a costly function gives can still turn out to be unlike the others."""
        column = episode[self.key]
        is_held = column.dtype.kind in "OU" if self.is_text else np.can_cast(column.dtype, self.layout.dtype)
        if column.step_shape != self.layout.shape or not is_held:
            found = Layout(column.step_shape, column.dtype)
            raise DataError(
                f'{episode.location}: "{self.key}" is {found}, but {self.layout} in the episodes before it.'
            )
        return column

    def describe(self) -> dict[str, Any]:
        """The key's entry in `info.json`, unless it is a video."""
        if self.camera is None:
            dtype = "string" if self.is_text else self.layout.dtype.name
            return {"dtype": dtype, "shape": list(self.layout.shape) or [1], "names": self.names}
        entry = {"dtype": "image", "shape": list(self.camera.layout.shape), "names": ["height", "width", "channels"]}
        if not self.camera.is_depth:
            return entry
        unit = self.meaning.unit if self.meaning.unit in ("m", "mm") else None
        return entry | {"info": {"is_depth_map": True, "depth_unit": unit}}


def settle_features(
    episodes: Sequence[Episode], names: Mapping[str, Sequence[str]], keeps_task: bool, reader: StepReader
) -> dict[str, NewFeature]:
    """The features by their names in LeRobot. The error names every key that it cannot hold.

    Unless `keeps_task`, the key "task" is left to the table of tasks.
    """
    problems: dict[str, str] = {}
    features: dict[str, NewFeature] = {}
    keys = dict.fromkeys(key for episode in episodes for key in episode if not _is_counted(episode, key))
    for key in keys:
        if key == "task" and not keeps_task:
            continue
        name = f"source.{key}" if key in (*COUNTED, "task") else key.replace("/", ".")
        try:
            if name in features:
                raise DataError(f'would have the same name as "{features[name].key}"; rename() it')
            features[name] = _settle_feature(episodes, key, names.get(key), reader)
        except DataError as error:
            problems[key] = str(error)
    problems |= {key: "is in names=, but in no episode" for key in names if not any(key in one for one in episodes)}
    if problems:
        lines = (f'  "{key}" {problem}' for key, problem in problems.items())
        raise DataError(
            Lines.of("LeRobot cannot hold these keys; leave them out with select(), or conform() them:", *lines)
        )
    return features


def source_entry(meaning: Meaning) -> Mapping[str, Any] | None:
    """The key's entry in the `info.json` of the LeRobot dataset that it was read from."""
    return (meaning.details or {}).get(ENTRY)


def choose_stand_ins(episodes: Sequence[Episode], key: str) -> list[Episode]:
    """Choose for each episode the episode whose `key` is looked at before writing.

    That is itself, unless a function would have to run over all of it, and so twice. Then it is its dataset's first.
    """
    firsts: dict[object, Episode] = {}
    return [
        firsts.setdefault((episode.schema, episode.source), episode)
        if _is_costly(episode.columns.get(key))
        else episode
        for episode in episodes
    ]


def _is_costly(column: object) -> bool:
    while isinstance(column, Rows):
        column = column.base
    return isinstance(column, Computed) and (column.whole or any(map(_is_costly, column.inputs)))


def _is_counted(episode: Episode, key: str) -> bool:
    """Whether a key is one of LeRobot's own counts, which are made anew. Another's key of such a name holds data."""
    if key not in COUNTED:
        return False
    meaning = episode.schema[key]
    is_read_as_count = source_entry(meaning) is not None and meaning.stored_as in (None, key)
    return is_read_as_count or all(count in episode for count in COUNTED)


def _settle_feature(
    episodes: Sequence[Episode], key: str, names: Sequence[str] | None, reader: StepReader
) -> NewFeature:
    if lacking := next((episode for episode in episodes if key not in episode), None):
        raise DataError(f"is not in {lacking.location}")
    layouts: dict[Layout, str] = {}
    meanings: dict[Meaning, str] = {}
    stand_ins = choose_stand_ins(episodes, key)
    for episode in dict.fromkeys(stand_ins):
        with reader.episode():
            column = episode[key]
            dtype = np.dtype(np.float32) if column.dtype.name == "bfloat16" else column.dtype
            layouts.setdefault(Layout(column.step_shape, dtype), episode.location)
            meanings.setdefault(episode.meaning(key), episode.location)
            if dtype.kind not in "biuf" and not isinstance(column[0], str):
                raise DataError(f"holds {type(column[0]).__name__}, which is neither numbers nor one text a step")
    layout = _agree_on_layout(layouts)
    meaning = _agree_on_meaning(key, meanings, names)
    camera = find_camera(stand_ins, key, layout, meaning, reader)
    has_finals = any(len(episode[key]) > len(episode) for episode in episodes)
    return NewFeature(key, layout, meaning, _choose_names(layout, meaning, given=bool(names)), camera, has_finals)


def _agree_on_layout(layouts: Mapping[Layout, str]) -> Layout:
    """Find the layout that holds all of these. `layouts` says where each was first seen."""
    (shape, dtype), *others = layouts
    if any(other.shape != shape or (other.dtype.kind in "OU") != (dtype.kind in "OU") for other in others):
        raise DataError("is " + ", but ".join(f"{layout} in {where}" for layout, where in layouts.items()))
    if len(shape) > _MOST_AXES or 0 in shape:
        raise DataError(f"has the shape {list(shape)}")
    dtype = np.result_type(*(layout.dtype for layout in layouts))
    return Layout(shape, np.dtype(np.float32) if dtype == np.float16 else dtype)


def _agree_on_meaning(key: str, meanings: Mapping[Meaning, str], names: Sequence[str] | None) -> Meaning:
    """All that the episodes say of a key, which must not conflict. `meanings` says where each was first seen."""
    agreed: dict[str, Any] = {}
    for meaning in meanings:
        agreed = meaning.known() | agreed
    compared = ["kind", "unit", "channels", "poses"]
    if not names:
        compared.append("names")
    for attribute in compared:
        values = {getattr(meaning, attribute): where for meaning, where in meanings.items()}
        values.pop(None, None)
        if len(values) > 1 and values.keys() != {"flag", "vector"}:
            found = ", but ".join(f"{value!r} in {where}" for value, where in values.items())
            raise DataError(f'has the {attribute} {found}; if they are the same, add declare("{key}", {attribute}=...)')
    meaning = Meaning(**agreed)
    if meaning.scale is not None:
        meaning = replace(meaning, unit=None)
    return replace(meaning, names=names) if names else meaning


def _choose_names(layout: Layout, meaning: Meaning, given: bool) -> Any:
    """Keep the source's names, in whichever form it had them, if they still apply. Name what `conform` added too."""
    shape, entry = list(layout.shape) or [1], source_entry(meaning) or {}
    if given and shape != [len(meaning.names or ())]:
        raise DataError(f"is {layout}, and is given {len(meaning.names or ())} names")
    if entry.get("shape") == shape and element_names(entry) == list(meaning.names or ()):
        return entry.get("names")
    if meaning.names is None:
        return None
    return [*meaning.names, *(f"padding_{place}" for place in range(len(meaning.names), shape[-1]))]
