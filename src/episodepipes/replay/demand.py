"""What the later stages of a pipe will ask of the windows that a buffer gives."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from episodepipes.chain.link import Place
from episodepipes.core.field import Field
from episodepipes.pipes.collate import collate


class Demand(NamedTuple):
    reach: int = 0
    """How many steps before a window's first a `Field` reads."""
    other_episodes: bool = False
    """Whether a goal is drawn from other episodes."""
    shared: bool = False
    """Whether the rows are put together with those of other sources."""


def demand_at(place: Place) -> Demand:
    fields: list[Field] = []
    for link in place.path:
        if isinstance(link.stage, collate) and (given := link.stage.fields):
            listed = given.values() if isinstance(given, Mapping) else given
            fields += [field for field in listed if isinstance(field, Field)]
    return Demand(
        max([0, *(-int(np.min(field.offsets)) for field in fields)]),
        any(field.goal and field.goal.other for field in fields),
        any(link.branches for link in place.path),
    )
