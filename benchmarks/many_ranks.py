"""What choosing references costs one rank, alone and as one of 1,024: 100,000 episodes of 1,000 steps, batch 32."""

import itertools
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from measure import rates, seconds

import episodepipes as ep


def some(pipe: ep.Pipe, count: int) -> int:
    return sum(map(len, itertools.islice(pipe, count)))


def run(folder: Path) -> None:
    steps = np.zeros(1000)
    episodes = ep.source([ep.Episode.from_arrays({"x": steps}, id=str(number)) for number in range(100_000)])
    windows = episodes | ep.segment(50, stride=1)
    print(f"  the index takes {seconds(lambda: len(windows)):.1f} s on every rank")
    orders = {
        "shuffle()": windows | ep.shuffle(),
        "shuffle(lanes=4096)": windows | ep.shuffle(lanes=4096),
        "sample()": episodes | ep.sample(50),
        "mix of two shuffles": ep.mix([windows | ep.shuffle(0), windows | ep.shuffle(1)], [4, 1]),
        "shuffle_buffer(1000), a stream": windows | ep.shuffle_buffer(1000),
    }
    for name, order in orders.items():
        sides = {}
        for world in (1, 1024):
            pipe = order | ep.shard(rank=world - 1, world_size=world) | ep.batch(32)
            pipe.peek()
            sides[world] = partial(some, pipe, 4 if "stream" in name and world > 1 else 1000)
        alone, among = (1e6 / statistics.median(found) for found in rates(sides, rounds=5).values())
        print(f"  {name:<34}{alone:8.1f} us a window alone, {among:8.1f} among 1,024: {among / alone:.1f}x")
