"""A shuffled epoch of a billion windows: the memory that its first batch adds, and the cost of resuming."""

import resource
import statistics
import sys
from pathlib import Path

import numpy as np
from measure import seconds

import episodepipes as ep

EPISODES, STEPS, LENGTH, BATCH = 10_000, 100_049, 50, 32


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def run(folder: Path) -> None:
    # Real files, as links to one, so that the disk need not hold a billion steps.
    np.savez(folder / "0.npz", state=np.zeros((STEPS, 16), np.float32))
    for number in range(1, EPISODES):
        (folder / f"{number}.npz").hardlink_to(folder / "0.npz")

    def batches(lanes: int | None) -> ep.Pipe:
        windows = ep.list_files(folder) | ep.read_npz() | ep.segment(LENGTH, stride=1)
        return windows | ep.shuffle(lanes=lanes) | ep.shard() | ep.batch(BATCH) | ep.collate(workers=2)

    for lanes in (None, 256):
        before, pipe = peak_megabytes(), batches(lanes)
        start = seconds(lambda pipe=pipe: next(iter(pipe)))
        print(f"  lanes={lanes}: {len(pipe) * BATCH:,} windows")
        print(f"    first batch: {start:.1f} s with the headers, peak memory up by {peak_megabytes() - before:.0f} MB")

        # At the very end there is less to read ahead, so a place just before it is timed too.
        places = {"first": 0, "ninth from last": (len(pipe) - 9) * BATCH, "last": (len(pipe) - 1) * BATCH}
        times: dict[str, list[float]] = {name: [] for name in places}
        for _ in range(31):
            for name, position in places.items():
                state = {**pipe.state_dict(), "position": position}
                times[name].append(seconds(lambda p=pipe, s=state: (p.load_state_dict(s), next(iter(p)))))
        medians = {name: statistics.median(values) for name, values in times.items()}
        for name, median in medians.items():
            print(f"    resume at the {name} batch: {median * 1e3:.1f} ms, {median / medians['first']:.2f}x")
