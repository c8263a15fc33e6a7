"""Keeping some keys."""

from collections.abc import Sequence

from episodepipes.base.names import as_names
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.episode import Episode
from episodepipes.core.renaming import find_keys, rename_keys


class select(EpisodeMap):
    """Keep only these keys, per step or meta. "obs" also selects "obs/image". A missing key is an error.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"obs": {"x": [1], "y": [2]}, "reward": [0.0]})
    >>> list((ep.source([episode]) | ep.select("obs")).peek())
    ['obs/x', 'obs/y']
    """

    stepwise = True

    def __init__(self, *keys: str | Sequence[str]) -> None:
        self.keys = [name for key in keys for name in as_names(key)]
        if not self.keys:
            raise ValueError("select needs at least one key.")

    def __str__(self) -> str:
        return f"select({self.keys})"

    def edit(self, episode: Episode) -> Episode:
        return rename_keys(episode, {key: key for name in self.keys for key in find_keys(episode, name)})
