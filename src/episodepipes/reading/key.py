"""One key of a table's episodes: finding its columns and reading them, with the episode named in any error."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from episodepipes.base.errors import DataError, PipeError, StorageError, printable
from episodepipes.base.meter import HITS
from episodepipes.base.session import count, current_workspace
from episodepipes.core.aligning import ConflictCheck
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.blocks.fetch import fetch
from episodepipes.core.column import ArrayColumn, Column, fill_ascending, read_once_each
from episodepipes.core.companions import with_final_row
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode, missing_key
from episodepipes.core.field import Field
from episodepipes.core.freshness import Freshness
from episodepipes.core.goal import Goal
from episodepipes.core.inference import next_keys
from episodepipes.core.rows import Rows, base_of, locate
from episodepipes.reading.mapped import Mapped
from episodepipes.reading.plan import Cells, ReadPlan, Targets, Wanted
from episodepipes.reading.resident import Resident, blocks_with

T = TypeVar("T")


class Request(NamedTuple):
    """What is being read, and with what."""

    plan: ReadPlan
    cache: BatchCache
    tensors: bool = False
    """Whether the entries are to be torch's."""

    def allocate(self, lead: tuple[int, ...], layout: Layout, skew: int = 0) -> Array:
        """An array of steps in the worker's pool of memory. A large one starts `skew` bytes after a cache line."""
        workspace = current_workspace()
        assert workspace is not None
        return workspace.memory.empty((*lead, *layout.shape), layout.dtype, skew)


class Read(NamedTuple):
    """Rows of one column that is no view, and which of the wanted rows they are."""

    column: Column
    rows: Ints
    part: slice
    ascending: bool = True
    """False if the rows may come in any order, and repeat."""

    def layout(self) -> Layout:
        return self.column._layout_(int(self.rows[0]))


class ViewOfArray(NamedTuple):
    """A column that is rows of one array in memory, as a buffer's are. `views` lead down to that array."""

    views: list[Rows]
    base: ArrayColumn
    layout: Layout

    @classmethod
    def of(cls, column: Column) -> "ViewOfArray | None":
        views, base = [], column
        while isinstance(base, Rows):
            views.append(base)
            base = base.base
        return cls(views, base, column._layout_()) if isinstance(base, ArrayColumn) else None

    def locate(self, steps: Ints) -> tuple[Array, Ints]:
        """The array, and each step's row in it; or a further axis of rows, which together make the step."""
        for view in self.views:
            steps = view.rows_at(steps)
        return self.base.array, steps


