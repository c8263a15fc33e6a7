"""Many episodes as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs
from episodepipes.core.episode import Episode, expect_episode

Offsets = int | Sequence[int]


@dataclass(eq=False)
class concat(Stage[Episode, Episode]):
    """Join all episodes into one, with "is_first" true where each began, so that windows cross from one to the next.

    A `ReplayBuffer` gives one for each environment. Meta and final rows are left behind, and a `Field`'s offsets
    cross too. `shifted` adds keys that do not: `{"next": ("obs", 1)}` is each step's next observation in its own
    episode, which needs a final row, and `{"stack": ("obs", [-2, -1, 0])}` a frame stack that repeats the first frame.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": x}) for x in ([1, 2], [7, 8])])
    >>> whole = (episodes | ep.concat({"before": ("x", -1)})).peek()
    >>> [whole[key][:].tolist() for key in ("x", "before", "is_first")]
    [[1, 2, 7, 8], [1, 1, 7, 7], [True, False, True, False]]
    """

    shifted: Mapping[str, tuple[str, Offsets]] = field(default_factory=dict)

    stepwise = True

    def __post_init__(self) -> None:
        for name, pair in self.shifted.items():
            if isinstance(pair, str) or len(pair) != 2 or np.asarray(pair[1]).dtype.kind != "i" or np.max(pair[1]) > 1:
                raise ValueError(f'shifted["{name}"] must be a key, and an offset or a list of offsets of at most 1.')

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index(self._name_)
        return replace(upstream.as_recounted(self._name_), joined=True)

    def _open_(self, place: Place, start: int) -> View:
        if (live := place.link.traits.live) is not None and live.stages == (self,):
            return NOTHING.listing(mark_of("concat"), live.feed(live.stages, place).episodes()).resumed(start)
        upstream = place.upstream()
        whole, mark = place.once(lambda: self._joined([expect_episode(item, self) for item in place.values(upstream)]))
        return upstream.listing(mark, [whole]).resumed(start)

    def _joined(self, episodes: list[Episode]) -> tuple[Episode, Mark]:
        mark = mark_of("concat", **summarise(episodes))
        if not (episodes := [episode for episode in episodes if len(episode)]):
            raise DataError("No step reached concat: the stages before it left none.")
        for episode in episodes:
            if episode.keys() != episodes[0].keys():
                raise DataError(
                    f"{episode.location} has {quoted(episode)}, but {episodes[0].location} has "
                    f"{quoted(episodes[0])}; select() the keys that all have."
                )
        bounds = np.cumsum([0, *map(len, episodes)])
        sources = {**{key: (key, 0) for key in episodes[0]}, **self.shifted}
        columns: dict[str, Column] = {name: Joined(episodes, bounds, *pair) for name, pair in sources.items()}
        columns["is_first"] = Firsts(bounds, columns.get("is_first"))
        return Episode("concat", int(bounds[-1]), columns, location=f"{len(episodes)} joined episodes", number=0), mark


def stacked_layout(column: Column, offsets: Offsets) -> Layout:
    shape, dtype = column._layout_()
    if not np.ndim(offsets):
        return Layout(shape, dtype)
    return Layout((np.size(offsets) * (shape[0] if shape else 1), *shape[1:]), dtype)


class Joined(Column):
    def __init__(self, episodes: list[Episode], bounds: Ints, key: str, offsets: Offsets) -> None:
        self._episodes, self._bounds, self._name, self._offsets = episodes, bounds, key, offsets
        self._length_, self._stable_ = int(bounds[-1]), all(episode[key]._stable_ for episode in episodes)
        for episode in episodes:
            if len(episode[key]) < len(episode) + np.max(offsets):
                raise DataError(f'{episode.location}: "{key}" has no final row, so its last step has no next value.')

    def _layout_(self, near: int = 0) -> Layout:
        return stacked_layout(self._episodes[0][self._name], self._offsets)

    def _block_of_(self, step: int) -> range:
        owner = int(self._bounds.searchsorted(step, "right")) - 1
        first, stop = self._bounds[owner : owner + 2].tolist()
        block = self._episodes[owner][self._name]._block_of_(step - first)
        return range(first + block.start, min(first + block.stop, stop))

    def _needs_(self, start: int, stop: int) -> Needs:
        first, last = self._bounds.searchsorted([start, stop - 1], "right").tolist()
        downloads = []
        for episode, base in zip(
            self._episodes[first - 1 : last], self._bounds[first - 1 : last].tolist(), strict=True
        ):
            column = episode[self._name]
            begin, end = start - base + int(np.min(self._offsets)), stop - base + int(np.max(self._offsets))
            downloads += column._needs_(max(begin, 0), min(max(end, 1), len(column)))[0]
        return downloads, False

    def read(self, steps: Ints, out: Array) -> None:
        owners, model = self._bounds.searchsorted(steps, "right") - 1, self._episodes[0]
        for owner in np.unique(owners).tolist():
            begin, end = owners.searchsorted([owner, owner + 1])
            column, own = self._episodes[owner][self._name], steps[begin:end] - self._bounds[owner]
            if stacked_layout(column, self._offsets) != (out.shape[1:], out.dtype) and out.dtype.kind not in "SU":
                raise DataError(
                    f'{self._episodes[owner].location}: a step of "{self._name}" is {column._layout_()}, but in '
                    f"{model.location} it is {model[self._name]._layout_()}; make them alike with derive()."
                )
            if not np.ndim(self._offsets) and not self._offsets and column.dtype == out.dtype:
                column._fill_(own, out[begin:end])
            else:
                rows = np.maximum(np.add.outer(own, self._offsets), 0).ravel()
                out[begin:end] = column._take_(rows).reshape(out[begin:end].shape)


class Firsts(Column):
    """True where an episode begins, and wherever the episodes said so themselves."""

    def __init__(self, bounds: Ints, stored: Column | None) -> None:
        super().__init__(int(bounds[-1]), (), bool)
        self._bounds, self._stored, self._stable_ = bounds, stored, stored is None or stored._stable_

    def _block_of_(self, step: int) -> range:
        return super()._block_of_(step) if self._stored is None else self._stored._block_of_(step)

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = self._bounds[self._bounds.searchsorted(steps)] == steps
        if self._stored is not None:
            out |= self._stored._take_(steps).reshape(-1).astype(bool)
