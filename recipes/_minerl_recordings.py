"""MineRL's two layouts as episodes, with what the handlers make of each tick."""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import episodepipes as ep
from episodepipes.recipes._listing import list_items

Url = str | os.PathLike[str]
Handler = Any
"""A function of one tick's record, or an object with `from_universal`."""
Handlers = Mapping[str, Handler] | None

GROUPS = ("observation", "action", "mission")
_LOST_ACTIONS = "tempting_capers_shapeshifter-14"  # a stream that MineRL's own loader leaves out
_WORTH_PROCESSES = 2 * 2**20  # bytes of logs


def _function_of(handler: Handler) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = handler.from_universal if hasattr(handler, "from_universal") else handler
    if not callable(function):
        raise TypeError(f"A handler is a function of a tick's record, or has from_universal; {handler!r} is neither.")
    return function


class _Reward:
    def __init__(self, handlers: Sequence[Handler]) -> None:
        self._functions = list(map(_function_of, handlers))

    def __call__(self, record: Mapping[str, Any]) -> float:
        total, failure = 0.0, None
        for function in self._functions:
            try:
                value = function(record)
                total += value.item() if isinstance(value, np.ndarray) else float(value)
            except NotImplementedError:
                warnings.warn("A reward handler raised NotImplementedError, so it adds 0.", ep.DataWarning, 1)
            except Exception as error:  # the others must still see the tick
                failure = failure or error
        if failure:
            raise failure
        return total


class _IsLast(ep.Column):
    def read(self, steps: NDArray[np.int64], out: NDArray[Any]) -> None:
        out[...] = steps == len(self) - 1


def _mark_last(episode: ep.Episode) -> ep.Episode:
    """Mark the recording's own end, which a cut at a failed tick is not."""
    return replace(episode, columns={**episode.columns, "is_last": _IsLast(len(episode["pov"]), (), bool)})


def _nest_names(episode: ep.Episode) -> ep.Episode:
    """`action$camera`, or in 2019 `action_camera`, becomes `action/camera`."""
    names = (re.sub("^(observation|action)_", r"\1$", key).replace("$", "/") for key in episode)
    return replace(episode, columns=dict(zip(names, episode.columns.values(), strict=True)))


def _find_logs(url: Url, storage_options: Mapping[str, Any] | None) -> list[ep.File]:
    files = list_items(ep.list_files(url, storage_options=storage_options))
    if any(_LOST_ACTIONS in file.id for file in files):
        warnings.warn(f"{url}: {_LOST_ACTIONS} is left out, as its actions were lost.", ep.DataWarning, stacklevel=4)
        files = [file for file in files if _LOST_ACTIONS not in file.id]
    name = "univ.json" if any(file.name == "univ.json" for file in files) else "rendered.npz"
    logs = [file for file in files if file.name == name]
    folders = {os.path.dirname(file.id) for file in logs}
    for file in files:
        if file.name in ("recording.mp4", "rendered.npz") and os.path.dirname(file.id) not in folders:
            raise ep.DataError(f"{file} has no partner: its folder lacks {name if logs else 'univ.json or ' + name}.")
    if not logs:
        raise ep.DataError(f"{url}: no folder below it has a recording.mp4 with a univ.json or a rendered.npz.")
    return [replace(file, number=number) for number, file in enumerate(logs)]


def recordings(
    url: Url,
    handlers: Sequence[Handlers],
    rewards: Sequence[Handler] | None,
    max_errors: int,
    workers: int | None,
    storage_options: Mapping[str, Any] | None,
) -> tuple[ep.Pipe[ep.Episode], dict[str, ep.Field]]:
    """The stretches of good ticks, and the fields of their observations, actions and mission values."""
    logs = _find_logs(url, storage_options)
    released = logs[0].name == "rendered.npz"
    functions = {
        f"handled/{group}/{name}": _function_of(handler)
        for group, named in zip(GROUPS, handlers, strict=True)
        for name, handler in (named or {}).items()
    }
    if rewards or (rewards is not None and not released):
        functions["reward"] = _Reward(rewards)
    reader = ep.read_npz(length_from="reward") if released else ep.read_table(records="tick")
    episodes = (
        ep.source(logs)
        | reader
        | ep.join("recording.mp4", ep.read_video("pov"), align="end", shorten=False, max_cut=1)
        | ep.map(_nest_names)
        | ep.map(_mark_last)
        | ep.scan(
            functions,
            records=None if released else "tick",
            final=[name for name in functions if name.startswith("handled/observation/")],
            optional=[name for name in functions if name.startswith("handled/mission/")],
            max_errors=max_errors,
            workers=workers if sum(file.size for file in logs) > _WORTH_PROCESSES else 0,
        )
    )
    prefixes = [("" if named is None else "handled/", group) for group, named in zip(GROUPS, handlers, strict=True)]
    return episodes, {"observation/pov": ep.Field("pov")} | _choose_fields(list(episodes), prefixes)


def _choose_fields(episodes: list[ep.Episode], prefixes: list[tuple[str, str]]) -> dict[str, ep.Field]:
    fields = {}
    for key in dict.fromkeys(key for episode in episodes for key in episode):
        for prefix, group in prefixes:
            if not key.startswith(f"{prefix}{group}/"):
                continue
            if lacking := [episode.location for episode in episodes if key not in episode]:
                if not key.startswith("handled/mission/"):
                    raise ep.DataError(f'{lacking[0]}: lacks "{key}", which others have; give one environment.')
                warnings.warn(f'"{key}" is left out, as {lacking[0]} lacks it.', ep.DataWarning, stacklevel=4)
                continue
            dtypes = {episode[key].dtype for episode in episodes}  # a handler may give 0 here and 0.5 there
            numbers = len(dtypes) > 1 and all(dtype.kind in "biuf" for dtype in dtypes)
            fields[key.removeprefix(prefix)] = ep.Field(key, dtype=np.result_type(*dtypes) if numbers else None)
    return fields
