"""One environment's steps.

steps:         a0 a1 a2 b0 b1         keys such as the action
observations:  a0 a1 a2 a3 b0 b1 b2   keys that come with a next value, each stored once
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, missing_key
from episodepipes.pipes.concat import Offsets, stacked_layout
from episodepipes.pipes.replay.arena import Arena
from episodepipes.pipes.replay.columns import AGE, ROW, SERIAL, AcrossEpisodes, LastStep, LastSteps, TapeColumn
from episodepipes.pipes.replay.tape import FEWEST_ROWS, Tape

LANES = 2**48
"""Added to an environment's number, the number of the one episode that `concat` makes of its steps."""

_HISTORY = FEWEST_ROWS  # rows kept from before the oldest step, for its frame stack
_MOST_CUTS = 5
_FLAG, _NUMBER = Layout((), np.dtype(bool)), Layout((), np.dtype(np.int64))


@dataclass(eq=False, slots=True)
class Run:
    """An episode, of whose steps those in `[start, stop)` are in the buffer."""

    lane: "Lane"
    number: int
    first_position: int
    first_row: int
    origin: int
    """Its first step that was ever here: 0, unless it was restored without its beginning."""
    start: int
    stop: int
    open: bool = True
    saved: int = 0
    """How many of its steps are on disk."""
    part: int = 0
    """The first step of its latest file."""

    def episode(self, start: int, *, serial: str | None = None) -> Episode:
        """As it is now, from that step. `serial` names a further column, of each step's place in the buffer's order."""
        lane, length = self.lane, self.stop - start
        position, row = self.first_position + start, self.first_row + start
        steps, observations = lane.steps.stretch.part(position, position + length), lane.observations.stretch
        observations = observations.part(row, row + length + 1)
        columns: dict[str, Column] = {
            key: TapeColumn(observations, key, layout, row, length + 1)
            if key in lane.observations.layouts
            else TapeColumn(steps, key, layout, position, length)
            for key, layout in lane.layouts.items()
        }
        columns["is_last"] = LastStep(length, not self.open)
        if serial is not None:
            columns[serial] = TapeColumn(steps, SERIAL, _NUMBER, position, length)
        location = f"episode {self.number} of the buffer"
        return Episode(str(self.number), length, columns, location=location, number=self.number, first_step=start)


class Lane:
    def __init__(
        self,
        env: int,
        layouts: Mapping[str, Layout],
        observed: Mapping[str, object],
        arenas: dict[str, Arena],
        capacity: int,
    ) -> None:
        self.env, self.layouts = env, {**layouts, "is_first": _FLAG, "is_terminal": _FLAG}
        plain = {key: layout for key, layout in self.layouts.items() if key not in observed}
        self.steps = Tape({**plain, ROW: _NUMBER, AGE: _NUMBER, SERIAL: _NUMBER}, arenas, capacity)
        self.observations = Tape({key: layouts[key] for key in observed}, arenas, capacity)
        self.oldest = 0
        """The position of its first step that is still in the buffer."""
        self.run: Run | None = None
        """The episode that is open."""
        self._cut_at_once = 0

    def continues(self, values: Mapping[str, Array]) -> bool:
        """Whether a step starts from the observation that the last one led to."""
        tape = self.observations
        return all(values[key].tobytes() == tape.at(key, tape.end - 1).tobytes() for key in tape.layouts)

    def drifted(self, values: Mapping[str, Array]) -> str | None:
        """For a step that does not continue the open episode: the key at fault, unless it looks like a reset.

        A reset is seldom within a hundredth of where the last episode ended, or after a single step many times running.
        """
        assert self.run is not None
        tape = self.observations
        led_to = {key: tape.at(key, tape.end - 1) for key in tape.layouts}
        differing = [key for key in led_to if values[key].tobytes() != led_to[key].tobytes()]
        self._cut_at_once = self._cut_at_once + 1 if self.run.stop - self.run.origin == 1 else 0
        near = all(_near(values[key], led_to[key]) for key in differing)
        return differing[0] if near or self._cut_at_once >= _MOST_CUTS else None

    def make_room(self) -> None:
        self.steps.make_room(1)
        self.observations.make_room(2)

    def append(self, run: Run, values: dict[str, object], following: Mapping[str, object], serial: int) -> None:
        if run.stop == run.origin:
            self.observations.append(values)
        self.observations.append(following)
        self.steps.append({**values, ROW: run.first_row + run.stop, AGE: run.stop - run.origin, SERIAL: serial})
        run.stop += 1

    def drop_oldest(self, run: Run) -> None:
        run.start += 1
        self.oldest += 1
        self.steps.release(self.oldest - _HISTORY)
        self.observations.release(run.first_row + run.start - _HISTORY)

    def joined(self, shifted: Mapping[str, tuple[str, Offsets]]) -> Episode:
        """All its steps as one episode, as `concat(shifted)` makes it."""
        steps, length, location = self.steps.stretch, self.steps.end - self.oldest, f"environment {self.env}"
        columns: dict[str, Column] = {}
        for name, (key, offsets) in {**{key: (key, 0) for key in self.layouts}, **shifted}.items():
            if key not in self.layouts:
                raise missing_key(Episode(location, length, columns), key)
            observed = key in self.observations.layouts
            if name in shifted and (np.min(offsets) < -_HISTORY or np.max(offsets) > observed):
                raise DataError(
                    f'concat can shift "{key}" of a buffer from -{_HISTORY} to {int(observed)}, not by {offsets}; '
                    "a next value must be given to add() as following=."
                )
            stretch = self.observations.stretch if observed else steps
            columns[name] = column = TapeColumn(stretch, key, self.layouts[key], self.oldest, length)
            if observed or np.ndim(offsets) or offsets:
                columns[name] = AcrossEpisodes(column, steps, observed, offsets, stacked_layout(column, offsets))
        columns["is_last"] = LastSteps(columns["is_first"], self.run is None)
        return Episode(location, length, columns, number=LANES + self.env, first_step=self.oldest)


def _near(one: Array, other: Array) -> bool:
    with np.errstate(all="ignore"):
        return one.dtype.kind in "fc" and bool(np.abs(one - other).max() <= np.abs(other).max() / 100)
