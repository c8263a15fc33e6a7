"""Holding a stage to what every pipe promises."""

import copy
import json
import pickle
import random
import reprlib
from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from episodepipes.chain.bases import Map
from episodepipes.chain.context import Site
from episodepipes.chain.link import Link
from episodepipes.chain.opening import Opener
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.chain.stage import Stage
from episodepipes.chain.tables import TableStage
from episodepipes.core.table import EpisodeTable
from episodepipes.pipes.shard import shard
from episodepipes.pipes.source import source
from episodepipes.pipes.take import take
from episodepipes.testing.checks import Broken, hold_to, nothing_left_open
from episodepipes.testing.made_up import episodes
from episodepipes.testing.snapshots import snapshot

_OF_ENDLESS = 24  # items that are looked at
_EPOCHS = 8  # whose lengths are compared


def check_stage(stage: Stage[Any, Any] | Callable[[], Stage[Any, Any]], items: Iterable[Any] | None = None) -> None:
    """Raise an `AssertionError` that names each guarantee that the stage breaks on `items`, a short list or pipe.

    - "repeatable": an epoch gives the same items every time, and the global generators are left alone.
    - "constant": a `Map` that sets `constant` gives the same for an item at any position and in any epoch.
    - "count": a pipe that has a length has the same in every epoch.
    - "separable": a `TableStage` that sets `separable` gives the same for its episodes one at a time.
    - "workers": it gives them inline, on threads and on processes.
    - "resume": from every position it gives the rest.
    - "ranks": two and three ranks share them out, and get equal counts if it may follow `shard`.
    - "leaks": no thread, process or open file is left after an epoch, or after a `break`.

    The items are by default a few of `episodes`. `stage` may be a function that makes one, called for each run.

    >>> import episodepipes as ep
    >>> check_stage(ep.segment(3) | ep.shuffle() | ep.batch(2) | ep.collate())
    """
    trial = _StageTrial(stage, episodes(5, 9, 3, 7) if items is None else items)
    hold_to(_CHECKS, trial, "The stage breaks its guarantees:")


class _StageTrial:
    def __init__(self, stage: Stage[Any, Any] | Callable[[], Stage[Any, Any]], items: Iterable[Any]) -> None:
        self._stage, self.upstream = stage, items if isinstance(items, Pipe) else source(list(items))
        self.expected = _record_epoch(self.pipe())
        if not self.expected:
            raise ValueError("The stage makes nothing of these items, so there is nothing to check.")

    def stage(self) -> Stage[Any, Any]:
        return self._stage if isinstance(self._stage, Stage) else self._stage()

    def pipe(self, before: Stage[Any, Any] | None = None, workers: int = 0, executor: str = "threads") -> Pipe[Any]:
        """Build the pipe anew from its source on, so that nothing is remembered but by the stages themselves."""
        link, first = None, self.upstream if before is None else self.upstream | before
        for part in (first | self.stage())._link_.stages:
            if hasattr(part, "workers") and (part.workers != 0 or workers):
                part = _with_workers(part, workers, executor)
            link = Link(part, link)
        assert link is not None
        return Pipe(link) | take(_OF_ENDLESS) if link.traits.endless else Pipe(link)

    def compare(self, found: list[Any], what: str, first: int = 0, step: int = 1) -> None:
        for number, (got, wanted) in enumerate(zip_longest(found, self.expected[first::step], fillvalue="nothing")):
            if got != wanted:
                got, wanted = _find_difference(got, wanted)
                raise Broken(
                    f"{what}, item {first + number * step} has {reprlib.repr(got)} in place of {reprlib.repr(wanted)}"
                )


def _with_workers(part: Any, workers: int, executor: str) -> Any:
    part = copy.copy(part)
    part.workers, part.executor = workers, executor
    return part


def _find_difference(got: Any, wanted: Any) -> tuple[Any, Any]:
    """The first entries that differ."""
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        key = next(key for key in got if got[key] != wanted[key])
        return {key: got[key]}, {key: wanted[key]}
    if isinstance(got, list | tuple) and type(got) is type(wanted) and len(got) == len(wanted):
        return _find_difference(*next(pair for pair in zip(got, wanted, strict=True) if pair[0] != pair[1]))
    return got, wanted


