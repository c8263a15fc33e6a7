"""Lining up the arrays of an episode's parts: by their times, or else row by row."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from episodepipes.extending import Column, DataError, Episode, Ints, Rows, Timed, common_length, timed_episode
from episodepipes.formats.common.named_arrays import keys_in_groups, length_key, without_notes
from episodepipes.formats.common.pictures import Pictures, declare_pictures
from episodepipes.formats.folder import times
from episodepipes.formats.folder.names import tell_kind
from episodepipes.formats.folder.parts import Entry, name_part
from episodepipes.formats.tables.json_table import LONGEST_NOTE
from episodepipes.formats.tar.members import Frames
from episodepipes.formats.usual_names import ACTIONS, OBSERVATIONS
from episodepipes.formats.video.columns import FramesColumn

_MATRICES = ((3, 3), (3, 4), (4, 4))
_MOST_CUT = 0.4  # of the longest stream, beyond which its rate is likely to be another
_FEW_ROWS = 3  # that may be cut however short the episode


class Assembly:
    """The `chosen` keys of an episode's `entries`, of which those in `meta` are known not to be per step."""

    def __init__(
        self, location: str, entries: Mapping[str, Entry], chosen: Sequence[str], meta: Collection[str]
    ) -> None:
        self._location, self._entries, self._chosen = location, entries, chosen
        rows = _count_steps({key: entry for key, entry in entries.items() if key not in meta})
        self._times = [entries[key] for key in rows if times.is_times(entries[key])]
        self._columns = {key: entries[key].array.column(per_step=True) for key in chosen if key in rows}
        self._rows = {key: rows[key] for key in self._columns if entries[key] not in self._times}
        """The rows of the keys that must fit each other. Times that fit none of them are meta."""
        self._rows = self._rows or {key: rows[key] for key in self._columns}
        self._cameras = [key for key in self._rows if isinstance(entries[key].array, Frames)]

    def make_episode(self, clock: str | float | None, length_from: str | None, align: str, gaps: bool) -> Episode:
        length = self._find_length(length_from) if align == "exact" else None
        by_times = align == "exact" and length_from is None and (length is None or len(self._times) > 1)
        streams = self._find_streams(in_any_case=length is None or clock is not None) if by_times or clock else []
        if streams:
            episode = timed_episode(streams, clock, location=self._location)
        else:
            if not gaps:
                self._refuse_gaps()
            episode = self._line_up(length, align, clock)
        meta = {key: self._entries[key].array.column(per_step=False) for key in self._chosen if key not in episode}
        pictures = [key for key, column in self._columns.items() if isinstance(column, Pictures | FramesColumn)]
        declared = {key: one for key in self._columns if (one := getattr(self._entries[key].array, "meaning", None))}
        schema = episode.schema.amend({**declared, **declare_pictures(pictures).meanings})
        meta = {**episode.meta_columns, **meta}
        return replace(episode, meta_columns={key: meta[key] for key in meta if key not in episode}, schema=schema)

    def _find_length(self, length_from: str | None) -> int | None:
        """The length, if the keys agree on one. Beside the actions, others may have a final row."""
        if length_from is None and len(set(self._rows.values())) > 1:
            length_from = length_key(self._rows) or next(
                (key for key in self._rows if length_key(key.split("/"))), None
            )
            if length_from is None or len({self._rows[key] for key in self._cameras}) > 1:
                return None
        length = common_length(self._rows, length_from, self._location)
        return length if all(rows - length in (0, 1) for rows in self._rows.values()) else None

    def _find_streams(self, in_any_case: bool) -> list[Timed]:
        """The keys by their times. There are none if a key has no times, or if the rows fit and have one clock."""
        clocks = {entry: found for entry in self._times if (found := times.read_times(entry)) is not None}
        own = {key: times.find_clock(self._entries[key], clocks) for key in self._rows}
        clocks = {entry: clocks[entry] for entry in clocks if entry in own.values()}
        own |= {key: times.find_clock(self._entries[key], clocks) for key in self._columns if key not in own}
        timed: dict[str, Ints] = {}
        for key, clock in own.items():
            column = self._columns[key]
            if clock is not None:
                timed[key] = clocks[clock]
            elif in_any_case and (found := times.read_video_times(column, clocks.values())) is not None:
                timed[key] = found
            elif key in self._rows:
                return []
        is_one_log = len({clock.part for clock in clocks}) == 1 and tell_kind(next(iter(clocks)).part) != "times"
        if not in_any_case and (is_one_log or len({found.tobytes() for found in clocks.values()}) < 2):
            return []
        streams: dict[tuple[str, int], Timed] = {}
        for key, found in timed.items():
            name = key if key in self._cameras else name_part(self._entries[key].part)
            stream = streams.get((name, id(found))) or Timed(name, found, {}, camera=key in self._cameras)
            streams[name, id(found)] = replace(stream, columns={**stream.columns, key: self._columns[key]})
        times.refuse_apart({name: found for name, found in timed.items() if name in self._rows}, self._location)
        return list(streams.values())

    def _refuse_gaps(self) -> None:
        for key in self._rows:
            waits = np.diff(numbers := self._entries[key].numbers)
            if len(late := np.flatnonzero(waits > waits.min(initial=2**62))):
                raise DataError(
                    f'{self._location}: the files of "{key}" go from number {numbers[late[0]]} to '
                    f"{numbers[late[0] + 1]}, so some may be lost. If each file is the next step, pass gaps=True; "
                    "to skip such episodes, pass max_errors=."
                )

    def _line_up(self, length: int | None, align: str, clock: str | float | None) -> Episode:
        fewest, most = min(self._rows.values(), default=0), max(self._rows.values(), default=0)
        videos = [column.video for column in self._columns.values() if isinstance(column, FramesColumn)]
        if lost := max((video.orphans for video in videos), default=0):  # frames that cannot be decoded, at the start
            if align == "exact" and most - fewest == lost:
                length, align = None, "end"
            elif align == "start" and most != fewest:
                raise DataError(f'{self._location}: a video has lost its first {lost} frames; pass align="end".')
        may_cut = most - fewest <= max(_MOST_CUT * most, _FEW_ROWS)
        if clock is not None or (length is None and (align == "exact" or not may_cut)):
            raise self._describe_mismatch(may_cut and clock is None)
        columns: dict[str, Column] = {key: one for key, one in self._columns.items() if len(one) in self._rows.values()}
        if length is None:
            length = common_length(dict.fromkeys(self._rows, fewest), None, self._location)
            starts = {key: len(column) - length if align == "end" else 0 for key, column in columns.items()}
            columns = {key: Rows(columns[key], range(start, start + length)) for key, start in starts.items()}
        return Episode("", length, columns, location=self._location)

    def _describe_mismatch(self, may_cut: bool) -> DataError:
        one_of_each = {rows: key for key, rows in reversed(self._rows.items())}
        counts = ", ".join(f'"{key}" has {rows}' for rows, key in sorted(one_of_each.items())[:6])
        cure = (
            'If they have one rate, pass align="start" or "end" to say which rows belong together. ' if may_cut else ""
        )
        return DataError(
            f"{self._location}: {counts} rows, and not all have times to line them up by. {cure}Name what is not per "
            "step in meta=, or leave it out with keys= or exclude=; or read one kind of file with layout=."
        )


