"""`collate` in a chain: its items as windows, its jobs merged, its downloads started early and its batches reviewed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, cast

import numpy as np

from episodepipes.base.session import Session, Workspace, count
from episodepipes.chain.bases import Map, map_view
from episodepipes.chain.context import Site
from episodepipes.chain.link import Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.draws import draw
from episodepipes.core.episode import Episode, Segment, count_unreadable
from episodepipes.core.packs import Pack, count_packed_steps, unpack_steps
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.reading.ahead import ReadAhead
from episodepipes.reading.maker import Batch, BatchMaker, Task
from episodepipes.reading.review import Review
from episodepipes.runtime.job import Job, later
from episodepipes.runtime.lookahead import Upcoming
from episodepipes.storage.remote.store import any_remote

_PACE = 8  # so that taking one batch does not download a thousand


class Collator:
    """Puts a `BatchMaker` to work in a chain. It is also the merger of its stage's jobs."""

    def __init__(self, maker: BatchMaker) -> None:
        self._maker = maker

    def check_traits(self, upstream: Traits, own: Traits) -> Traits:
        """The stage's `own` traits, with what its fields ask of the stages before it."""
        if self._needs_all_episodes(upstream) and upstream.tables == "none":
            raise TypeError(
                "Goal(other=) draws from all episodes, and these windows are not cut from one list of them. Put "
                "segment or sample straight after the stages that choose the episodes, and shuffle, shuffle_buffer "
                "and repeat after that."
            )
        return replace(own, reach=self._maker.reach, other_goals=self._maker.other_goals)

    def _needs_all_episodes(self, upstream: Traits) -> bool:
        """Whether a goal needs the table of all episodes. A buffer draws the other episodes itself."""
        return self._maker.other_goals and upstream.live is None

    def open(self, stage: Map[Any, Any], place: Place, start: int, *, takes_windows: bool) -> View:
        """The view of the stage's batches. Unless it `takes_windows`, a user's `apply` needs each as a list."""
        upstream = place.upstream(start, unseen=takes_windows, rows=place.rows)
        self._join_run(place)
        home, get_lists, needs_home = upstream.table, upstream.get, self._needs_all_episodes(place.link.incoming)
        over_home = partial(_require_over if needs_home else _try_over, home, self._maker.reach)

        def get_windows(positions: Ints) -> list[Any]:
            return [item if type(item) is Windows else later(over_home, item) for item in get_lists(positions)]

        if needs_home or (home is not None and takes_windows):
            upstream = replace(upstream, get=get_windows)
        return replace(map_view(stage, upstream, place, self if takes_windows else None), table=None)

    def _join_run(self, place: Place) -> None:
        """Have the batches reviewed in order, their bytes downloaded ahead, and the cache released with the pipe."""
        run, link, maker = place.run, place.link, self._maker
        link.release = maker.release
        if link.token not in run.listeners:
            review = Review(run.skip, run.meter, maker.options.max_errors, maker.options.cache_bytes)
            run.listeners[link.token] = review
            run.at_end.append(review.at_end)
        if any_remote() and id(link.stage) not in run.lookaheads:
            ahead = ReadAhead(maker.fields, run.workspace)
            run.lookaheads[id(link.stage)] = partial(_download_ahead, ahead, run.workspace)

    def make_one(self, item: object, site: Site, inline: bool) -> Batch:
        windows, packed = _as_windows(item, self._maker.reach), count_packed_steps(item)
        recurs = windows.table is cast(list[Pack], item)[0].pieces.table if packed else type(item) is Windows
        (batch,) = self._make(windows, [site], recurs, inline, packed)
        return batch

    def _make(
        self, windows: Windows, sites: list[Site], recurs: bool, inline: bool, packed: int = 0
    ) -> Iterator[Batch]:
        site, fields, seeds = sites[0], self._maker.fields, None
        if fields and fields.goals:
            seeds = np.concatenate([each.draw_row_seeds(len(windows) // len(sites) // (packed or 1)) for each in sites])
            seeds = draw(seeds.repeat(packed), np.arange(len(windows)) % packed) if packed else seeds
        task = Task(
            windows, len(sites), seeds, recurs, site.scattered, inline, site.link, site.epoch, site.pass_, packed
        )
        return self._maker.make(task)

    def room(self) -> int:
        return self._maker.room()

    def merge(self, jobs: list[Any]) -> Iterator[Batch]:
        """The batches of the first job, and of those after it that have as many windows of the same table."""
        began, first = perf_counter(), jobs[0].item
        stage, site, _ = jobs[0].arguments
        items, sites = [], []
        for job in jobs:
            own = type(job) is Job and job.merger is self and type(first) is Windows
            if not (own and first.like(job.item) and len(job.item) == len(first)):
                break
            _, own_site, _ = job.arguments
            items.append(job.item)
            sites.append(own_site)
        if items:
            batches = self._make(Windows.joined(items), sites, True, stage.workers == 0)
        else:
            batches = iter([self.make_one(first, site, stage.workers == 0)])
        count(("job", site.link), perf_counter() - began)
        return batches


def _download_ahead(ahead: ReadAhead, workspace: Workspace, chain: list[Job]) -> Upcoming:
    load = 1.0
    with suppress(TypeError, ValueError), Session(workspace):  # what is no batch is reported in its turn
        load = ahead.load(_as_windows(chain[0].item, 0))
    return Upcoming(lambda: chain[-1], load, _PACE)


def _as_windows(item: Any, reach: int) -> Windows:
    if count_packed_steps(item):
        return unpack_steps(item)
    return item if type(item) is Windows else Windows.of(_as_segments(item, reach))


def _try_over(home: EpisodeTable | None, reach: int, item: Any) -> Any:
    """A list of segments as windows over that table, if its episodes are from there."""
    with suppress(TypeError, ValueError):
        if (windows := Windows.of(_as_segments(item, reach), home)).table is home:
            return windows
    return item


def _require_over(home: EpisodeTable | None, reach: int, item: Any) -> Any:
    """A list of segments as windows over that table, from which their episodes must be."""
    if count_packed_steps(item) and all(row.pieces.table is home for row in item):
        return item
    if (windows := Windows.of(_as_segments(item, reach), home)).table is not home:
        raise TypeError(
            "Goal(other=) draws from the episodes that segment or sample was given, and a later stage has made others; "
            "move that stage earlier."
        )
    return windows


def _as_segments(item: object, reach: int) -> list[Segment]:
    if not isinstance(item, list | tuple) or not item:
        raise TypeError(f"collate takes lists of segments, not {type(item).__name__}; put batch() before it.")
    segments = [_whole_segment(row, reach) if isinstance(row, Episode) else row for row in item]
    for row in segments:
        if not isinstance(row, Segment):
            raise TypeError(
                f"collate reads segments or episodes, not {type(row).__name__}; "
                "for items that are loaded already, use map(torch.utils.data.default_collate)."
            )
    return segments


def _whole_segment(episode: Episode, reach: int) -> Segment:
    """All steps of an episode, but for those whose fields would read steps that a buffer has dropped."""
    start = min(count_unreadable(episode, reach), len(episode))
    return Segment(episode, start, len(episode) - start)
