"""One pass over episodes for their statistics."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from episodepipes.base.errors import DataError, lists_of_names, quoted
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.chain.sources import trace_lineage
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.pipes.map import map
from episodepipes.reading.origins import find_form
from episodepipes.reading.reader import StepReader
from episodepipes.statistics.measuring import Measure, measure_episode
from episodepipes.statistics.saved import Stats


def stats(
    episodes: Pipe[Episode],
    keys: Sequence[str | Field] | Mapping[str, str | Field],
    *,
    quantiles: Sequence[float] = (0.01, 0.1, 0.5, 0.9, 0.99),
    pictures: Collection[str] | None = None,
    workers: int | None = None,
    executor: Executor = "threads",
) -> Stats:
    """The mean, deviation, range and quantiles of each key over all steps, for each element or a picture's channel.

    All are NumPy's values for the steps as one array, the same on any workers. The exception is the quantiles of a key
    with more than 8 million numbers that are not bytes, whose `rank_error` then bounds how far off they are.
    A NaN or an infinity is an error, and what `conform` has padded is not counted.

    `keys` is as `collate`'s fields. A `Field` is taken at every step, so each of its offsets gets its own statistics.
    A step at which it has padding of zeros is left out. Repeated edge steps count only if it has no `mask`.

    The schema says which keys are pictures, unless `pictures` lists them.

    >>> import episodepipes as ep
    >>> found = ep.stats(ep.source([ep.Episode.from_arrays({"x": [[0, 5], [4, 5]]})]), ["x"])["x"]
    >>> found.mean, found.std, found.quantiles[0.1]
    (array([2., 5.]), array([2., 0.]), array([0.4, 5. ]))
    """
    if isinstance(keys, str) or not keys:
        raise TypeError("keys is a list of one or more names.")
    if not isinstance(keys, Mapping):
        keys = {key.key if isinstance(key, Field) else key: key for key in keys}
    lists_of_names(pictures=pictures)
    if unknown := [key for key in pictures or () if key not in keys]:
        raise ValueError(f"pictures names {quoted(unknown)}, which is not among the keys.")
    if not all(0 <= share <= 1 for share in quantiles):
        raise ValueError(f"Quantiles are from 0 to 1, not {list(quantiles)}.")
    if episodes._link_.traits.sharded or episodes._link_.traits.endless:
        raise TypeError("stats needs a pipe that ends and has no shard(), so that all ranks find the same.")
    total: dict[str, Measure] = {}
    each = episodes | map(partial(measure_episode, StepReader(), keys, pictures), workers=workers, executor=executor)
    with each, SlowProgress("Statistics", None, "episode") as progress:
        for measures in progress.over(walk(each)):
            for name, measure in measures.items():
                if total.setdefault(name, measure) is not measure:
                    total[name].merge(measure)
    if not total:
        raise DataError("No step reached stats: the stages before it left none.")
    shares = [float(share) for share in quantiles]
    forms = {name: find_form(Field(key) if isinstance(key, str) else key) for name, key in keys.items()}
    found = Stats({name: measure.summarize(shares, forms[name]) for name, measure in total.items()})
    return found._measured_on_(trace_lineage(episodes._link_))
