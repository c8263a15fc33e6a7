"""Which frames of a video can be decoded, although some of its messages were lost.

frames     K  1  2  .  4  5  K  1  2       3 was lost, so 4 and 5 are spoilt
stretch    0  0  0     -  -  1  1  1

A gap in the times alone is no loss, since a camera may skip a capture before it encodes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from episodepipes.extending import Array, Ints
from episodepipes.formats.bags.headers import FrameHeader

SPOILT = -1
_ROUND = 16  # frames after which a codec's counter may first come round


def find_stretches(
    headers: Sequence[FrameHeader], times: Ints, may_skip: bool, read_counts: Callable[[], Ints]
) -> Ints:
    """Number the runs of frames that decode from a key frame on. `read_counts` gives the sender's sequence numbers."""
    verdicts = {header.follows for header in headers if not header.is_key}
    is_numbered = True in verdicts or (False in verdicts and not may_skip)
    broken = np.array([is_numbered and header.follows is False for header in headers])
    keys = np.flatnonzero([header.is_key for header in headers])
    if (missing := _count_missing(times)).any():
        for row in np.flatnonzero(broken).tolist():
            while (row := row - 1) > 0 and headers[row].is_recalled:
                broken[row] |= missing[row] > 0
        usual = _find_group_length(keys, missing)
        broken |= _mark_by_counts(read_counts(), missing, usual, is_numbered)
        broken[_find_short_groups(keys, missing, usual, is_numbered, broken)] = True
    stretches, number, opening, is_sound = np.full(len(headers), SPOILT), -1, 0, False
    for row, header in enumerate(headers):
        if header.is_key and (broken[row] or not is_sound):
            number, opening, is_sound = number + 1, row, True
        elif headers[opening].is_open and times[row] < times[opening]:
            continue  # it is built on the frames before the stretch, and no later one is built on it
        elif broken[row]:
            is_sound = False
        if is_sound:
            stretches[row] = number
    return stretches


def _count_missing(times: Ints) -> Ints:
    """How many more frames the usual rate would put before each one."""
    waits = np.diff(np.sort(times), prepend=times.min()).astype(np.float64)
    period = np.median(waits[waits > 0]) if waits.any() else 1
    missing: Ints = np.clip(np.rint(waits / period) - 1, 0, 2**31).astype(np.int64)
    return missing


def _find_group_length(keys: Ints, missing: Ints) -> int:
    """The frames from one key frame to the next, if all groups without a gap agree on that; or else zero."""
    lengths = np.unique(np.diff(keys)[np.diff(missing.cumsum()[keys]) == 0])
    return int(lengths[0]) if len(lengths) == 1 else 0


def _mark_by_counts(counts: Ints, missing: Ints, usual: int, is_numbered: bool) -> Array:
    """Mark the frames before which the sequence numbers jump.

    Some writers count all topics together, and some senders count captures. So there must be a gap too, and the
    codec's own numbers have the last word unless they could have come round.
    """
    lost = np.diff(counts, prepend=counts[:1] - 1) - 1
    marked: Array = (lost > 0) & (missing > 0) & (2 * np.count_nonzero(lost) < len(lost))
    return marked & ((lost % _ROUND == 0) | (lost % (usual or _ROUND) == 0)) if is_numbered else marked


def _find_short_groups(keys: Ints, missing: Ints, usual: int, is_numbered: bool, broken: Array) -> list[int]:
    """The first gap of each group that lacks frames for no known reason. Encoders count frames to their next key."""
    found = []
    for key, stop in zip(keys.tolist(), [*keys[1:].tolist(), len(missing)], strict=True) if usual else ():
        gaps, length = missing[key + 1 : stop + 1], stop - key
        if not gaps.any() or broken[key + 1 : stop].any():
            continue
        if stop == len(missing):  # the last group shows only a key frame that is overdue
            is_short = length > usual and usual not in (gaps + 1).cumsum()
        else:
            is_short = 0 < -length % usual <= gaps.sum() and not (is_numbered and (length - usual) % _ROUND)
        if is_short:
            found.append(key + 1 + int(np.flatnonzero(gaps)[0]))
    return found
