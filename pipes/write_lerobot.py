"""Episodes to a LeRobot dataset."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from operator import call
from pathlib import Path
from typing import Any, Literal

from episodepipes.base.errors import StorageError, one_of
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Stream
from episodepipes.chain.context import Context
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.chain.report import Outcome
from episodepipes.chain.traits import Traits
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.freshness import expect_even, settle_stale
from episodepipes.formats.lerobot.writing.dataset import FileJob, write_dataset
from episodepipes.formats.lerobot.writing.files import VERSIONS
from episodepipes.formats.lerobot.writing.folder import check_target
from episodepipes.formats.lerobot.writing.plan import DatasetChoices
from episodepipes.formats.lerobot.writing.videos import ENCODERS
from episodepipes.pipes.map import map
from episodepipes.pipes.source import source
from episodepipes.storage.file import Location, resolve


@dataclass(eq=False)
class write_lerobot(Stream[Episode, Outcome]):
    """Write all episodes as a LeRobot dataset in the local `folder`, numbered anew and with statistics.

    All that the episodes hold can be read back, or it is refused before anything is written: final rows, meta, names,
    and the texts behind indices. RGB pictures become videos, and a video file whose frames are all kept is copied.
    Depth stays exact. A "/" in a key becomes ".".

    - `version` "2.1" is the layout that openpi and GR00T read. It always has a `modality.json`, unless `modality={}`.
    - `fps`, `task`, `names`, `robot_type` and `modality` are by default those of the episodes. `task` is a text, or
      the key that has it. `names` has, by key, the names of its dimensions. `modality` is GR00T's `modality.json`.
    - `codec` has LeRobot's settings, which the encoder's `options` may change, as in `{"crf": "20"}`. A camera has one
      codec: by default that of its copied files, or else "av1".
    - The dataset appears only when it is whole. After a kill, the same call goes on from the videos that were done.
    - A dataset that is there already is an error unless `overwrite` is set, which replaces its own files and no others.
      Any other folder must be empty.

    Where things go that LeRobot has no place for:

    - Final rows are the columns "final/<key>" of the table of episodes, and a final frame follows its episode in the
      video. A name in meta that LeRobot uses gains "source.", and a dict is stored as JSON.
    - Units, roles, poses, what `normalize` did and further tables of texts are in `meta/episodepipes.json`.
    - GR00T's annotations index the table of tasks, and "subtask_index" indexes `meta/subtasks.parquet`.
    - `modality.json` is kept for the keys that are written, under their new names. One that is made for v2.1 has the
      task as "annotation.human.task_description". `overwrite` replaces the file only if the new dataset has one.

    Depth videos are copied only if all can be, and a file that differs from its camera's others is encoded anew. The
    range of a float camera is checked on three frames of each episode, and a later frame beyond it stops the write.
    Statistics of pictures are from every 50th frame. `folder` may be a link, a mount or the current folder.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [[0.5, 1.0]] * 3})])
    >>> _ = (episodes | ep.write_lerobot(folder / "new", fps=10, task="wave")).run()
    >>> ep.open_dataset(folder / "new").peek()["task"][0]
    'wave'
    """

    folder: Location
    _: KW_ONLY
    version: Literal["3.0", "2.1"] = "3.0"
    fps: float | None = None
    task: str | None = None
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    robot_type: str | None = None
    modality: Mapping[str, Any] | None = None
    codec: Literal["av1", "h264"] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        one_of(tuple(VERSIONS), version=self.version)
        one_of((*ENCODERS, None), codec=self.codec)
        if self.fps is not None and not self.fps > 0:
            raise ValueError(f"fps must be above 0, not {self.fps}.")
        store, path = resolve(self.folder)
        if store is not None:
            raise StorageError(f"{self.folder}: a LeRobot dataset is written to a disk; upload it afterwards.")
        self._target = Path(path).resolve()

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.sharded or upstream.endless:
            raise TypeError("write_lerobot writes one dataset of all episodes, so its pipe must be whole, and end.")
        return replace(super()._traits_(upstream), catalogue=False)

    def run(self, items: Iterator[Episode], context: Context) -> Iterator[Outcome]:
        check_target(self._target, self.overwrite)
        episodes = [settle_stale(expect_even(expect_episode(item, self), self._name_), self._name_) for item in items]
        choices = DatasetChoices(**{one.name: getattr(self, one.name) for one in fields(DatasetChoices)})
        for file in write_dataset(episodes, self._target, choices, self.overwrite, self._run_jobs):
            yield Outcome("written" if file.anew else "skipped", str(file.path))

    def _run_jobs(self, jobs: list[FileJob]) -> Generator[Any, None, None]:
        pending: Pipe[Any] = source(jobs)
        results: Pipe[Any] = pending | map(call, workers=self.workers)
        with results, SlowProgress("Writing", len(jobs), "file") as bar:
            yield from bar.over(walk(results))
