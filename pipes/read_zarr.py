"""Episodes from Zarr."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from episodepipes.formats.common.named_arrays import MAX_BYTES
from episodepipes.formats.zarr.format import Zarr
from episodepipes.pipes.read import read


def read_zarr(
    keys: Collection[str] | None = None,
    *,
    meta: Sequence[str] = (),
    optional: Sequence[str] = (),
    length_from: str | None = None,
    max_bytes: int = MAX_BYTES,
    missing: Literal["auto", "fill", "warn", "error"] = "auto",
    tail: Literal["error", "keep", "drop"] = "error",
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each Zarr store, of version 2 or 3, as its episodes. An item is a group's folder, or a zip of a store.

    With `meta/episode_ends`, as diffusion_policy and UMI write, the keys are the arrays in `data`. Otherwise each
    group such as "episode_3" is an episode, or else the whole store is one, which `cut` can divide.

    - `missing` is for a chunk that is not there. By default it is the fill value in a key of one number a step, and in
      any other key an error when it is read. "fill" fills all, "warn" also reports them, and "error" fills none.
    - `tail` is for steps beyond the last of `episode_ends`: "keep" them as an episode, or "drop" them.
    - The other arguments are those of `read_npz`.

    The root's attributes are meta, and so are arrays beside the episodes' groups. Rows of bytes that are JPEGs or PNGs
    come decoded. A chunk is decoded whole and cached; of a Blosc chunk of large steps, only the wanted ones are.

    The codecs are Blosc, zstd, LZ4, zlib, gzip, bz2, LZMA, the checksums, the numeric filters, text, JPEG, JPEG 2000,
    JPEG XL, PNG and WebP. Any other is refused, since some can run code.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_zarr
    >>> write_zarr(folder / "push.zarr", [4, 6])
    >>> [episode["action"].shape for episode in ep.source([folder / "push.zarr"]) | ep.read_zarr()]
    [(4, 2), (6, 2)]
    """
    format = Zarr(
        keys, meta=meta, optional=optional, length_from=length_from, max_bytes=max_bytes, missing=missing, tail=tail
    )
    return read(format, max_errors=max_errors, storage_options=storage_options)
