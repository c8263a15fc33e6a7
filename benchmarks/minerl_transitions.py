"""An epoch of MineRL's transitions, set-up included, against decoding the same videos and doing nothing else."""

import multiprocessing
from functools import partial
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from measure import rates, report

from episodepipes.cli.demo_data import write_minerl
from episodepipes.recipes import minerl

LENGTHS = [2000] * 8
HANDLERS = {
    "observables": {"angle": lambda tick: tick["compass"]["angle"]},
    "actionables": {"yaw": lambda tick: tick["custom_action"]["cameraYaw"]},
    "rewards": [lambda tick: tick["compass"]["distance"]],
}


def epoch(folder: Path, **options) -> int:
    options["shift"] = True
    options = {"batch_size": 32, "nsteps": 5, "gamma": 0.99, "lanes": 2, "cache_bytes": 128 * 2**20, **options}
    return sum(len(batch["reward"]) for batch in minerl.transitions(folder, **HANDLERS, **options))


def decode(paths: list[Path]) -> None:
    for path in paths:
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            reformatter = VideoReformatter()
            for frame in container.decode(video=0):
                reformatter.reformat(frame, format="rgb24", threads=1)


def run(folder: Path) -> None:
    write_minerl(folder, LENGTHS)
    videos = sorted(folder.rglob("*.mp4"))

    def bare() -> int:
        workers = [multiprocessing.get_context("fork").Process(target=decode, args=(videos[n::2],)) for n in (0, 1)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return sum(LENGTHS)

    sides = {
        "bare decoding, 2 processes": bare,
        "minerl.transitions, 2 processes": partial(epoch, folder, workers=2),
        "minerl.transitions, 2 threads": partial(epoch, folder, workers=2, executor="threads"),
        "minerl.transitions, batches of 256": partial(epoch, folder, workers=2, batch_size=256),
    }
    report(rates(sides, rounds=5), "bare decoding, 2 processes")
