"""One pass over episodes for their statistics."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from episodepipes.base.errors import DataError, DataWarning, lists_of_names, quoted
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.chain.pipe import Pipe
from episodepipes.core.arrays import Array, Layout, as_array, layout_of
from episodepipes.core.blocks.batch import scratch_reading
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.core.walking import part_length, parts_of
from episodepipes.pipes.batch import batch
from episodepipes.pipes.collate import collate
from episodepipes.pipes.map import map
from episodepipes.pipes.segment import segment
from episodepipes.pipes.source import source
from episodepipes.statistics.saved import Stats
from episodepipes.statistics.tally import Tally, looks_like_a_picture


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
    A NaN or an infinity is an error.

    `keys` is as `collate`'s fields. A `Field` is taken at every step, so each of its offsets gets its own statistics.
    A step at which it has padding of zeros is left out.

    `pictures` names the keys that are pictures. By default those are the ones whose steps have three axes, or two with
    over 1,024 cells, and that guess is warned of unless they hold bytes.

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
    total: dict[str, Tally] = {}
    each = episodes | map(partial(_tallied, keys, pictures), workers=workers, executor=executor)
    with each, SlowProgress("Statistics", None, "episode") as progress:
        for location, tallies in progress.over(each):
            for key, tally in tallies.items():
                if (known := total.setdefault(key, tally)) is tally:
                    continue
                if (known.shape, known.of_bytes) != (tally.shape, tally.of_bytes):
                    raise DataError(f'{location}: the steps of "{key}" have another shape or dtype than earlier ones.')
                known.merge(tally)
    if not total:
        raise DataError("No step reached stats: the stages before it left none.")
    for key, tally in total.items():
        if pictures is None and tally.picture and tally.layout.dtype != np.uint8:
            warnings.warn(
                f'"{key}" is {tally.layout}, and is taken for a picture, with statistics of shape {list(tally.shape)}. '
                "Name it in pictures= if it is one; pictures=[] gives each element its own.",
                DataWarning,
                stacklevel=2,
            )
    summaries = {key: tally.summary([float(share) for share in quantiles]) for key, tally in total.items()}
    return Stats(summaries, {key: "float32" if tally.single else "float64" for key, tally in total.items()})


def _tallied(
    keys: Mapping[str, str | Field], pictures: Collection[str] | None, episode: Episode
) -> tuple[str, dict[str, Tally]]:
    if not isinstance(episode, Episode):
        raise TypeError(f"stats takes a pipe of episodes, not of {type(episode).__name__}.")
    tallies = {}
    with scratch_reading():
        for name, key in keys.items() if len(episode) else ():
            parts = _of_field(episode, key) if isinstance(key, Field) else parts_of(episode[key], len(episode))
            for first, steps in parts:
                if name not in tallies:
                    guessed = isinstance(key, str) and looks_like_a_picture(steps.shape[1:])
                    picture = guessed if pictures is None else name in pictures
                    tallies[name] = _tally(f'{episode.location}: "{name}"', layout_of(steps), picture)
                if steps.dtype.kind == "f" and not (finite := np.isfinite(steps)).all():
                    step = first + np.argwhere(~finite)[0, 0]
                    raise DataError(f'{episode.location}: "{name}" has {steps[~finite][0]} at step {step}.')
                tallies[name].add(steps)
    return episode.location, tallies


def _tally(label: str, layout: Layout, picture: bool) -> Tally:
    if layout.dtype.kind not in "biuf" or 0 in layout.shape:
        raise DataError(f"{label} is {layout}, which has no statistics.")
    if picture and len(layout.shape) not in (2, 3):
        raise DataError(f"{label} is {layout}, but a picture has 2 or 3 axes.")
    return Tally(layout, picture)


def _of_field(episode: Episode, field: Field) -> Iterator[tuple[int, Array]]:
    size = max(part_length(episode[field.key]) // len(field._offsets_), 1)
    reading = collate({"values": replace(field, mask="real")}, workers=0)
    for rows in source([episode]) | segment(None) | batch(size) | reading:
        whole = rows["real"].reshape(len(rows["real"]), -1).all(1).numpy() | (field.pad == "edge")
        if whole.any():
            yield int(rows["segment_id"][whole.argmax(), 1]) - episode.first_step, as_array(rows["values"])[whole]
