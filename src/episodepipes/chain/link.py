"""A stage in its place in a chain, and the contract between the two."""

import secrets
from abc import ABC
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from episodepipes.chain.attributes import find_arguments, watching
from episodepipes.chain.context import Site
from episodepipes.chain.describe import call_of
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, ListedItems, TableItems, View, each
from episodepipes.core.draws import stage_key
from episodepipes.core.episode import expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.runtime.run import Run

T = TypeVar("T")

_CHUNK, _BATCHED_CHUNK = 512, 16384  # references that are asked for at once: at first, and later if in batches


class Operation(ABC):  # noqa: B024  # Map and the other kinds have the abstract methods
    """All that a chain asks of a stage. A `Stage` is an operation that `|` can attach.

    Its names `_like_this_` leave every ordinary name to users' subclasses. `str` gives the stage's line in a
    printed pipe.
    """

    seed: int = 0

    @property
    def _name_(self) -> str:
        """For messages and marks. Draws depend on it."""
        return type(self).__name__

    def _traits_(self, upstream: Traits) -> Traits:
        """What the stage makes of a pipe. Raises if it cannot follow that pipe."""
        return upstream

    def _open_(self, place: "Place", start: int) -> View:
        """One pass over the stage's items, from the saved position `start`."""
        raise NotImplementedError(f"{self._name_} must subclass Map, Expand, Stream, Reorder or TableStage.")

    def __str__(self) -> str:
        return call_of(self._name_, self)


class Helper(Operation):
    """An operation that a stage attaches beside itself, and that a printed pipe leaves out."""

    def __str__(self) -> str:
        return ""


class Ordering(Operation):
    """An operation whose plain attributes decide the order, and are therefore the arguments of its mark."""


class Junction(Operation):
    """An operation that starts a chain from several others."""

    branches: Sequence["Link"]


class Link:
    """A stage after all those before it. Links never change, so pipes share them and the work that they remember."""

    def __init__(self, stage: Operation, upstream: "Link | None") -> None:
        self.stage = stage
        self.upstream = upstream
        self.stages: tuple[Operation, ...] = (*(upstream.stages if upstream else ()), stage)
        self.token = secrets.randbits(62)
        """Tells links apart, in any process."""
        self.incoming: Traits = upstream.traits if upstream else Traits()
        self.traits: Traits = stage._traits_(self.incoming)
        if self.traits.workers is not None and not self.traits.workers.link:
            self.traits = replace(self.traits, workers=self.traits.workers._replace(link=self.token))
        if upstream is not None and self.traits.live is not None:
            self.traits = replace(self.traits, live=self.traits.live.then(stage))
        self.arguments = find_arguments(stage) if isinstance(stage, Ordering) else {}
        """As they are now, since a stage may count in them as it runs."""
        self.memo: dict[Hashable, Any] = {}
        self.release: Callable[[], None] | None = None
        """Lets go of what the stage keeps between epochs only for speed."""

    @property
    def branches(self) -> Sequence["Link"]:
        return self.stage.branches if isinstance(self.stage, Junction) else ()

    def walk(self) -> "Iterator[Link]":
        """This link and all that it draws on, sources first."""
        for earlier in (*self.branches, *filter(None, [self.upstream])):
            yield from earlier.walk()
        yield self

    def name_links(self) -> "dict[str, Link]":
        """The links of `walk` by their stages' names. Stages of one name are told apart by a number."""
        links: dict[str, Link] = {}
        seen: Counter[str] = Counter()
        for link in self.walk():
            seen[name := link.stage._name_] += 1
            links[name if seen[name] == 1 else f"{name} #{seen[name]}"] = link
        return links

    def open(self, run: Run, epoch: int, start: int = 0) -> View:
        """An epoch, from the saved position `start`. Opening starts no threads, except to build an index."""
        return Place(self, run, epoch, 0, epoch).open(start)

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

    def __str__(self) -> str:
        return "\n| ".join(filter(None, map(str, self.stages)))


@dataclass(frozen=True)
class BatchRows:
    """How the later stages deal a stage's items into the rows of batches."""

    size: int = 1
    ranks: int = 1
    upset_by: str | None = None
    """A stage before `batch` that changes which row an item comes to."""


@dataclass(frozen=True)
class Place:
    """Where and when a stage is opened, and what the later stages will do with its items."""

    link: Link
    run: Run
    epoch: int
    pass_: int
    turn: int
    """Epochs and passes as one small count, for a source that keeps a count of its own."""
    unseen: bool = False
    """Whether its items go to `collate` with no user's code between, so that a batch need not be a list."""
    gathered: bool = False
    """Whether a later stage will hold all its items, as a table of episodes."""
    rows: BatchRows = BatchRows()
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

    def context(self, position: int, upstream: View) -> Site:
        link, spacing = self.link, upstream.row_spacing
        scattered = link.incoming.scattered
        return Site(self.epoch, position, self.key, link.token, self.pass_, scattered, spacing)

    def open(self, start: int = 0) -> View:
        """The stage's view, whose time is metered."""
        link, timed = self.link, partial(self.run.meter.timed, self.link.token)
        if isinstance(link.stage, Ordering):
            self.run.workspace.handles.get(("watching", link.token), partial(watching, link.stage, link.arguments))
        view: View = timed(link.stage._open_, replace(self, path=(*self.path, link)), start)
        return view if isinstance(view.get, TableItems | ListedItems) else replace(view, get=partial(timed, view.get))

    def upstream(
        self, start: int = 0, *, unseen: bool = False, gathered: bool = False, rows: BatchRows | None = None
    ) -> View:
        """Open the stage before this one. Without `rows`, this stage is taken to move items between rows."""
        if self.link.upstream is None:
            return NOTHING
        rows = rows or BatchRows(upset_by=self.link.stage._name_)
        return replace(self, link=self.before, unseen=unseen, gathered=gathered, rows=rows).open(start)

    def values(self, upstream: View) -> Generator[Any, None, None]:
        return self.before.values(upstream, self.run)

    def episodes(self, upstream: View) -> EpisodeTable:
        """All items of the upstream, which must be episodes."""
        if (table := upstream.episodes) is None:
            table = EpisodeTable.of([expect_episode(item, self.link.stage) for item in self.values(upstream)])
        table.keep_lately()
        table.check()
        table.lasting = self.link.incoming.fixed
        return table

    def show_table(self, view: View, table: EpisodeTable) -> View:
        """The view with the table's episodes for its items."""
        table.keep_lately()
        self.run.share(self.link, [table])
        return replace(view.with_episodes(table), table=table)

    def once(self, work: Callable[[], T], name: Hashable = None) -> T:
        """`work()`, remembered under `name` for all later epochs and derived pipes if the upstream never changes."""
        if not self.link.incoming.fixed:
            return work()
        if name not in self.link.memo:
            self.link.memo[name] = work()
        remembered: T = self.link.memo[name]
        return remembered
