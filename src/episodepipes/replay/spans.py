"""Some of a buffer's episodes as they are at one moment, as a table."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from episodepipes.core.addresses import Addresses
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode
from episodepipes.core.joining import Shifted
from episodepipes.core.returns import Ends, ReturnRule
from episodepipes.core.table import EpisodeTable
from episodepipes.replay.columns import view_walk
from episodepipes.replay.lanes import LANES
from episodepipes.replay.pins import Pin, PinnedRows
from episodepipes.replay.steps import FLAGS
from episodepipes.replay.store import StepStore

T = TypeVar("T")

_BY_SPAN = (
    *("numbers", "in_store", "owners", "origins", "first_steps", "lengths", "growing"),
    *("drawn", "shortened", "terminated", "unready"),
)


class StageMemo:
    """What one stage made of the tables of earlier batches."""

    def __init__(self) -> None:
        self._edit: Hashable = None
        self._edited: Episode
        self._question: Hashable = None
        self._answers: dict[int, tuple[Hashable, Any]] = {}

    def edit(self, function: Callable[[Episode], Episode], whole: Episode) -> Episode:
        if self._edit != (function, whole):
            self._edited, self._edit = function(whole), (function, whole)
        return self._edited

    def answers(self, function: Callable[[Episode], Any], store: StepStore) -> dict[int, tuple[Hashable, Any]]:
        """By an episode's number: the state in which the function saw it, and what it gave."""
        question = function, store, store.updates
        if self._question != question or len(self._answers) > 2 * store.runs.count:
            self._question, self._answers = question, {}
        return self._answers


@dataclass(frozen=True, eq=True)
class _Walk:
    """`view_walk`, as a function that a memo can compare."""

    store: StepStore
    shifted: Shifted

    def __call__(self, rows: Episode) -> Episode:
        return view_walk(self.store, self.shifted, rows)


