"""DIAMOND's random segments with full frames, on two threads, against only turning as many bytes into floats."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from measure import rates, report

import episodepipes as ep
from episodepipes.cli.demo_data import write_diamond
from episodepipes.recipes import diamond

BATCH, BATCHES, LENGTH, SIDE = 16, 40, 9, 204  # as many pixels as CS:GO's 150 by 280


def run(folder: Path) -> None:
    write_diamond(folder, [1000] * 2, full_size=SIDE)
    frames = np.ones((LENGTH, 3, SIDE, SIDE), np.uint8)
    outs = np.ones((2, BATCH, *frames.shape), np.float32)

    def convert(out: np.ndarray) -> None:
        for _ in range(BATCHES // 2):
            for row in out:
                for frame, target in zip(frames, row, strict=True):
                    target[...] = frame
                    target /= 127.5
                    target -= 1

    def bare() -> int:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(convert, outs))
        return BATCH * BATCHES

    def ours(**options) -> int:
        options |= {"batch_size": BATCH, "seq_length": LENGTH, "full_res": folder / "full_res", "workers": 2}
        return sum(len(batch["obs"]) for batch in diamond.sample(folder / "low_res", **options) | ep.take(BATCHES))

    sides = {
        "bare scaling, 2 threads": bare,
        "diamond.sample": ours,
        "on processes": partial(ours, executor="processes"),
    }
    report(rates(sides, rounds=5), "bare scaling, 2 threads")
