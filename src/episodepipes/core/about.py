"""What a dataset declares of itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from episodepipes.storage.file import File


@dataclass(frozen=True, eq=False)
class About:
    """A format may give all its episodes one, for `describe` and for writers.

    `names` has the names of each key's dimensions, and `statistics` is a file that `Stats.load` opens.
    """

    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tasks: Sequence[str] = ()
    statistics: File | None = None
    stored_as: Mapping[str, str] = field(default_factory=dict)
    """For the keys that were renamed: their names in all of the above."""

    def original(self, key: str) -> str:
        return self.stored_as.get(key, key)
