"""Episodes from Zarr."""

from dataclasses import dataclass

from episodepipes.formats.zarr.format import Zarr
from episodepipes.pipes.read import Reader


@dataclass(eq=False)
class read_zarr(Reader, Zarr):
    """Open each Zarr store, of version 2 or 3, as its episodes. An item is a group's folder, or a zip of a store.

    With `meta/episode_ends`, as diffusion_policy and UMI write, the keys are the arrays in `data`. Otherwise each
    group such as "episode_3" is an episode, or else the whole store is one, which `cut` can divide.

    - `missing` is for a chunk that is not there. By default it is the fill value in a key of one number a step, and in
      any other key an error when it is read. "fill" fills all, "warn" also reports them, and "error" fills none.
    - `tail` is for steps beyond the last of `episode_ends`: "keep" them as an episode, or "drop" them.
    - The other arguments are those of `read_npz`.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_zarr
    >>> write_zarr(folder / "push.zarr", [4, 6])
    >>> [episode["action"].shape for episode in ep.source([folder / "push.zarr"]) | ep.read_zarr()]
    [(4, 2), (6, 2)]
    """
