"""Episodes from CALVIN as it is published."""

from collections.abc import Mapping, Sequence
from typing import Any

from episodepipes.formats.calvin.format import ANNOTATIONS, Calvin
from episodepipes.pipes.read import read


def read_calvin(
    keys: Sequence[str] | None = None,
    *,
    annotations: str = ANNOTATIONS,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open a folder of CALVIN's `episode_0000000.npz` files, each one step, as an episode for each language annotation.

    The folder may also hold `training` and `validation`, which come in that order. Episodes may overlap, and steps with
    no annotation are in none. Meta holds the "instruction", the name of its "task", and its "embedding" if it has one.
    `keys` leaves all other arrays out, and `annotations` is the path of another file of them within each split.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_calvin
    >>> write_calvin(folder / "training", [4, 6])
    >>> [(len(episode), episode.meta["instruction"]) for episode in ep.source([folder]) | ep.read_calvin(["actions"])]
    [(4, 'follow ball 0'), (6, 'follow ball 1')]
    """
    format = Calvin(keys, annotations=annotations)
    return read(format, max_errors=max_errors, storage_options=storage_options)
