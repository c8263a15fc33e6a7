"""The saved form of a pipe's position, and whether a chain fits it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from episodepipes.base.errors import StateError
from episodepipes.chain import migrations
from episodepipes.chain.fingerprint import Mark, other_order, show_mark
from episodepipes.chain.link import Link
from episodepipes.chain.view import View
from episodepipes.core.arrays import as_plain

VERSION = 2


def write_fingerprint(link: Link, view: View, era: int, *, by_batches: bool = False) -> str:
    """An epoch's fingerprint, as JSON. Who counts `by_batches` needs their size and the world size to stay, too."""
    if era:
        return json.dumps(migrations.write_lines(link, view))
    return json.dumps([*view.order, *view.grouping] if by_batches else view.order)


def write_state(fingerprint: str, era: int, epoch: int, position: int) -> dict[str, Any]:
    version = migrations.VERSION if era else VERSION
    return {"version": version, "fingerprint": json.loads(fingerprint), "epoch": epoch, "position": position}


@dataclass(frozen=True)
class State:
    """A saved state that is well formed."""

    epoch: int
    position: int
    saved: Mapping[str, Any]

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> "State":
        if not isinstance(state, Mapping) or "version" not in state:
            raise StateError("This is not a pipe's state: pass what state_dict() returned.")
        state = as_plain(state)
        if type(state["version"]) is not int or not 1 <= state["version"] <= VERSION:
            raise StateError(
                f"The state has version {state['version']!r} and this release reads up to {VERSION}; "
                "upgrade episodepipes."
            )
        for name in ("epoch", "position"):
            if type(state.get(name)) is not int or not 0 <= state[name] < 2**62:
                raise StateError(f"The state is damaged: its {name} is {state.get(name)!r}.")
        is_mark = _is_mark if state["version"] == VERSION else migrations.is_line
        if not isinstance(marks := state.get("fingerprint"), list | tuple) or not all(map(is_mark, marks)):
            raise StateError("The state is damaged: it has no fingerprint.")
        return cls(state["epoch"], state["position"], state)

    def find_era(self, link: Link, look: Callable[[Link], View], *, by_batches: bool = False) -> int:
        """The era in which the chain has this state's fingerprint. A chain that has it in none is refused.

        `look` opens a chain at the start of the state's epoch.
        """
        if self.saved["version"] != VERSION:
            return migrations.find_era(self.saved, link, look)
        saved: list[Mark] = list(self.saved["fingerprint"])
        now: list[Mark] = json.loads(write_fingerprint(link, look(link), 0, by_batches=by_batches))
        if saved != now:
            # A mark that is equal may have had its keys sorted, and must not be shown as different.
            saved = [now[now.index(mark)] if mark in now else mark for mark in saved]
            raise other_order(list(map(show_mark, saved)), list(map(show_mark, now)), *_advise(saved, now, link))
        return 0


def _advise(saved: list[Mark], now: list[Mark], link: Link) -> list[str]:
    """What more to say if only a stage's attributes differ, since some of those may have no bearing on the order."""
    noted = {one.stage._name_ for one in link.walk() if one.arguments}
    changed = [(old, new) for old, new in zip(saved, now, strict=False) if old != new]
    if len(saved) != len(now) or any(
        new["stage"] not in noted or {**old, "arguments": None} != {**new, "arguments": None} for old, new in changed
    ):
        return []
    return [
        "If that is an attribute of your own stage and has no bearing on the order, hold it in an object, such as a "
        'types.SimpleNamespace. To load this state all the same, call set_epoch(state["epoch"]) and set '
        'state["fingerprint"] = pipe.state_dict()["fingerprint"].'
    ]


def _is_mark(mark: object) -> bool:
    if not isinstance(mark, Mapping) or not isinstance(mark.get("stage"), str):
        return False
    shaped = isinstance(mark.get("arguments", {}), Mapping) and isinstance(mark.get("pipe", ()), list | tuple)
    return shaped and _is_json(mark)


def _is_json(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_json, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str | int | float | None)
