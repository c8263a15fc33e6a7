"""Where a pipe is, and the saved form of that."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from episodepipes.base.errors import DataError, DataWarning, Lines, StateError
from episodepipes.base.meter import Meter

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
    legacy_epoch: int | None = None
    """An epoch that was resumed from a state of release 0.1, and is to end in the order that that release gave it."""

    def upcoming(self) -> tuple[int, int]:
        """The epoch and position at which a new iterator would start."""
        return (self.epoch + 1, 0) if self.yielded else (self.epoch, self.position)

    def move(self, epoch: int, position: int) -> None:
        self.epoch, self.position, self.yielded = epoch, position, False


def saved(epoch: int, position: int, fingerprint: tuple[str, ...], arguments: Mapping[str, str]) -> dict[str, Any]:
    state = {"version": STATE_VERSION, "fingerprint": list(fingerprint), "epoch": epoch, "position": position}
    return state | {"arguments": dict(arguments)} if arguments else state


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
    if not isinstance(state.get("arguments", {}), Mapping):
        raise StateError("The state is damaged: its arguments are not a mapping.")
    return state["epoch"], state["position"], list(state["fingerprint"])


_CUT = re.compile(r"(^|: )(cut|unstack) of ")


def differences(theirs: Sequence[str], ours: Sequence[str]) -> list[str]:
    """Between two fingerprints, as lines of a message."""
    pairs = zip_longest(theirs, ours, fillvalue="nothing")
    return [line for old, new in pairs if old != new for line in (f"  saved: {old}", f"  now:   {new}")]


def other_order(theirs: Sequence[str], ours: Sequence[str]) -> StateError:
    cure = 'To go on from the start of its epoch instead, call set_epoch(state["epoch"]).'
    cut_then, cut_now = (any(_CUT.search(line) for line in lines) for lines in (theirs, ours))
    if cut_now and not cut_then:
        cure = (
            'It is from before the files were cut into episodes; open_dataset with layout="npz", "torch", "hdf5" or '
            f'"table" leaves them uncut. {cure}'
        )
    return StateError(
        Lines.of("The state was saved from other data or another order:", *differences(theirs, ours), cure)
    )


def check_arguments(state: Mapping[str, Any], ours: Mapping[str, str]) -> None:
    """Only a warning, since nothing tells whether an argument of the user's decides the order."""
    theirs = state.get("arguments", {})
    if changed := [
        f"{name} was {old}, and is {ours[name]}" for name, old in theirs.items() if ours.get(name, old) != old
    ]:
        warnings.warn(
            f"The state was saved with other arguments ({'; '.join(changed)}). If they decide which items come, "
            'some will be repeated or lost; to start its epoch anew, call set_epoch(state["epoch"]) instead.',
            DataWarning,
            stacklevel=3,
        )
