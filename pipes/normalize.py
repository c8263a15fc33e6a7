"""Scaling by a dataset's statistics, and back."""

import copy
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, Literal, TypeVar, cast

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.chain.context import Context
from episodepipes.chain.link import Junction, Link
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sources import trace_lineage
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.episode import Episode
from episodepipes.core.origins import entries_of
from episodepipes.pipes.collate import collate
from episodepipes.statistics.applying import scale_batch, scale_episode
from episodepipes.statistics.saved import Stats, parse_foreign_stats
from episodepipes.statistics.scaling import Scaling, Sources

T = TypeVar("T")
Values = TypeVar("Values")
Given = Stats | Mapping[str, Mapping[str, Any]]
By = Literal["std", "range", "quantiles"]


class normalize(EpisodeMap):
    """Scale keys of episodes or of batches by their `stats`, into float32. Nothing is clipped.

    `by` is "std" for mean 0 and deviation 1, "range" to take the least and greatest value to -1 and 1, or "quantiles"
    to take the outermost two there. It applies to every key of `stats`, or is a mapping from some of them.
    A constant channel becomes 0, and one that is constant only between its quantiles is scaled by its range. It is an
    error if quantiles would take an extreme beyond `max_scaled`, as they do for a gripper that mostly jitters.

    `unscaled` lists, by key, places on the last axis that stay as they are, such as a gripper's. `stats` may also be a
    dict like LeRobot's or openpi's, as in `{"action": {"mean": ..., "std": ...}}`.

    Unless they have statistics of their own, a key's next values and all entries that a batch has read from the key are
    scaled with it. A picture's statistics follow `scale_pixels`, and what `conform` has padded stays 0.

    Put it before `segment`, so that padding stays 0 and each source of a `mix` has its own. After `prefetch` it runs on
    the device. After `collate`, `stats` may be a list with those of each source, as relative chunks need.

    >>> import torch, episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [10, 15, 20]})])
    >>> scaled = ep.normalize(ep.stats(episodes, ["action"]), "range")
    >>> (episodes | scaled).peek()["action"][:], scaled.inverse("action", torch.tensor([0.5]))
    (array([-1.,  0.,  1.], dtype=float32), tensor([17.5000]))
    """

    stepwise = True

    def __init__(
        self,
        stats: Given | Sequence[Given],
        by: By | Mapping[str, By] = "std",
        *,
        unscaled: Mapping[str, Sequence[int]] | None = None,
        max_scaled: float = 100,
    ) -> None:
        if not max_scaled >= 1:
            raise ValueError(f"max_scaled must be at least 1, not {max_scaled}.")
        self._by_source = isinstance(stats, list | tuple) and bool(stats)
        each = [_as_stats(one) for one in (cast(Sequence[Given], stats) if self._by_source else [stats])]
        keys = [key for one in each for key in one]
        methods, alone = by if isinstance(by, Mapping) else dict.fromkeys(keys, by), unscaled or {}
        if others := [key for key in alone if key not in methods]:
            raise ValueError(f"unscaled names {quoted(others)}, but the keys that are scaled are {quoted(methods)}.")
        self._each = [
            {key: Scaling(key, one[key], method, alone.get(key, ()), max_scaled) for key, method in methods.items()}
            for one in each
        ]
        self._scalings, *later = self._each
        if self._by_source:
            self._scalings = {key: first.stack([one[key] for one in later]) for key, first in self._scalings.items()}
        used = [Stats({key: one[key] for key in methods})._measured_on_(one._lineage_) for one in each]
        self.stats: Any = used if self._by_source else used[0]
        self.by, self.unscaled, self.max_scaled = by, unscaled, max_scaled
        self._source, self._row_axis = "source", 0

    def __ror__(self, pipe: Pipe[T]) -> Pipe[T]:
        stage = self
        if self._by_source and isinstance(pipe, Pipe):
            made_by = next((one for one in reversed(pipe._link_.stages) if isinstance(one, collate)), None)
            if made_by is None or made_by.source is None:
                raise TypeError("With a list of statistics, normalize goes after collate, and needs its source=.")
            if isinstance(first := pipe._link_.stages[0], Junction):
                _check_order(self.stats, first.branches)
            stage = copy.copy(self)
            stage._source, stage._row_axis = made_by.source, int(made_by.time_first)
        return super(normalize, stage).__ror__(pipe)  # type: ignore[operator, return-value]

    def forward(self, key: str, values: Values, source: Any = None) -> Values:
        """Any steps of `key`, in the caller's kind of array. With a list of statistics, `source` picks from it: one
        number, or one for each row of the first axis."""
        scaling, sources = self._find_scaling(key, source)
        return cast(Values, scaling.forward(values, sources=sources))

    def inverse(self, key: str, values: Values, source: Any = None) -> Values:
        """Back to the dataset's units, in float64 if float32 is too coarse for the key, as for Unix times."""
        scaling, sources = self._find_scaling(key, source)
        return cast(Values, scaling.inverse(values, sources))

    def _find_scaling(self, key: str, source: Any) -> tuple[Scaling, Sources | None]:
        _ = (self.stats[0] if self._by_source else self.stats)[key]  # says which keys there are
        if self._by_source and source is None:
            raise TypeError("This normalize has statistics for each source; say which, with source=.")
        if self._by_source and np.ndim(source):
            return self._scalings[key], Sources(source, 0)
        return self._scalings_of_(source)[key], None

    def _scalings_of_(self, source: int) -> Mapping[str, Scaling]:
        return self._each[source if self._by_source else 0]

    def edit(self, episode: Episode) -> Episode:
        return scale_episode(episode, self._scalings)

    def apply(self, item: Any, context: Context) -> Any:
        if not self._by_source:
            return self.edit(item) if isinstance(item, Episode) else scale_batch(item, self._scalings)
        if (numbers := entries_of(item, "normalize").get(self._source)) is None:
            raise DataError(f'A list of statistics needs a batch with "{self._source}", as after mix() or merge().')
        return scale_batch(item, self._scalings, Sources(numbers, self._row_axis))


def _check_order(each: Sequence[Stats], sources: Sequence[Link]) -> None:
    """Refuse two statistics that would fit their sources better the other way round. One may serve several."""
    if len(each) != len(sources):
        raise ValueError(f"normalize has {len(each)} statistics for {len(sources)} sources.")
    lineages = [trace_lineage(source) for source in sources]
    shared = np.array([[len(stats._lineage_ & lineage) for lineage in lineages] for stats in each])
    for a, b in combinations(range(len(each)), 2):
        if shared[a, b] + shared[b, a] > shared[a, a] + shared[b, b]:
            place, source = (a, b) if shared[a, b] > shared[a, a] else (b, a)
            raise ValueError(
                f"The statistics at place {place} of the list were measured on source {source}. List them in the "
                "order of the sources."
            )


def _as_stats(given: object) -> Stats:
    if isinstance(given, Stats):
        return given
    if not isinstance(given, Mapping) or not given or not all(isinstance(one, Mapping) for one in given.values()):
        raise TypeError(f"normalize takes what stats() or Stats.load() gives, or dicts, not {type(given).__name__}.")
    return parse_foreign_stats(given)
