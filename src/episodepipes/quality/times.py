"""Times that run backwards or leave gaps."""

from collections.abc import Iterator, Sequence

import numpy as np

from episodepipes.core.clocks import SECOND, find_gaps
from episodepipes.core.episode import Episode
from episodepipes.core.inference import infer_quantity
from episodepipes.core.streams import SeenStream, list_streams
from episodepipes.quality.findings import Finding, make_finding, mention_more
from episodepipes.quality.series import find_runs

_GAP = 2.5  # usual intervals, so that one lost step is none
_FEWEST_ROWS = 20  # from which a stream shows a rate
_MOST_GAPS = 0.05  # a share of its rows, beyond which it is sent when something happens
_SLACK = SECOND  # by which a recorder may start and stop its streams apart


def check_times(episode: Episode, key: str, *, gaps: bool) -> Iterator[Finding]:
    """Check a key that holds times. Only the steps' own "timestamp" may not repeat, since a slower stream's is held."""
    if any(episode.schema[name].clock for name in episode):
        return  # its streams have the times that count
    times = episode[key][: len(episode)].ravel()
    intervals = np.diff(times.astype(np.float64 if times.dtype.kind == "f" else np.int64))
    if key == "t" and (intervals < 0).mean() > 0.1:
        return  # a temperature, perhaps
    if len(wrong := np.flatnonzero(intervals <= 0 if key == "timestamp" else intervals < 0)):
        step = int(wrong[0]) + 1
        text = f"time does not advance, from {times[step - 1]!s} to {times[step]!s}{mention_more(len(wrong))}"
        yield make_finding("backward", episode.location, key, range(step, step + 1), text)
    elif gaps and (intervals > 0).any():
        usual = np.quantile(intervals[intervals > 0], 0.75, method="lower")
        if len(late := np.flatnonzero(intervals > _GAP * usual)):
            step = int(late[intervals[late].argmax()]) + 1
            text = f"a gap of {intervals[step - 1] / usual:.1f} usual intervals{mention_more(len(late))}"
            yield make_finding("gap", episode.location, key, range(step, step + 1), text)


def check_streams(episode: Episode, keys: Sequence[str]) -> Iterator[Finding]:
    """Check the streams of these keys, each under its first key. Commands may come and go as they like."""
    for name, stream in list_streams(episode).items():
        key = next((key for key in keys if episode.schema[key].clock == name), None)
        if key and infer_quantity(name) != "command" and np.isfinite(stream.timing.tolerance):
            for kind, steps, text in _find_lapses(stream):
                yield make_finding(kind, episode.location, key, steps, text)


def _find_lapses(stream: SeenStream) -> Iterator[tuple[str, range, str]]:
    def cover(start: int, stop: int) -> range:
        first = min(int(stream.at.searchsorted(start, "right")), len(stream.at) - 1)
        return range(first, max(int(stream.at.searchsorted(stop)), first + 1))

    clock, first, last = stream.timing.own, stream.at.min(), stream.at.max()
    times, gaps = clock.ascending, find_gaps(clock.ascending)
    if len(times) < _FEWEST_ROWS or len(gaps) > _MOST_GAPS * len(times):
        return
    silences = [(times[row], times[row + 1]) for row in gaps if times[row] < last and times[row + 1] > first]
    for run in find_runs(~stream.fresh):
        start, stop = stream.at[run[0]], stream.at[run[-1]]
        silences += [(start, stop)] if stop - start > _SLACK and (stop < times[0] or start > times[-1]) else []
    if silences:
        start, stop = max(silences, key=lambda silence: silence[1] - silence[0])
        yield (
            "gap",
            cover(start, stop),
            f"has no message for {(stop - start) / SECOND:.3g} s{mention_more(len(silences))}",
        )
    backs = -np.diff(clock.of_rows) * (clock.of_rows[:-1] >= first) * (clock.of_rows[1:] <= last)
    if backs.max() > clock.lifetime:  # two senders on one topic interleave by less
        time = clock.of_rows[backs.argmax()]
        yield "backward", cover(time, time), f"its time goes back by {backs.max() / SECOND:.3g} s."
