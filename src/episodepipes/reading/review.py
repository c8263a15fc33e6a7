"""The checks that span batches. They run in the consumer's process, in order, so no count of workers changes them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from episodepipes.base.errors import DataError, DataWarning
from episodepipes.base.meter import THRASHED, Meter
from episodepipes.core.arrays import Layout
from episodepipes.reading.distinct import unlike
from episodepipes.reading.fields import other_keys
from episodepipes.reading.key import not_per_step
from episodepipes.reading.takes import Layouts

_THRASHING = 16  # decodes beyond a block's second in one pass; a run that is cut between two lanes accounts for two


class Findings(NamedTuple):
    """What making one batch came across."""

    location: str | None
    """Of one of its episodes; None if every row is masked."""
    layouts: Layouts
    failures: list[DataError]
    """One for each row that was masked for it."""
    pass_: int
    decoded: list[Hashable]
    """The blocks, each with the process that decoded it."""


class Review:
    def __init__(self, skip: Callable[[DataError], None], meter: Meter, max_errors: int, cache_bytes: int) -> None:
        self._skip, self._meter, self._max_errors, self._cache_bytes = skip, meter, max_errors, cache_bytes
        self._first: Findings | None = None
        self._failures: list[DataError] = []
        self._pass = 0
        self._decodes: Counter[Hashable] = Counter()
        self._needless = 0

    def __call__(self, found: Findings) -> None:
        self._count_failures(found)
        self._compare(found)
        if self._needless < _THRASHING:
            self._watch_cache(found)

    def _count_failures(self, found: Findings) -> None:
        for error in found.failures:
            self._failures.append(error)
            if len(self._failures) > self._max_errors:
                raise DataError(f"More than max_errors={self._max_errors} rows failed. The last: {error}") from error
            self._skip(error)

    def at_end(self) -> None:
        if self._failures and self._first is None:
            raise DataError(f"Every row of the epoch failed. The first: {self._failures[0]}") from self._failures[0]

    def _compare(self, found: Findings) -> None:
        if found.location is None:
            return
        first = self._first = self._first or found
        assert first.location is not None
        if found.layouts == first.layouts:
            return
        if found.layouts.keys() != first.layouts.keys():
            raise other_keys(found.location, list(found.layouts), first.location, list(first.layouts))
        for name, (shape, dtype, per_step) in found.layouts.items():
            layout, expected = Layout(shape, dtype), Layout(*first.layouts[name][:2])
            expected_per_step = first.layouts[name][2]
            if per_step != expected_per_step:
                once, steps = (first.location, found.location) if per_step else (found.location, first.location)
                raise not_per_step(name, once, steps)
            if layout != expected:
                raise unlike(name, layout, found.location, expected, first.location)

    def _watch_cache(self, found: Findings) -> None:
        if found.pass_ != self._pass:
            self._pass, self._needless = found.pass_, 0
            self._decodes.clear()
        for block in found.decoded:
            self._decodes[block] += 1
            self._needless += self._decodes[block] > 2
        if self._needless >= _THRASHING:
            self._meter.add({THRASHED: 1})
            warnings.warn(
                f"The same episodes are being decoded again and again, as the {self._cache_bytes / 2**20:,.0f} MiB "
                "cache cannot hold those in use. Raise collate(cache_bytes=), or use shuffle(lanes=K) with few "
                "enough lanes that K decoded episodes fit.",
                DataWarning,
                stacklevel=1,
            )
