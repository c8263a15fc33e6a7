"""`episodepipes bench`."""

import sys
import time
from dataclasses import asdict

import episodepipes as ep
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.cli.dataset import GivenDataset
from episodepipes.cli.result import Result, size_text
from episodepipes.cli.survey import Survey


def bench(
    dataset: GivenDataset,
    keys: list[str] | None,
    length: int | None,
    batch_size: int,
    lanes: int | None,
    workers: int | None,
    executor: Executor | None,
    seconds: float,
) -> Result:
    """Read shuffled windows for a while, and report the rate, the memory and the slowest stage."""
    if not seconds > 0:
        raise ValueError(f"--seconds must be above 0, not {seconds}.")
    began, survey = time.perf_counter(), Survey(dataset)
    if not (keys := keys or survey.list_batchable()):
        raise ValueError(f"{dataset.url}: no key has one shape in all episodes, so there is nothing to batch.")
    length = survey.suggest_length() if length is None else length
    windows = ep.source(survey.episodes) | ep.segment(length, 1, pad="end")
    windows |= ep.shuffle(lanes=survey.suggest_lanes(keys) if lanes is None else lanes)
    batches = windows | ep.repeat() | ep.batch(batch_size) | ep.collate(keys, workers=workers, executor=executor)
    opened, count = time.perf_counter(), 0
    with batches, SlowProgress("Reading", None, "batch") as progress:
        for _ in progress.over(batches):
            count += batch_size
            if (spent := time.perf_counter() - opened) >= seconds:
                break
    own, worker = _peak_memory()
    profile = batches.profile()
    if " processes" not in profile.workers.partition("(")[0]:
        worker = 0
    data = {"windows_per_second": count / spent, "steps_per_second": count * length / spent, "opening": opened - began}
    text = (
        f"{batches}\n\n{count / spent:,.0f} windows ({count * length / spent:,.0f} steps) a second, "
        f"after {opened - began:.2f} s of opening\npeak memory: {size_text(own) if own else 'not known on this system'}"
        f"{f'; {size_text(worker)} in the largest worker, shared pages included' if worker else ''}\n{profile}"
    )
    return Result(
        {**data, "peak_bytes": own, "worker_peak_bytes": worker, "profile": asdict(profile)}, text.split("\n")
    )


def _peak_memory() -> tuple[int | None, int | None]:
    """The most bytes that this process has held, and the largest of its workers that have ended."""
    try:
        import resource
    except ImportError:  # Windows lacks it
        return None, None
    unit = 1 if sys.platform == "darwin" else 1024
    own, worker = (unit * resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return own, worker
