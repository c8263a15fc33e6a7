"""DIAMOND's segments, from its Atari and CS:GO datasets and those of the fork that adds `states` and `ego_state`.

Beyond what the manual lists, it differs from the original in these ways:

- `states`, `ego_state` and the full frames are optional. The fork fails without them, yet leaves the first two out.
- With `chunk_size=1` no step is left out, where the original drops each last one. Too short an episode is warned of.
- `sample_weights` need not sum to 1, and apply also to a dataset that is marked static.
- `info.pt` is optional, where the original takes a folder without it for empty. Steps that it lists and the files lack
  are an error, and so is a gap in the ids.
"""

import os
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
from episodepipes.transforms import channels_first, flip_channels, scale_pixels

__all__ = ["collate_segments", "episodes", "make_segment", "sample", "traverse"]

Url = str | os.PathLike[str]
Batch = dict[str, Any]
Ints = NDArray[np.int64]


def episodes(
    url: Url,
    *,
    full_res: Url | None = None,
    full_res_bgr: bool = True,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> ep.Pipe[ep.Episode]:
    """One split's episodes in order, as stored, each with its id as `number` and its `info` in `meta["info/..."]`.

    With `full_res`, the folder of HDF5 recordings, each also has its `[H, W, 3]` frames under that key.
    Up to `max_errors` ids may be missing.
    """
    files = list_items(ep.list_files(url, "**/*.pt", storage_options=storage_options))
    found = ep.source(_number_files(url, files, max_errors)) | ep.read_torch(meta=["info"])
    _check_against_info([file for file in files if file.id == "info.pt"], found)
    if full_res is None:
        return found
    recordings = ep.list_files(full_res, "**/*.hdf5", storage_options=storage_options)
    named = {"/".join(file.url.split("/")[-2:]): file for file in recordings}
    key = "full_res_bgr" if full_res_bgr else "full_res"
    return found | ep.join(partial(_find_recording, named, full_res), ep.read_hdf5({key: "frame_{step}_x"}))


def _number_files(url: Url, files: list[ep.File], max_errors: int) -> list[ep.File]:
    found: dict[int, ep.File] = {}
    for file in files:
        stem = file.name.removesuffix(".pt")
        if stem.isdecimal() and (other := found.setdefault(int(stem), file)) is not file:
            raise ep.DataError(f"{other} and {file} have one id; give the folder of one split, such as train.")
    if not found:
        raise ep.DataError(f"{url}: holds no episode, such as 000/00/0/0.pt.")
    if absent := max(found) + 1 - len(found):
        first = next(id for id in range(max(found)) if id not in found)
        gap = f"{url}: {absent} episodes are missing, from {first}.pt on"
        if absent > max_errors:
            raise ep.DataError(f"{gap}. To go on without them, pass max_errors={absent}.")
        warnings.warn(f"{gap}.", ep.DataWarning, stacklevel=4)
    return [replace(found[id], number=id) for id in sorted(found)]


def _check_against_info(info: list[ep.File], found: ep.Pipe[ep.Episode]) -> None:
    """Episodes are saved before `info.pt`, so a run that was killed may have more steps than it lists, never fewer."""
    for listing in list_items(ep.source(info) | ep.read_torch(keys=["lengths"])):
        lengths = {episode.number: len(episode) for episode in list_items(found)}
        for id, length in enumerate(listing["lengths"]):
            if lengths.get(id, 0) < length:
                has = f"has {lengths[id]}" if id in lengths else "is missing"
                raise ep.DataError(
                    f"{listing.location}: lists {length} steps for {id}.pt, which {has}; if that is meant, delete it."
                )


def _find_recording(named: Mapping[str, ep.File], folder: Url, episode: ep.Episode) -> ep.File:
    if (name := episode.meta["info/original_file_id"]) not in named:
        raise ep.DataError(f'{episode.location} has no partner: "{name}" is not below {folder}.')
    return named[name]


def _collate(episode: ep.Episode, **options: Any) -> ep.collate:
    to_unit = scale_pixels(-1, 1)
    fields = {key: ep.Field(key) for key in episode} | {"obs": ep.Field("obs", transform=to_unit)}
    if "full_res" in fields:
        fields["full_res"] = ep.Field("full_res", transform=[channels_first, to_unit])
    if fields.pop("full_res_bgr", None):
        fields["full_res"] = ep.Field("full_res_bgr", transform=[flip_channels, channels_first, to_unit])
    return ep.collate(fields, mask="mask_padding", **options)


def make_segment(episode: ep.Episode, start: int, stop: int, *, should_pad: bool = True) -> Batch:
    """Steps `[start, stop)` of one of `episodes`, as one row of a batch. What lies outside it is padding."""
    if not max(start, 0) < min(stop, len(episode)):
        raise ValueError(f"{episode.location!r}: [{start}, {stop}) covers none of its {len(episode)} steps.")
    if not should_pad and (start < 0 or stop > len(episode)):
        raise ValueError(f"{episode.location!r}: [{start}, {stop}) reaches outside its {len(episode)} steps.")
    batch = (ep.source([[ep.Segment(episode, start, stop - start)]]) | _collate(episode, cache_bytes=0)).peek()
    return {key: rows[0] for key, rows in batch.items()}


def collate_segments(segments: Sequence[Batch]) -> Batch:
    """Results of `make_segment`, of one length, as a batch."""
    batch: Batch = torch.utils.data.default_collate(list(segments))
    return batch


def traverse(
    url: Url,
    *,
    batch_size: int,
    chunk_size: int,
    full_res: Url | None = None,
    full_res_bgr: bool = True,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] | Executor | None = None,
    device: torch.device | str | int | None = None,
    cache_bytes: int = 2 * 2**30,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Literal["drop", "pad", "uneven"] = "pad",
) -> ep.Pipe[Batch]:
    """Every episode in order, in chunks that do not overlap. The last is padded, or left out if it has only one step.

    Nothing is random, so `seed` changes nothing. Set `full_res_bgr=False` for recordings that are stored as RGB.
    """
    found = episodes(
        url, full_res=full_res, full_res_bgr=full_res_bgr, max_errors=max_errors, storage_options=storage_options
    )
    batches = (
        found
        | ep.segment(chunk_size, pad="end", min_steps=min(chunk_size, 2))
        | ep.shard(remainder, rank=rank, world_size=world_size)
        | ep.batch(batch_size)
        | _collate(found.peek(), workers=workers, executor=executor, cache_bytes=cache_bytes)
    )
    return batches if device is None else batches | ep.prefetch(device)


