"""Episodes to a LeRobot dataset."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import accumulate, count
from operator import call
from pathlib import Path
from typing import Any, Literal

from episodepipes.base.errors import DataError, StorageError, one_of
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Context, Stream
from episodepipes.chain.link import Traits
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.core.episode import Episode, expect_episode, rate_of
from episodepipes.formats.lerobot.metadata import INFO
from episodepipes.pipes.lerobot_writing.features import COUNTED, features_of, tasks_of, warn_of_losses
from episodepipes.pipes.lerobot_writing.folder import check_target, draft_for
from episodepipes.pipes.lerobot_writing.tables import (
    DATA,
    IN_CHUNK,
    VIDEOS,
    Tables,
    merge_into,
    new_file,
    place,
    statistics,
)
from episodepipes.pipes.lerobot_writing.videos import ENCODERS, files_of, in_files, info_of
from episodepipes.pipes.map import map
from episodepipes.pipes.source import source
from episodepipes.pipes.statistics.tally import Tally
from episodepipes.storage.file import Location, resolve


@dataclass(eq=False)
class write_lerobot(Stream[Episode, Outcome]):
    """Write all episodes as a LeRobot v3.0 dataset in the local `folder`, numbered anew and with statistics.

    RGB pictures become videos, and a video file whose frames are all kept is copied. A "/" in a key becomes ".". Keys
    that LeRobot cannot hold are named before anything is written.

    - `fps`, `task`, `names` and `robot_type` are by default those of the episodes. `task` is a text, or the key that
      has it. `names` has, by key, the names of its dimensions.
    - `codec` has LeRobot's settings, which the encoder's `options` may change, as in `{"crf": "20"}`. A camera has one
      codec: by default that of its copied files, or else "av1".
    - The dataset appears only when it is whole. After a kill, the same call goes on from the videos that were done.
    - A dataset that is there already is an error unless `overwrite` is set, which replaces its own files and no others.
      Any other folder must be empty.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [[0.5, 1.0]] * 3})])
    >>> _ = (episodes | ep.write_lerobot(folder / "new", fps=10, task="wave")).run()
    >>> ep.open_dataset(folder / "new").peek()["task"][0]
    'wave'
    """

    folder: Location
    _: KW_ONLY
    fps: float | None = None
    task: str | None = None
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    robot_type: str | None = None
    codec: Literal["av1", "h264"] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        one_of((*ENCODERS, None), codec=self.codec)
        if self.fps is not None and not self.fps > 0:
            raise ValueError(f"fps must be above 0, not {self.fps}.")
        store, path = resolve(self.folder)
        if store is not None:
            raise StorageError(f"{self.folder}: a LeRobot dataset is written to a disk; upload it afterwards.")
        self._target = Path(path).resolve()

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        if upstream.sharded or upstream.endless:
            raise TypeError("write_lerobot writes one dataset of all episodes, so its pipe must be whole, and end.")
        return replace(super()._traits_(upstream, depth), catalogue=False)

    def run(self, items: Iterator[Episode], context: Context) -> Iterator[Outcome]:
        check_target(self._target, self.overwrite)
        episodes = [expect_episode(item, self) for item in items]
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
        with draft_for(self._target, self.overwrite) as root:
            tables = Tables(root, episodes, firsts, features, fps, self.task, numbered, clips)
            paths = {
                root / VIDEOS.format(video_key=name, **place(at)): file
                for name, files in videos.items()
                for at, file in enumerate(files)
            }
            jobs: list[Callable[[], Any]] = [partial(file.write, path, fps, options) for path, file in paths.items()]
            jobs += [partial(tables.write, *pair) for pair in enumerate(in_files(episodes, range(len(episodes))))]
            total: dict[str, Tally] = {}
            done: Pipe[Any] = source(jobs) | map(call, workers=self.workers)
            with (
                done,
                SlowProgress("Writing", len(jobs), "file") as bar,
            ):
                for result in bar.over(done):
                    if isinstance(result, Outcome):
                        yield result._replace(file=str(self._target / Path(result.file).relative_to(root)))
                    else:
                        merge_into(total, result)
            self._describe(tables, total)
            for stale in [path for path in root.glob("videos/**/*") if path.is_file() and path not in paths]:
                stale.unlink()
        yield Outcome("written", str(self._target / INFO))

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
