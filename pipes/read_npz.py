"""Episodes from npz files."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from episodepipes.formats.common.named_arrays import MAX_BYTES
from episodepipes.formats.npz.format import Npz
from episodepipes.pipes.read import read


def read_npz(
    keys: Collection[str] | None = None,
    *,
    meta: Sequence[str] = (),
    optional: Sequence[str] = (),
    length_from: str | None = None,
    max_bytes: int = MAX_BYTES,
    verify: bool = False,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each npz file as a lazy episode. Only headers are read, once; arrays are read when asked for.

    - Arrays with a first axis are columns and must be equally long. Scalars, and the keys in `meta`, are meta.
    - `length_from` names the array that sets the length. One with a row more is then a column too, one with a row
      fewer is an error, and any other is meta.
    - `keys` leaves all other arrays out. A name in it or in `meta` must be there, unless it is also in `optional`.
    - `verify=True` reads large uncompressed arrays whole, like all others, so that their checksums are checked.
    - An array that claims more than `max_bytes` is refused.
    - Up to `max_errors` damaged files are skipped, each with a warning and an entry in `pipe.skipped`.
    - `storage_options` serves items that are URLs; files from `list_files` bring their own.

    A name in `keys` or `meta` may be a group, as "info" is for "info/score". An array of one row or none is meta beside
    longer ones, unless it is all the actions, rewards or observations. The values are those of `np.load`, in native
    byte order, and members that are not npy are ignored. Refused are a size that the zip contradicts, encryption, any
    compression but deflate, and npy version 3.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez_compressed(folder / "0.npz", reward=np.arange(4), seed=7)
    >>> episode = (ep.list_files(folder, "*.npz") | ep.read_npz()).peek()
    >>> episode.id, episode["reward"][1:3], int(episode.meta["seed"])
    ('0.npz', array([1, 2]), 7)
    """
    format = Npz(keys, meta=meta, optional=optional, length_from=length_from, max_bytes=max_bytes, verify=verify)
    return read(format, max_errors=max_errors, storage_options=storage_options)
