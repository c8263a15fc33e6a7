"""What it takes for a state of an earlier version to finish its epoch in the order in which it began."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from episodepipes.base.errors import Lines, StateError


class Rules(NamedTuple):
    """How an epoch is ordered and fingerprinted. The defaults are today's."""

    version: int = 2
    """That of the states which are saved during the epoch."""
    attributes: bool = True
    """The fingerprint has the attributes of users' stages, and a `dataset()`'s has the batch and world sizes."""
    last_window: bool = True
    """`segment` adds a window that ends at the episode's end."""
    spread_rows: bool = True
    """`consecutive` spreads what `concat` joined over all rows."""
    fair_mix: bool = True
    """`mix` measures the pass that it gives first, and rounds tiny weights anew in each epoch."""


CURRENT = Rules()
_VERSION_1 = Rules(version=1, attributes=False, last_window=False, spread_rows=False)
ALL_RULES = (CURRENT, _VERSION_1, _VERSION_1._replace(fair_mix=False))
"""Newest first. Two releases wrote version 1, and only the fingerprint tells which."""

_NUMBER = re.compile(r"-?[0-9.]+")


def check_arguments(state: Mapping[str, Any], attributes: Mapping[str, Mapping[str, str]]) -> None:
    """Refuse a state of version 1 if an argument that it noted is another number than the attribute of that name."""
    arguments = state.get("arguments", {})
    if not isinstance(arguments, Mapping):
        raise StateError("The state is damaged: its arguments are not a mapping.")
    changed = []
    for stage, own in attributes.items():
        for name, now in own.items():
            then = str(arguments.get(f"{stage}: {name}", now))
            if _NUMBER.fullmatch(then) and _NUMBER.fullmatch(now) and then.removesuffix(".0") != now.removesuffix(".0"):
                changed.append(f"  {stage}: {name} was {then}, and is {now}")
    if changed:
        cure = 'If that leaves the order as it was, first call state.pop("arguments").'
        raise StateError(Lines.of("The state was saved with other arguments:", *changed, cure))
