"""Several datasets as one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from textwrap import indent

import numpy as np

from episodepipes.chain.fingerprint import mark_of, summarise
from episodepipes.chain.link import Junction, Link, Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.aligning import Aligner
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.table import EpisodeTable


def merge(datasets: Sequence[Pipe[Episode]] | Mapping[str, Pipe[Episode]]) -> Pipe[Episode]:
    """The episodes of each pipe in turn, as one dataset. To draw from them in set proportions, use `mix`.

    Each id gains its dataset's name, or its place in the list, so all stay distinct. Episodes are numbered anew, but
    for a buffer's, and `collate` gives each row's dataset as "source".

    Elements that have the same names are put in the first dataset's order. A key in two units is an error.

    >>> import episodepipes as ep
    >>> one = ep.source([ep.Episode.from_arrays({"x": [1]}, id="0")])
    >>> [episode.id for episode in ep.merge({"lab": one, "home": one})]
    ['lab/0', 'home/0']
    """
    if isinstance(datasets, Sequence):
        datasets = {str(place): pipe for place, pipe in enumerate(datasets)}
    named = {str(name): pipe for name, pipe in datasets.items()} if isinstance(datasets, Mapping) else {}
    if not named or not all(isinstance(pipe, Pipe) for pipe in named.values()):
        raise TypeError("merge takes a list of one or more pipes, or a dict of them by name.")
    return Pipe(Link(_Merge({name: pipe._link_ for name, pipe in named.items()}), None))


class _Merge(Junction):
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
            anew = np.arange(before, before := before + len(table))
            numbers = np.where(table.numbers < -1, table.numbers, anew)  # a buffer's mark must stay
            tables.append(table.relabel(ids, numbers, source))
        aligner = Aligner(table[0].schema for table in tables if len(table))
        return EpisodeTable.concatenate([table.map(aligner) for table in tables] if aligner.models else tables)
