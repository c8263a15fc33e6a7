"""Where a pipe is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from episodepipes.base.errors import DataError
from episodepipes.base.meter import Meter
from episodepipes.runtime.choice import Choice


@dataclass
class Cursor:
    epoch: int = 0
    position: int = 0
    start: int = 0
    """The position at which this iteration began."""
    previous: int = 0
    """The position before the latest item."""
    yielded: bool = False
    """Whether the position came from iterating, so that a new iterator starts the next epoch."""
    waited: float = 0.0
    meter: Meter = field(default_factory=Meter)
    skipped: dict[str, DataError] = field(default_factory=dict)
    choices: dict[int, Choice] = field(default_factory=dict)
    fingerprints: dict[int, str] = field(default_factory=dict)
    """The fingerprint of the latest epoch that was opened, as JSON. torchdata asks for the state after every item."""
    eras: dict[int, int] = field(default_factory=dict)
    """Whose order an epoch has, if a state of an older release was loaded for it. All others have today's, era 0."""
    fetcher: Callable[[], Any] | None = None
    """A weak reference to Lightning's reader of batches, if that made the iterator."""

    def upcoming(self) -> tuple[int, int]:
        """The epoch and position at which a new iterator would start."""
        return (self.epoch + 1, 0) if self.yielded else (self.epoch, self.position)

    def move(self, epoch: int, position: int) -> None:
        self.epoch, self.yielded = epoch, False
        self.position = self.start = self.previous = position

    def advance(self, position: int) -> None:
        self.previous, self.position, self.yielded = self.position, position, True
