"""A recording whose streams have clocks of their own. Each value is its own time of capture, in milliseconds."""

from dataclasses import replace

import numpy as np

import episodepipes as ep
from episodepipes.extending import ArrayColumn, Timed, timed_episode

EPOCH = 1_700_000_000 * 10**9  # so that floats would lose the nanoseconds
FRAMES = np.arange(0, 3000, 50)
JOINTS = np.setdiff1d(np.arange(2, 3000, 5), np.arange(1002, 1500))  # with a dropout
FORCES = np.arange(260, 3000)  # which start late
LIVE = (FRAMES > 0) & ((FRAMES <= 1000) | (FRAMES > 1500))


def stream(name, times, values=None, **options):
    values = times[:, None].astype(np.float32) if values is None else values
    return Timed(name, EPOCH + times * 10**6, {name: ArrayColumn(values)}, **options)


def camera(name, times):
    return stream(
        name, times, np.tile((times // 50 + 1).astype(np.uint8)[:, None, None, None], (16, 16, 3)), camera=True
    )


def recording(clock=None, *more):
    streams = [camera("front", FRAMES), stream("joints", JOINTS), stream("force", FORCES), *more]
    return replace(timed_episode(streams, clock), id="run")


def latest(times, at):
    return times[np.maximum(times.searchsorted(at, "right") - 1, 0)]


def steps_of(episodes, options=(), **fields):
    batch = (episodes | ep.segment(None) | ep.batch(9999) | ep.collate(fields, **dict(options))).peek()
    return {name: np.asarray(values) for name, values in batch.items()}
