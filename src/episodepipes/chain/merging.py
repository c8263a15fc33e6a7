"""The tables of several pipes as one, for `merge`."""

from dataclasses import replace
from textwrap import indent

import numpy as np

from episodepipes.chain.fingerprint import mark_of, summarise
from episodepipes.chain.link import Junction, Link, Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.aligning import Aligner
from episodepipes.core.episode import expect_episode
from episodepipes.core.table import EpisodeTable


class Merge(Junction):
    """Starts a chain from the episodes of several others, each under its name."""

    _name_ = "merge"

    def __init__(self, links: dict[str, Link]) -> None:
        self._names, self.branches = list(links), list(links.values())

    @property
    def _links(self) -> dict[str, Link]:
        return dict(zip(self._names, self.branches, strict=True))

    def __str__(self) -> str:
        pipes = "".join(indent(f"{name!r}: {link},\n", "    ") for name, link in self._links.items())
        return f"merge({{\n{pipes}}})"

    def _traits_(self, upstream: Traits) -> Traits:
        each = [link.traits for link in self._links.values()]
        if any(traits.endless or traits.sharded for traits in each):
            raise TypeError("merge takes pipes that end and have no shard(); put those stages after it.")
        fixed = all(traits.fixed for traits in each)
        steady = fixed or all(traits.steady and traits.sized for traits in each)
        return Traits(fixed=fixed, steady=steady, drawn=any(traits.drawn for traits in each))

    def _open_(self, place: Place, start: int) -> View:
        memo = place.link.memo
        if not ("table" in memo and place.link.traits.fixed):
            table = self._merge_tables(place)
            memo.update(table=table, mark=mark_of("merge", **summarise(table, table.sources)))
        return place.show_table(NOTHING.listing(memo["mark"], memo["table"]), memo["table"]).resumed(start)

    def _merge_tables(self, place: Place) -> EpisodeTable:
        tables, before = [], 0
        for source, (name, link) in enumerate(self._links.items()):
            view = replace(place, link=link, unseen=False, gathered=True).open()
            if (table := view.episodes) is None:
                table = EpisodeTable.of([expect_episode(item, self) for item in link.values(view, place.run)])
            ids = [f"{name}/{id or number}" for number, id in enumerate(table.ids, before)]
            anew = np.arange(before, before + len(table))
            before += len(table)
            numbers = np.where(table.numbers < -1, table.numbers, anew)  # a buffer's mark must stay
            tables.append(table.relabel(ids, numbers, source))
        aligner = Aligner(table[0].schema for table in tables if len(table))
        return EpisodeTable.concatenate([table.map(aligner) for table in tables] if aligner.models else tables)
