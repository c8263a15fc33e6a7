"""`n_step` on a live buffer, worked out for the rows that a batch asks for."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.formats.flat.boundaries import as_flags
from episodepipes.pipes.n_step import as_rewards, n_step
from episodepipes.replay.spans import Spans
from episodepipes.replay.steps import FLAGS


def with_returns(spans: Spans, stage: n_step) -> None:
    """Change the spans as the stage changes episodes. An open one's last steps wait for the rest of their returns."""
    whole = spans._whole_
    if spans.terminated is None:
        final_row = stage._observed_(whole) > whole.length
        read = [stage.reward, *filter(None, [stage.terminal])]
        all_final = bool(stage.offset and final_row and all(len(whole[key]) > whole.length for key in read))
        spans.terminated = _flags(whole, stage.terminal, spans._origins_ + spans.lengths - 1 + all_final)
        complete = all_final if stage.offset else final_row or spans.terminated
        spans.shortened = np.zeros(len(spans), bool) | np.logical_not(complete)
        spans.lengths = spans.lengths - spans.shortened
    spans.unready = np.maximum(spans.unready, (stage.n - 1) * (spans.growing > 0))
    ends = Ends(spans._origins_, spans.lengths, spans.terminated, spans.growing)
    added = {f"{stage.name}/{name}": kind(whole, stage, ends) for name, kind in _KINDS.items()}
    if taken := added.keys() & whole.keys():
        raise DataError(f"{whole.location}: has {quoted(sorted(taken))} already; pass another name=.")
    spans._whole_ = replace(whole, columns={**whole.columns, **added})


def _flags(whole: Episode, key: str | None, rows: Ints) -> Array:
    if key is None:
        return np.zeros(len(rows), bool)
    return as_flags(whole[key]._take_(rows), whole.location, key)


class Ends:
    """Where the spans end, and how."""

    def __init__(self, origins: Ints, lengths: Ints, terminated: Array, growing: Array) -> None:
        self._origins, self._unsorted = origins, (origins + lengths, terminated, growing)

    @cached_property
    def _sorted(self) -> list[Array]:
        order = self._origins.argsort()
        return [array[order] for array in self._unsorted]

    def after(self, rows: Ints) -> tuple[Ints, Array, Array]:
        """For each row: the steps left in its episode, and whether that is terminated, and whether it is open."""
        ends, terminated, growing = self._sorted
        places = ends.searchsorted(rows, "right")
        return ends[places] - rows, terminated[places], growing[places] > 0


class _Added(Column):
    def __init__(self, whole: Episode, stage: n_step, ends: Ends) -> None:
        self._length_, self._whole, self._stage, self._ends = whole.length - 1, whole, stage, ends


class _Returns(_Added):
    def _layout_(self, near: int = 0) -> Layout:
        shape = self._whole[self._stage.reward].step_shape
        return Layout(() if shape == (1,) else shape, np.dtype(np.float32))

    def read(self, steps: Ints, out: Array) -> None:
        whole, stage, ahead = self._whole, self._stage, np.arange(self._stage.n)
        left = self._ends.after(steps)[0][:, None]
        rows = steps[:, None] + stage.offset + np.minimum(ahead, left - 1)
        for key in {stage.terminal, stage.truncated} - {None, *FLAGS}:
            if _flags(whole, key, rows[ahead < left - 1]).any():
                raise DataError(
                    f'{whole.location}: "{key}" is true before the end of an episode; '
                    "pass that flag to add() as terminated= or truncated=."
                )
        rewards = as_rewards(whole[stage.reward]._take_(rows.ravel()), f'{whole.location}: "{stage.reward}"')
        rewards = rewards.reshape(*rows.shape, *out.shape[1:])
        rewards[ahead >= left] = 0
        out[...] = np.moveaxis(rewards, 1, -1) @ float(stage.gamma) ** ahead


class _Discounts(_Added):
    _known_layout_ = Layout((), np.dtype(np.float32))

    def read(self, steps: Ints, out: Array) -> None:
        (left, terminated, _), n = self._ends.after(steps), self._stage.n
        out[...] = float(self._stage.gamma) ** np.minimum(left, n) * ~(terminated & (left <= n))


class _Dones(_Added):
    _known_layout_ = Layout((), np.dtype(bool))

    def read(self, steps: Ints, out: Array) -> None:
        left, _, growing = self._ends.after(steps)
        out[...] = (left <= self._stage.n) & ~growing


_KINDS: dict[str, type[_Added]] = {"return": _Returns, "discount": _Discounts, "done": _Dones}
