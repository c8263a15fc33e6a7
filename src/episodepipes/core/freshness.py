"""Which steps of a key are fresh, and keeping the others from where nothing would mark them."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import AnyOrder, Column, blank, read_steps
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.renaming import add_columns
from episodepipes.core.streams import find_dropouts


class Freshness(AnyOrder):
    """Whether each step of a column is fresh."""

    def __init__(self, column: Column) -> None:
        self._column, self._timed_, self._stable_ = column, column._timed_, True

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = self._column._fresh_(steps)

    def __len__(self) -> int:
        return len(self._column)

    @property
    def _key_(self) -> Hashable:  # type: ignore[override]
        return "fresh", self._column._key_

    def _layout_(self, near: int = 0) -> Layout:
        return Layout((), np.dtype(bool))

    def _between_(self, steps: Ints, later: Ints) -> Column | None:
        return None if (between := self._column._between_(steps, later)) is None else Freshness(between)


def settle_stale(episode: Episode, taker: str, keys: Iterable[str] | None = None) -> Episode:
    """The episode for a `taker` of values alone. A stale one is an error, or zeros if `conform` masks it."""
    blanked: dict[str, Column] = {}
    for key in episode if keys is None else filter(episode.__contains__, keys):
        if not (column := episode[key])._timed_ or (fresh := episode.fresh(key)).all():
            continue
        if (episode.schema[key].mask or None) not in episode:
            raise DataError(
                f'{episode.location}: "{key}" has no fresh value at {np.count_nonzero(~fresh)} of {len(fresh)} steps, '
                f"from step {fresh.argmin()}, and {taker} would pass them off as real. select() the keys you need, "
                "and add ep.cut(fresh=True) to keep the stretches in which all are fresh; or keep every step, with a "
                f'mask, by conform(). If it is sent only when it changes, add ep.declare("{key}", on_change=True).'
            )
        read = partial(_read_blanked, column)
        blanked[key] = Computed([range(len(column))], read, token="blanked", layout=column._layout_, uses=[column])
    return replace(episode, columns=add_columns(episode.columns, blanked)) if blanked else episode


def expect_even(episode: Episode, taker: str) -> Episode:
    """The episode for a `taker` that counts time in steps. A dropout of the stream that those follow is an error."""
    if len(steps := find_dropouts(episode, [key for key in episode if episode.schema[key].clock])):
        raise DataError(
            f"{episode.location}: the stream that its steps follow drops out before step {steps[0]}, which {taker} "
            "would hide. Add ep.cut(fresh=True) to divide it there, or open it with a rate as its clock."
        )
    return episode


def _read_blanked(column: Column, steps: Ints) -> Array:
    values = read_steps(column, steps)
    values[~column._fresh_(steps)] = blank(values.dtype)
    return values