def _count_steps(entries: Mapping[str, Entry]) -> dict[str, int]:
    """The rows of each entry that may be per step, which a note, a few labels or a camera's matrix is not."""
    rows: dict[str, int] = {}
    notes: dict[str, int] = {}
    for part in dict.fromkeys(entry.part for entry in entries.values()):
        own = {key: entry.rows for key, entry in entries.items() if entry.part == part and entry.array.rows is not None}
        is_note = tell_kind(part) == "note" and not any(times.is_times(entries[key]) for key in own)
        (notes if is_note else rows).update(without_notes(own, LONGEST_NOTE))
    signals = keys_in_groups((*ACTIONS, *OBSERVATIONS), notes)
    fitting = {count for count in rows.values() if count > LONGEST_NOTE}
    rows |= {key: notes[key] for key in notes if key in signals or notes[key] in fitting}
    longer, counts = without_notes(rows, 4), list(rows.values())

    def is_fixed(key: str) -> bool:
        if rows[key] > LONGEST_NOTE or isinstance(array := entries[key].array, Frames):
            return False
        column = array.column(per_step=True)
        is_label = column.dtype.hasobject and counts.count(rows[key]) == 1 and rows[key] < max(counts) - 1
        return is_label or (key not in longer and (rows[key] < 2 or column.shape in _MATRICES))

    return {key: count for key, count in rows.items() if not is_fixed(key)}
