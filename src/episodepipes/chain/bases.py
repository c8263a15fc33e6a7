"""The three kinds of stage that users write."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from time import perf_counter
from typing import Any, ClassVar, Literal

import numpy as np

from episodepipes.base.errors import none_or_at_least
from episodepipes.base.names import digest
from episodepipes.base.session import count
from episodepipes.chain.attributes import plain_attributes
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import A, B, Stage
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.draws import Bits, draw
from episodepipes.core.episode import Episode, Several, numbered
from episodepipes.core.table import EpisodeTable
from episodepipes.runtime.job import Job, Merger
from episodepipes.runtime.run import Workers
from episodepipes.tensors.ranks import default_workers

Executor = Literal["threads", "processes"] | futures.Executor


@dataclass(frozen=True)
class Context:
    """What a stage may know beside its item. `position` is counted before `shard`, so no world size changes it."""

    epoch: int
    position: int
    _key: int
    _link: int
    _pass: int
    _scattered: bool
    _row_spacing: int = 0

    @property
    def _draws_(self) -> int:
        return self._key

    @property
    def _where_(self) -> tuple[int, int, bool]:
        """The token of the stage's link, the pass, and whether windows come from anywhere."""
        return self._link, self._pass, self._scattered

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator that depends only on the stage, its seed, the epoch, the pass and the position."""
        return np.random.Generator(np.random.Philox(key=self._key << 64 | self.position))

    def _row_seeds_(self, count: int) -> Bits:
        """For the rows of a batch: by each one's own position, if `batch` was the last stage to count."""
        if self._row_spacing:
            return draw(self._key, self.position + self._row_spacing * np.arange(count))
        return draw(draw(self._key, np.array([self.position])), np.arange(count))

    @classmethod
    def _at_(cls, place: Place, position: int, row_spacing: int = 0) -> "Context":
        link = place.link
        return cls(place.epoch, position, place.key, link.token, place.pass_, link.incoming.scattered, row_spacing)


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
    executor: Executor = "threads"
    constant: ClassVar[bool] = False

    _keeps_position_ = True
    _any_thread_: ClassVar[bool] = False
    """Whether `apply` may run before its turn, on many threads, while remote files are opened."""

    @abstractmethod
    def apply(self, item: A, context: Context) -> B: ...

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        none_or_at_least(0, workers=self.workers)
        if not (borrowed := isinstance(self.executor, futures.Executor)) and self.executor not in (
            "threads",
            "processes",
        ):
            raise ValueError(f'executor must be "threads", "processes" or an Executor, not {self.executor!r}.')
        shared, count = upstream.workers, self.workers
        if count is None or (borrowed and not count):
            # Workers read ahead, and a batch from a buffer should hold its latest steps.
            count = 0 if upstream.live and not borrowed else default_workers()
        if count:
            threads = self.executor == "threads" or isinstance(self.executor, futures.ThreadPoolExecutor)
            if upstream.live and not threads:
                raise TypeError(f'{self._name_} cannot read a ReplayBuffer from other processes; use "threads".')
            if shared is None:
                shared = Workers(0, self.workers or None, self.executor)
            elif (self.workers, self.executor) not in (
                (None, "threads"),
                (None, shared.executor),
                (0, shared.executor),
                (shared.size, shared.executor),
            ):
                raise TypeError(
                    f"{self._name_} asks for workers of its own, but would run on the {shared.size} {shared.executor} "
                    "of the stage before it; leave its workers out, or put prefetch() between the two."
                )
        return replace(upstream, fixed=upstream.fixed and self.constant, workers=shared, span=None)

    def _merger_(self) -> Merger | None:
        return None

    def _view_(self, upstream: View, place: Place) -> View:
        paths, merger = place.link.stages[0]._paths_, self._merger_()
        place.run.share(place.link, [self, paths])

        def get(positions: Ints) -> list[Job]:
            contexts = (Context._at_(place, at, upstream.row_spacing) for at in upstream.origin(positions).tolist())
            pairs = zip(upstream.get(positions), contexts, strict=False)
            return [Job(_apply, item, (self, at, paths), place.key + at.position, merger) for item, at in pairs]

        return replace(upstream, get=get)


