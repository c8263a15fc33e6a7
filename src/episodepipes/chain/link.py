"""A stage in its place in a chain."""

import secrets
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from episodepipes.chain.migrations import CURRENT, Rules, check_arguments
from episodepipes.chain.view import NOTHING, TableItems, View, each
from episodepipes.core.draws import stage_key
from episodepipes.core.episode import expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.runtime.run import Run, Workers

if TYPE_CHECKING:
    from episodepipes.chain.stage import Stage

T = TypeVar("T")
Tables = Literal["none", "one a pass", "one"]

_CHUNK, _BATCHED_CHUNK = 512, 16384  # references that are asked for at once: at first, and later if in batches


class Live(NamedTuple):
    feed: Callable[..., Any]
    """From the stages since the buffer, and the place of the one that asks, the means to draw from it."""
    stages: "tuple[Stage[Any, Any], ...] | None"
    """None once any of them needs whole episodes."""

    def then(self, stage: "Stage[Any, Any]") -> "Live":
        return Live(self.feed, (*self.stages, stage) if self.stages is not None and stage._stepwise_ else None)


@dataclass(frozen=True)
class Rows:
    """How the later stages deal a stage's items into the rows of batches."""

    size: int = 1
    ranks: int = 1
    upset_by: str | None = None
    """A stage before `batch` that changes which row an item comes to."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What is known of a pipe before anything is read, so that a wrong chain fails where it is written."""

    forward_only: str | None = None
    """The stage since which the pipe cannot seek."""
    sized: bool = True
    endless: bool = False
    fixed: bool = True
    """Every pass has the same items in the same order."""
    steady: bool = True
    """Every pass has the same size."""
    catalogue: bool = True
    """The items are files or episodes, few and light enough to go through up front."""
    windows: bool = False
    """The items are each episode's windows in turn."""
    scattered: bool = False
    """Windows come from anywhere, so the steps beside one are not wanted soon."""
    drawn: bool = False
    """The order is random and the same on every rank, so ranks that do not shard would train on the same items."""
    joined: bool = False
    """The episodes are those of `concat`, which may be cut anywhere."""
    carried: bool = False
    """Each row of a batch goes on where that of the last batch ended."""
    tables: Tables = "none"
    """How many tables of all episodes the windows refer to. Those that were cut from a stream refer to none."""
    span: int | None = None
    """The length of every item, if they are the windows that `sample` drew."""
    weight: int = 1
    """How many references an item holds."""
    sharded: bool = False
    balanced: bool = False
    """All ranks have equally many items, and must go on doing so."""
    blocking: bool = False
    """The source is the user's iterable or a buffer, whose next item may be long in coming."""
    bare_cuda: bool = False
    """Some stage copies to "cuda", with no index."""
    live: Live | None = None
    """Set if the source is a buffer."""
    workers: Workers | None = None
    """Who performs the jobs among the items."""

    @property
    def indexable(self) -> bool:
        return self.sized and self.forward_only is None

    def tables_of_windows(self) -> Tables:
        """The `tables` of windows that are cut from these episodes."""
        if not (self.indexable and self.catalogue):
            return "none"
        return "one" if self.fixed else "one a pass"

    def check_reordering(self, stage: str) -> None:
        """Refuse a stage that moves items or leaves some out, if each must follow the one before."""
        if self.carried:
            raise TypeError(f"{stage} would move consecutive windows out of their rows; put it before consecutive.")

    def as_drawn(self, stage: str) -> "Traits":
        """After a stage that draws the order. Each rank has a buffer of its own, so draws from one differ anyway."""
        self.check_reordering(stage)
        return replace(self, drawn=self.drawn or self.live is None)

    def as_stream(self, stage: str) -> "Traits":
        return replace(
            self,
            forward_only=self.forward_only or stage,
            sized=False,
            fixed=False,
            windows=False,
            workers=None,
            span=None,
        )


