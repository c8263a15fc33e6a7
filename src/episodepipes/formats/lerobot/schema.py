"""A dataset's schema, from all that its `meta` folder declares."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodepipes.extending import File, Meaning, Schema
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.whole import content
from episodepipes.formats.lerobot.metadata import STATISTICS, Metadata
from episodepipes.formats.lerobot.modality import MODALITY, find_poses, find_rotations, is_annotation, load_modality


def build_schema(dataset: Metadata, keys: Collection[str], listed_tasks: Iterable[str]) -> Schema:
    """`listed_tasks` are those in the table of episodes, which serve if the table of tasks is not read."""
    modality = load_modality(dataset.own_file(f"meta/{MODALITY}"))
    tables: dict[str, Any] = {} if modality is None else {MODALITY: modality}
    tasks: Mapping[int, str] = {}
    meanings = {}
    for key in keys:
        if (feature := dataset.features.get(key)) is None:
            meanings[key], tasks = Meaning(kind="text"), dataset.tasks
            continue
        meaning = replace(dataset.meanings[key], rotations=find_rotations(key, modality or {}))
        meaning = replace(meaning, poses=find_poses(key, modality or {}, meaning.names))
        meaning = replace(meaning, **dataset.noted.get(key, Meaning()).known())
        may_index = feature.is_whole_number and meaning.kind is None
        indexes_tasks = key == "task_index" or is_annotation(key, modality or {})
        if may_index and indexes_tasks and dataset.has_tasks:
            meaning = replace(meaning, texts=(tasks := dataset.tasks))
        elif may_index and key == "subtask_index" and (subtasks := dataset.read_subtasks()) is not None:
            meaning, tables["subtasks"] = replace(meaning, texts=subtasks), subtasks
        meanings[key] = meaning if meaning.texts is None else replace(meaning, kind="index")
    return Schema(meanings, list(dict.fromkeys(tasks.values() or listed_tasks)), _find_statistics(dataset), tables)


def _find_statistics(dataset: Metadata) -> "File | _RescaledStatistics | None":
    file = dataset.own_file(STATISTICS)
    factors = {key: feature.statistics_factor for key, feature in dataset.features.items()}
    changed = tuple((key, factor) for key, factor in factors.items() if factor != 1)
    return _RescaledStatistics(file, changed) if file is not None and changed else file


@dataclass(frozen=True)
class _RescaledStatistics:
    """The content of `stats.json`, in the units of the values that the reader gives."""

    file: File
    factors: tuple[tuple[str, int], ...]

    def __call__(self) -> Mapping[str, Any]:
        with naming(self.file), understanding("LeRobot"):
            stored: dict[str, Any] = json.loads(content(self.file))
            for key, factor in self.factors:
                for name, values in stored.get(key, {}).items():
                    if name != "count" and values is not None:
                        array = np.array(values, np.float64)
                        stored[key][name] = array if array.size == 3 else array * factor  # grey stored as colour
            return stored