class Key:
    """One key of a table. It lasts as long as that, and serves all threads. Meta counts as a column of one step."""

    timed = False
    """Whether it has a clock of its own in any episode that was read so far."""
    _freshness: "Key | None" = None

    def __init__(
        self, name: str, request: Request, recurs: bool, reads_ahead: bool = False, convert: bool = False
    ) -> None:
        """If a field `reads_ahead`, the key's last next value is its final row. If all `convert`, forms may differ."""
        plan = request.plan
        self._recurs, self._reads_ahead, self._conflicts = recurs, reads_ahead, ConflictCheck(any_form=convert)
        lead = plan.episode(plan.lead)
        self.name, self.per_step, self._model = name, name in lead.columns, lead.location
        self._seen = bytearray(len(plan.table) if plan.addresses.whole is None else 1)
        self._paired: set[int] = set()
        """The episodes in which another key holds, or held, this one's next values."""
        self._final_rows = np.full(len(plan.table), -1, np.int8)
        column = self.column(plan, plan.lead)
        self.stable, self.in_memory = column._stable_, isinstance(base_of(column)[0], ArrayColumn)
        whole = plan.addresses.whole
        self.always_final = whole is not None and len(column) > whole.length
        self.view_of_array = None if whole is None else ViewOfArray.of(column)
        self._make_resident(column, request)

    def _make_resident(self, column: Column, request: Request) -> None:
        """A process that has met no clock in the key must not share an array with one that has."""
        plan, name = request.plan, (self.name, type(self).__name__, self._reads_ahead, column._timed_)
        rows = int(plan.origins(self.per_step)[-1])
        self._resident = Resident.like(column, rows, request.cache, plan.table, name) if self._recurs else None
        may_map = self._recurs and self._resident is None and plan.addresses.whole is None and not column._timed_
        self.mapped = Mapped.like(column, rows, request.cache.memory) if may_map else None
        self._resident_is_timed = column._timed_

    def freshness(self, request: Request) -> "Key":
        """The key that is false on this one's stale steps."""
        self._freshness = self._freshness or FreshKey(self.name, request, self._recurs, self._reads_ahead, True)
        return self._freshness

    def column(self, plan: ReadPlan, place: int) -> Column:
        episode = plan.episode(place)
        if not self._seen[place := place if plan.addresses.whole is None else 0]:
            self._ask_schema(episode, place)
        if place in self._paired and plan.addresses.whole is None:
            return with_final_row(episode, self.name)
        if self.name in (columns := episode.columns if self.per_step else episode.meta_columns):
            return columns[self.name]
        if self.name not in episode.columns and self.name not in episode.meta_columns:
            raise missing_key(episode, self.name)
        once, each = (episode.location, self._model) if self.per_step else (self._model, episode.location)
        raise not_per_step(self.name, once, each)

    def _ask_schema(self, episode: Episode, place: int) -> None:
        self._conflicts.check(episode.schema, [self.name], episode.location)
        if self._reads_ahead and self.per_step and self.name in next_keys(episode.schema, episode.keys()):
            self._paired.add(place)
        if self.name in episode.columns and episode.columns[self.name]._timed_:
            self.timed = True
        self._seen[place] = True

    def cells(self, plan: ReadPlan, field: Field, targets: Mapping[Goal, Targets]) -> Cells:
        if not self.per_step:
            if field.offsets != 0 or field.seconds or field.goal:
                lacked = "goal" if field.goal else "offsets"
                raise DataError(f'{plan.episode(plan.lead).location}: "{self.name}" is meta, so it has no {lacked}.')
            return plan.meta_cells
        if field.goal:
            return plan.cells_at(targets[field.goal], field, partial(self.have_final_rows, plan))
        is_next = field.offsets == 1 and field.pad == "zero" and field.mask is None
        has_final_row = self.expect_final_rows if is_next else self.have_final_rows
        return plan.cells(field, partial(has_final_row, plan), self.always_final)

    def expect_final_rows(self, plan: ReadPlan, places: Ints) -> Array:
        """`have_final_rows`, which refuses to let zeros pass for a next value that the dataset did record."""
        found = self.have_final_rows(plan, places)
        if not self._paired or found.all():
            return found
        if plan.addresses.whole is not None:
            cure = f'Give the buffer that key in following=, as in extend(..., following={{"{self.name}": ...}}).'
            raise _out_of_reach(self.name, plan.episode(0), cure)
        if lost := self._paired.intersection(places[found == 0].tolist()):
            raise _out_of_reach(self.name, plan.episode(min(lost)), "Keep that key in select(), and change both alike.")
        return found

    def have_final_rows(self, plan: ReadPlan, places: Ints) -> Array:
        if plan.addresses.whole is not None:
            return plan.addresses.have_final_rows(self.column(plan, 0), places)
        for place in places[self._final_rows[places] < 0].tolist():
            self._final_rows[place] = len(self.column(plan, place)) > plan.table.lengths[place]
        return self._final_rows[places]

    def resident(self, request: Request, cells: Sequence[Cells]) -> Array | None:
        """The array of all the table's rows, with those of these cells filled. None if the key has none."""
        if (resident := self._resident) is None:
            return None
        lacking = [Cells(rows, None) for some in cells if len(rows := resident.find_lacking(some.rows))]
        if not lacking:
            count(HITS)
            return resident.values
        wanted = Wanted(lacking, request.plan.origins(self.per_step))
        try:
            each_in_turn(wanted.by_episode, partial(self._fill_resident, resident, request, wanted))
        except DataError:  # reading only the wanted rows may avoid it, and otherwise says more of it
            return None
        return resident.values

    def _fill_resident(
        self, resident: Resident, request: Request, wanted: Wanted, some: tuple[int, slice], wait: bool
    ) -> bool:
        place, part = some
        column, origin = self.column(request.plan, place), int(wanted.rows[part.start] - wanted.steps[part.start])
        end = origin + (int(request.plan.table.lengths[place]) + 1 if self.per_step else 1)
        with resident.claim(place, wait=wait) as claimed:
            if not claimed:
                return False
            with self.naming(request.plan, wanted, part):
                if column._timed_ and not self._resident_is_timed:
                    self._make_resident(column, request)
                if resident is not self._resident:
                    raise DataError("Its array was replaced.")
                if not column._stable_ or column._layout_() != layout_of(resident.values):
                    self._resident = None
                    raise DataError("Its episodes are not alike.")
                if not len(lacking := resident.find_lacking(wanted.rows[part])):  # another worker has just filled them
                    count(HITS)
                for steps in blocks_with(column, lacking - origin):
                    out = resident.values[origin + steps.start : origin + steps.stop]
                    base, rows = compose(column, np.arange(steps.start, steps.stop))
                    # Where each epoch has a new table, the blocks must outlast it.
                    read = Read(base, rows, part, ascending=False)
                    read_rows(read, out, request.cache, keep=not request.plan.table.lasting)
                    resident.mark(origin + steps.start, end if steps.stop == len(column) else origin + steps.stop)
        return True

    def reads(self, plan: ReadPlan, wanted: Wanted) -> list[Read]:
        """Episodes that follow one another in one base column make one read."""
        bases: list[Column] = []
        rows, firsts = wanted.steps.copy(), []
        for place, part in wanted.by_episode:
            if type(base := self.column(plan, place)) is not ArrayColumn:
                base, rows[part] = compose(base, rows[part])
            if not bases or base is not bases[-1] or rows[part.start] <= rows[part.start - 1]:
                bases.append(base)
                firsts.append(part.start)
        parts = map(slice, firsts, [*firsts[1:], len(rows)])
        ascending = set(firsts).issuperset(((rows[1:] <= rows[:-1]).nonzero()[0] + 1).tolist())
        return [Read(base, rows[part], part, ascending) for base, part in zip(bases, parts, strict=False)]

    @contextmanager
    def naming(self, plan: ReadPlan, wanted: Wanted, part: slice) -> Iterator[None]:
        """Say where an error in reading some of the wanted rows happened."""
        try:
            yield
        except Exception as error:
            (first, last), steps = wanted.episodes[part][[0, -1]].tolist(), wanted.steps[part]
            where = f'{plan.episode(first).location}: "{self.name}", steps {steps[0]} to {steps[-1]}'
            if first != last:
                where += f" of {plan.episode(last).location}"
            if isinstance(error, PipeError | MemoryError):
                error.add_note(printable(f"while reading {where}"))
                raise
            raise (StorageError if isinstance(error, OSError) else DataError)(f"{where}: raised {error!r}.") from error


