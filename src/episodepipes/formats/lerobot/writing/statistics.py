"""Statistics as LeRobot keeps them, for each episode and for the dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from episodepipes.extending import Array, Tally, layout_of

_SHARES = (0.01, 0.1, 0.5, 0.9, 0.99)


def tally_numbers(steps: Array) -> Tally:
    """As in LeRobot, an array of several axes has statistics for each place on its last."""
    rows = steps.reshape(-1, steps.shape[-1] if steps.ndim > 1 else 1)
    (tally := Tally(layout_of(rows), False)).add(rows)
    return tally


def tally_pictures(pictures: Array) -> Tally:
    (tally := Tally(layout_of(pictures), True, "last")).add(pictures)
    return tally


def merge_into(totals: dict[str, Tally], tallies: Mapping[str, Tally]) -> None:
    for name, tally in tallies.items():
        if totals.setdefault(name, tally) is not tally:
            totals[name].merge(tally)


def summarise(tally: Tally, count: int) -> dict[str, list[Any]]:
    """A picture's statistics are `[C, 1, 1]`: from 0 to 1 for bytes, and for depth in its own unit."""
    found = tally.summary(_SHARES)
    arrays = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std}
    arrays |= {f"q{round(100 * share):02d}": values for share, values in found.quantiles.items()}
    if tally.picture:
        white = 255 if tally.layout.dtype == np.uint8 else 1
        arrays = {name: values.reshape(-1, 1, 1) / white for name, values in arrays.items()}
    return {name: values.tolist() for name, values in arrays.items()} | {"count": [count]}


def as_cells(tallies: Mapping[str, Tally], length: int) -> dict[str, list[Any]]:
    """An episode's statistics, by their columns in the table of episodes."""
    return {
        f"stats/{name}/{kind}": values
        for name, tally in tallies.items()
        for kind, values in summarise(tally, length).items()
    }
