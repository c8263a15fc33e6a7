"""A batch of a `mix` with a buffer, read pipe by pipe, so that the rows of files can be read many batches ahead."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from episodepipes.base.errors import DataError
from episodepipes.base.session import current_workspace, leave_note
from episodepipes.core.arrays import Ints
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import MixPart, Windows
from episodepipes.reading.review import Findings
from episodepipes.reading.takes import Entry


class Reading(NamedTuple):
    """What came of reading some windows."""

    entries: dict[str, Entry]
    timed: Collection[str]
    """The entries in which time comes before the rows."""
    findings: Findings
    room: int
    """How many such batches are worth reading as one."""


Read = Callable[[Windows, float], Reading]
"""Reads windows as one batch, and is told how many batches they stand for."""


class _Share(NamedTuple):
    """The rows of a reading, from `first` on, that fill these `places` of a batch."""

    places: Ints
    reading: Reading
    first: int = 0
    is_new: bool = True


class PartsReader:
    """Keeps what it has read of a pipe's stock for as long as that lasts."""

    def __init__(self) -> None:
        self._ahead: WeakKeyDictionary[Windows, tuple[range, Reading]] = WeakKeyDictionary()
        self._rooms: WeakKeyDictionary[EpisodeTable, int] = WeakKeyDictionary()

    def read(self, windows: Windows, read: Read, link: int) -> dict[str, Entry] | None:
        """The batch's entries. None if its parts fail or are unlike: reading it whole then masks or says why."""
        try:
            shares = [self._read_part(part, read, len(windows)) for part in windows.parts]
        except DataError:
            return None
        lead = shares[0].reading
        for _, other, _, _ in shares[1:]:
            if other.findings.layouts != lead.findings.layouts or other.entries.keys() != lead.entries.keys():
                return None
        for share in shares:
            if share.is_new:
                leave_note(link, share.reading.findings)
        return _join_shares(shares, len(windows))

    def _read_part(self, part: MixPart, read: Read, batch_size: int) -> _Share:
        places, windows, _ = part
        assert isinstance(windows, Windows)
        if part.stock is None:
            return _Share(places, read(windows, 1))
        stock, first = part.stock
        if (ahead := self._ahead.get(stock)) is not None and first in ahead[0] and first + len(places) <= ahead[0].stop:
            return _Share(places, ahead[1], first - ahead[0].start, is_new=False)
        if (room := self._rooms.pop(stock.table, 1)) > 1:
            stretch = range(first, min(first + room * batch_size, len(stock)))
            with suppress(Exception):  # it comes again in the batch that is at fault
                reading = read(stock[stretch.start : stretch.stop], len(stretch) / batch_size)
                self._ahead[stock], self._rooms[stock.table] = (stretch, reading), reading.room
                return _Share(places, reading)
        reading = read(windows, len(places) / batch_size)
        self._rooms[stock.table] = reading.room
        return _Share(places, reading)


def _join_shares(shares: list[_Share], count: int) -> dict[str, Entry]:
    lead, workspace, joined = shares[0].reading, current_workspace(), {}
    assert workspace is not None
    for name, (model, finish) in lead.entries.items():
        axis = 2 if name in lead.timed else 1
        out = workspace.memory.empty((*model.shape[:axis], count, *model.shape[axis + 1 :]), model.dtype)
        by_row = out[0].swapaxes(0, axis - 1)
        for places, reading, first, _ in shares:
            by_row[places] = reading.entries[name][0][0].swapaxes(0, axis - 1)[first : first + len(places)]
        joined[name] = out, finish
    return joined