def _apply(item: Any, stage: Map[Any, Any], context: Context, paths: Mapping[Any, int]) -> Any:
    began = perf_counter()
    try:
        result = stage.apply(item, context)
    except StopIteration as error:  # would pass for the end of the epoch
        raise RuntimeError(f"{stage._name_} raised StopIteration on item {context.position}.") from error
    if stage.constant and "rng" in vars(context):
        raise TypeError(
            f"{stage._name_} draws from context.rng but sets constant = True, so every epoch would get the first one's "
            "draws; set constant = False."
        )
    count(("job", context._where_[0]), perf_counter() - began)
    return (
        numbered(result, number_of(item, paths, context.position)) if isinstance(result, Episode | Several) else result
    )


def number_of(item: Any, paths: Mapping[Any, int], position: int) -> int:
    """An item's place in its source, where that can be told, and otherwise its position."""
    number = getattr(item, "number", paths.get(item, -1) if isinstance(item, str | PurePath) else -1)
    return number if isinstance(number, int) and number >= 0 else position


class Expand(Stage[A, B]):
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

    def _mark_(self) -> str:
        return self._name_

    def _attributes_(self) -> dict[str, str]:
        return _own_attributes(self)

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        traits = replace(self._recounted_(upstream), weight=1)
        return traits if upstream.indexable and upstream.catalogue else traits.as_stream(self._name_)

    def _view_(self, upstream: View, place: Place) -> View:
        if not place.link.traits.indexable:
            return upstream.streamed(self._mark_(), self._parts_of_(place.values(upstream), place))
        items, bounds, mark = place.once(lambda: self._index_(list(place.values(upstream))))
        place.run.share(place.link, items)

        def get(positions: Ints) -> list[Any]:
            owners, parts = (array.tolist() for array in located(bounds, positions))
            return [self._part_(items[owner], owner, k, place) for owner, k in zip(owners, parts, strict=True)]

        return upstream.renumbered(mark, get, int(bounds[-1]))

    def _index_(self, items: Sequence[Any]) -> tuple[Sequence[Any], Ints, str]:
        """The items, the positions that each one's parts take up, and the fingerprint."""
        if ((counts := self._counts_of_(items)) < 0).any():
            raise ValueError(f"{self._name_}.count gave {counts.min()}.")
        return items, np.concatenate([[0], counts.cumsum()]), f"{self._mark_()} of {summary(items, counts)}"

    def _counts_of_(self, items: Sequence[Any]) -> Ints:
        return np.array([self.count(item) for item in items], np.int64)

    def _parts_of_(self, items: Generator[Any, None, None], place: Place) -> Generator[Any, None, None]:
        with closing(items):
            for position, item in enumerate(items):
                for k in range(self.count(item)):
                    yield self._part_(item, position, k, place)

    def _part_(self, item: Any, position: int, k: int, place: Place) -> Any:
        part = self.pick(item, k)
        if isinstance(part, Episode):
            return numbered(part, number_of(item, place.link.stages[0]._paths_, position) * 2**32 + k)
        return part


def _own_attributes(stage: Stage[Any, Any]) -> dict[str, str]:
    """A built-in stage's mark says all that its order depends on."""
    return {} if type(stage).__module__.startswith("episodepipes.") else plain_attributes(stage)


def located(bounds: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """The item whose part each position is, and which of its parts."""
    owners = bounds.searchsorted(positions, "right") - 1
    return owners, positions - bounds[owners]


def summary(items: Sequence[Any], counts: Ints) -> str:
    """The fingerprint of the items that an index is built on."""
    episodes = items if isinstance(items, EpisodeTable) else [item for item in items if isinstance(item, Episode)]
    if not episodes:
        return f"{len(items)} items with {counts.sum()} parts, {digest(counts)}"
    table = EpisodeTable.of(episodes)
    return f"{len(table)} episodes with {table.lengths.sum()} steps, {digest(table.ids, table.lengths, counts)}"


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

    def _mark_(self) -> str:
        return f"{self._name_}(seed={self.seed})"

    def _attributes_(self) -> dict[str, str]:
        return _own_attributes(self)

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        return (upstream if self.keeps_count else self._recounted_(upstream)).as_stream(self._name_)

    def _view_(self, upstream: View, place: Place) -> View:
        def generate() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from self.run(items, Context._at_(place, upstream.rank))

        return upstream.streamed(self._mark_(), generate())
