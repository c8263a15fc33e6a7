"""Running totals of seconds and counts, from which a profile is made."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")
Totals = defaultdict[Hashable, float]
"""A stage's seconds are under the token of its link, and those of its jobs under ("job", token). A key's are under
("key", name), and all else is under these names.
"""

READ, DOWNLOADED, HITS, MISSES = "bytes read", "bytes downloaded", "cache hits", "cache misses"
ITEMS, STARTING, WAITED, BETWEEN = "items", "waiting for first items", "waiting for the others", "the consumer's own"
STORE, JOBS, CPU, THRASHED = "waiting for the store", "in jobs", "jobs' CPU", "decoded again and again"
VIDEO = "decoding video"


class _Nesting(threading.local):
    inner = 0.0


class Meter:
    """Totals that any thread may add to."""

    def __init__(self, totals: Mapping[Hashable, float] | None = None) -> None:
        self._totals: Totals = defaultdict(float, totals or {})
        self._lock, self._nesting = threading.Lock(), _Nesting()

    def add(self, totals: Mapping[Hashable, float]) -> None:
        with self._lock:
            for name, amount in totals.items():
                self._totals[name] += amount

    def timed(self, name: Hashable, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function and give its result. Its seconds go to `name`, less those of the timed calls within it."""
        nesting = self._nesting
        outer, nesting.inner, began = nesting.inner, 0.0, perf_counter()
        try:
            return function(*arguments)
        finally:
            seconds = perf_counter() - began
            if name is not None:
                with self._lock:
                    self._totals[name] += seconds - nesting.inner
            nesting.inner = outer + seconds

    def totals(self, *, clear: bool = False) -> Totals:
        with self._lock:
            totals = self._totals.copy()
            if clear:
                self._totals.clear()
        return totals

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter, (self.totals(),)