class FreshKey(Key):
    def column(self, plan: ReadPlan, place: int) -> Column:
        return Freshness(super().column(plan, place))


def compose(column: Column, steps: Ints) -> tuple[Column, Ints]:
    """The column to read for these steps, and its rows: the one below all views, or a resize of that if it is video."""
    column, rows = locate(column, steps)
    return column.over_stored(rows) if isinstance(column, Computed) else (column, rows)


def read_rows(
    read: Read, out: Array, cache: BatchCache, *, wait: bool = True, keep: bool = True, batch_rows: Ints | None = None
) -> bool:
    """`fetch`, for any column that is no view, and for rows in any order."""
    column, rows = read.column, read.rows
    if type(column) is ArrayColumn:
        column.read(rows, out)
        return True
    if not read.ascending:

        def read_distinct(distinct: Ints, values: Array) -> bool:
            in_order = Read(column, distinct, read.part)
            return read_rows(in_order, values, cache, wait=wait, keep=keep, batch_rows=batch_rows)

        return read_once_each(read_distinct, rows, out)
    if (blocks := column._blocks_()) is None:
        fill_ascending(column, rows, out)
        return True
    return fetch(blocks, rows, out, cache, wait=wait, keep=keep, batch_rows=batch_rows)


def each_in_turn(items: Iterable[T], attempt: Callable[[T, bool], bool]) -> T:
    """Attempt first the items that no other worker is at, and then the rest, with waiting. Gives the last item."""
    tried = [(item, attempt(item, False)) for item in items]
    for item in (item for item, done in tried if not done):
        attempt(item, True)
    return tried[-1][0]


def _out_of_reach(key: str, episode: Episode, cure: str) -> DataError:
    return DataError(
        f'{episode.location}: the last next value of "{key}" is in another key, which is out of reach. {cure} '
        "To have zeros at the end, give the Field a mask=."
    )


def not_per_step(key: str, location: str, other_location: str) -> DataError:
    return DataError(f'{location}: "{key}" is not one value a step, as it is in {other_location}.')