class Link:
    """Links never change, so pipes share them, and with them the work that no epoch changes."""

    def __init__(self, stage: "Stage[Any, Any]", upstream: "Link | None") -> None:
        self.stage = stage
        self.upstream = upstream
        self.stages: tuple[Stage[Any, Any], ...] = (*(upstream.stages if upstream else ()), stage)
        self.depth = len(self.stages)
        self.token = secrets.randbits(62)
        """Tells links apart, in any process; the pipes of a `mix` have equal depths."""
        self.incoming: Traits = upstream.traits if upstream else Traits()
        self.traits: Traits = stage._traits_(self.incoming, self.depth)
        if self.traits.workers is not None and not self.traits.workers.link:
            self.traits = replace(self.traits, workers=self.traits.workers._replace(link=self.token))
        if upstream is not None and self.traits.live is not None:
            self.traits = replace(self.traits, live=self.traits.live.then(stage))
        self.attributes = stage._attributes_()
        """As they are now, since a stage may count in them as it runs."""
        self.memo: dict[Hashable, Any] = {}

    def named(self) -> "dict[str, Link]":
        """This link and all that it draws on, sources first. Stages of one name are told apart by a number."""
        links: dict[str, Link] = {}
        seen: Counter[str] = Counter()
        for link in self.walked():
            seen[name := link.stage._name_] += 1
            links[name if seen[name] == 1 else f"{name} #{seen[name]}"] = link
        return links

    def walked(self) -> "Iterator[Link]":
        for earlier in (*self.stage._sources_(), *filter(None, [self.upstream])):
            yield from earlier.walked()
        yield self

    def check_arguments(self, state: Mapping[str, Any]) -> None:
        check_arguments(state, {name: link.attributes for name, link in self.named().items()})

    def open(self, run: Run, epoch: int, start: int = 0, rules: Rules = CURRENT) -> View:
        """An epoch, from the saved position `start`. Opening starts no threads, except to build an index."""
        return Place(self, run, epoch, 0, epoch, rules=rules).opened(start)

    def items(self, view: View) -> Generator[Any, None, None]:
        """The view's items, jobs left undone."""
        # Positions cost little each but much for each request. A stream is not read further than it must be.
        if self.traits.forward_only:
            return each(view, 1, 1)
        weight = self.traits.weight
        return each(view, max(_CHUNK // weight, 1), min(max(_BATCHED_CHUNK // weight, 1), _CHUNK))

    def values(self, view: View, run: Run) -> Generator[Any, None, None]:
        """The view's items, jobs done."""
        traits = self.traits
        return run.deliver(
            self.items(view), traits.workers, live=traits.forward_only is not None, blocking=traits.blocking
        )


@dataclass(frozen=True)
class Place:
    """Where and when a stage is opened."""

    link: Link
    run: Run
    epoch: int
    pass_: int
    turn: int
    """Epochs and passes as one small count, for a source that keeps a count of its own."""
    unseen: bool = False
    """Whether its items go to `collate` with no user's code between, so that a batch need not be a list."""
    rows: Rows = Rows()
    rules: Rules = CURRENT
    path: tuple[Link, ...] = ()
    """The links that are being opened, from the pipe's last to this one."""

    @cached_property
    def key(self) -> int:
        """The key of the stage's draws."""
        stage = self.link.stage
        occurrence = sum(earlier._name_ == stage._name_ for earlier in self.link.stages[:-1])
        return stage_key(stage.seed, stage._name_, occurrence, self.epoch, self.pass_)

    @property
    def before(self) -> Link:
        assert self.link.upstream is not None
        return self.link.upstream

    def opened(self, start: int = 0) -> View:
        """The stage's view, whose time is metered."""
        stage, timed = self.link.stage, partial(self.run.meter.timed, self.link.token)
        view: View = timed(stage._open_, replace(self, path=(*self.path, self.link)), start)
        if self.link.attributes and self.rules.attributes:
            shown = ", ".join(f"{name}={text}" for name, text in self.link.attributes.items())
            view = replace(view, order=(*view.order, f"{stage._name_} with {shown}"))
        return view if view.episodes is not None else replace(view, get=partial(timed, view.get))

    def upstream(self, start: int = 0) -> View:
        if self.link.upstream is None:
            return NOTHING
        stage = self.link.stage
        return replace(self, link=self.before, unseen=stage._hides_(self.unseen), rows=stage._rows_(self.rows)).opened(
            start
        )

    def episodes(self, upstream: View) -> EpisodeTable:
        """All items of the upstream, which must be episodes."""
        if (table := upstream.episodes) is None:
            table = EpisodeTable.of([expect_episode(item, self.link.stage) for item in self.values(upstream)])
        table.check()
        table.lasting = self.link.incoming.fixed
        return table

    def show_table(self, view: View, table: EpisodeTable) -> View:
        """The view with the table's episodes for its items."""
        self.run.share(self.link, [table])
        return replace(view, get=TableItems(table), table=table)

    def transform_once(self, given: EpisodeTable, transform: Callable[[EpisodeTable], EpisodeTable]) -> EpisodeTable:
        """`transform(given)`, remembered for as long as the upstream gives that very table."""
        before, table = self.link.memo.get("table", (None, given))
        if before is not given:
            self.link.memo["table"] = given, (table := transform(given))
        return table  # type: ignore[no-any-return]

    def values(self, upstream: View) -> Generator[Any, None, None]:
        return self.before.values(upstream, self.run)

    def once(self, work: Callable[[], T], name: Hashable = None) -> T:
        """`work()`, remembered under `name` for all later epochs and derived pipes if the upstream never changes."""
        if not self.link.incoming.fixed:
            return work()
        key = name if self.link.incoming.catalogue else (name, self.rules)  # the rules decide which windows come
        if key not in self.link.memo:
            self.link.memo[key] = work()
        remembered: T = self.link.memo[key]
        return remembered
