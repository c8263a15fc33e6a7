"""MineRL's sequences and transitions, from recordings with a `univ.json` or, as released, a `rendered.npz`.

Beyond what the manual lists, it differs from the original in these ways:

- Sequences come at all, and tick 0 is used. The original restarts its sequence on every frame.
- Ticks are taken by number, and not in the order of the file. The last batch may be short.
- A video with fewer frames than ticks, a damaged file or a missing one is an error, and is not passed over.
- Each reward handler runs once a tick, since twice corrupts those with state.
- A mission handler that raises `NotImplementedError` is left out, as no tensor holds the original's None. Such a reward
  handler adds 0, with a warning.
- The released layout is read, with its own last frame, where MineRL's later loader repeats the frame before. The stream
  `tempting_capers_shapeshifter-14` has lost its actions, and is left out with a warning.
"""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import episodepipes as ep
from episodepipes.recipes._listing import list_items
from episodepipes.recipes._minerl_recordings import GROUPS, Handler, Handlers, Url, recordings

__all__ = ["sequences", "transitions"]

Batch = dict[str, Any]

_CHECKED = 100  # recordings; the results of later ones may have to be computed again


def _as_sequences(batch: Batch) -> Batch:
    return {group: {} for group in GROUPS} | batch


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
    executor: Literal["threads", "processes"] | Executor = "processes",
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
    episodes, fields = recordings(url, handlers, None, max_errors, workers, storage_options)
    windows = episodes | ep.segment(max_sequence_len, drop_last=True)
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
    for episode in list_items(episodes | ep.take(_CHECKED)):
        released = "tick" not in episode
        if shift and released:
            raise ValueError(f"{episode.location!r}: a released recording is shifted already; leave shift out.")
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
    executor: Literal["threads", "processes"] | Executor = "processes",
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

    "discount" is `gamma` to the power of the ticks in between, and is absent with `original_offsets`. "elapsed" is the
    first tick, and "done" says whether the next observation is the last. A transition stops short of a tick that was
    cut out, with "done" false.
    """
    if shift and original_offsets:
        raise ValueError("shift changes the offsets, so it cannot go with original_offsets.")
    returns = ep.n_step(nsteps, gamma, offset=1 if shift else 0, terminal=None, observation="pov")
    handlers = observables, actionables, mission_handlers
    episodes, fields = recordings(url, handlers, rewards, max_errors, workers, storage_options)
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
