"""MineRL's sequences and transitions, from recordings with a `univ.json` or, as released, a `rendered.npz`."""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import episodepipes as ep

__all__ = ["sequences", "transitions"]

Url = str | os.PathLike[str]
Batch = dict[str, Any]
Handler = Any
"""A function of one tick's record, or an object with `from_universal`."""
Handlers = Mapping[str, Handler] | None

_GROUPS = ("observation", "action", "mission")
_LOST_ACTIONS = "tempting_capers_shapeshifter-14"  # a stream that MineRL's own loader leaves out
_CHECKED = 100  # recordings; the results of later ones may have to be computed again
_WORTH_PROCESSES = 2 * 2**20  # bytes of logs


def _function(handler: Handler) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = handler.from_universal if hasattr(handler, "from_universal") else handler
    if not callable(function):
        raise TypeError(f"A handler is a function of a tick's record, or has from_universal; {handler!r} is neither.")
    return function


class _Reward:
    def __init__(self, handlers: Sequence[Handler]) -> None:
        self._functions = list(map(_function, handlers))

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


def _with_last(episode: ep.Episode) -> ep.Episode:
    """Marks the recording's own end, which a cut at a failed tick is not."""
    return replace(episode, columns={**episode.columns, "is_last": _IsLast(len(episode["pov"]), (), bool)})


def _nested_names(episode: ep.Episode) -> ep.Episode:
    """`action$camera`, or in 2019 `action_camera`, becomes `action/camera`."""
    names = (re.sub("^(observation|action)_", r"\1$", key).replace("$", "/") for key in episode)
    return replace(episode, columns=dict(zip(names, episode.columns.values(), strict=True)))


def _logs(url: Url, storage_options: Mapping[str, Any] | None) -> list[ep.File]:
    files = list(ep.list_files(url, storage_options=storage_options))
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


def _recordings(
    url: Url,
    handlers: Sequence[Handlers],
    rewards: Sequence[Handler] | None,
    max_errors: int,
    workers: int | None,
    storage_options: Mapping[str, Any] | None,
) -> tuple[ep.Pipe[ep.Episode], dict[str, ep.Field]]:
    """The stretches of good ticks, and the fields of their observations, actions and mission values."""
    logs = _logs(url, storage_options)
    released = logs[0].name == "rendered.npz"
    functions = {
        f"handled/{group}/{name}": _function(handler)
        for group, named in zip(_GROUPS, handlers, strict=True)
        for name, handler in (named or {}).items()
    }
    if rewards or (rewards is not None and not released):
        functions["reward"] = _Reward(rewards)
    reader = ep.read_npz(length_from="reward") | ep.map(_nested_names) if released else ep.read_table(records="tick")
    episodes = (
        ep.source(logs)
        | reader
        | ep.join("recording.mp4", ep.read_video("pov"), align="end", shorten=False)
        | ep.map(_with_last)
        | ep.scan(
            functions,
            records=None if released else "tick",
            final=[name for name in functions if name.startswith("handled/observation/")],
            optional=[name for name in functions if name.startswith("handled/mission/")],
            max_errors=max_errors,
            workers=workers if sum(file.size for file in logs) > _WORTH_PROCESSES else 0,
        )
    )
    prefixes = [("" if named is None else "handled/", group) for group, named in zip(_GROUPS, handlers, strict=True)]
    return episodes, {"observation/pov": ep.Field("pov")} | _fields(list(episodes), prefixes)


def _fields(episodes: list[ep.Episode], prefixes: list[tuple[str, str]]) -> dict[str, ep.Field]:
    fields = {}
    for key in dict.fromkeys(key for episode in episodes for key in episode):
        for prefix in (prefix for prefix, group in prefixes if key.startswith(f"{prefix}{group}/")):
            if lacking := [episode.location for episode in episodes if key not in episode]:
                if not key.startswith("handled/mission/"):
                    raise ep.DataError(f'{lacking[0]}: lacks "{key}", which others have; give one environment.')
                warnings.warn(f'"{key}" is left out, as {lacking[0]} lacks it.', ep.DataWarning, stacklevel=4)
                continue
            dtypes = {episode[key].dtype for episode in episodes}  # a handler may give 0 here and 0.5 there
            numbers = len(dtypes) > 1 and all(dtype.kind in "biuf" for dtype in dtypes)
            fields[key.removeprefix(prefix)] = ep.Field(key, dtype=np.result_type(*dtypes) if numbers else None)
    return fields


def _as_sequences(batch: Batch) -> Batch:
    return {group: {} for group in _GROUPS} | batch


