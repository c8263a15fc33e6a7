"""Giving keys other names."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from episodepipes.base.errors import DataError, quoted
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.episode import Episode
from episodepipes.core.renaming import find_keys, rename_keys


@dataclass(eq=False)
class rename(EpisodeMap):
    """Rename keys or groups of keys, from old to new. A missing key, or two keys under one name, is an error.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"image": [1], "reward": [0.0]})
    >>> list((ep.source([episode]) | ep.rename({"image": "observation"})).peek())
    ['observation', 'reward']
    """

    names: Mapping[str, str]

    stepwise = True

    def __post_init__(self) -> None:
        if not isinstance(self.names, Mapping):
            raise TypeError(f"rename takes a mapping from old names to new ones, not {self.names!r}.")

    def edit(self, episode: Episode) -> Episode:
        names = {key: key for key in (*episode.columns, *episode.meta_columns)}
        for old, new in self.names.items():
            names.update({key: new + key.removeprefix(old) for key in find_keys(episode, old)})
        for new, count in Counter(names.values()).items():
            if count > 1:
                clashing = [old for old in names if names[old] == new]
                raise DataError(f'{episode.location}: {quoted(clashing)} would all be named "{new}".')
        return rename_keys(episode, names)
