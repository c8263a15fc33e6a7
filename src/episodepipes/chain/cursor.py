"""Where a pipe is, and the saved form of that."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from episodepipes.base.errors import DataError, Lines, StateError
from episodepipes.base.meter import Meter
from episodepipes.chain.migrations import ALL_RULES, CURRENT, Rules


@dataclass
class Cursor:
    epoch: int = 0
    position: int = 0
    start: int = 0
    """The position at which this iteration began."""
    previous: int = 0
    """The position before the latest item."""
    yielded: bool = False
    """Whether the position came from iterating, so that a new iterator starts the next epoch."""
    waited: float = 0.0
    meter: Meter = field(default_factory=Meter)
    skipped: dict[str, DataError] = field(default_factory=dict)
    fingerprint: tuple[int, tuple[str, ...]] | None = None
    """The last one seen, with its epoch. torchdata asks for the state after every item."""
    loaded_epoch: int | None = None
    loaded_rules: Rules = CURRENT
    """Those of the state that was loaded, which hold until its epoch ends."""
    fetcher: Callable[[], Any] | None = None
    """A weak reference to Lightning's reader of batches, if that made the iterator."""

    def rules_of(self, epoch: int) -> Rules:
        return self.loaded_rules if epoch == self.loaded_epoch else CURRENT

    def upcoming(self) -> tuple[int, int]:
        """The epoch and position at which a new iterator would start."""
        return (self.epoch + 1, 0) if self.yielded else (self.epoch, self.position)

    def move(self, epoch: int, position: int) -> None:
        self.epoch, self.yielded = epoch, False
        self.position = self.start = self.previous = position

    def advance(self, position: int) -> None:
        self.previous, self.position, self.yielded = self.position, position, True


class State(NamedTuple):
    """A pipe's saved state."""

    version: int
    fingerprint: tuple[str, ...]
    epoch: int
    position: int

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"fingerprint": list(self.fingerprint)}

    def find_rules(self, fingerprint_under: Callable[[Rules], tuple[str, ...]]) -> Rules:
        """The rules under which a pipe has this state's fingerprint. A pipe that has it under none is refused."""
        candidates = [rules for rules in ALL_RULES if rules.version == self.version]
        for rules in candidates:
            if fingerprint_under(rules) == self.fingerprint:
                return rules
        raise _other_order(self.fingerprint, fingerprint_under(candidates[0]))


def parse_state(state: Mapping[str, Any]) -> State:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("This is not a pipe's state: pass what state_dict() returned.")
    if type(state["version"]) is not int or not 1 <= state["version"] <= CURRENT.version:
        raise StateError(
            f"The state has version {state['version']!r} and this release reads up to {CURRENT.version}; "
            "upgrade episodepipes."
        )
    for name in ("epoch", "position"):
        if type(state.get(name)) is not int or not 0 <= state[name] < 2**62:
            raise StateError(f"The state is damaged: its {name} is {state.get(name)!r}.")
    if not isinstance(lines := state.get("fingerprint"), list | tuple) or not all(type(line) is str for line in lines):
        raise StateError("The state is damaged: it has no fingerprint.")
    return State(state["version"], tuple(lines), state["epoch"], state["position"])


_CUT = re.compile(r"(^|: )(cut|unstack) of ")


def _differences(theirs: Sequence[str], ours: Sequence[str]) -> list[str]:
    """Between two fingerprints, as lines of a message."""
    pairs = zip_longest(theirs, ours, fillvalue="nothing")
    return [line for old, new in pairs if old != new for line in (f"  saved: {old}", f"  now:   {new}")]


def _other_order(theirs: Sequence[str], ours: Sequence[str]) -> StateError:
    cure = 'To go on from the start of its epoch instead, call set_epoch(state["epoch"]).'
    cut_then, cut_now = (any(_CUT.search(line) for line in lines) for lines in (theirs, ours))
    if cut_now and not cut_then:
        cure = (
            'It is from before the files were cut into episodes; open_dataset with layout="npz", "torch", "hdf5" or '
            f'"table" leaves them uncut. {cure}'
        )
    return StateError(
        Lines.of("The state was saved from other data or another order:", *_differences(theirs, ours), cure)
    )
