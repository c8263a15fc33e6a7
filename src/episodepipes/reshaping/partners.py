"""Lining up the steps of an episode with the rows of its partner, for `join`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, cast

from episodepipes.base.errors import DataError, StorageError, quoted
from episodepipes.chain.link import Link
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sources import ListSource
from episodepipes.chain.stage import Stage
from episodepipes.core.clocks import Way
from episodepipes.core.episode import Episode
from episodepipes.core.lazy import LazyColumn
from episodepipes.core.rows import Rows
from episodepipes.core.slices import Extent, sliced, untrimmed_extent, unwrap
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.reshaping.partner_times import align_partner, time_partner
from episodepipes.storage.file import File, Location, as_file, is_absent

_FEW_ROWS = 3  # that may be cut however short the episode, as recorders do not start together


class Partners:
    """Finds and opens the partner of each episode, once for each file."""

    def __init__(
        self,
        path: str | Callable[[Episode], File | Location],
        reader: Stage[File, Episode],
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._path, self._reader, self._storage_options = path, reader, storage_options
        self._opened: dict[tuple[Any, ...], Episode] = {}

    def open(self, episode: Episode) -> Episode:
        path = self._path(episode) if callable(self._path) else self._path_beside(episode, self._path)
        if (known := (episode.file, path)) not in self._opened:
            try:
                file = self._find_file(episode, path)
            except StorageError as error:
                if is_absent(error):
                    raise DataError(f"{episode.location} has no partner: {error}") from error
                raise
            found = Pipe[File](Link(ListSource([file]), None)) | self._reader
            if len(found) != 1:
                raise DataError(f"{file}: holds {len(found)} episodes, where {episode.location} needs one partner.")
            self._opened[known] = found.peek()
        return self._opened[known]

    def _path_beside(self, episode: Episode, path: str) -> str:
        stem = PurePath(episode.file.name if episode.file else episode.id).stem
        return stem + path if path.startswith(".") and "/" not in path else path.replace("{stem}", stem)

    def _find_file(self, episode: Episode, path: File | Location) -> File:
        if isinstance(path, File) or "://" in os.fspath(path) or os.path.isabs(path):
            return as_file(path, self._storage_options)
        if episode.file is None:
            raise ValueError(f"{episode.location!r} did not come from a file, so its partner needs a whole path.")
        return episode.file.sibling(os.fspath(path))


@dataclass(frozen=True)
class Alignment:
    """The arguments of `join` that line two episodes up."""

    align: str
    shorten: bool
    on: tuple[str, str] | None
    tolerance: float | None
    max_cut: float
    as_trimmed: bool

    def join(self, episode: Episode, partner: Episode) -> Episode:
        """Give the episode with its partner's keys beside its own."""
        timed = partner
        if self.on is not None and self.on[1] in episode:  # the episode's own times stay
            partner = replace(partner, columns={k: column for k, column in partner.columns.items() if k != self.on[1]})
        if both := episode._all_columns_.keys() & partner._all_columns_.keys():
            raise DataError(
                f"{episode.location} and {partner.location} both have {quoted(sorted(both))}; "
                "end the reader with select() or rename()."
            )
        if self.on is not None:
            timing = time_partner(episode, timed, self.on, cast(Way, self.align), self.tolerance)
            partner = align_partner(partner, timing)
            added = partner.columns
        else:
            episode, aligned = self._line_up(episode, partner)
            added = aligned.columns
        meta = {**episode.meta_columns, **partner.meta_columns}
        schema = episode.schema.join(partner.schema.rename({key: key for key in (*added, *partner.meta)}))
        return replace(episode, columns={**episode.columns, **added}, meta_columns=meta, schema=schema)

    def _line_up(self, episode: Episode, partner: Episode) -> tuple[Episode, Episode]:
        """Cut both to one length. A final observation counts as a row, so n actions end with n + 1 frames."""
        ours, theirs = self._find_extent(episode), self._find_extent(partner)
        lengths = f"{episode.location} has {ours.steps} steps but {partner.location} has {theirs.steps}"
        if (ours, theirs) != (Extent.of(episode), Extent.of(partner)):
            lengths += " (before trimming; pass as_trimmed=True to join them as they are now)"
        if self.align != "end" and not self.as_trimmed:
            ours, theirs = self._allow_for_lost_frames(episode, ours, partner, theirs)
        alike = ours.start == theirs.start and len(episode) == len(partner)
        if not alike and self.max_cut < 1:
            _refuse_other_rate(episode, ours, theirs, lengths)
            _refuse_other_rate(partner, theirs, ours, lengths)
        if self.align == "end" or not alike:
            self._check_lengths(ours, theirs, lengths)
        ahead = ours.start - theirs.start  # of the partner's row for the episode's first
        if self.align == "end":
            ahead += theirs.rows - ours.rows
        start, their_start = max(-ahead, 0), max(ahead, 0)
        length = max(min(len(episode) - start, len(partner) - their_start), 0)
        if length < len(episode) and not (self.shorten and length):
            raise DataError(f"{lengths}, too few to give each of them one.")
        # After a trimmed end, the partner's next row is out of reach, unless the partner has final rows.
        extra = ours.start + len(episode) >= ours.steps or theirs.rows > ours.steps
        return sliced(episode, start, length, extra=True), sliced(partner, their_start, length, extra=extra)

    def _find_extent(self, episode: Episode) -> Extent:
        if (extent := Extent.of(episode) if self.as_trimmed else untrimmed_extent(episode)) is None:
            raise DataError(
                f"{episode.location}: starts at step {episode.first_step}, and its rate or columns have changed since, "
                "or its steps were chosen one by one. "
                "Put join before the stage that trims, or pass as_trimmed=True if the partner has just these steps."
            )
        return extent

    def _allow_for_lost_frames(
        self, episode: Episode, ours: Extent, partner: Episode, theirs: Extent
    ) -> tuple[Extent, Extent]:
        """Extend a video by the frames that it lost at its start, if the other's length shows rows for those."""
        our_lost, their_lost = _count_lost_frames(episode), _count_lost_frames(partner)
        recorded = Extent(*(count + our_lost for count in ours)), Extent(*(count + their_lost for count in theirs))
        for one, other in recorded, (ours, theirs):
            if one.steps == other.steps or one.rows == other.rows:
                return one, other
        if self.align == "start" and (our_lost or their_lost):
            video, log = (episode, partner) if our_lost else (partner, episode)
            raise DataError(
                f"{video.location}: its first {our_lost or their_lost} frames cannot be decoded, and {log.location} "
                'may or may not have rows for them. Pass align="end" or "nearest", or as_trimmed=True if it has none.'
            )
        return ours, theirs

    def _check_lengths(self, ours: Extent, theirs: Extent, lengths: str) -> None:
        fewer, more = sorted((ours.rows, theirs.rows))
        if fewer and more - fewer > max(self.max_cut * more, _FEW_ROWS) and self.align != "exact":
            raise DataError(
                f"{lengths}, so {more - fewer} would be cut. If their rates differ, subsample() the faster one first, "
                'or use align="nearest". If the partner holds several episodes, join before cut(). '
                "If the longer one only goes on for longer, pass max_cut=1."
            )
        if self.align == "exact" and ours.steps != theirs.steps and fewer != more:
            raise DataError(f'{lengths}; pass align="start", "end" or "nearest" to say which belong together.')
        if self.align == "end" and ours.steps == theirs.steps and fewer != more:
            raise DataError(
                f"{lengths}, and only one has a final row, so their ends are in doubt; if no row is missing, "
                'pass align="exact".'
            )


def _refuse_other_rate(episode: Episode, own: Extent, other: Extent, lengths: str) -> None:
    """Refuse an episode whose rows were picked anew, if the other's length suits the rows that it had before."""
    for column in episode.columns.values():
        *_, picked = unwrap(column)
        if not isinstance(picked, Rows) or isinstance(picked, LazyColumn):
            continue
        if abs(len(picked.base) - other.rows) < abs(own.rows - other.rows):
            raise DataError(
                f"{lengths}. {episode.location} had {len(picked.base)} rows before its rate changed, so the other "
                "seems to have that old rate. Put join before resample() or subsample(), or pass max_cut=1 if the "
                "rates agree."
            )


def _count_lost_frames(episode: Episode) -> int:
    """Count the frames before the first that decodes, if the episode was opened from a video."""
    for column in episode.columns.values():
        *_, base = unwrap(column)
        if isinstance(base, FramesColumn) and base.video.file == episode.file:
            return base.video.orphans
    return 0
