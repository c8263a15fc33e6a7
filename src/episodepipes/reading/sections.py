"""One key of tables that lie side by side. The cells are planned for all, and each table reads its own."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.reading.key import Key, Request, not_per_step
from episodepipes.reading.plan import Cells, ReadPlan


class Share(NamedTuple):
    """One table's part in some fields: for each field, which of its cells these are, and their rows in that table."""

    key: Key
    request: Request
    places: list[Ints]
    cells: list[Cells]


class SplitKey(Key):
    """`find` gives the same key of the table that a request reads."""

    stable = in_memory = always_final = False

    def __init__(self, name: str, request: Request, find: Callable[[Request], Key]) -> None:
        lead = request.plan.episode(request.plan.lead)
        self.name, self.per_step, self._model = name, name in lead.columns, lead.location
        self._request, self._find = request, find

    def _open_section(self, plan: ReadPlan) -> tuple[Key, Request]:
        request = self._request._replace(plan=plan)
        if (key := self._find(request)).per_step != self.per_step:
            location = plan.episode(plan.lead).location
            raise not_per_step(self.name, *((location, self._model) if self.per_step else (self._model, location)))
        self.timed |= key.timed
        return key, request

    def freshness(self, request: Request) -> Key:
        return SplitKey(self.name, request, lambda own: self._find(own).freshness(own))

    def have_final_rows(self, plan: ReadPlan, places: Ints) -> Array:
        return self._ask_sections(lambda key: key.have_final_rows, plan, places)

    def expect_final_rows(self, plan: ReadPlan, places: Ints) -> Array:
        return self._ask_sections(lambda key: key.expect_final_rows, plan, places)

    def _ask_sections(
        self, ask: Callable[[Key], Callable[[ReadPlan, Ints], Array]], plan: ReadPlan, places: Ints
    ) -> Array:
        found = np.zeros(len(places), bool)
        for section, own in plan.sections:
            within = places - section.first_place
            if len(chosen := np.flatnonzero((within >= 0) & (within < len(section.table)))):
                found[chosen] = ask(self._open_section(own)[0])(own, within[chosen])
        return found

    def share_out(self, cells: Sequence[Cells]) -> Iterator[Share]:
        """The shares of the tables that fill any cell. If none does, the first window's table gives empty ones."""
        plan, blank = self._request.plan, not any(some.rows.any() for some in cells)
        for section, own in plan.sections:
            first = section.first_row if self.per_step else section.first_place
            count = section.table.addresses.count_rows() if self.per_step else len(section.table) + 1
            rows = [some.rows.ravel() - first for some in cells]
            places = [np.flatnonzero((each > 0) & (each < count)) for each in rows]
            if any(map(len, places)) or (blank and 0 <= plan.lead - section.first_place < len(section.table)):
                chosen = [Cells(each[some].reshape(1, -1, 1, 1), None) for each, some in zip(rows, places, strict=True)]
                yield (share := Share(*self._open_section(own), places, chosen))
                self.timed |= share.key.timed
