"""The course of a write: settle everything, write the files side by side, describe them, and put them in place."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from episodepipes.extending import Episode, Tally
from episodepipes.formats.lerobot.metadata import INFO
from episodepipes.formats.lerobot.writing.description import write_description, write_episodes
from episodepipes.formats.lerobot.writing.files import FinishedFile
from episodepipes.formats.lerobot.writing.folder import draft_for
from episodepipes.formats.lerobot.writing.plan import DatasetChoices, DatasetPlan
from episodepipes.formats.lerobot.writing.statistics import merge_into
from episodepipes.formats.lerobot.writing.steps import write_steps

FileJob = Callable[[], FinishedFile]
JobRunner = Callable[[list[FileJob]], Generator[FinishedFile, None, None]]
"""Calls the jobs, side by side if it likes, and gives their results in order."""


class ReportedFile(NamedTuple):
    """A video or `info.json`, at its final path. It is not `anew` if an earlier run had left it."""

    path: Path
    anew: bool


def write_dataset(
    episodes: Sequence[Episode], target: Path, choices: DatasetChoices, overwrite: bool, run_jobs: JobRunner
) -> Iterator[ReportedFile]:
    """Write the episodes as a dataset in `target`. Gives each video as it is done, and at last `info.json`."""
    plan = DatasetPlan(episodes, choices)
    with draft_for(target, overwrite) as root:
        videos = [video for files in plan.videos.values() for video in files]
        jobs: list[FileJob] = [partial(video.write, root, plan.reader) for video in videos]
        for file, numbers in enumerate(plan.version.group_into_files(episodes, range(len(episodes)))):
            jobs.append(partial(write_steps, plan, root, file, numbers))
        totals: dict[str, Tally] = {}
        parts = []
        with closing(run_jobs(jobs)) as results:
            for finished in results:
                merge_into(totals, finished.totals)
                parts.append((finished.camera, finished.rows))
                if finished.camera is not None:
                    yield ReportedFile(target / finished.path.relative_to(root), finished.anew)
        write_description(plan, root, totals, write_episodes(plan, root, parts))
        for stale in set(root.glob("videos/**/*")) - {root / video.path for video in videos}:
            if stale.is_file():
                stale.unlink()
    yield ReportedFile(target / INFO, anew=True)
