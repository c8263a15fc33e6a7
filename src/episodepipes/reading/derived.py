"""A column that a user's function gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, PipeError
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, layout_of
from episodepipes.core.column import Column, read_steps
from episodepipes.core.computed import Computed
from episodepipes.core.dtypes import kind_of
from episodepipes.core.encoded import ByteRanges, EncodedColumn
from episodepipes.core.episode import Episode
from episodepipes.core.timing import Aligned, at_steps
from episodepipes.libraries import torch
from episodepipes.reading.reader import part_length
from episodepipes.tensors.autocast import without_autocast
from episodepipes.tensors.values import to_array, to_tensor


class Lineage(NamedTuple):
    """What a column is made from, with the keys' stored names. `recipe` says how, as far as the library can see."""

    columns: Sequence[tuple[str, Column]]
    meta: Sequence[tuple[str, Column]]
    recipe: str


@dataclass(frozen=True)
class Calling:
    """How `derive` calls its function, with the arguments of that stage. `token` names it in caches."""

    function: Callable[..., Any]
    token: str
    per_step: bool
    every: int
    causal: bool
    batch: int | None
    device: Any


class Derivation:
    """The calls of a function that make a key of one episode. Reading their inputs is apart from making them."""

    def __init__(self, episode: Episode, key: str, inputs: Sequence[str], calling: Calling) -> None:
        self.calling, self.label = calling, f'{episode.location}: deriving "{key}"'
        self.columns = [episode[name] for name in inputs if name in episode]
        self.meta = {place: episode.meta_columns[name] for place, name in enumerate(inputs) if name not in episode}
        self.steps = min(map(len, self.columns), default=len(episode))
        self.rows = -(-self.steps // calling.every)
        self.is_batched = calling.every > 1 or calling.batch is not None
        self._inputs, self._schema = inputs, episode.schema

    @property
    def lineage(self) -> Lineage:
        names = [self._schema[name].stored_as or name for name in self._inputs]
        scales = [f"scale {scale.token}" for name in self._inputs if (scale := self._schema[name].scale)]
        recipe = f"derive from {', '.join(names + scales)}{', causally' if self.calling.causal else ''}"
        columns = zip((name for place, name in enumerate(names) if place not in self.meta), self.columns, strict=True)
        return Lineage(list(columns), [(names[place], column) for place, column in self.meta.items()], recipe)

    def count_rows_a_call(self) -> int:
        """A causal call starts with one step more: the first of all, or else the last of the call before."""
        calling = self.calling
        if calling.batch is not None:
            return (calling.batch - calling.causal) // calling.every
        return part_length(self.columns[0]) if calling.per_step and self.columns else max(self.rows, 1)

    def find_steps(self, rows: range) -> Ints:
        """The steps that the call for these rows is given. The last of all fills a group that is short."""
        every = self.calling.every
        if self.calling.causal and rows:
            return np.arange(max(rows.start - 1, 0) * every, (rows.stop - 1) * every + 1)
        return np.minimum(np.arange(rows.start * every, rows.stop * every), self.steps - 1)

    def read_inputs(self, rows: range) -> list[Array]:
        steps = self.find_steps(rows) if self.is_batched or self.calling.per_step else slice(None)
        return [column[steps] for column in self.columns]

    def make_rows(self, rows: range, arrays: Sequence[Array]) -> Array:
        """The result is a copy, since a function may reuse its output."""
        repeated = int(self.calling.causal and rows.start > 0)
        return np.array(self(*arrays, np.empty(len(rows) + repeated))[repeated:], order="C")

    def mark_fresh(self, rows: Ints, values: Array) -> Array:
        """Mark the rows whose own steps are fresh in all inputs, and into which no NaN has spread from others."""
        every, fresh = self.calling.every, np.ones(len(rows), bool)
        steps = (rows[:, None] * every + np.arange(every) - self.calling.causal * (every - 1)).clip(0, self.steps - 1)
        for column in self.columns:
            fresh &= column._fresh_(steps.ravel()).reshape(steps.shape).all(1)
        fresh &= (values == values).all(tuple(range(1, values.ndim)))
        return fresh

    def __call__(self, *arrays: Array) -> Array:
        """Call the function with the meta put in at its places. The last array is as long as the result must be."""
        *inputs, rows = arrays
        for place, column in self.meta.items():
            inputs.insert(place, column[0])
        try:
            with without_autocast():
                result = to_array(self._call_function(inputs))
        except (PipeError, OSError):
            raise
        except Exception as error:
            raise DataError(f"{self.label} raised {error!r}.") from error
        if result.shape[:1] != rows.shape:
            fewer = result.ndim and len(result) < len(rows) and self.calling.every == 1
            cure = " If it gives a row for each k steps, pass every=k." if fewer else ""
            raise DataError(f"{self.label} gave shape {list(result.shape)}, where {len(rows)} rows are needed.{cure}")
        return result

    def _call_function(self, inputs: list[Any]) -> Any:
        if (device := self.calling.device) is None:
            return self.calling.function(*inputs)
        with torch.no_grad():
            return self.calling.function(*(to_tensor(one).to(device) if _is_numbers(one) else one for one in inputs))


def _is_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and kind_of(value.dtype) in "biufc"


def derive_column(derivation: Derivation) -> Column:
    if not derivation.is_batched:
        return _Derived(derivation)
    column, every = _Batched(derivation), derivation.calling.every
    return column if every == 1 else at_steps(column, np.arange(len(column)) * every, derivation.steps)


class _Derived(Computed):
    """A row for each step, from one call for all or for those that are read."""

    def __init__(self, derivation: Derivation) -> None:
        inputs: list[Column | range] = [*derivation.columns, range(derivation.steps)]
        token, whole, meta = derivation.calling.token, not derivation.calling.per_step, [*derivation.meta.values()]
        super().__init__(inputs, derivation, token=token, whole=whole, uses=meta, label=derivation.label, costly=True)
        self.derivation = derivation


class _Batched(EncodedColumn):
    """A block for each call."""

    returns_new = True

    def __init__(self, derivation: Derivation) -> None:
        identity = derivation.calling.token, derivation.steps, derivation.columns, [*derivation.meta.values()]
        super().__init__(derivation.rows, identity=identity, blocks=derivation.count_rows_a_call())
        self.derivation, self._timed_ = derivation, any(column._timed_ for column in derivation.columns)

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        wanted = range(rows[0], rows[-1] + 1) if len(rows) else range(0)
        values = self.derivation.make_rows(wanted, self.derivation.read_inputs(wanted))
        if out is not None and layout_of(values) != layout_of(out):
            raise DataError(f"{self.derivation.label} gave steps of {layout_of(values)} and of {layout_of(out)}.")
        return values

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        steps = self.derivation.find_steps(range(rows[0], rows[-1] + 1))
        return [(column, steps[0], steps[-1] + 1) for column in self.derivation.columns]

    def _fresh_(self, steps: Ints) -> Array:
        return self.derivation.mark_fresh(steps, read_steps(self, steps)) if self._timed_ else super()._fresh_(steps)


def derivation_of(column: Column) -> Derivation | None:
    return column.derivation if isinstance(column, _Derived | _Batched) else None


def split_rate(column: Column) -> tuple[Column, int]:
    """The column with a row for every so many steps that this one spreads over them all, or else itself and 1."""
    if not isinstance(column, Aligned) or column.timing.real:
        return column, 1
    derivation = derivation_of(column.values)
    every: int = derivation.calling.every if derivation else getattr(column.values, "every", 1)
    return (column.values, every) if every > 1 else (column, 1)
