"""One file with all that a pipe does to a robot's values."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

from episodepipes.base.errors import DataError, lists_of_names
from episodepipes.chain.bases import Expand, Map
from episodepipes.chain.link import Link
from episodepipes.chain.merging import Merge
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.core.episode import Episode, rate_of
from episodepipes.core.field import Field
from episodepipes.core.packs import Pack
from episodepipes.deploy import VERSION
from episodepipes.pipes.augment import augment
from episodepipes.pipes.collate import collate
from episodepipes.pipes.declare import declare
from episodepipes.pipes.map import map
from episodepipes.pipes.normalize import normalize
from episodepipes.pipes.source import source as make_source
from episodepipes.reading.fields import Fields
from episodepipes.statistics.deploying import describe_entries, restore_order
from episodepipes.statistics.saved import write_json
from episodepipes.storage.file import Location


def save_deployment(
    batches: Pipe[Any], path: Location, *, source: int | None = None, leave_out: Collection[str] = ()
) -> None:
    """Save as JSON how a pipe makes its batches from one robot's values, for `episodepipes.deploy.Deployment`.

    The file holds what `conform`, the `Field`s and every `normalize` do. It leaves out `augment`, and the entries in
    `leave_out`. After a `mix` or a `merge`, `source` is the robot's place in it.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"state": [[1.0], [2.0]], "action": [[2.0], [5.0]]})])
    >>> fields = {"action": ep.Field("action", relative_to="state")}
    >>> scaled = ep.normalize(ep.stats(episodes, fields))
    >>> batches = episodes | ep.segment(None) | ep.batch(2) | ep.collate(fields) | scaled
    >>> ep.save_deployment(batches, folder / "robot.json")
    >>> ep.deploy.Deployment(folder / "robot.json").to_robot("action", [1.0], {"state": [10.0]})
    array([13.])
    """
    lists_of_names(leave_out=leave_out)
    link, scaled = batches._link_, list[normalize]()
    while not isinstance(stage := link.stage, collate):
        if link.upstream is None:
            raise TypeError("save_deployment takes a pipe of batches, as collate gives.")
        if isinstance(stage, normalize):
            scaled.insert(0, stage)
        elif isinstance(stage, Map | Expand) and not isinstance(stage, augment | declare):
            raise TypeError(f"A file cannot hold what {stage._name_} does to a batch; give the pipe from before it.")
        link = link.upstream
    episode, windows = _find_episode(link, source)
    given = stage.fields or list(episode)
    named = given if isinstance(given, Mapping) else {one if isinstance(one, str) else one.key: one for one in given}
    made = Fields({name: Field(one) if isinstance(one, str) else one for name, one in named.items()}).within(episode)
    fields = {name: field for name, field in made.named.items() if name not in leave_out}
    describe = partial(describe_entries, fields, [one._scalings_of_(source or 0) for one in scaled])
    entries = (make_source([episode]) | map(describe)).peek()  # a stage's job has the memory that reading needs
    if isinstance(first := link.stages[0], Merge):
        unmerged = Pipe[Episode](first.branches[source or 0]).peek()
        entries = {name: restore_order(one, unmerged) for name, one in entries.items()}
    plain = {name: asdict(replace(one, windows=windows)) for name, one in entries.items()}
    fps = rate_of(episode) if "fps" in episode.meta_columns else None
    write_json(path, {"version": VERSION, "fps": fps, "nested": stage.nested, "entries": plain})


def _find_episode(link: Link, source: int | None) -> tuple[Episode, bool]:
    """The first episode of this source that reaches the link's `collate`, and whether rows have an axis of time."""
    count = max(len(getattr(link.stages[0], "branches", ())), 1)
    if (source is None and count > 1) or not 0 <= (source or 0) < count:
        raise ValueError(f"The pipe has {count} sources; say which is the robot's, with source= from 0 to {count - 1}.")
    assert link.upstream is not None
    with Pipe[Any](link.upstream) as pipe, closing(walk(pipe)) as lists:  # type: ignore[type-var]
        for row in chain.from_iterable(one if isinstance(one, Pack) else [one] for rows in lists for one in rows):
            episode = row if isinstance(row, Episode) else row.episode
            if len(episode) and (count == 1 or source == (row.source if row.source >= 0 else episode.source)):
                return episode, row.length is not None
    raise DataError(f"No episode of source {source or 0} reaches collate.")
