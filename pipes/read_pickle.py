"""Episodes from pickled lists."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from episodepipes.formats.common.named_arrays import MAX_BYTES
from episodepipes.formats.pickle_lists.format import EpisodeLists
from episodepipes.pipes.read import read


def read_pickle(
    keys: Collection[str] | None = None,
    *,
    meta: Sequence[str] = (),
    optional: Sequence[str] = (),
    length_from: str | None = None,
    max_bytes: int = MAX_BYTES,
    items: Literal["episodes", "steps"] | None = None,
    fields: Sequence[str] | None = None,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each pickled list of episodes: a `.pkl`, a `.pt`, or an npz with one array of objects. No code is run.

    An episode is a dict of arrays, or a list of steps; a file may also hold just one. Its length is that of its
    actions. Tensors in a `.pt` are read when they are wanted, and all else stays in memory.

    - `items` says whether the list holds "episodes" or "steps". An error asks for it where the shapes do not tell.
    - `fields` names the parts of steps or episodes that are tuples.
    - The other arguments are those of `read_npz`.

    A key that only some steps have is an error unless `keys` leaves it out; under "infos", the other steps get None.
    One plain array in an `.npy` is named "value".

    >>> import pickle, numpy as np, episodepipes as ep
    >>> _ = (folder / "demos.pkl").write_bytes(pickle.dumps([{"action": np.zeros((n, 2))} for n in (4, 6)]))
    >>> [len(episode) for episode in ep.list_files(folder) | ep.read_pickle()]
    [4, 6]
    """
    format = EpisodeLists(
        keys, meta=meta, optional=optional, length_from=length_from, max_bytes=max_bytes, items=items, fields=fields
    )
    return read(format, max_errors=max_errors, storage_options=storage_options)
