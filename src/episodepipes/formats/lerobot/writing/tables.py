"""The Parquet files: of steps, of episodes and of tasks."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from episodepipes.extending import Array, Episode, StepReader, Tally, layout_of, replacing, write_errors
from episodepipes.formats.lerobot.writing.features import Feature, tasks_of
from episodepipes.libraries import Image, pa, pq

DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEOS = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
IN_CHUNK = 1000  # files
_SHARES = (0.01, 0.1, 0.5, 0.9, 0.99)
_SAMPLED_EVERY, _SAMPLED_SIDE = 50, 128  # steps and pixels, for the statistics of pictures


def place(number: int, prefix: str = "") -> dict[str, int]:
    """Of a file, by its number."""
    return {f"{prefix}chunk_index": number // IN_CHUNK, f"{prefix}file_index": number % IN_CHUNK}


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    with write_errors(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(str(path)) as stream:
            yield stream


@dataclass(frozen=True)
class Tables:
    root: Path
    episodes: Sequence[Episode]
    firsts: Sequence[int]
    """Each episode's first row, and the end."""
    features: Mapping[str, Feature]
    fps: float
    task: str | None
    tasks: Mapping[str, int]
    clips: Mapping[str, Mapping[int, tuple[int, int]]]
    """By camera and episode: the number of its video, and its first frame there."""

    def write(self, file: int, numbers: Sequence[int]) -> dict[str, Tally]:
        """One file of steps, and the one that lists its episodes."""
        total: dict[str, Tally] = {}
        rows, writer = [], None
        with new_file(self.root / DATA.format(**place(file))) as stream, ExitStack() as closing:
            for number in numbers:
                with StepReader().episode():
                    table, tallies, tasks = self._steps(number)
                writer = writer or closing.enter_context(pq.ParquetWriter(stream, table.schema))
                writer.write_table(table)
                rows.append(self._row(file, number, tasks, tallies))
                merge_into(total, tallies)
        with new_file(self.root / DATA.replace("data", "meta/episodes").format(**place(file))) as stream:
            pq.write_table(pa.Table.from_pylist(rows), stream)
        return total

    def _steps(self, number: int) -> tuple[Any, dict[str, Tally], list[str]]:
        episode, columns, tallies = self.episodes[number], {}, {}
        steps, tasks = np.arange(len(episode)), tasks_of(episode, self.task)
        arrays = {}
        for name, feature in self.features.items():
            column = episode[feature.key]
            if feature.kind in ("video", "image"):
                sample = feature.upright(column[steps[len(steps) % _SAMPLED_EVERY // 2 :: _SAMPLED_EVERY]])
                apart = -(-max(feature.size) // _SAMPLED_SIDE)
                tallies[name] = _tally(sample[:, ::apart, ::apart], picture=True)
                if feature.kind == "image":
                    columns[name] = pa.array([_png(feature.upright(column[step])) for step in steps.tolist()])
            elif feature.kind == "string":
                columns[name] = pa.array(column[steps].tolist(), pa.string())
            else:
                arrays[name] = column[steps].astype(feature.layout.dtype)
        arrays |= {"timestamp": (steps / self.fps).astype(np.float32), "frame_index": steps}
        arrays |= {"episode_index": np.full(len(steps), number), "index": self.firsts[number] + steps}
        arrays |= {"task_index": np.array([self.tasks[task] for task in tasks])}
        for name, array in arrays.items():
            columns[name], tallies[name] = _cells(array), _tally(array.reshape(len(array), *array.shape[1:] or [1]))
        return pa.table(columns), tallies, list(dict.fromkeys(tasks))

    def _row(self, file: int, number: int, tasks: list[str], tallies: Mapping[str, Tally]) -> dict[str, Any]:
        length = len(self.episodes[number])
        row: dict[str, Any] = {"episode_index": number, "tasks": tasks, "length": length, **place(file, "data/")}
        row |= {"dataset_from_index": self.firsts[number], "dataset_to_index": self.firsts[number + 1]}
        for name, clips in self.clips.items():
            video, first = clips[number]
            row |= place(video, f"videos/{name}/")
            row[f"videos/{name}/from_timestamp"] = first / self.fps
            row[f"videos/{name}/to_timestamp"] = (first + length) / self.fps
        for name, tally in tallies.items():
            row |= {f"stats/{name}/{kind}": values for kind, values in statistics(tally, length).items()}
        return row | place(file, "meta/episodes/")

    def write_tasks(self) -> None:
        """LeRobot has the text as the index of a pandas table."""
        kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
        columns = [
            {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
            for name, (kind, dtype) in kinds.items()
        ]
        pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
        table = pa.table(
            {"task_index": list(self.tasks.values()), "task": list(self.tasks)}, metadata={"pandas": pandas}
        )
        with new_file(self.root / "meta/tasks.parquet") as stream:
            pq.write_table(table, stream)


def _png(frame: Array) -> dict[str, Any]:
    Image.fromarray(np.ascontiguousarray(frame)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return {"bytes": file.getvalue(), "path": ""}


def _cells(array: Array) -> Any:
    """One number is stored bare, and a vector with its size."""
    cells = pa.array(array.reshape(-1))
    if array.ndim == 2 and array.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(cells, array.shape[1])
    for size in array.shape[:0:-1] if array.ndim > 2 else ():
        cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, size, dtype=np.int32), cells)
    return cells


def _tally(steps: Array, picture: bool = False) -> Tally:
    """As in LeRobot, an array of several axes has statistics for each place on its last."""
    steps = steps if picture else steps.reshape(-1, steps.shape[-1])
    (tally := Tally(layout_of(steps), picture)).add(steps)
    return tally


def merge_into(total: dict[str, Tally], tallies: Mapping[str, Tally]) -> None:
    for name, tally in tallies.items():
        if total.setdefault(name, tally) is not tally:
            total[name].merge(tally)


def statistics(tally: Tally, count: int) -> dict[str, list[Any]]:
    """A picture's are from 0 to 1, and `[3, 1, 1]`."""
    found = tally.summary(_SHARES)
    arrays = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std}
    arrays |= {f"q{round(100 * share):02d}": values for share, values in found.quantiles.items()}
    plain = {
        name: (values.reshape(3, 1, 1) / 255 if tally.picture else values).tolist() for name, values in arrays.items()
    }
    return plain | {"count": [count]}
