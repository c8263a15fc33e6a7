"""Each message's time: that of its capture if its stamp is usable, and else that of its logging.

In a bag that was played and recorded again, or made in simulated time, most stamps are far from the times of logging.
Their clock then rules, and the times of logging are moved onto it.
"""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from episodepipes.extending import Array, Ints, SavedTable
from episodepipes.formats.bags.decoders import decoder_of
from episodepipes.formats.bags.topic import Topic

_LONGEST_DELAY = 2 * 10**9  # nanoseconds between capture and logging, beyond which a stamp is of another clock
_LONGEST_LEAD = 2 * 10**8  # by which a stamp may be after its logging, as clocks are never set quite alike
_AT_ONCE = 10**7  # within which messages of one stamp are parts of one reading
_MOST_REORDERED = 16  # frames of a video that may be logged after one that is shown later
_SMOOTHED = 9  # messages whose median lag stands for them all


class StampLag(NamedTuple):
    """By how much a topic's last message was logged after its stamp."""

    topic: str
    messages: int
    lag: int


def choose_reference(stamped: Sequence[StampLag]) -> str | None:
    """The busiest topic on the clock that most stamps are of, unless that is the recorder's own."""

    def rank(own: StampLag) -> tuple[int, int]:
        return sum(other.messages for other in stamped if abs(other.lag - own.lag) < _LONGEST_DELAY), own.messages

    best = max(stamped, key=rank, default=None)
    all_lead = all(own.lag < -_LONGEST_LEAD for own in stamped)
    return best.topic if best and (all_lead or abs(best.lag) >= _LONGEST_DELAY) else None


def has_leading_stamp(topic: Topic) -> bool:
    """Whether messages start with a ROS header, whose stamp is four bytes in: after CDR's mark or ROS 1's counter."""
    leading = {"cdr": ["stamp", "frame_id"], "ros1": ["seq", "stamp", "frame_id"]}.get(topic.channel.encoding)
    name, first = next(iter(decoder_of(topic.channel, topic.recording.types).outline().items()), ("", None))
    return name == "header" and isinstance(first, dict) and list(first) == leading


def read_stamps(topic: Topic) -> Ints:
    """Each message's stamp, or zero. Of large messages, only the start is read if that has it."""
    rows, stamps = np.arange(len(topic.logged)), np.zeros(len(topic.logged), np.int64)
    if not has_leading_stamp(topic):
        for batch in topic.decode(rows):
            stamps[batch.rows] = batch.stamps
        return stamps
    for row, head in enumerate(topic.read_heads(rows)):
        form = "<4xII" if topic.channel.encoding == "ros1" else "<4xiI" if head[1:2] == b"\1" else ">4xiI"
        seconds, rest = struct.unpack_from(form, head.ljust(12, b"\0"))
        stamps[row] = seconds * 10**9 + rest
    return stamps


def _find_repeats(topic: Topic, rows: Ints, stamps: Ints) -> tuple[Ints, Array]:
    """For each message: the first in its run of equal stamps, and whether it is news under a stamp that is stuck."""
    places, logged = np.arange(len(rows)), topic.logged[rows]
    firsts = np.maximum.accumulate(np.where(np.diff(stamps, prepend=stamps[:1]) != 0, places, 0))
    late = np.flatnonzero((logged - logged[firsts] > _AT_ONCE) & (stamps > 0))
    contents, compared = np.zeros(len(rows), np.int64), np.union1d(late, firsts[late])
    for some in topic.divide(rows[compared]) if len(late) else ():
        own, compared = np.split(compared, [len(some)])
        contents[own] = [zlib.crc32(payload[4:]) for payload in topic.read(some)]  # ROS 1 starts with a counter
    changed = late[contents[late] != contents[firsts[late]]]
    return firsts, np.isin(firsts, firsts[changed]) & (firsts != places)


def _find_step_back(stamps: Ints, delays: Ints, usable: Array) -> int:
    """The message from which on a sender's clock is set back, or their count. A late message alone is no such step."""
    places = np.flatnonzero(usable)
    steps, own = -np.diff(stamps[places]), delays[places]
    least_after = np.minimum.accumulate(own[::-1])[::-1][1:]
    lasting = (steps > _AT_ONCE) & (least_after - np.minimum.accumulate(own)[:-1] > steps // 2)
    lasting[-_MOST_REORDERED:] = False
    return int(places[lasting.argmax() + 1]) if lasting.any() else len(stamps)


@dataclass(eq=False)
class Timeline:
    """A recording's clock: that of the stamps of `reference`, or else the recorder's."""

    reference: Topic | None

    def convert(self, times: Ints) -> Ints:
        """Move times from the recorder's clock to this one."""
        if self.reference is None:
            return times
        logged, lags = self._lags["logged"], self._lags["lags"]
        drift: Ints = np.interp(times - logged[0], logged - logged[0], lags - lags[0]).astype(np.int64)
        return times - int(lags[0]) - drift

    def choose(self, topic: Topic, rows: Ints, stamps: Ints) -> Ints:
        """The stamps, if most are set, advance and are plausible. Any other gets the usual delay before its logging.

        A message that is sent again keeps its time, and so goes stale.
        """
        converted = self.convert(topic.logged[rows])
        if len(stamps) > 1 and not np.ptp(stamps):
            return converted
        firsts, stuck = _find_repeats(topic, rows, stamps)
        is_set = (stamps > 0) | (np.count_nonzero(stamps) == len(stamps) - 1 > 0)  # a clock may start at zero
        earliest = _LONGEST_DELAY if self.reference else _LONGEST_LEAD  # the reference has a delay of its own
        for candidates in (stamps, self.convert(stamps)):
            delays = (converted - candidates)[firsts]
            usable = is_set & ~stuck & (delays > -earliest) & (delays < _LONGEST_DELAY)
            usable[_find_step_back(stamps, delays, usable) :] = False
            if 2 * usable.sum() > len(stamps) and (len(stamps) == 1 or np.ptp(stamps[usable])):
                return np.where(usable, candidates, converted - int(np.median(delays[usable])))
        return converted

    @cached_property
    def _lags(self) -> SavedTable:
        assert self.reference is not None
        return self.reference.recording.index(("lags", self.reference.channel.topic), self._measure_lags)

    def _measure_lags(self) -> SavedTable:
        topic = self.reference
        assert topic is not None
        with topic.explaining():
            stamps = read_stamps(topic)
        logged, lags = topic.logged[stamps > 0], (topic.logged - stamps)[stamps > 0]
        size = min(len(lags) // 40 * 2 + 1, _SMOOTHED)
        groups = [np.sort(values[: len(lags) // size * size].reshape(-1, size)) for values in (logged, lags)]
        return {"logged": groups[0][:, size // 2].copy(), "lags": groups[1][:, size // 2].copy()}
