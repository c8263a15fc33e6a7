"""The Parquet files of steps."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from episodepipes.extending import Array, Tally
from episodepipes.formats.lerobot.further import FINAL
from episodepipes.formats.lerobot.writing.files import FinishedFile, new_file, place_file
from episodepipes.formats.lerobot.writing.meta import nested_type
from episodepipes.formats.lerobot.writing.pictures import Camera, encode_picture, sampled_steps
from episodepipes.formats.lerobot.writing.plan import DatasetPlan
from episodepipes.formats.lerobot.writing.statistics import as_cells, merge_into, tally_numbers, tally_pictures
from episodepipes.libraries import pa, pq


def write_steps(plan: DatasetPlan, root: Path, file: int, numbers: Sequence[int]) -> FinishedFile:
    """Write the data file `file`, with a row group for each of these episodes."""
    path, rows, writer = root / plan.version.find_path(file), [], None
    totals: dict[str, Tally] = {}
    finals: dict[str, list[Any]] = {}
    with new_file(path) as stream, ExitStack() as closing:
        for number in numbers:
            with plan.reader.episode():
                episode = _EpisodeCells(plan, number)
            table = pa.table(episode.columns, metadata=_mark_pictures(plan))
            writer = writer or closing.enter_context(pq.ParquetWriter(stream, table.schema))
            writer.write_table(table)
            row: dict[str, Any] = {"episode_index": number, "length": len(table), **place_file(file, "data/")}
            row |= {"dataset_from_index": plan.firsts[number], "dataset_to_index": plan.firsts[number + 1]}
            rows.append(row | as_cells(episode.tallies, len(table)) | place_file(file, "meta/episodes/"))
            for name, final in episode.finals.items():
                finals.setdefault(name, []).append(final)
            merge_into(totals, episode.tallies)
    listed = pa.Table.from_pylist(rows)
    for name, cells in finals.items():
        listed = listed.append_column(FINAL + name, pa.chunked_array(cells))
    return FinishedFile(path, True, None, listed, totals)


def _mark_pictures(plan: DatasetPlan) -> dict[str, str] | None:
    """LeRobot v2.1 learns which columns hold pictures from the file alone, by the note of Hugging Face's `datasets`."""
    names = [name for name, feature in plan.features.items() if feature.camera and name not in plan.videos]
    note = {"info": {"features": {name: {"_type": "Image"} for name in names}}}
    return {"huggingface": json.dumps(note)} if names and not plan.version.shared else None


class _EpisodeCells:
    """One episode, read: the Arrow `columns` of its steps, their `tallies`, and as `finals` one cell or a null."""

    def __init__(self, plan: DatasetPlan, number: int) -> None:
        self._plan, self._number, self._episode = plan, number, plan.episodes[number]
        self._length = len(self._episode)
        self.columns: dict[str, Any] = {}
        self.tallies: dict[str, Tally] = {}
        self.finals: dict[str, Any] = {}
        for name, feature in plan.features.items():
            if name in plan.videos:
                continue
            column = feature.checked_column(self._episode)
            if feature.camera is not None:
                self._add_pictures(name, feature.camera)
            elif feature.is_text:
                texts = column[:].tolist()
                self.columns[name] = pa.array(texts[: self._length], pa.string())
                self._add_final(name, texts[self._length :], pa.string())
            elif name in plan.texts.indices:
                self._add_numbers(name, plan.texts.indices[name][number].expand().reshape(column.shape))
            else:
                self._add_numbers(name, column[:].astype(feature.layout.dtype, copy=False))
        steps = np.arange(self._length)
        self._add_numbers("timestamp", (steps / plan.fps).astype(np.float32))
        self._add_numbers("frame_index", steps)
        self._add_numbers("episode_index", np.full(self._length, number))
        self._add_numbers("index", plan.firsts[number] + steps)
        self._add_numbers("task_index", plan.texts.indices["task_index"][number].expand())

    def _add_numbers(self, name: str, rows: Array) -> None:
        steps = rows[: self._length]
        self.columns[name], self.tallies[name] = _as_cells(steps), tally_numbers(steps)
        self._add_final(name, rows[self._length :].tolist(), nested_type(rows.dtype, rows.ndim - 1))

    def _add_pictures(self, name: str, camera: Camera) -> None:
        column, sampled, sample = self._episode[camera.key], sampled_steps(self._length), []
        files: list[bytes] = []
        for first, steps in self._plan.reader.parts(column, len(column)):
            pictures = camera.convert(self._number, steps)
            files += map(encode_picture, pictures)
            sample.append(camera.pick_sample(pictures, first, sampled))
        self.columns[name] = pa.array([{"bytes": file, "path": ""} for file in files[: self._length]])
        self.tallies[name] = tally_pictures(np.concatenate(sample))
        self._add_final(name, files[self._length :], pa.binary())

    def _add_final(self, name: str, rest: list[Any], kind: Any) -> None:
        if name in self._plan.features and self._plan.features[name].has_finals:
            self.finals[name] = pa.array(rest or [None], kind)


def _as_cells(array: Array) -> Any:
    """One number is stored bare, and a vector with its size."""
    cells = pa.array(array.reshape(-1))
    if array.ndim <= 2:
        return cells if len(cells) == len(array) else pa.FixedSizeListArray.from_arrays(cells, array.shape[1])
    for size in array.shape[:0:-1]:
        cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, size, dtype=np.int32), cells)
    return cells
