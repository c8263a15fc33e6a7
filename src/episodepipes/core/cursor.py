"""Where a pipe is, and the saved form of that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from episodepipes.core.errors import DataError, StateError
from episodepipes.core.meter import Meter

STATE_VERSION = 1


@dataclass
class Cursor:
    epoch: int = 0
    position: int = 0
    yielded: bool = False
    """Whether the position came from iterating, so that a new iterator starts the next epoch."""
    waited: float = 0.0
    meter: Meter = field(default_factory=Meter)
    skipped: dict[str, DataError] = field(default_factory=dict)
    fingerprint: tuple[int, tuple[str, ...]] | None = None
    """The last one seen, with its epoch. torchdata asks for the state after every item."""

    def upcoming(self) -> tuple[int, int]:
        """The epoch and position at which a new iterator would start."""
        return (self.epoch + 1, 0) if self.yielded else (self.epoch, self.position)

    def move(self, epoch: int, position: int) -> None:
        self.epoch, self.position, self.yielded = epoch, position, False


def saved(cursor: Cursor, fingerprint: tuple[str, ...]) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "fingerprint": list(fingerprint),
        "epoch": cursor.epoch,
        "position": cursor.position,
    }


def parsed(state: Mapping[str, Any]) -> tuple[int, int, list[str]]:
    """The epoch, position and fingerprint of a saved state."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("This is not a pipe's state: pass what state_dict() returned.")
    if type(state["version"]) is not int or state["version"] != STATE_VERSION:
        raise StateError(
            f"The state has version {state['version']!r} and this release reads version {STATE_VERSION}; "
            "upgrade episodepipes."
        )
    for name in ("epoch", "position"):
        if type(state.get(name)) is not int or not 0 <= state[name] < 2**62:
            raise StateError(f"The state is damaged: its {name} is {state.get(name)!r}.")
    if not isinstance(lines := state.get("fingerprint"), list | tuple) or not all(type(line) is str for line in lines):
        raise StateError("The state is damaged: it has no fingerprint.")
    return state["epoch"], state["position"], list(state["fingerprint"])


def check_fingerprint(theirs: list[str], ours: tuple[str, ...]) -> None:
    pairs = zip_longest(theirs, ours, fillvalue="nothing")
    if differences := [f"\n  saved: {old}\n  now:   {new}" for old, new in pairs if old != new]:
        raise StateError(
            f"The state was saved from other data or another order:{''.join(differences)}\n"
            'To go on from the start of its epoch instead, call set_epoch(state["epoch"]).'
        )
