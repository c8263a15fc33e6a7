"""The steps of all environments, in the order of their arrival. The buffer's lock guards all of it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodepipes.core.arrays import Ints
from episodepipes.pipes.replay.arena import Arena
from episodepipes.pipes.replay.columns import SERIAL
from episodepipes.pipes.replay.lane import LANES, Lane, Run
from episodepipes.pipes.replay.steps import Schema, Step, conformed, schema_of


class Store:
    """A step's serial counts all steps before it, and its slot is that modulo the capacity."""

    def __init__(self, capacity: int, dtypes: Mapping[str, Any]) -> None:
        self.capacity, self._dtypes = capacity, dtypes
        self.lanes: dict[int, Lane] = {}
        self.runs: dict[int, Run] = {}
        """By number, oldest first."""
        self.added = self.size = self.begun = 0
        self.drifted: str | None = None
        """A key whose `following` value seems to end episodes by mistake."""
        self._schema: Schema | None = None
        self._arenas: dict[str, Arena] = {}
        self._slots = np.zeros((capacity, 2), np.int64)  # episode, and step in it

    def add(self, step: Step, env: int, number: int | None = None, origin: int = 0) -> list[Run]:
        """Gives the episodes that changed. `number` and `origin` are for an episode that is being restored."""
        schema = self._schema or schema_of(step, self._dtypes)
        step = conformed(step, schema)
        lane = self.lanes.get(env) or Lane(env, schema.layouts, schema.observed, self._arenas, self.capacity)
        lane.make_room()
        self._schema, self.lanes[env] = schema, lane  # nothing fails from here on

        restored = number is not None
        jumped = lane.run is not None and not step.first and not lane.continues(step.values)
        if jumped and not restored:
            self.drifted = self.drifted or lane.drifted(step.values)
        cut = lane.run and (step.first or jumped or (restored and lane.run.number != number))
        changed = self.end(env) if cut else []
        if lane.run is None:
            number = self.begun if number is None else number
            lane.run = self.runs[number] = Run(
                lane, number, lane.steps.end - origin, lane.observations.end - origin, origin, origin, origin
            )
            self.begun = max(self.begun, number + 1)
        run, slot = lane.run, self.added % self.capacity
        if (oldest := self.leaving()) is not None:
            oldest.lane.drop_oldest(oldest)
            self._forget_if_gone(oldest)
        self._slots[slot] = run.number, run.stop
        # Only the oldest episode of a restored lane may go on from steps that are gone.
        first = run.stop == run.origin and (not restored or step.first or lane.steps.end > 0)
        flags = {"is_first": first, "is_terminal": step.terminal}
        lane.append(run, {**step.values, **flags}, step.following, self.added)
        self.added, self.size = self.added + 1, min(self.size + 1, self.capacity)
        return changed + (self.end(env) if step.last else [run])

    def leaving(self) -> Run | None:
        """The episode that loses a step to the next one."""
        return self.runs[int(self._slots[self.added % self.capacity, 0])] if self.size == self.capacity else None

    def end(self, env: int) -> list[Run]:
        if (lane := self.lanes.get(env)) is None or (run := lane.run) is None:
            return []
        run.open, lane.run = False, None
        self._forget_if_gone(run)
        return [run]

    def _forget_if_gone(self, run: Run) -> None:
        if run.start == run.stop and not run.open:
            del self.runs[run.number]

    def places(self, serials: Ints) -> Iterator[tuple[Run, int]]:
        """Each step's episode, and its place in that."""
        return ((self.runs[number], step) for number, step in self._slots[serials % self.capacity].tolist())

    def serials(self, lane: Lane, start: int, stop: int) -> Ints:
        return lane.steps.stretch.numbers(SERIAL, np.arange(start, stop))

    def serial(self, number: int, step: int) -> int | None:
        """Of the step that a row of `segment_id` names, if it is still here."""
        if (run := self.runs.get(number)) is not None:
            lane, position, here = run.lane, run.first_position + step, run.start <= step < run.stop
        elif number - LANES in self.lanes:
            lane, position = self.lanes[number - LANES], step
            here = lane.oldest <= step < lane.steps.end
        else:
            return None
        return int(lane.steps.at(SERIAL, position)) if here else None