def _record_epoch(pipe: Pipe[Any]) -> list[Any]:
    with pipe:
        return [snapshot(item) for item in walk(pipe)]


def _save_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _check_repeatable(trial: _StageTrial) -> None:
    random.random()  # moves each generator away from any state that the stage may have seeded
    np.random.rand()
    torch.rand((), device="cpu")
    before = _save_generators()
    trial.compare(_record_epoch(trial.pipe()), "in a second run")
    if _save_generators() != before:
        raise Broken("it draws from a global generator; use context.rng")
    pipe = trial.pipe()
    pipe.set_epoch(1)
    _record_epoch(pipe)
    trial.compare(_record_epoch(trial.pipe()), "after another epoch")


def _check_constant(trial: _StageTrial) -> None:
    for link in trial.pipe()._link_.walk():
        stage = link.stage
        if not (isinstance(stage, Map) and stage.constant) or link.upstream is None or isinstance(stage, Opener):
            continue
        with Pipe[Any](link.upstream) | take(_OF_ENDLESS) as before:
            for position, item in enumerate(list(walk(before))):
                contexts = [Site(turn, position + turn, turn, link.token) for turn in range(4)]
                first, *later = (snapshot(stage.apply(copy.copy(item), context)) for context in contexts)
                if any(result != first for result in later):
                    raise Broken(f"{stage._name_} sets constant = True, but its result depends on more than the item")


def _check_count(trial: _StageTrial) -> None:
    pipe, counts = trial.pipe(), []
    if pipe._link_.traits.sized and pipe._link_.traits.steady:
        for epoch in range(_EPOCHS):
            pipe.set_epoch(epoch)
            counts.append(len(pipe))
    if len(set(counts)) > 1:
        raise Broken(f"its epochs have {counts} items; for a count that is drawn, write a Stream")


def _check_separable(trial: _StageTrial) -> None:
    for link in trial.pipe()._link_.walk():
        stage = link.stage
        if not (isinstance(stage, TableStage) and stage.separable) or isinstance(stage, Map) or link.upstream is None:
            continue
        with Pipe[Any](link.upstream) | take(_OF_ENDLESS) as before:
            items = list(walk(before))
        singly = [snapshot(made) for item in items for made in stage.transform(EpisodeTable.of([item]))]
        if singly != list(map(snapshot, stage.transform(EpisodeTable.of(items)))):
            raise Broken(f"{stage._name_} sets separable = True, but gives other episodes for one at a time")


def _check_workers(trial: _StageTrial) -> None:
    for workers, executor in ((1, "threads"), (3, "threads"), (2, "processes")):
        trial.compare(_record_epoch(trial.pipe(None, workers, executor)), f"on {workers} {executor}")


def _check_resume(trial: _StageTrial) -> None:
    with trial.pipe() as pipe:
        states = [json.dumps(pipe.state_dict()) for _ in walk(pipe)]
    for done, state in enumerate(states, 1):
        pipe = trial.pipe()
        pipe.load_state_dict(json.loads(state))
        trial.compare(_record_epoch(pipe), f"resumed after {done}", done)


def _check_ranks(trial: _StageTrial) -> None:
    for world in (2, 3):
        shares = [partial(shard, rank=rank, world_size=world) for rank in range(world)]
        for rank, share in enumerate(shares):
            trial.compare(_record_epoch(trial.pipe() | share("uneven")), f"on rank {rank} of {world}", rank, world)
        try:
            trial.pipe(shares[0]())
        except TypeError:  # it may not follow shard(), and says so
            continue
        if len(set(counts := [len(_record_epoch(trial.pipe(share()))) for share in shares])) > 1:
            raise Broken(f"after shard(), {world} ranks get {counts} items, and would fall out of step")


def _check_leaks(trial: _StageTrial) -> None:
    with nothing_left_open("four runs"):
        for workers in (0, 2):
            _record_epoch(trial.pipe(None, workers))
            for _ in walk(trial.pipe(None, workers)):
                break


_CHECKS = {
    "repeatable": _check_repeatable,
    "constant": _check_constant,
    "count": _check_count,
    "separable": _check_separable,
    "workers": _check_workers,
    "resume": _check_resume,
    "ranks": _check_ranks,
    "leaks": _check_leaks,
}
