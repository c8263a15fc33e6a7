"""Reading all of an episode once, for damage and for the signals of its quality."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from episodepipes.base.errors import PipeError
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, keys_under
from episodepipes.core.inference import infer_quantity
from episodepipes.formats.lerobot.columns import is_absent
from episodepipes.quality.findings import Finding, make_finding
from episodepipes.quality.signals import Signals, Watcher
from episodepipes.quality.times import check_streams, check_times
from episodepipes.reading.reader import StepReader, part_length


@dataclass
class EpisodeReading:
    """What one episode showed. `forms` has each key's layout in words, or "" if it cannot be read."""

    id: str
    number: int
    location: str
    steps: int
    keys: list[str]
    forms: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The cameras that are declared and have no file."""
    signals: Signals = field(default_factory=Signals)


def read_episode(reader: StepReader, keys: Sequence[str] | None, quality: bool, episode: Episode) -> EpisodeReading:
    """Read these keys or groups of keys, or else all. Only with `quality` are its signals gathered."""
    if not isinstance(episode, Episode):
        raise TypeError(f"check_quality takes a pipe of episodes, not of {type(episode).__name__}.")
    read = EpisodeReading(episode.id, episode.number, episode.location, len(episode), [*episode, *episode.meta])
    if not len(episode):
        read.findings.append(make_finding("empty", episode.location, None, None, "has no steps."))
    watcher = Watcher(episode) if quality and len(episode) else None
    with reader.episode():
        for key, column in episode._all_columns_.items():
            if keys is None or any(keys_under(name, [key]) for name in keys):
                read.forms[key] = ""
                read.absent += [key] if is_absent(column) else []
                read.findings.extend(_check_column(episode, key, column, read.forms, watcher))
        if watcher:
            read.signals = watcher.finish()
            read.findings += check_streams(episode, [*read.signals.cameras, *read.signals.sensors])
    return read


def _check_column(
    episode: Episode, key: str, column: Column, forms: dict[str, str], watcher: Watcher | None
) -> Iterator[Finding]:
    def find_at(kind: str, step: int, text: str) -> Finding:
        return make_finding(kind, episode.location, key, range(step, step + 1) if key in episode else None, text)

    done, unsound = 0, list[Any]()
    try:
        take = watcher.watch(key) if watcher and len(column) else None
        has_holes = take and episode.meaning(key).kind == "depth"  # where NaN stands for no echo
        for first, steps in StepReader.parts(column, len(column)):
            if steps.dtype.kind in "fc" and not has_holes:
                wrong = first + np.flatnonzero(~np.isfinite(steps).reshape(len(steps), -1).all(1))
                unsound += wrong[column._fresh_(wrong)].tolist() if len(wrong) else []
            if take and first < len(episode):
                take(steps[: len(episode) - first])
            done = first + len(steps)
        if len(column):
            forms[key] = _describe_form(column) if key in episode else "meta"
        if len(episode) and key in episode and _holds_times(key, column):
            yield from check_times(episode, key, gaps=watcher is not None)
    except PipeError as error:
        if watcher:
            watcher.forget(key)
        named, _, cause = str(error).partition(": ")
        text = cause if episode.location.startswith(named) else str(error)
        yield find_at("unreadable", _find_failing_step(column, done), text)
    if unsound:
        others = f", as are {len(unsound) - 1:,} more up to step {unsound[-1]}" if unsound[1:] else ""
        yield find_at("not finite", unsound[0], f"NaN or infinite{others}.")


def _holds_times(key: str, column: Column) -> bool:
    return infer_quantity(key) == "time" and column.dtype.kind in "iuf" and column.step_shape in ((), (1,))


def _describe_form(column: Column) -> str:
    return "text or objects" if column.dtype.kind in "OSU" else str(column._layout_())


def _find_failing_step(column: Column, start: int) -> int:
    """Find the first step that cannot be read, by halving the part that failed."""
    try:
        stop = min(start + part_length(column), len(column))
    except PipeError:
        return start
    low, high = start, stop
    while low < high:
        try:
            column[low : (middle := (low + high) // 2) + 1]
            low = middle + 1
        except PipeError:
            high = middle
    return start if low == stop else low


def find_differences(reads: Sequence[EpisodeReading]) -> Iterator[Finding]:
    """Find the episodes in which a key is otherwise than in most."""
    for key in dict.fromkeys(key for read in reads for key in read.forms):
        forms = {read.location: form for read in reads if (form := read.forms.get(key, "missing"))}
        for usual, count in Counter(forms.values()).most_common(1):
            for location, form in forms.items():
                if form != usual:
                    message = f'{location}: "{key}" is {form}, but in {count:,} episodes it is {usual}.'
                    yield Finding("differs", location, key, None, message)
