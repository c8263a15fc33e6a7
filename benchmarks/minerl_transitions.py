"""An epoch of MineRL's shuffled 5-step transitions from videos and JSON logs, in batches of 32, set-up included."""

import json
from collections import deque
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from contest import INLINE, OURS
from measure import on_two_processes, rows
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from episodepipes.recipes import minerl
from episodepipes.testing.made_research import write_minerl

LENGTHS = [2000] * 16
HANDLERS = {
    "observables": {"angle": lambda tick: tick["compass"]["angle"]},
    "actionables": {"yaw": lambda tick: tick["custom_action"]["cameraYaw"]},
    "rewards": [lambda tick: tick["compass"]["distance"]],
}


def epoch(folder: Path, **options) -> int:
    options["shift"] = True
    options = {"batch_size": 32, "nsteps": 5, "gamma": 0.99, "lanes": 2, "cache_bytes": 128 * 2**20, **options}
    return sum(len(batch["reward"]) for batch in minerl.transitions(folder, **HANDLERS, **options))


def write(folder: Path) -> None:
    write_minerl(folder, LENGTHS)


def frames(video: Path):
    with av.open(str(video)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        reformatter = VideoReformatter()
        for frame in container.decode(video=0):
            yield reformatter.reformat(frame, format="rgb24", threads=1)


def bare(folder: Path):
    videos = sorted(folder.rglob("*.mp4"))

    def decode(worker: int) -> None:
        for video in videos[worker::2]:
            json.loads(video.with_name("univ.json").read_bytes())
            deque(frames(video), 0)

    return lambda: on_two_processes(decode) or sum(LENGTHS)


class Transitions(IterableDataset):
    """Tuned by hand: a worker decodes a whole recording, and makes batches from that one alone."""

    def __init__(self, folder: Path) -> None:
        self.videos = sorted(folder.rglob("*.mp4"))

    def __iter__(self):
        for video in self.videos[get_worker_info().id :: 2]:
            ticks = json.loads(video.with_name("univ.json").read_bytes()).values()
            handlers = HANDLERS["observables"]["angle"], HANDLERS["actionables"]["yaw"], *HANDLERS["rewards"]
            angle, yaw, reward = (np.array(list(map(handler, ticks))) for handler in handlers)
            returns = np.correlate(np.pad(reward[1:], (0, 4)), 0.99 ** np.arange(5))
            pov = np.stack([frame.to_ndarray() for frame in frames(video)])[-len(ticks) :]
            for now in np.array_split(np.random.permutation(len(pov) - 1), range(32, len(pov) - 1, 32)):
                later = np.minimum(now + 5, len(pov) - 1)
                observed = {"pov": pov[now], "next_pov": pov[later], "angle": angle[now], "next_angle": angle[later]}
                yield observed | {"yaw": yaw[now + 1], "reward": returns[now], "done": later == len(pov) - 1}


def ours(folder: Path, **options):
    return partial(epoch, folder, **{"workers": 2, **options})


def loader(folder: Path):
    """Arrays cross by pickling, which for small batches is faster than torch's shared memory."""
    return rows(
        DataLoader(Transitions(folder), None, num_workers=2, collate_fn=dict, persistent_workers=True), "reward"
    )


SIDES = {
    "bare decoding": bare,
    OURS: ours,
    "episodepipes, threads": partial(ours, executor="threads"),
    INLINE: partial(ours, workers=0),
    "episodepipes, batches of 256": partial(ours, batch_size=256),
    "DataLoader, a recording at a time": loader,
}