class Spans(EpisodeTable):
    """Each span is a stretch of the columns of one episode of all rows. Spans may repeat.

    One is made for every batch, and passed through the pipe's stages, under the buffer's lock. After `hold`, its
    rows stay as they are without that.
    """

    whole: Episode
    memo: StageMemo
    """That of the stage at hand."""
    lasting = has_sources = _mapped = False

    drawn: Ints | None = None
    """The number of a step in each span, if the spans are those around some steps."""
    asked: Ints | None = None
    """Each span's place among those that the table began with, if a stage has chosen some."""
    shifted: Shifted | None = None
    """Set once `concat` has made each span an environment's steps."""
    returns: tuple[int, ...] = ()
    """The `n` of each `n_step` that the spans have passed. The next three are set by those."""
    shortened: Array | None = None
    """Whether each span's last row has stopped being a step."""
    terminated: Array | None = None
    unready: Ints | int = 0
    """How many of each span's last steps wait for the rest of their returns."""
    early: Ints | int = 0
    """How many of each span's first steps cannot be drawn, as a field would read steps before them that are gone."""

    def __init__(self, store: StepStore, whole: Episode, runs: Ints, starts: Ints | None = None) -> None:
        """The spans of these runs, from their oldest steps or from `starts`."""
        self.store, self._index, self.whole, self.owners = store, store.lanes.index, whole, runs
        self.numbers, rows, oldest, stops, self.growing = store.runs.spans.take(runs, 1)
        self.first_steps = oldest if starts is None else starts
        self.origins, self.lengths = rows + self.first_steps, stops - self.first_steps
        self.in_store = self.numbers
        """The store's numbers, which stay as they are when `numbers` are marked."""

    def _copy(self) -> "Spans":
        spans = Spans.__new__(Spans)
        vars(spans).update(vars(self))
        vars(spans).pop("_episodes", None)
        return spans

    def hold(self) -> "Spans":
        """Give the planner its addresses, and keep the rows from being used again for as long as the table lives."""
        self._pin = Pin(self.store.pins, self._index, self.shifted is not None, self.origins, self.lengths)
        self.addresses = Addresses(self.lengths, self.origins, self.whole, self.shortened, self.early)
        return self

    # What stages do.

    def take(self, places: ArrayLike) -> "Spans":
        given, spans = np.asarray(places), self._copy()
        chosen = np.arange(len(self))[given if given.size else given.astype(np.int64)]
        for name in _BY_SPAN:
            if isinstance(array := getattr(self, name), np.ndarray):
                setattr(spans, name, array[chosen])
        spans.asked = chosen if self.asked is None else self.asked[chosen]
        return spans

    def map(self, function: Callable[[Episode], Episode], lengths: ArrayLike | None = None) -> "Spans":
        """The function treats each step alone, so it edits all rows at once, and only when their view has changed."""
        spans = self._copy()
        spans.whole = self.memo.edit(function, self.whole)
        return spans

    def evaluate(self, function: Callable[[Episode], T]) -> list[T]:
        """An episode is looked at again only when it has changed."""
        known, results = self.memo.answers(function, self.store), []
        states = zip(self.first_steps.tolist(), self.lengths.tolist(), self.growing.tolist(), strict=True)
        for place, (number, state) in enumerate(zip(self.in_store.tolist(), states, strict=True)):
            seen, result = known.get(number, (None, None))
            if seen != state:
                known[number] = state, (result := function(self._make_episode(place)))
            results.append(result)
        return results

    def join_lanes(self, shifted: Shifted) -> "Spans":
        """`concat`: put in each span's place all steps of its environment. A table of all runs gives each lane once."""
        spans, runs, lanes = self.map(_Walk(self.store, shifted)), self.store.runs, self.store.lanes
        if self.drawn is None:
            spans.owners = np.flatnonzero(lanes.oldest < lanes.end)
        else:
            spans.owners, spans.drawn = runs.lane[self.owners], runs.position[self.owners] + self.drawn
        own = spans.owners
        spans.shifted, spans.first_steps, spans.growing = shifted, lanes.oldest[own], np.ones(len(own), bool)
        spans.origins, spans.lengths = spans.first_steps + lanes.shift[own], lanes.end[own] - spans.first_steps
        spans.numbers = spans.in_store = LANES + lanes.env[own]
        return spans

    def add_returns(self, rule: ReturnRule) -> "Spans":
        """`n_step`, for episodes whose ends are known. An open one's last steps wait for the rest of their returns."""
        spans, whole = self._copy(), self.whole
        if spans.terminated is None:
            rows = self.lengths + (rule.count_outcomes(whole) - whole.length)
            spans.terminated = rule.read_flags(whole, rule.terminal, self.origins + rows - 1)
            spans.lengths = np.where(rule.last_row_is_step(whole, spans.terminated, at_end=True), rows, rows - 1)
            spans.shortened = spans.lengths < self.lengths
        spans.returns = (*self.returns, rule.n)
        spans.unready = np.where(self.growing, max(spans.returns) - 1, 0)
        ends = Ends(self.origins + spans.lengths, spans.terminated, self.growing)
        unchecked = [key for key in (rule.terminal, rule.truncated) if key is not None and key not in FLAGS]
        added = rule.make_columns(whole, range(whole.length - 1), ends, unchecked=unchecked)
        spans.whole = replace(whole, columns={**whole.columns, **added})
        return spans

    # Episodes, for a user's code.

    @property
    def ids(self) -> list[str]:  # type: ignore[override]
        return list(map(self._name_episode, self.in_store.tolist()))

    def _name_episode(self, number: int) -> str:
        return str(number) if self.shifted is None else f"environment {number - LANES}"

    def find(self, episode: Episode) -> None:
        return None

    @cached_property
    def _episodes(self) -> dict[int, Episode]:
        return {}

    def __getitem__(self, place: Any) -> Any:
        if (number := int(self.in_store[place])) not in self._episodes:
            self._episodes[number] = self._make_episode(place)
        return self._episodes[number]

    def _make_episode(self, place: int) -> Episode:
        whole, origin, length = self.whole, int(self.origins[place]), int(self.lengths[place])
        pin = Pin(self.store.pins, self._index, self.shifted is not None, np.array([origin]), np.array([length]))
        shortest = whole.length - (self.shortened is not None and bool(self.shortened[place]))
        columns = {
            key: PinnedRows(column, range(origin, origin + length + (len(column) > shortest)), pin)
            for key, column in whole.columns.items()
        }
        id, first_step = self._name_episode(int(self.in_store[place])), int(self.first_steps[place])
        return Episode(
            id,
            length,
            columns,
            meta_columns=whole.meta_columns,
            location=f"episode {id} of the buffer" if self.shifted is None else id,
            number=int(self.numbers[place]),
            first_step=first_step,
            kept_from=first_step,
            schema=whole.schema,
        )

    def __iter__(self) -> Iterator[Episode]:
        return map(self._make_episode, range(len(self)))

    def __len__(self) -> int:
        return len(self.lengths)