def _weigh_episodes(shares: Sequence[float] | None, lengths: Ints) -> NDArray[Any]:
    """Spread each share evenly over one of as many groups of episodes, oldest first; the last takes the rest."""
    if shares is None or len(lengths) < len(shares):
        return lengths
    groups = np.minimum(np.arange(len(lengths)) // (len(lengths) // len(shares)), len(shares) - 1)
    return np.asarray((shares / np.bincount(groups))[groups])


def _draw_starts(size: int, beyond_end: bool, lengths: Ints, below: Any) -> Ints:
    """Draw a step uniformly, and put it at a uniform place in its segment."""
    step, place = below(lengths), below(size)
    return np.asarray(step - place if beyond_end else np.minimum(lengths, step + 1 + place) - size)


def sample(
    url: Url,
    *,
    batch_size: int,
    seq_length: int,
    sample_weights: Sequence[float] | None = None,
    can_sample_beyond_end: bool = False,
    full_res: Url | None = None,
    full_res_bgr: bool = True,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] | Executor | None = None,
    device: torch.device | str | int | None = None,
    cache_bytes: int = 2 * 2**30,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> ep.Pipe[Batch]:
    """Endless random segments, padded on the left, and with `can_sample_beyond_end` on the right too.

    Episodes are as likely as they are long, unless `sample_weights` gives a share to each group of them, oldest first.
    """
    if sample_weights is not None and not len(sample_weights):
        raise ValueError("sample_weights is empty; pass None to weigh episodes by their length.")
    found = episodes(
        url, full_res=full_res, full_res_bgr=full_res_bgr, max_errors=max_errors, storage_options=storage_options
    )
    starts = partial(_draw_starts, seq_length, can_sample_beyond_end)
    batches = (
        found
        | ep.sample(seq_length, partial(_weigh_episodes, sample_weights), start=starts, pad="both", seed=seed)
        | ep.shard(rank=rank, world_size=world_size)
        | ep.batch(batch_size)
        | _collate(found.peek(), workers=workers, executor=executor, cache_bytes=cache_bytes)
    )
    return batches if device is None else batches | ep.prefetch(device)
