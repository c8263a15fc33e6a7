"""Episodes from CALVIN as it is published."""

from dataclasses import dataclass

from episodepipes.formats.calvin.format import Calvin
from episodepipes.pipes.read import Reader


@dataclass(eq=False)
class read_calvin(Reader, Calvin):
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

    _one_by_one_ = "read_calvin"
