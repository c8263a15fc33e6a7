"""What a file's next observations show: resets that no flag marks, and environments whose rows take turns."""

from typing import NamedTuple

import numpy as np

from episodepipes.extending import Array, Column, Ints
from episodepipes.formats.flat.guess import differ, step_bytes

_PROBE = 2**23  # bytes of observations that are compared before there is any sign of a hidden reset
_LEAST_ROWS = 64
_CLEAR = 36  # times the usual gap. Sensors that are read twice, and rounding, leave a small gap at every step.
_MOST_LAGS = 16


class Turns(NamedTuple):
    """Each next observation is the observation `lag` rows on."""

    lag: int
    smooth: bool
    """Whether neighbouring rows are closer still, as they are in one environment with transitions of several steps."""


class Transitions(NamedTuple):
    """The column of an observation, and that of the next one."""

    observations: Column
    following: Column

    def follow_on(self, steps: int) -> bool:
        """Whether most of the first rows start from just where the one before led."""
        count = min(steps, _LEAST_ROWS)
        return bool(differ(self.observations[1:count], self.following[: count - 1]).mean() < 1 / 2)

    def find_turns(self, steps: int) -> Turns | None:
        """Look in the first rows for a lag that fits far better than that of one row."""
        count = min(steps, self._probe_rows())
        observations, following = self.observations[:count], self.following[:count]

        def misfit(lag: int) -> float:
            return float(differ(observations[lag:], following[:-lag]).mean())

        if count < 4 or (plain := misfit(1)) < 1 / 4:
            return None
        lags = {
            lag
            for row in range(4)
            for lag in np.flatnonzero(~differ(observations[row:], following[row : row + 1]))[:_MOST_LAGS].tolist()
            if 1 < lag <= count // 2
        }
        if not lags or misfit(best := min(sorted(lags), key=misfit)) >= plain / 2:
            return None
        near, far = (_measure_gaps(observations[lag:], observations[:-lag]).mean() for lag in (1, best))
        return Turns(best, bool(near < 0.8 * far))

    def find_jumps(self, rows: Ints, known: Array, flagged: Array) -> Array:
        """Mark those of these rows that do not start from where the one before led.

        `known` marks the rows that start an episode, and `flagged` those that may. All rows are read only if the
        longest episode hides a jump, as it must if a time limit went unmarked. None is marked if most rows differ,
        since then the steps are shuffled, or the two keys are not alike.
        """
        jumps, count = np.zeros(len(rows), bool), self._probe_rows()
        starts = np.flatnonzero(known)
        longest = starts[np.diff(starts, append=len(rows)).argmax()]
        first = max(min(longest, len(rows) - count), 0)
        probe, later = rows[first : first + count], slice(first + 1, first + count)
        if flagged[later].all():
            return jumps
        observations, following = self.observations[probe], self.following[probe]
        gaps, move = _measure_gaps(observations[1:], following[:-1]), np.median(_measure_gaps(observations, following))
        usual = np.quantile(gaps[~flagged[later]], 0.5, method="lower")
        limit = max(_CLEAR * usual, move / 100 if following.dtype.kind == "f" else 0)
        if usual > move / 4 or not (gaps > limit)[~known[later]].any():
            return jumps
        for start in range(1, len(rows), count):
            some = rows[start - 1 : start + count]
            jumps[start : start + count] = _measure_gaps(self.observations[some[1:]], self.following[some[:-1]]) > limit
        return jumps

    def _probe_rows(self) -> int:
        return max(_PROBE // max(step_bytes(self.observations), 1), _LEAST_ROWS)


def _measure_gaps(one: Array, other: Array) -> Array:
    """The largest difference in each row. A NaN counts as none."""
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(one, other, dtype=np.result_type(one, other, np.float32)))
    return np.asarray(np.fmax.reduce(gaps.reshape(len(gaps), -1), axis=1, initial=0))
