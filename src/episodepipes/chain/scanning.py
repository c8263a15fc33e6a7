"""The two halves of `scan`: running its functions on workers, and listing the pieces that their results make."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from episodepipes.base.errors import DataError
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Helper, Place
from episodepipes.chain.sieve import Skip
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.scanning.pieces import PieceMaker
from episodepipes.reading.scanning.results import Functions, Results


@dataclass(eq=False)
class ScanEach(Helper, Map[Episode, Results]):
    """Runs the functions over each episode."""

    functions: Functions
    workers: int | None
    executor: Executor

    constant = True
    _name_ = "scan"

    def apply(self, item: Episode, context: Context) -> Results:
        return self.functions.run(expect_episode(item, self))


def open_pieces(maker: PieceMaker, place: Place) -> View:
    """The pieces of all results of a `ScanEach`: as a table where the pipe can seek, and otherwise as a stream."""
    upstream, name = place.upstream(), place.link.stage._name_

    def make_pieces(skip: Skip) -> Generator[Episode, None, None]:
        with closing(place.values(upstream)) as results:
            yield from maker.make_pieces(results, skip)

    def index() -> tuple[EpisodeTable, Mark, list[DataError]]:
        errors: list[DataError] = []
        table = EpisodeTable.of(list(make_pieces(errors.append)))
        return table, mark_of(name, made=summarise(table, table.first_steps)), errors

    if not place.link.traits.indexable:
        return upstream.streamed(mark_of(name), make_pieces(place.run.skip))
    table, mark, errors = place.once(index)
    for error in errors:
        place.run.skip(error)
    return place.show_table(upstream.listing(mark, table), table)
