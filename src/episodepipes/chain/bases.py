"""The kinds of stage that see their items one by one: `Map`, `Expand` and `Stream`."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any, ClassVar, Literal

import numpy as np

from episodepipes.base.errors import none_or_at_least
from episodepipes.base.session import count
from episodepipes.chain.context import Context, Site
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Ordering, Place
from episodepipes.chain.sources import find_paths, number_of
from episodepipes.chain.stage import A, B, Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View, find_bounds, locate_parts
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several, numbered
from episodepipes.runtime.job import Job, Merger
from episodepipes.runtime.run import Workers
from episodepipes.tensors.ranks import default_workers

Executor = Literal["threads", "processes"] | futures.Executor


class Map(Stage[A, B]):
    """A stage that turns each item into one other, through `apply`. The pipe can still seek.

    With `workers` set, `apply` runs on that many threads or processes, as `executor` says, which the Maps next to it
    share. `executor` may also be any `concurrent.futures.Executor`, of whose workers `workers` are then kept busy.
    Set `constant` if the result depends on the item alone; an index built on it is then kept between epochs.

    >>> import episodepipes as ep
    >>> class Jitter(Map):
    ...     def apply(self, item, context):
    ...         return item + context.rng.random()
    >>> noisy = ep.source([10, 20]) | Jitter()
    >>> noisy.peek() == list(noisy)[0] != list(noisy)[0]
    True
    """

    workers: int | None = 0
    executor: Executor | None = "threads"
    constant: ClassVar[bool] = False

    @abstractmethod
    def apply(self, item: A, context: Context) -> B: ...

    def _traits_(self, upstream: Traits) -> Traits:
        workers = _choose_workers(self, upstream)
        return replace(upstream, fixed=upstream.fixed and self.constant, workers=workers, span=None)

    def _open_(self, place: Place, start: int) -> View:
        return map_view(self, place.upstream(start, rows=place.rows), place)


def _choose_workers(stage: Map[Any, Any], upstream: Traits) -> Workers | None:
    """The workers of the stage before, if it has any, and otherwise those that this one asks for."""
    none_or_at_least(0, workers=stage.workers)
    asked, executor, shared = stage.workers, "threads" if stage.executor is None else stage.executor, upstream.workers
    borrowed = isinstance(executor, futures.Executor)
    if not borrowed and executor not in ("threads", "processes"):
        raise ValueError(f'executor must be "threads", "processes" or an Executor, not {executor!r}.')
    if not borrowed and asked == 0:
        return shared
    # Workers read ahead, and a batch from a buffer should hold its latest steps.
    if not asked and ((upstream.live and not borrowed) or not default_workers()):
        return shared
    if upstream.live and executor != "threads" and not isinstance(executor, futures.ThreadPoolExecutor):
        raise TypeError(f'{stage._name_} cannot read a ReplayBuffer from other processes; use "threads".')
    if shared is None:
        return Workers(0, asked or None, executor, chosen=asked is None and stage.executor is None)
    if (asked, executor) != (None, "threads") and (executor != shared.executor or asked not in (None, 0, shared.size)):
        raise TypeError(
            f"{stage._name_} asks for workers of its own, but would run on the {shared.size} {shared.executor} "
            "of the stage before it; leave its workers out, or put prefetch() between the two."
        )
    return shared


def map_view(stage: Map[Any, Any], upstream: View, place: Place, merger: Merger | None = None) -> View:
    """The upstream with a job in place of each item, which applies the stage to it."""
    paths = find_paths(place.link)
    place.run.share(place.link, [stage, paths] if merger is None else [stage, paths, merger])

    def get(positions: Ints) -> list[Job]:
        contexts = (place.context(origin, upstream) for origin in upstream.origin(positions).tolist())
        pairs = zip(upstream.get(positions), contexts, strict=False)
        return [Job(_apply, item, (stage, site, paths), place.key + site.position, merger) for item, site in pairs]

    return replace(upstream, get=get)


def _apply(item: Any, stage: Map[Any, Any], site: Site, paths: Mapping[Any, int]) -> Any:
    began = perf_counter()
    try:
        result = stage.apply(item, site)
    except StopIteration as error:  # would pass for the end of the epoch
        raise RuntimeError(f"{stage._name_} raised StopIteration on item {site.position}.") from error
    if stage.constant and "rng" in vars(site):
        raise TypeError(
            f"{stage._name_} draws from context.rng but sets constant = True, so every epoch would get the first one's "
            "draws; set constant = False."
        )
    count(("job", site.link), perf_counter() - began)
    return numbered(result, number_of(item, paths, site.position)) if isinstance(result, Episode | Several) else result


class Expand(Stage[A, B], Ordering):
    """A stage that turns each item into `count(item)` others, of which `pick(item, k)` makes the k-th.

    Files and episodes are counted up front and kept, so the pipe can still seek, and parts are picked only when needed.
    After `segment` or `batch` it gives a stream.

    >>> import episodepipes as ep
    >>> class Letters(Expand):
    ...     def count(self, word):
    ...         return len(word)
    ...     def pick(self, word, k):
    ...         return word[k]
    >>> letters = ep.source(["ab", "", "cd"]) | Letters()
    >>> len(letters), list(letters | ep.take(1, 3))
    (4, ['b', 'c'])
    """

    @abstractmethod
    def count(self, item: A) -> int: ...

    @abstractmethod
    def pick(self, item: A, k: int) -> B: ...

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream.as_indexed(self._name_), weight=1)

    def _open_(self, place: Place, start: int) -> View:
        upstream, paths = place.upstream(), find_paths(place.link)
        mark = mark_of(self._name_, place.link.arguments)

        def pick(item: Any, position: int, k: int) -> Any:
            part = self.pick(item, k)
            return numbered(part, number_of(item, paths, position) * 2**32 + k) if isinstance(part, Episode) else part

        def stream() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                for position, item in enumerate(items):
                    yield from (pick(item, position, k) for k in range(self.count(item)))

        def index() -> tuple[list[Any], Ints, Mark]:
            items = list(place.values(upstream))
            counts = np.array([self.count(item) for item in items], np.int64)
            return items, find_bounds(counts, self._name_), summarise(items, counts)

        if not place.link.traits.indexable:
            return upstream.streamed(mark, stream()).resumed(start)
        items, bounds, summary = place.once(index)
        place.run.share(place.link, items)

        def get(positions: Ints) -> list[Any]:
            owners, parts = (array.tolist() for array in locate_parts(bounds, positions))
            return [pick(items[owner], owner, k) for owner, k in zip(owners, parts, strict=True)]

        return upstream.renumbered(mark | summary, get, int(bounds[-1])).resumed(start)


class Stream(Stage[A, B], Ordering):
    """A stage that is a generator over all items of a pass: `run`. The pipe can then only read forwards.

    To resume, `run` is replayed from the start of the epoch, so it must depend only on its items and `context.rng`.
    Put it before `collate`, where replaying reads nothing. Set `keeps_count` if it gives as many items as it takes,
    which lets it follow `shard`.

    >>> import itertools, episodepipes as ep
    >>> class RunningTotal(Stream):
    ...     def run(self, items, context):
    ...         yield from itertools.accumulate(items)
    >>> list(ep.source([1, 2, 3]) | RunningTotal())
    [1, 3, 6]
    """

    keeps_count: ClassVar[bool] = False

    @abstractmethod
    def run(self, items: Iterator[A], context: Context) -> Iterable[B]: ...

    def _traits_(self, upstream: Traits) -> Traits:
        return (upstream if self.keeps_count else upstream.as_recounted(self._name_)).as_stream(self._name_)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream()

        def generate() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from self.run(items, place.context(upstream.rank, upstream))

        return upstream.streamed(mark_of(self._name_, place.link.arguments), generate()).resumed(start)
