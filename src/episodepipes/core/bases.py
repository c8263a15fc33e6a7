"""The three kinds of stage that users write."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, numbered
from episodepipes.core.errors import none_or_at_least, one_of
from episodepipes.core.job import Job
from episodepipes.core.link import Place, Traits
from episodepipes.core.run import Crew
from episodepipes.core.stage import A, B, Stage
from episodepipes.core.view import View, digest
from episodepipes.core.workers import default_workers

Executor = Literal["threads", "processes"]


@dataclass(frozen=True)
class Context:
    """What a stage may know beside its item. `position` is counted before `shard`, so no world size changes it."""

    epoch: int
    position: int
    _key: int
    _depth: int
    _pass: int

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator that depends only on the stage, its seed, the epoch, the pass and the position."""
        return np.random.Generator(np.random.Philox(key=self._key << 64 | self.position))

    @classmethod
    def _at(cls, place: Place, position: int) -> "Context":
        return cls(place.epoch, position, place.key, place.link.depth, place.pass_)


class Map(Stage[A, B]):
    """A stage that turns each item into one other, through `apply`. The pipe can still seek.

    With `workers` set, `apply` runs on that many threads or processes, as `executor` says, along with the Maps next
    to it. Set `constant` if the result depends on the item alone; an index built on it is then kept between epochs.

    >>> import episodepipes as ep
    >>> class Jitter(Map):
    ...     def apply(self, item, context):
    ...         return item + context.rng.random()
    >>> noisy = ep.source([10, 20]) | Jitter()
    >>> noisy.peek() == list(noisy)[0] != list(noisy)[0]
    True
    """

    workers: int | None = 0
    executor: Executor = "threads"
    constant: ClassVar[bool] = False

    _keeps_position = True

    @abstractmethod
    def apply(self, item: A, context: Context) -> B: ...

    def _traits(self, upstream: Traits, depth: int) -> Traits:
        none_or_at_least(0, workers=self.workers)
        one_of(("threads", "processes"), executor=self.executor)
        workers = default_workers() if self.workers is None else self.workers
        crew = Crew(depth, workers, self.executor) if workers else upstream.crew
        return replace(upstream, fixed=upstream.fixed and self.constant, crew=crew)

    def _view(self, upstream: View, place: Place) -> View:
        place.run.share(place.link, [self])

        def get(positions: Ints) -> list[Job]:
            pairs = zip(upstream.get(positions), upstream.origin(positions).tolist(), strict=False)
            return [Job(_apply, item, (self, Context._at(place, position))) for item, position in pairs]

        return replace(upstream, get=get)


def _apply(item: Any, stage: Map[Any, Any], context: Context) -> Any:
    try:
        result = stage.apply(item, context)
    except StopIteration as error:  # would pass for the end of the epoch
        raise RuntimeError(f"{stage._name} raised StopIteration on item {context.position}.") from error
    return numbered(result, getattr(item, "number", context.position)) if isinstance(result, Episode) else result


class Index(NamedTuple):
    """Items, and the positions that each one's parts take up."""

    items: list[Any]
    bounds: Ints
    mark: str


class Expand(Stage[A, B]):
    """A stage that turns each item into `count(item)` others, of which `pick(item, k)` makes the k-th.

    A pipe that could seek still can: the items are counted up front and kept, and parts are picked only when needed.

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

    def _mark(self) -> str:
        return self._name

    def _traits(self, upstream: Traits, depth: int) -> Traits:
        traits = replace(self._recounted(upstream), weight=1)
        return traits if upstream.indexable else traits.as_stream(self._name)

    def _view(self, upstream: View, place: Place) -> View:
        if not place.link.incoming.indexable:
            return upstream.streamed(self._mark(), self._parts_of(place.values(upstream)))
        return self._indexed(upstream, place, place.once(lambda: self._index(list(place.values(upstream)))))

    def _index(self, items: list[Any]) -> Index:
        counts = np.array([self.count(item) for item in items], np.int64)
        if (counts < 0).any():
            raise ValueError(f"{self._name}.count gave {counts.min()}.")
        return Index(items, np.concatenate([[0], counts.cumsum()]), f"{self._mark()} of {summary(items, counts)}")

    def _indexed(self, upstream: View, place: Place, index: Index) -> View:
        items, bounds, mark = index
        place.run.share(place.link, items)

        def get(positions: Ints) -> list[Any]:
            owners = bounds.searchsorted(positions, "right") - 1
            places = zip(owners.tolist(), (positions - bounds[owners]).tolist(), positions.tolist(), strict=True)
            return [numbered(self.pick(items[owner], k), position) for owner, k, position in places]

        return upstream.renumbered(mark, get, int(bounds[-1]))

    def _parts_of(self, items: Generator[Any, None, None]) -> Generator[Any, None, None]:
        with closing(items):
            parts = (self.pick(item, k) for item in items for k in range(self.count(item)))
            for position, part in enumerate(parts):
                yield numbered(part, position)


def summary(items: list[Any], counts: Ints) -> str:
    """The fingerprint of the items that an index is built on."""
    episodes = [item for item in items if isinstance(item, Episode)]
    if not episodes:
        return f"{len(items)} items with {counts.sum()} parts, {digest(counts)}"
    lengths = np.array([len(episode) for episode in episodes], np.int64)
    return f"{len(episodes)} episodes with {lengths.sum()} steps, {digest((e.id for e in episodes), lengths, counts)}"


class Stream(Stage[A, B]):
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

    def _mark(self) -> str:
        return f"{self._name}(seed={self.seed})"

    def _traits(self, upstream: Traits, depth: int) -> Traits:
        return (upstream if self.keeps_count else self._recounted(upstream)).as_stream(self._name)

    def _view(self, upstream: View, place: Place) -> View:
        def generate() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from self.run(items, Context._at(place, upstream.rank))

        return upstream.streamed(self._mark(), generate())
