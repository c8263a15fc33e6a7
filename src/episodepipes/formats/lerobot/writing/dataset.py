"""The course of a write: settle everything, write the files side by side, and describe them."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any

from episodepipes.extending import DataError, Episode, Tally, rate_of
from episodepipes.formats.lerobot.metadata import INFO
from episodepipes.formats.lerobot.writing.features import COUNTED, features_of, tasks_of, warn_of_losses
from episodepipes.formats.lerobot.writing.folder import draft_for
from episodepipes.formats.lerobot.writing.tables import (
    DATA,
    IN_CHUNK,
    VIDEOS,
    Tables,
    merge_into,
    new_file,
    place,
    statistics,
)
from episodepipes.formats.lerobot.writing.videos import Written, files_of, in_files, info_of

FileJob = Callable[[], Any]


@dataclass(frozen=True)
class LeRobotWriter:
    """The arguments are those of `write_lerobot`."""

    target: Path
    fps: float | None
    task: str | None
    names: Mapping[str, Sequence[str]]
    robot_type: str | None
    codec: str | None
    options: Mapping[str, Any]
    overwrite: bool

    def write(
        self, episodes: list[Episode], run_jobs: Callable[[list[FileJob]], Generator[Any, None, None]]
    ) -> Iterator[Written]:
        if not episodes:
            raise DataError("No episode reached write_lerobot: the stages before it left none.")
        if empty := [episode.location for episode in episodes if not len(episode)]:
            raise DataError(f"{empty[0]}: has no steps, and LeRobot needs some; filter() it out.")
        fps, features = self._rate(episodes), features_of(episodes, self.names)
        tasks = dict.fromkeys(task for episode in episodes for task in tasks_of(episode, self.task))
        codec = self.codec or ("av1" if self.options else None)  # options are those of one encoder
        videos = {name: files_of(episodes, one, fps, codec) for name, one in features.items() if one.kind == "video"}
        warn_of_losses(episodes, features, self.task)

        clips = {
            name: {number: (at, first) for at, file in enumerate(files) for number, first in file.firsts.items()}
            for name, files in videos.items()
        }
        firsts, numbered = [0, *accumulate(len(episode) for episode in episodes)], dict(zip(tasks, count()))
        options = {name: str(value) for name, value in self.options.items()}
        with draft_for(self.target, self.overwrite) as root:
            tables = Tables(root, episodes, firsts, features, fps, self.task, numbered, clips)
            paths = {
                root / VIDEOS.format(video_key=name, **place(at)): file
                for name, files in videos.items()
                for at, file in enumerate(files)
            }
            jobs: list[Callable[[], Any]] = [partial(file.write, path, fps, options) for path, file in paths.items()]
            jobs += [partial(tables.write, *pair) for pair in enumerate(in_files(episodes, range(len(episodes))))]
            total: dict[str, Tally] = {}
            with closing(run_jobs(jobs)) as results:
                for result in results:
                    if isinstance(result, Written):
                        yield result._replace(path=self.target / result.path.relative_to(root))
                    else:
                        merge_into(total, result)
            self._describe(tables, total)
            for stale in [path for path in root.glob("videos/**/*") if path.is_file() and path not in paths]:
                stale.unlink()
        yield Written(self.target / INFO, anew=True)

    def _rate(self, episodes: list[Episode]) -> float:
        rates = {rate_of(episode) for episode in episodes if "fps" in episode.meta}
        rates |= {float(self.fps)} if self.fps else set()
        if len(rates) > 1:
            raise DataError(f"A dataset has one rate, and not {sorted(rates)}; put resample() before write_lerobot.")
        if self.fps is None and (lacking := [episode for episode in episodes if "fps" not in episode.meta]):
            raise DataError(f"{lacking[0].location}: does not say its rate in steps a second; pass fps=.")
        rate = rates.pop()
        return int(rate) if rate.is_integer() else rate

    def _describe(self, tables: Tables, total: Mapping[str, Tally]) -> None:
        features = {name: feature.declared() for name, feature in tables.features.items()}
        for name in tables.clips:
            first = tables.root / VIDEOS.format(video_key=name, **place(0))
            features[name]["info"] = info_of(first, tables.features[name], tables.fps)
        features |= {name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in COUNTED.items()}
        robots = {str(episode.meta.get("robot_type", "")) for episode in tables.episodes}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type or (robots.pop() if len(robots) == 1 else None) or None,
            "total_episodes": len(tables.episodes),
            "total_frames": tables.firsts[-1],
            "total_tasks": len(tables.tasks),
            "chunks_size": IN_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": tables.fps,
            "splits": {"train": f"0:{len(tables.episodes)}"},
            "data_path": DATA,
            "video_path": VIDEOS if tables.clips else None,
            "features": features,
        }
        tables.write_tasks()
        found = {name: statistics(tally, tables.firsts[-1]) for name, tally in total.items()}
        for name, content in (("meta/stats.json", found), (INFO, info)):
            with new_file(tables.root / name) as stream:
                stream.write(json.dumps(content, indent=4).encode())
