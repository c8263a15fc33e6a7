"""The checks that span batches. They run in the consumer's process, in order, so no count of workers changes them."""

import warnings
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from episodepipes.core.arrays import Layout
from episodepipes.core.errors import DataError, DataWarning, quoted
from episodepipes.core.meter import THRASHED
from episodepipes.core.run import Run
from episodepipes.pipes.gathering.key import not_per_step, unlike

Layouts = dict[str, tuple[Layout, bool]]
"""For each field, the layout of a step, and whether it is per step rather than meta."""

_THRASHING = 16  # decodes beyond a block's second in one pass; a run that is cut between two lanes accounts for two


class Report(NamedTuple):
    """What making one batch came across."""

    location: str | None
    """Of one of its episodes; None if every row is masked, or its worker process has sent these layouts before."""
    layouts: Layouts
    failures: list[DataError]
    """One for each row that was masked for it."""
    pass_: int
    decoded: list[Hashable]
    """The blocks, each with the process that decoded it."""


class Review:
    def __init__(self, run: Run, max_errors: int, cache_bytes: int) -> None:
        self._run, self._max_errors, self._cache_bytes = run, max_errors, cache_bytes
        self._first: Report | None = None
        self._failures: list[DataError] = []
        self._pass = 0
        self._decodes: Counter[Hashable] = Counter()
        self._needless = 0

    def __call__(self, report: Report) -> None:
        self._count_failures(report)
        self._compare(report)
        if self._needless < _THRASHING:
            self._watch_cache(report)

    def _count_failures(self, report: Report) -> None:
        for error in report.failures:
            self._failures.append(error)
            if len(self._failures) > self._max_errors:
                raise DataError(f"More than max_errors={self._max_errors} rows failed. The last: {error}") from error
            self._run.skip(error)

    def at_end(self) -> None:
        if self._failures and self._first is None:
            raise DataError(f"Every row of the epoch failed. The first: {self._failures[0]}") from self._failures[0]

    def _compare(self, report: Report) -> None:
        if report.location is None:
            return
        first = self._first = self._first or report
        assert first.location is not None
        if report.layouts.keys() != first.layouts.keys():
            raise other_keys(report.location, list(report.layouts), first.location, list(first.layouts))
        for name, (layout, per_step) in report.layouts.items():
            expected, expected_per_step = first.layouts[name]
            if per_step != expected_per_step:
                once, steps = (first.location, report.location) if per_step else (report.location, first.location)
                raise not_per_step(name, once, steps)
            if layout != expected:
                raise unlike(name, layout, report.location, expected, first.location)

    def _watch_cache(self, report: Report) -> None:
        if report.pass_ != self._pass:
            self._pass, self._needless = report.pass_, 0
            self._decodes.clear()
        for block in report.decoded:
            self._decodes[block] += 1
            self._needless += self._decodes[block] > 2
        if self._needless >= _THRASHING:
            self._run.meter.add({THRASHED: 1})
            warnings.warn(
                f"The same episodes are being decoded again and again, as the {self._cache_bytes / 2**20:,.0f} MiB "
                "cache cannot hold those in use. Raise collate(cache_bytes=), or use shuffle(lanes=K) with few "
                "enough lanes that K decoded episodes fit.",
                DataWarning,
                stacklevel=1,
            )


def other_keys(location: str, keys: list[str], other_location: str, others: list[str]) -> DataError:
    return DataError(
        f"{location}: has the keys {quoted(keys)}, but {other_location} has {quoted(others)}; "
        "tell collate which ones to read."
    )
