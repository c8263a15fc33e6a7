"""Lining up the arrays of an episode's parts: by their times, or else row by row."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from episodepipes.extending import (
    Column,
    DataError,
    Episode,
    Rows,
    Timed,
    common_length,
    natural,
    quoted,
    timed_episode,
)
from episodepipes.formats.common.named_arrays import keys_in_groups, length_key, without_notes
from episodepipes.formats.common.pictures import Pictures, declare_pictures
from episodepipes.formats.folder import times
from episodepipes.formats.folder.habits import Habit, refuse_late_start, refuse_unusual
from episodepipes.formats.folder.names import EACH_STEP, stem_of, tell_kind
from episodepipes.formats.folder.parts import PartArray, name_part
from episodepipes.formats.tables.json_table import LONGEST_NOTE
from episodepipes.formats.tar.members import Frames
from episodepipes.formats.usual_names import ACTIONS, OBSERVATIONS
from episodepipes.formats.video.columns import FramesColumn

_MATRICES = ((3, 3), (3, 4), (4, 4))
_MOST_CUT = 0.4  # of the longest stream, beyond which its rate is likely to be another
_FEW_ROWS = 3  # that may be cut however short the episode
_NAMES_FRAMES = re.compile(r"(.*/)?(frame|image|img|file)_?(id|idx|index|number|name|file|path)?", re.IGNORECASE)


class Assembly:
    """The `chosen` keys of an episode's `entries`, of which those in `meta` are known not to be per step."""

    def __init__(
        self, location: str, entries: Mapping[str, PartArray], chosen: Sequence[str], meta: Collection[str]
    ) -> None:
        self._location, self._entries, self._chosen = location, entries, chosen
        rows = _count_steps({key: entry for key, entry in entries.items() if key not in meta})
        self._times = [entries[key] for key in rows if times.is_times(entries[key])]
        self._columns = {key: entries[key].array.column(per_step=True) for key in chosen if key in rows}
        self._rows = {key: rows[key] for key in self._columns if entries[key] not in self._times}
        """The rows of the keys that must fit each other. Times that fit none of them are meta."""
        self._rows = self._rows or {key: rows[key] for key in self._columns}
        self._cameras = [key for key in self._rows if isinstance(entries[key].array, Frames)]
        self._untimed = list(self._rows)
        self._fewest, self._most = min(self._rows.values(), default=0), max(self._rows.values(), default=0)
        self._may_cut = self._most - self._fewest <= max(_MOST_CUT * self._most, _FEW_ROWS)
        self._by_rows = False
        self._in_step: set[str] = set()
        """The keys whose own times show that their rows go with those of the actions."""
        self.habits: dict[str, Habit] = {}
        """Those of its keys, once they are lined up row by row and exactly."""

    def make_episode(
        self,
        clock: str | float | None,
        length_from: str | None,
        align: str,
        gaps: bool,
        usual: Mapping[str, Habit] | None,
    ) -> Episode:
        """`usual` has the habits of the dataset, or is None while those are being found."""
        length = self._find_length(length_from) if align == "exact" else None
        fit = length is not None if align == "exact" else self._may_cut
        may_differ = align == "exact" and len(self._times) > 1
        by_times = clock is not None or (length_from is None and (may_differ or not fit))
        streams = self._find_streams(align, fit=fit and clock is None) if by_times else []
        if not (streams or gaps):
            self._refuse_gaps()
        if align == "exact" and clock is None and (self._by_rows or not streams):
            self._compare_habits(length, length_from, usual)
        if streams:
            episode = timed_episode(streams, clock, location=self._location)
        else:
            episode = self._line_up(length, align, clock)
            if align == "exact":
                self._refuse_other_numbers()
        meta = {key: self._entries[key].array.column(per_step=False) for key in self._chosen if key not in episode}
        pictures = [key for key, column in self._columns.items() if isinstance(column, Pictures | FramesColumn)]
        declared = {key: one for key in self._columns if (one := getattr(self._entries[key].array, "meaning", None))}
        schema = episode.schema.amend({**declared, **declare_pictures(pictures).meanings})
        meta = {**episode.meta_columns, **meta}
        return replace(episode, meta_columns={key: meta[key] for key in meta if key not in episode}, schema=schema)

    def _find_length(self, length_from: str | None) -> int | None:
        """The length, if the keys agree on one. Beside the actions, others may have a final row."""
        if length_from is None and len(set(self._rows.values())) > 1:
            length_from = self._find_actions()
            if length_from is None or len({self._rows[key] for key in self._cameras}) > 1:
                return None
        length = common_length(self._rows, length_from, self._location)
        return length if all(rows - length in (0, 1) for rows in self._rows.values()) else None

    def _find_actions(self) -> str | None:
        return length_key(self._rows) or next((key for key in self._rows if length_key(key.split("/"))), None)

    def _compare_habits(self, length: int | None, length_from: str | None, usual: Mapping[str, Habit] | None) -> None:
        """Refuse what has lost a file. With no `length` the episode is refused anyway, and this names the cause."""
        steps = self._rows.get(length_from or self._find_actions() or "", self._most) if length is None else length
        numbers = {key: self._entries[key].numbers for key in self._rows}
        own = {key: Habit.of(rows - steps, numbers[key]) for key, rows in self._rows.items()}
        self.habits = {} if length is None else own
        if usual is not None:
            refuse_late_start(
                self._location, {key: one for key, one in numbers.items() if one}, own, usual, self._cameras
            )
            in_files = [key for key in own if stem_of(self._entries[key].part).endswith(EACH_STEP)]
            refuse_unusual(self._location, self.habits, usual, {*self._cameras, *in_files} - self._in_step)

    def _find_streams(self, align: str, fit: bool) -> list[Timed]:
        """The keys by their times. There are none if a key has no times, or if the rows `fit` and have one clock."""
        clocks = {entry: found for entry in self._times if (found := times.read_times(entry)) is not None}
        own = {key: times.find_clock(self._entries[key], clocks) for key in self._rows}
        clocks = {entry: clocks[entry] for entry in clocks if entry in own.values()}
        is_one_log = len({clock.part for clock in clocks}) == 1 and tell_kind(next(iter(clocks)).part) != "times"
        if fit and (is_one_log or len({found.tobytes() for found in clocks.values()}) < 2):
            return []
        found_times = {
            key: clocks[clock] if clock else times.read_video_times(self._columns[key], clocks.values(), align)
            for key, clock in own.items()
        }
        timed = {key: found for key, found in found_times.items() if found is not None}
        self._untimed = [key for key in own if key not in timed]
        if fit and times.keep_step(clocks.values()):
            self._by_rows, of_actions = True, own.get(self._find_actions() or "")
            if of_actions and times.overlap(clocks.values()):
                self._in_step = {key for key in own if own[key] not in (None, of_actions)}
            if None in own.values() or not self._cameras or self._fewest < self._most:
                return []
            timed = dict.fromkeys(timed, timed[self._cameras[0]])  # so that its keys are those of other episodes
        elif self._untimed and fit:
            raise self._describe_mismatch(fit=True)
        elif self._untimed:
            return []
        shared = times.share_clock(timed, align, self._location)
        owners = {key: key for key in shared}
        for key in self._columns.keys() - shared.keys():  # times, which go with the first key that they time
            if clock := times.find_clock(self._entries[key], clocks):
                owners[key] = next(owner for owner in own if own[owner] is clock)
        streams: dict[tuple[str, PartArray | None], Timed] = {}
        for key in filter(owners.__contains__, self._columns):
            owner = owners[key]
            name = owner if owner in self._cameras else name_part(self._entries[owner].part)
            stream = streams.get((name, own[owner])) or Timed(name, shared[owner], {}, camera=owner in self._cameras)
            streams[name, own[owner]] = replace(stream, columns={**stream.columns, key: self._columns[key]})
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

    def _refuse_other_numbers(self) -> None:
        """Refuse rows that say that they are of other frames than those which they would go with."""
        cure = 'If rows belong together as they come, pass align="start".'
        numbered = [(key, numbers) for key in self._rows if (numbers := self._entries[key].numbers)]
        for (key, numbers), (other, others) in pairwise(numbered):
            pairs = zip(numbers, others, strict=False)
            offset = np.clip(others[0] - numbers[0], -1, 1)  # some count from 0, and some from 1
            if wrong := next((pair for pair in pairs if pair[1] - pair[0] != offset), None):
                raise DataError(
                    f'{self._location}: number {wrong[0]} of "{key}" would go with {wrong[1]} of "{other}". {cure}'
                )
        for key in filter(_NAMES_FRAMES.fullmatch, self._rows) if self._cameras else ():
            if not self._columns[key].step_shape:
                said = [natural(str(value)) for value in self._columns[key][:]]
                if len(set(said)) == len(said) and said != sorted(said):
                    raise DataError(f'{self._location}: "{key}" lists the frames out of order; sort its rows. {cure}')

    def _line_up(self, length: int | None, align: str, clock: str | float | None) -> Episode:
        fewest, most = self._fewest, self._most
        videos = [column.video for column in self._columns.values() if isinstance(column, FramesColumn)]
        if lost := max((video.orphans for video in videos), default=0):  # frames that cannot be decoded, at the start
            if align == "exact" and most - fewest == lost:
                length, align = None, "end"
            elif align == "start" and most != fewest:
                raise DataError(f'{self._location}: a video has lost its first {lost} frames; pass align="end".')
        if clock is not None or (length is None and (align == "exact" or not self._may_cut)):
            raise self._describe_mismatch(fit=False)
        columns: dict[str, Column] = {key: one for key, one in self._columns.items() if len(one) in self._rows.values()}
        if length is None:
            length = common_length(dict.fromkeys(self._rows, fewest), None, self._location)
            starts = {key: len(column) - length if align == "end" else 0 for key, column in columns.items()}
            columns = {key: Rows(columns[key], range(start, start + length)) for key, start in starts.items()}
        return Episode("", length, columns, location=self._location)

    def _describe_mismatch(self, fit: bool) -> DataError:
        untimed = self._untimed
        one_of_each = {rows: key for key, rows in reversed(self._rows.items())}
        counts = ", ".join(f'"{key}" has {rows}' for rows, key in sorted(one_of_each.items())[:6]) + " rows"
        cure = ""
        if self._may_cut:
            cure = 'If they have one rate, pass align="start" or "end" to say which rows belong together. '
        elif len(untimed) < len(self._rows) and all(isinstance(self._columns[key], FramesColumn) for key in untimed):
            cure = 'If the videos start or end with the rest, pass align="start" or "end". '
        return DataError(
            f"{self._location}: {'its streams have different times' if fit else counts}, and for {quoted(untimed, 3)} "
            f"there are no times to line them up by. {cure}Name what is not per step in meta=, or leave it out with "
            "keys= or exclude=; or read one kind of file with layout=."
        )


def _count_steps(entries: Mapping[str, PartArray]) -> dict[str, int]:
    """The rows of each entry that may be per step, which a note, a few labels or a camera's matrix is not."""
    rows: dict[str, int] = {}
    notes: dict[str, int] = {}
    for part in dict.fromkeys(entry.part for entry in entries.values()):
        own = {key: entry.rows for key, entry in entries.items() if entry.part == part and entry.array.rows is not None}
        is_note = tell_kind(part) == "note" and not any(times.is_times(entries[key]) for key in own)
        (notes if is_note else rows).update(without_notes(own, LONGEST_NOTE))
    frames = {entry.rows for entry in entries.values() if isinstance(entry.array, Frames)}
    rows |= {key: entry.rows for key, entry in entries.items() if entry.rows in frames and times.is_times(entry)}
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
