"""A buffer's fields, compiled once to a flat list of NumPy's `take`s.

A buffer's batches cannot be merged, so in a small one, choosing each key's route anew costs more than the copying.
"""

from collections.abc import Callable, Hashable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.memory import SMALLEST
from episodepipes.base.session import current_totals
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.field import Field, is_converted, reach_of
from episodepipes.reading.distinct import is_as_stored
from episodepipes.reading.key import Key
from episodepipes.reading.plan import ReadPlan

Layouts = dict[str, tuple[tuple[int, ...], np.dtype[Any], bool]]
"""For each field, the shape and dtype of a step, and whether it is per step rather than meta."""

Entry = tuple[Array, Callable[[Array], Any]]
"""An entry's values, with a first axis for the plan's batches, and what makes one batch's tensor or list of them.

That is called only as a batch is handed over, or the garbage collector would keep going through the tensors that wait.
"""


class _Route(NamedTuple):
    """Entries that lie at the same offsets and behind the same indices: each one's name, key, array and finish."""

    offsets: Any
    indices: list[Ints]
    entries: list[tuple[str, Hashable, Array, Callable[[Array], Any]]]


class Takes:
    """Gives the same entries as the batch that it was compiled from, for later plans that need no padding."""

    def __init__(self, named: Mapping[str, Field], layouts: Layouts) -> None:
        self._named, self.layouts = named, layouts
        self._routes: dict[Hashable, _Route] = {}
        self._before = self._after = self._widest = 0

    def add(self, name: str, key: Key, finish: Callable[[Array], Any]) -> bool:
        """Compile a field. False if it is more than rows of one array."""
        field, view = self._named[name], key.view_of_array
        if view is None or key.timed or not key.per_step or not is_as_stored(field, view.layout.dtype):
            return False
        if field.goal or field.mask or field.stack or field.seconds is not None or is_converted(field):
            return False
        indices = [one.index for one in view.views if isinstance(one.index, np.ndarray) and not one.width]
        if len(indices) < len(view.views):
            return False
        alike = field.offsets, *((index.ctypes.data, index.strides) for index in indices)
        route = self._routes.setdefault(alike, _Route(field.offsets, indices, []))
        route.entries.append((name, ("key", key.name), view.base.array, finish))
        least, most = reach_of(field)
        self._before, self._after = max(self._before, -least), max(self._after, most - key.always_final)
        self._widest = max(self._widest, view.layout.nbytes * np.size(field.offsets))
        return True

    def take(self, named: Mapping[str, Field], plan: ReadPlan) -> dict[str, Entry] | None:
        """None for other fields, for padding, and for a batch that is large enough for pooled memory."""
        is_small = len(plan.windows.start) * plan.width * self._widest < SMALLEST
        if not (named is self._named and is_small and plan.lies_inside(self._before, self._after)):
            return None
        found: dict[str, Any] = dict.fromkeys(named)
        totals, began = current_totals(), perf_counter()
        for offsets, indices, entries in self._routes.values():
            rows = plan.squeeze(plan.find_inner_rows(offsets), True, offsets)
            for index in indices:
                rows = index.take(rows)
            for name, total, array, finish in entries:
                found[name] = array.take(rows, 0), finish
                totals[total] += (now := perf_counter()) - began
                began = now
        return found
