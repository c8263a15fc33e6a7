"""GR-1's windows on two workers, set-up included, against decoding the same JPEGs and doing nothing else."""

import multiprocessing
import pickle
from functools import partial
from itertools import islice
from pathlib import Path

import lmdb
import numpy as np
import simplejpeg
from measure import rates, report

from episodepipes.cli.demo_data import write_gr1
from episodepipes.recipes import gr1

LENGTHS = [65, 40, 65, 34, 65] * 20
BATCH, BATCHES, WINDOW = 19, 120, 10


def run(folder: Path) -> None:
    write_gr1(folder, LENGTHS)
    with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin() as reader:
        jpegs = [
            [pickle.loads(reader.get(f"rgb_{camera}_{step}".encode())).numpy() for camera in ("static", "gripper")]
            for step in range(sum(LENGTHS))
        ]
    ends = np.repeat(np.cumsum(LENGTHS), LENGTHS)
    starts = np.random.default_rng(0).permutation(len(jpegs))[: BATCH * BATCHES].reshape(BATCHES, BATCH)

    def decode(worker: int) -> None:
        # At odd addresses, where the decoder is fastest.
        outs = [
            np.empty(BATCH * WINDOW * size**2 * 3 + 1, np.uint8)[1:].reshape(BATCH * WINDOW, -1) for size in (200, 84)
        ]
        for batch in starts[worker::2]:
            steps = {step for start in batch for step in range(start, min(start + WINDOW, ends[start]))}
            for row, step in enumerate(steps):
                for jpeg, out in zip(jpegs[step], outs, strict=True):
                    simplejpeg.decode_jpeg(jpeg, buffer=out[row])

    def bare() -> int:
        workers = [multiprocessing.get_context("fork").Process(target=decode, args=(number,)) for number in (0, 1)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return BATCH * BATCHES

    def ours(**options) -> int:
        batches = gr1.windows(folder, batch_size=BATCH, workers=2, cache_bytes=0, **options)
        return sum(len(batch["mask"]) for batch in islice(batches, BATCHES))

    cached = gr1.windows(folder, batch_size=BATCH, workers=2, executor="threads")
    for _ in cached:
        pass
    sides = {
        "bare decoding, 2 processes": bare,
        "gr1.windows, cache off": ours,
        "gr1.windows, cache off, threads": partial(ours, executor="threads"),
        "gr1.windows, cache off, contiguous=True": partial(ours, contiguous=True),
        "gr1.windows, threads, all cached": lambda: sum(len(batch["mask"]) for batch in islice(cached, BATCHES)),
    }
    report(rates(sides, rounds=9), "bare decoding, 2 processes")
