"""One pass over episodes for their statistics."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from episodepipes.base.errors import DataError, lists_of_names, quoted
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.core.arrays import layout_of
from episodepipes.core.companions import find_mask
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.core.inference import infer
from episodepipes.core.schema import UNKNOWN, Meaning
from episodepipes.pipes.map import map
from episodepipes.reading.batches import read_every_step
from episodepipes.reading.origins import find_form
from episodepipes.reading.reader import StepReader, part_length
from episodepipes.statistics.measuring import Measure, Steps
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
    A step at which it has padding of zeros is left out.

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
    each = episodes | map(partial(_measure_episode, StepReader(), keys, pictures), workers=workers, executor=executor)
    with each, SlowProgress("Statistics", None, "episode") as progress:
        for measures in progress.over(walk(each)):
            for name, measure in measures.items():
                if total.setdefault(name, measure) is not measure:
                    total[name].merge(measure)
    if not total:
        raise DataError("No step reached stats: the stages before it left none.")
    shares = [float(share) for share in quantiles]
    forms = {name: find_form(Field(key) if isinstance(key, str) else key) for name, key in keys.items()}
    return Stats({name: measure.summarize(shares, forms[name]) for name, measure in total.items()})


def _measure_episode(
    reader: StepReader, keys: Mapping[str, str | Field], pictures: Collection[str] | None, episode: Episode
) -> dict[str, Measure]:
    if not isinstance(episode, Episode):
        raise TypeError(f"stats takes a pipe of episodes, not of {type(episode).__name__}.")
    if not len(episode):
        return {}
    measures = {}
    with reader.episode():
        for name, key in keys.items():
            parts = _read_field(episode, key) if isinstance(key, Field) else _read_key(episode, key)
            if (first := next(parts, None)) is not None:
                meaning = _find_meaning(episode, key, first)
                if pictures is not None:
                    meaning = replace(meaning, kind="picture" if name in pictures else "vector")
                measures[name] = Measure(name, episode.location, meaning, layout_of(first.values))
                for steps in chain([first], parts):
                    measures[name].add(steps)
    return measures


def _find_meaning(episode: Episode, key: str | Field, steps: Steps) -> Meaning:
    if isinstance(key, str):
        return infer(key, episode.schema[key], layout_of(steps.values))
    stored = episode.meaning(key.key)
    if stored.is_image and steps.values.ndim - 1 == len(episode[key.key].step_shape):
        return replace(UNKNOWN if key.transform else stored, kind=stored.kind)
    return Meaning(kind="vector") if key.transform else replace(stored, kind="vector")


def _read_key(episode: Episode, key: str) -> Iterator[Steps]:
    mask = find_mask(episode, key)
    for first, values in StepReader.parts(episode[key], len(episode)):
        yield Steps(first, values, None if mask is None else episode[mask][first : first + len(values)])


def _read_field(episode: Episode, field: Field) -> Iterator[Steps]:
    size = max(part_length(episode[field.key]) // np.size(field.offsets), 1)
    fields = {"values": replace(field, mask="inside")}
    if not field.transform and (mask := find_mask(episode, field.key)) is not None:
        fields["real"] = replace(field, key=mask, dtype=None, mask=None, distance=None, relative_to=None, absolute=())
    for start, rows in read_every_step(episode, fields, size):
        whole = rows["inside"].reshape(len(rows["inside"]), -1).all(1) | (field.pad == "edge")
        if whole.any():
            real = rows["real"][whole] if "real" in rows else None
            yield Steps(start + int(whole.argmax()), rows["values"][whole], real)
