"""`episodepipes convert`."""

from pathlib import Path
from typing import Literal

import episodepipes as ep
from episodepipes.cli.dataset import GivenDataset
from episodepipes.cli.result import Result
from episodepipes.pipes.open_dataset import open_recognised


def convert(
    dataset: GivenDataset,
    target: str,
    to: str,
    keys: list[str] | None,
    fps: float | None,
    task: str | None,
    overwrite: bool,
    fresh: bool,
    on_change: list[str] | None,
    rename: list[tuple[str, str]] | None,
) -> Result:
    """Write a dataset in another format. After a kill, the same command goes on from what was done."""
    recognised, folder = dataset.recognise(), Path(target).expanduser().resolve()
    # A target within the source holds what a killed run wrote, which is no part of the source.
    sources = None
    if "://" not in dataset.url and Path(dataset.url).expanduser().resolve() in folder.parents:
        sources = [file for file in recognised.found.files if folder not in Path(file).resolve().parents]
    _, episodes = open_recognised(recognised.narrow(sources) if sources else recognised)
    if keys:
        first = episodes.peek()
        episodes |= ep.select(
            *keys, *(key for key in ("fps", "task", "robot_type") if key in first or key in first.meta)
        )
    if on_change:
        episodes |= ep.declare(on_change, on_change=True)
    if fresh:
        episodes |= ep.cut(fresh=True)
    if rename:
        episodes |= ep.rename(dict(rename))
    if to == "npz":
        report = (episodes | ep.write_npz(target, overwrite=overwrite, workers=None)).run(progress=True)
    else:
        version: Literal["3.0", "2.1"] = "2.1" if to == "lerobot-v2.1" else "3.0"
        writer = ep.write_lerobot(target, version=version, fps=fps, task=task, overwrite=overwrite)
        report = (episodes | writer).run(progress=True)
    return Result({"written": report.written, "skipped": report.skipped}, [str(report)])
