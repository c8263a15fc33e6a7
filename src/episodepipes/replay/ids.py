"""Whose rows a batch's `segment_id` names.

Files number their episodes from 0. A buffer marks the numbers of the episodes that it gives for sampling: they lie
below -1, and their low bits say which buffer it is. The mark is in the value, so it survives any conversion, and it
fits 32 bits for the first 2**24 episodes.

    -2 - number =  mark // 64 | episode, or environment after concat | 1 after concat | mark % 64
    from bit       56           7                                      6                0
"""

import itertools
import operator
import os
import secrets
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout, as_array
from episodepipes.core.segment_ids import widen_ids
from episodepipes.replay.lanes import EXTENDED, LANES
from episodepipes.replay.store import StepStore

_MARKS = 64  # that fit the low bits, and that buffers take in turn
_JOINED, _PLACE, _FURTHER_MARKS = 2**6, 2**7, 2**56
_PLACE_BITS = _FURTHER_MARKS - _JOINED
_REMEMBERED = 2**16  # batches whose numbers have no mark

_lock, _turns = threading.RLock(), itertools.count()
_holders: "WeakSet[Owner]" = WeakSet()
_last_lineages: dict[int, int] = {}


class NamedRows(NamedTuple):
    """The rows of a batch, as a store numbers them. Those that are not the buffer's have the number -1."""

    numbers: Ints
    starts: Ints
    foreign: Array
    """Which rows are of other sources. Masked rows are nobody's."""


class Owner:
    """A buffer's mark. Buffers of one `lineage` were loaded from one another, so their ids name the same steps."""

    def __init__(self, lineage: int | None = None) -> None:
        self.lineage = secrets.randbits(62) if lineage is None else lineage
        self.mark: int | None = None
        self.turn = next(_turns)
        self._unmarked_batches: dict[int, None] = {}
        self._stored_unmarked = False

    @classmethod
    def of_folder(cls, path: str) -> "Owner":
        """The owner of a buffer with a folder. It takes its mark at once, to get that of the folder's last buffer."""
        owner = cls(hash(os.path.realpath(path)))
        owner.take_mark()
        return owner

    @classmethod
    def load(cls, state: Mapping[str, Any] | None) -> "Owner":
        """The owner of a saved buffer, with its mark unless an unrelated buffer has that by now."""
        if state is None:  # saved before there were marks, as were any ids that lie beside it
            owner = cls()
            owner._stored_unmarked = True
            return owner
        owner = cls(operator.index(state["lineage"]))
        if (mark := state["mark"]) is not None:
            if not 0 <= operator.index(mark) < _MARKS * (2**63 // _FURTHER_MARKS):
                raise ValueError(f"{mark} is no mark of a buffer")
            with _lock:
                if all(other.lineage == owner.lineage for other in _holders if other.mark == mark):
                    owner._hold(int(mark))
        return owner

    def state(self) -> dict[str, int | None]:
        return {"lineage": self.lineage, "mark": self.mark}

    @staticmethod
    def tell_apart(owners: "Iterable[Owner]") -> None:
        """Give a mark of its own to each later copy among buffers whose rows come in one batch."""
        lineages = set()
        for owner in sorted(set(owners), key=lambda owner: owner.turn):
            if owner.lineage in lineages:
                owner.lineage, owner.mark = secrets.randbits(62), None
            lineages.add(owner.lineage)

    def _hold(self, mark: int) -> None:
        self.mark, _last_lineages[mark] = mark, self.lineage
        _holders.add(self)

    def take_mark(self) -> int:
        """Take a free mark. Marks go round, so that a dropped buffer's ids do not pass for those of the next."""
        with _lock:
            taken = {other.mark for other in _holders if other.lineage != self.lineage}
            earlier = [mark for mark, lineage in _last_lineages.items() if lineage == self.lineage]
            unused = [mark for mark in range(_MARKS) if mark not in _last_lineages]
            oldest_first = [mark for mark in _last_lineages if mark < _MARKS]
            marks = itertools.chain(earlier, unused, oldest_first, itertools.count())
            mark = next(mark for mark in marks if mark not in taken)
            _last_lineages.pop(mark, None)
            self._hold(mark)
        self._stored_unmarked = False
        return mark

    def mark_numbers(self, numbers: Ints, joined: bool) -> Ints:
        """The numbers under which a store's episodes, or its `joined` environments, come in a batch."""
        bits = _mark_bits(self.take_mark() if self.mark is None else self.mark)
        if joined:
            numbers, bits = np.where(numbers == LANES + EXTENDED, 0, numbers - LANES + 1), bits + _JOINED
        return -2 - bits - numbers * _PLACE

    def note_unmarked(self, segment_ids: Any) -> None:
        """Remember a batch of `buffer.episodes()`, whose ids look like those of files."""
        self._unmarked_batches[hash(_check_ids(segment_ids).tobytes())] = None
        if len(self._unmarked_batches) > _REMEMBERED:
            self._unmarked_batches.pop(next(iter(self._unmarked_batches)), None)

    def find_rows(self, segment_ids: Any, store: StepStore) -> NamedRows:
        ids = _check_ids(segment_ids)
        numbers, starts = ids.T
        if self._unmarked_are_own(ids, store):
            return NamedRows(numbers, starts, np.zeros(len(ids), bool))
        codes = -2 - numbers
        own = np.zeros(len(ids), bool) if self.mark is None else codes & ~_PLACE_BITS == _mark_bits(self.mark)
        places = (codes & _PLACE_BITS) // _PLACE
        if (joined := codes & _JOINED > 0).any():
            places = np.where(joined, LANES + np.where(places == 0, EXTENDED, places - 1), places)
        if own.all():
            return NamedRows(places, starts, ~own)
        return NamedRows(np.where(own, places, -1), starts, ~own & (ids != -1).any(axis=1))

    def _unmarked_are_own(self, ids: Ints, store: StepStore) -> bool:
        if not (self._stored_unmarked or self._unmarked_batches) or (ids[:, 0] < -1).any():
            return False
        if self._stored_unmarked or hash(ids.tobytes()) in self._unmarked_batches:
            return True
        numbers, starts = ids[ids[:, 0] >= 0].T
        if len(numbers) and store.slots_at(numbers, starts).all():
            raise DataError(
                "These segment ids may be of files or part of a batch of buffer.episodes(), which numbers its episodes "
                "as files do. To go through a buffer with ids that say whose they are, start that pipe with "
                "ep.merge([buffer.episodes()])."
            )
        return False


def _mark_bits(mark: int) -> int:
    further, low = divmod(mark, _MARKS)
    return further * _FURTHER_MARKS + low


def find_ids(given: Any) -> Any:
    """The segment ids of a batch, or those that were given alone."""
    if not isinstance(given, Mapping):
        return given
    if "segment_id" not in given:
        raise KeyError('The batch has no "segment_id"; if collate has given that another name, pass that entry.')
    return given["segment_id"]


def _check_ids(segment_ids: Any) -> Ints:
    """The ids, with a row for each step of packed ones."""
    ids = as_array(segment_ids)
    ids = ids.reshape(-1, ids.shape[2]) if ids.ndim == 3 else ids
    if ids.size and (ids.shape[1:] not in ((2,), (3,)) or ids.dtype.kind not in "iu"):
        raise ValueError(f"segment_ids must be whole numbers of shape [B, 2], not {Layout(ids.shape, ids.dtype)}.")
    return widen_ids(ids.astype(np.int64)) if ids.size else np.empty((0, 2), np.int64)
