"""How many steps a camera is behind the joints, from the times at which both speed up and slow down."""

from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.quality.series import average_nearby

REACH = 30  # steps, in either direction
_FEWEST_STEPS = 24
_TREND = 30  # steps on each side; slower changes of speed say little about time
_PARTS, _DRAWS = 10, 200
_MARGIN = 0.15  # by which the best correlation must beat any other peak
_LEAST_FIT, _CLOSE_FIT, _SURE_FIT = 0.35, 0.7, 0.95
_CHANCE = 10  # over the root of the steps; measured on the cameras and joints of different real episodes


class Lag(NamedTuple):
    """A firm estimate, and by how many steps it may still be off."""

    steps: int
    doubt: int

    @property
    def is_fault(self) -> bool:
        return abs(self.steps) > self.doubt

    def suits(self, curve: Array) -> bool:
        """Whether an episode's correlations, too weak to settle a lag alone, peak near this one."""
        return bool(curve.any() and curve[self.steps + REACH] >= curve.max() - _MARGIN)


def correlate(camera: Array, joints: Array) -> Array:
    """The correlation of two speeds at each lag, as `[part of the episode, lag]`. It is 0 where it cannot be told."""
    count, parts = len(camera), np.zeros((_PARTS, 2 * REACH + 1))
    if count < _FEWEST_STEPS:
        return parts
    seen, felt, reach = _soften(camera), _soften(joints), min(REACH, count // 4)
    for lag in range(-reach, reach + 1):
        shared = count - abs(lag)
        pair = np.stack([seen[max(lag, 0) :][:shared], felt[max(-lag, 0) :][:shared]], axis=1)
        pair -= average_nearby(pair, _TREND)
        scale = np.sqrt(np.square(pair).sum(0).prod()) + 1e-9
        parts[:, REACH + lag] = np.add.reduceat(pair.prod(1), np.arange(_PARTS) * shared // _PARTS) * _PARTS / scale
    return parts


def _soften(speed: Array) -> Array:
    """The root and the clipping keep a few violent steps from deciding."""
    root = np.sqrt(np.minimum(speed, np.quantile(speed, 0.98)))
    return np.convolve(np.pad(root, 1, "edge"), [0.25, 0.5, 0.25], "valid")


def settle_lag(curves: Array, steps: int, doubt: int) -> Lag | None:
    """The lag on which the correlations of several parts or episodes agree, if they do.

    It must fit better than unrelated motions do by chance in so many `steps`, stand out from other peaks, as it does
    not in a regular gait, and stay when the parts are drawn anew. `doubt` is for a loose fit, where the camera
    sees much that the joints do not explain.
    """
    curve = curves.mean(0)
    best = int(curve.argmax())
    padded = np.pad(curve, 1, constant_values=-1)
    rivals = (curve >= padded[:-2]) & (curve >= padded[2:]) & (np.abs(np.arange(len(curve)) - best) > 2)
    at_edge = not (curve[:best].any() and curve[best + 1 :].any())
    rival = curve[rivals].max(initial=0)
    margin = np.clip((1 - rival) / 2, _MARGIN / 3, _MARGIN)  # near a perfect fit, less is telling
    if at_edge or curve[best] < max(_LEAST_FIT, np.tanh(_CHANCE / steps**0.5), rival + margin):
        return None
    weights = np.random.default_rng(0).exponential(size=(_DRAWS, len(curves)))
    stays = np.abs((weights @ curves).argmax(1) - best) <= max(abs(best - REACH) // 3, 1)
    if curve[best] < _SURE_FIT and stays.mean() < 0.9:
        return None
    return Lag(best - REACH, 1 if curve[best] >= _CLOSE_FIT else doubt)