def sequences(
    url: Url,
    *,
    batch_size: int,
    max_sequence_len: int,
    observables: Handlers = None,
    actionables: Handlers = None,
    mission_handlers: Handlers = None,
    shuffle: bool = True,
    lanes: int | None = 16,
    max_errors: int = 1000,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] = "processes",
    device: torch.device | str | int | None = None,
    cache_bytes: int = 2 * 2**30,
    storage_options: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Literal["drop", "uneven"] = "drop",
) -> ep.Pipe[Batch]:
    """`[B, L, ...]` batches of "observation", "action" and "mission", from sequences that do not overlap.

    Each mapping goes from a name to a handler; where one is None, a released recording gives what it stores. Up to
    `max_errors` ticks on which a handler raises are reported and cut out. `lanes` recordings are mixed at a time.
    """
    handlers = observables, actionables, mission_handlers
    episodes, fields = _recordings(url, handlers, None, max_errors, workers, storage_options)
    windows = episodes | ep.segment(max_sequence_len)
    options: dict[str, Any] = {"workers": workers, "executor": executor, "cache_bytes": cache_bytes}
    batches = (
        (windows | ep.shuffle(seed, lanes=lanes) if shuffle else windows)
        | ep.shard(remainder, rank=rank, world_size=world_size)
        | ep.batch(batch_size)
        | ep.collate(fields, mask=None, segment_id=None, nested=True, **options)
        | ep.map(_as_sequences)
    )
    return batches if device is None else batches | ep.prefetch(device)


def _outcome(ahead: int, is_last: NDArray[Any], returns: NDArray[Any], *discounts: NDArray[Any]) -> NDArray[Any]:
    """Done, reward and discount side by side, since each key costs a small batch more than its bytes do."""
    done = is_last[np.minimum(np.arange(len(returns)) + ahead, len(is_last) - 1)]
    return np.stack([done, returns, *discounts], axis=1, dtype=np.float32)


def _published_return(nsteps: int, gamma: float, rewards: NDArray[Any]) -> NDArray[Any]:
    padded = np.pad(rewards.astype(np.float64), (0, nsteps - 1))
    return np.correlate(padded, float(gamma) ** np.arange(nsteps)).astype(np.float32)


def _check_shift(episodes: ep.Pipe[ep.Episode], shift: bool) -> None:
    for episode in episodes | ep.take(0, min(len(episodes), _CHECKED)):
        released = "tick" not in episode
        if shift and released:
            raise ValueError(f"{episode.location}: a released recording is shifted already; leave shift out.")
        if not shift and not released and episode["reward"][-1]:
            message = f"{episode.location}: its last tick has a reward, which no transition holds; pass shift=True."
            return warnings.warn(message, ep.DataWarning, stacklevel=3)


def _as_transitions(batch: Batch) -> Batch:
    done, *numbers = batch.pop("outcome").numpy().T.copy()
    arrays = dict(zip(("reward", "discount"), numbers, strict=False))
    arrays |= {"done": done > 0, "elapsed": batch.pop("segment_id").numpy()[:, 1].copy()}
    return _as_sequences(batch) | {name: torch.from_numpy(array) for name, array in arrays.items()}


def transitions(
    url: Url,
    *,
    batch_size: int,
    nsteps: int,
    gamma: float,
    rewards: Sequence[Handler] = (),
    original_offsets: bool = False,
    shift: bool = False,
    observables: Handlers = None,
    actionables: Handlers = None,
    mission_handlers: Handlers = None,
    shuffle: bool = True,
    lanes: int | None = 16,
    max_errors: int = 1000,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] = "processes",
    device: torch.device | str | int | None = None,
    cache_bytes: int = 2 * 2**30,
    storage_options: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Literal["drop", "uneven"] = "drop",
) -> ep.Pipe[Batch]:
    """`[B, ...]` batches as those of `sequences`, with "next_observation", "reward", "discount", "elapsed" and "done".

    The next observation is `nsteps` ticks on, or the last one. The reward is the discounted sum up to it of all
    `rewards` handlers, or of a released recording's own. With `original_offsets`, as in the published code, the next
    observation is a tick earlier, and only starts with all `nsteps` rewards are used. `shift=True` takes actions and
    rewards from the tick after their observation, which is where a `univ.json` has them.
    """
    if shift and original_offsets:
        raise ValueError("shift changes the offsets, so it cannot go with original_offsets.")
    returns = ep.n_step(nsteps, gamma, offset=1 if shift else 0, terminal=None, observation="pov")
    handlers = observables, actionables, mission_handlers
    episodes, fields = _recordings(url, handlers, rewards, max_errors, workers, storage_options)
    if original_offsets:
        episodes |= ep.derive("return", partial(_published_return, nsteps, gamma), "reward")
        ahead, margin, inputs = nsteps - 1, nsteps - 1, ["is_last", "return"]
    else:
        _check_shift(episodes, shift)
        episodes |= returns
        ahead, margin, inputs = nsteps, 0, ["is_last", "n_step/return", "n_step/discount"]
    windows = episodes | ep.derive("outcome", partial(_outcome, ahead), inputs) | ep.segment(None, margin=(0, margin))
    for name, field in list(fields.items()):
        if name.startswith("observation/"):
            fields[f"next_{name}"] = replace(field, offsets=ahead, pad="edge")
        elif shift and name.startswith("action/"):
            fields[name] = replace(field, offsets=1)
    fields["outcome"] = ep.Field("outcome")
    batches = (
        (windows | ep.shuffle(seed, lanes=lanes) if shuffle else windows)
        | ep.shard(remainder, rank=rank, world_size=world_size)
        | ep.batch(batch_size)
        | ep.collate(fields, mask=None, nested=True, workers=workers, executor=executor, cache_bytes=cache_bytes)
        | ep.map(_as_transitions)
    )
    return batches if device is None else batches | ep.prefetch(device)
