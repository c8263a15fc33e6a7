"""The table of a batch whose rows come from tables that do not all last, as after a `mix` with a buffer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from episodepipes.core.addresses import Addresses, Section
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable


class SideBySide(EpisodeTable):
    """The episodes of each table in turn. Unlike with `concatenate`, each table keeps what was cached for it."""

    lasting = _mapped = False

    def __init__(self, tables: Sequence[EpisodeTable]) -> None:
        self._tables = tables
        self.first_places = [0, *accumulate(map(len, tables))]
        """What is added to the places of each table, and the count of all."""

    def __getattr__(self, name: str) -> Any:
        """The arrays are joined when one is wanted, as most batches are read by their `parts`."""
        if name not in ("lengths", "numbers", "first_steps", "has_sources", "sources", "addresses"):
            raise AttributeError(name)
        self._join_arrays()
        return vars(self)[name]

    def _join_arrays(self) -> None:
        tables, sections, rows = self._tables, [], 0
        for table, first_place in zip(tables, self.first_places, strict=False):
            sections.append(Section(table, first_place, rows))
            rows += table.addresses.count_rows()
        self.lengths = np.concatenate([table.lengths for table in tables])
        self.numbers = np.concatenate([table.numbers for table in tables])
        self.first_steps = np.concatenate([table.first_steps for table in tables])
        self.has_sources = any(table.has_sources for table in tables)
        self.sources = np.concatenate([one.sources if one.has_sources else np.full(len(one), -1) for one in tables])
        origins = [one.table.addresses.origins[: len(one.table)] + one.first_row for one in sections]
        addresses = Addresses(self.lengths, np.concatenate([*origins, [rows]]), sections=tuple(sections))
        if any(isinstance(table.addresses.early, np.ndarray) for table in tables):
            addresses.early = np.concatenate([np.broadcast_to(one.addresses.early, len(one)) for one in tables])
        self.addresses = addresses

    @property
    def has_wide_numbers(self) -> bool:
        return any(table.has_wide_numbers for table in self._tables)

    @property
    def ids(self) -> list[str]:  # type: ignore[override]
        return [id for section in self.addresses.sections for id in section.table.ids]

    def find(self, episode: Episode) -> None:
        return None

    def __getitem__(self, place: Any) -> Any:
        section = next(one for one in reversed(self.addresses.sections) if one.first_place <= place)
        return section.table[place - section.first_place]

    def __len__(self) -> int:
        return self.first_places[-1]
