"""The files in `meta/`, which are written once the steps and the videos are."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from episodepipes.extending import Tally
from episodepipes.formats.lerobot.features import COUNTED
from episodepipes.formats.lerobot.metadata import INFO, NOTES, STATISTICS, SUBTASKS, TASKS
from episodepipes.formats.lerobot.modality import MODALITY, find_poses, find_rotations, is_annotation
from episodepipes.formats.lerobot.writing.files import EPISODES, IN_CHUNK, new_file, place_file, write_json
from episodepipes.formats.lerobot.writing.lines import write_episode_lines, write_lines
from episodepipes.formats.lerobot.writing.plan import DatasetPlan
from episodepipes.formats.lerobot.writing.statistics import summarise
from episodepipes.libraries import pa, pq


def write_episodes(plan: DatasetPlan, root: Path, parts: Sequence[tuple[str | None, Any]]) -> dict[str, Any]:
    """Write the table of episodes, and give the notes on its columns. `parts` has each file's camera and rows."""
    by_camera = defaultdict(list)
    for camera, rows in parts:
        by_camera[camera].append(rows)
    columns = {"episode_index": None, "tasks": pa.array(plan.texts.listed, pa.list_(pa.string()))}
    for camera in (None, *plan.videos):
        rows = pa.concat_tables(by_camera[camera]).sort_by("episode_index")
        columns |= zip(rows.column_names, rows.columns, strict=True)
    table, first = pa.table(columns | plan.meta), 0
    if not plan.version.shared:
        return write_episode_lines(root, table, plan.meta_as_json)
    for file, rows in enumerate(by_camera[None]):
        with new_file(root / EPISODES.format(**place_file(file))) as stream:
            pq.write_table(table.slice(first, len(rows)), stream)
        first += len(rows)
    return {"json": plan.meta_as_json}


def write_description(plan: DatasetPlan, root: Path, totals: Mapping[str, Tally], noted: Mapping[str, Any]) -> None:
    """Write all of `meta/` but the table of episodes, of whose columns `noted` speaks. `info.json` is last."""
    tables = plan.texts.own_tables()
    _write_texts(plan, root / TASKS, "task", plan.texts.tasks.texts)
    if "subtask_index" in tables:
        _write_texts(plan, root / SUBTASKS, "subtask", tables.pop("subtask_index"))
    if plan.modality:
        write_json(root / "meta" / MODALITY, plan.modality)
    if any((notes := {"keys": _note_meanings(plan, tables), **noted}).values()):
        write_json(root / NOTES, notes)
    write_json(root / STATISTICS, {name: summarise(tally, plan.firsts[-1]) for name, tally in totals.items()})
    write_json(root / INFO, _build_info(plan, root))


def _build_info(plan: DatasetPlan, root: Path) -> dict[str, Any]:
    features = {name: feature.describe() for name, feature in plan.features.items()}
    for name in plan.texts.indices.keys() & features.keys():
        features[name]["dtype"] = "int64"  # the new numbers may be larger than the old
    for name, videos in plan.videos.items():
        features[name] |= {"dtype": "video", "info": videos[0].describe(root)}
    features |= {name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in COUNTED.items()}
    count, sizes = len(plan.episodes), {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}
    if not plan.version.shared:
        sizes = {"total_videos": count * len(plan.videos), "total_chunks": -(-count // IN_CHUNK)}
    return {
        "codebase_version": plan.version.name,
        "robot_type": plan.robot_type or None,
        "total_episodes": count,
        "total_frames": plan.firsts[-1],
        "total_tasks": len(plan.texts.tasks.texts),
        "chunks_size": IN_CHUNK,
        **sizes,
        "fps": plan.fps,
        "splits": {"train": f"0:{count}"},
        "data_path": plan.version.data,
        "video_path": plan.version.videos if plan.videos else None,
        "features": features,
    }


def _note_meanings(plan: DatasetPlan, tables: Mapping[str, Mapping[int, str]]) -> dict[str, dict[str, Any]]:
    """What was declared of each key, and has no place in LeRobot's own files."""
    names = {feature.key: name for name, feature in plan.features.items()}
    notes = {}
    for name, feature in plan.features.items():
        declared = plan.episodes[0].schema[feature.key]
        said = feature.meaning if declared.stored_as else declared  # what only its old name showed
        note: dict[str, Any] = {"role": said.role, "texts": tables.get(name), "mixed": feature.meaning.mixed}
        if len({episode.schema[feature.key].scale for episode in plan.episodes}) > 1:
            note["mixed"] = True
        elif declared.scale is not None and feature.camera is None:
            note["scale"] = declared.scale.as_plain()
        note |= {"following": names.get(declared.following or ""), "mask": names.get(declared.mask or "")}
        if said.rotations is not None and list(said.rotations) != find_rotations(name, plan.modality):
            note["rotations"] = said.rotations
        if (poses := feature.meaning.poses) is not None and poses != find_poses(
            name, plan.modality, feature.meaning.names
        ):
            note["poses"] = list(map(vars, poses))
        if feature.meaning.kind == "vector" and is_annotation(name, plan.modality):
            note["kind"] = "vector"  # or its numbers would be taken for tasks
        if feature.describe().get("info", {}).get("depth_unit") is None:
            note["unit"] = feature.meaning.unit
        if note := {attribute: value for attribute, value in note.items() if value is not None}:
            notes[name] = note
    return notes


def _write_texts(plan: DatasetPlan, path: Path, column: str, texts: Mapping[int, str]) -> None:
    """LeRobot v3.0 has the text as the index of a pandas table."""
    if not plan.version.shared:
        write_lines(path.with_suffix(".jsonl"), ({f"{column}_index": at, column: texts[at]} for at in sorted(texts)))
        return
    kinds = {f"{column}_index": ("int64", "int64"), column: ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, (kind, dtype) in kinds.items()
    ]
    pandas = json.dumps({"index_columns": [column], "column_indexes": [], "columns": columns})
    indices = sorted(texts)
    content = {f"{column}_index": pa.array(indices, pa.int64()), column: [texts[index] for index in indices]}
    with new_file(path) as stream:
        pq.write_table(pa.table(content, metadata={"pandas": pandas}), stream)
