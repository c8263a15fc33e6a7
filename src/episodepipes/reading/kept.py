"""The column whose rows are read from a sidecar, once they are found to be those of its episode."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.column import Column, fill_steps, unique_token
from episodepipes.core.dtypes import dtype_named
from episodepipes.core.encoded import ByteRanges, EncodedColumn
from episodepipes.core.episode import Episode
from episodepipes.core.inference import infer
from episodepipes.core.lazy import LazyColumn
from episodepipes.core.rows import Rows
from episodepipes.core.timing import Aligned, at_steps
from episodepipes.reading.derived import Lineage, split_rate
from episodepipes.reading.disk_forms import CodecChoice
from episodepipes.reading.matching import EpisodeSources, Matches
from episodepipes.reading.provenance import trace_key
from episodepipes.storage.file import File
from episodepipes.storage.sidecar import Edition, Piece, Sidecar


@dataclass(eq=False)
class Shelf:
    """What the columns of one `sidecar` stage have in common. A `version` of None stands for the latest."""

    sidecar: Sidecar
    version: str | None
    codec: CodecChoice
    writes: bool = True

    def list_keys(self) -> list[str]:
        return sorted({one.key for one in self.sidecar.editions if self.version in (None, one.version)})

    def find_editions(self, key: str) -> list[Edition]:
        """Those that serve an episode which lacks the key."""
        own = [one for one in self.sidecar.editions if one.key == key and self.version in (None, one.version)]
        served: list[Edition] = []
        for one in (one for one in own if (one.version, one.every) == (own[0].version, own[0].every)):
            if not any(one.folder in later.replaces for later in served):
                served.append(one)
        return served


def keep_column(shelf: Shelf, episode: Episode, key: str) -> Column:
    """The episode's own column, read from the sidecar as far as that has it."""
    column, every = split_rate(episode[key])
    recipe = [text for text in trace_key(episode, key) if isinstance(text, str)]
    if shelf.version is None and any(not text or text.startswith("derive") for text in recipe):
        raise ValueError(f'Nothing shows when the function behind "{key}" changes, so give sidecar a version="...".')
    if scale := episode.schema[key].scale:
        recipe.append(f"scaled by {scale.token}")
    if shelf.codec.name == "jpeg":
        recipe.append(f"JPEG of quality {shelf.codec.quality}")
    edition = Edition(key, shelf.version or "", every, "; ".join(filter(None, recipe)))
    return Kept(shelf, episode, [edition], column, len(episode[key])).spread()


def add_column(shelf: Shelf, episode: Episode, key: str) -> Column:
    """A column that only the sidecar has. It may have more or fewer steps, if either side has trimmed the episode."""
    editions = shelf.find_editions(key)
    pieces = [piece for edition in editions for piece in shelf.sidecar.find_pieces(edition, name_of(episode))]
    same = [piece for piece in pieces if (piece.first_step, piece.length) == (episode.first_step, len(episode))]
    early = (episode.first_step - pieces[0].first_step) % editions[0].every if pieces and not same else 0
    kept = Kept(shelf, episode, editions, None, same[0].steps if same else len(episode), early)
    kept._timed_ = any(piece.stale for piece in pieces)
    return kept.spread()


def find_kept(column: Column) -> "Kept | None":
    """The sidecar's column that this is, or is some rows of. No file is opened."""
    while isinstance(column, Rows) and not isinstance(column, LazyColumn):
        column = column.values if isinstance(column, Aligned) else column.base
    return column if isinstance(column, Kept) else None


def name_of(episode: Episode) -> str:
    """The id, without the name that `merge` gave its dataset. Sources tell apart those that then share one."""
    return episode.id.split("/", 1)[-1] if episode.source >= 0 else episode.id


class FoundPiece(NamedTuple):
    """A piece whose notes are of these `sources` of the episode. Its `rows` may reach beyond the column's ends."""

    edition: Edition
    piece: Piece
    rows: range
    sources: Matches

    @property
    def shift(self) -> int:
        """What is added to a row of the column to give that of the pack."""
        return self.piece.at - self.rows.start

    @property
    def layout(self) -> Layout:
        return Layout(tuple(self.piece.shape), dtype_named(self.piece.dtype))


class Kept(EncodedColumn):
    """A row for `every` so many of a key's `steps`, from `early` steps before the first.

    `column` computes the rows that are missing or damaged. Without one, those are an error.
    """

    unit = "step"

    def __init__(
        self, shelf: Shelf, episode: Episode, editions: list[Edition], column: Column | None, steps: int, early: int = 0
    ) -> None:
        self.shelf, self.episode, self.editions, self.column = shelf, episode, editions, column
        self.key, self.every, self.steps, self._early = editions[0].key, editions[0].every, steps, early
        super().__init__(-(-(steps + early) // self.every), identity=unique_token())
        self._timed_ = column is not None and column._timed_
        self._look, self._found, self.sources = "", list[FoundPiece](), EpisodeSources(episode)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_look": "", "_found": [], "sources": EpisodeSources(self.episode)}

    def spread(self) -> Column:
        """The column of the steps."""
        return self if self.every == 1 else at_steps(self, np.arange(len(self)) * self.every - self._early, self.steps)

    def find_pieces(self) -> list[FoundPiece]:
        """The pieces that are this episode's. A source is read only if what is noted of this copy does not suffice."""
        if self._look != (look := self.shelf.sidecar.look):
            found = self._match_pieces(quick=True)
            self._found = found if self.mark_rows(found).all() else self._match_pieces(quick=False)
            self._look = look
        return self._found

    def _match_pieces(self, *, quick: bool) -> list[FoundPiece]:
        episode, found, newest = self.episode, dict[tuple[str, int], FoundPiece](), dict[object, list[str]]()
        match = self.sources.match if self.column is None else partial(self.sources.match_key, self.key)
        for edition in self.editions:
            for piece in self.shelf.sidecar.find_pieces(edition, name_of(episode)):
                shift, between = divmod(piece.first_step - episode.first_step + self._early, self.every)
                if between or (piece.pack, piece.at) in found or not (self.column is None or self.is_exact(piece)):
                    continue
                digests = [note["digest"] for note in piece.sources]  # an absent file counts as what it was last
                is_newest = newest.setdefault(piece.witness and piece.witness["digest"], digests) == digests
                if (sources := match(piece, quick=quick)) is not None and (is_newest or None not in sources):
                    rows = range(piece.start + shift, piece.stop + shift)
                    found[piece.pack, piece.at] = FoundPiece(edition, piece, rows, sources)
        return sorted(found.values(), key=lambda one: not self.is_exact(one.piece))

    def is_exact(self, piece: Piece) -> bool:
        """Whether it is of these very steps, as it must be to stand for what a function makes of them."""
        return (piece.first_step, piece.length, piece.steps) == (self.episode.first_step, len(self.episode), self.steps)

    def list_replaced(self) -> list[str]:
        """The folders of the version's other editions that have this episode. Merged datasets may share its name."""
        sidecar, own = self.shelf.sidecar, self.editions[0]
        return [
            other.folder
            for other in sidecar.editions
            if other != own and (other.key, other.version) == (own.key, own.version)
            if any(
                self.sources.match(piece, quick=False) is not None or (self.episode.source < 0 and self.is_exact(piece))
                for piece in sidecar.find_pieces(other, name_of(self.episode))
            )
        ]

    @property
    def _lineage_(self) -> Lineage | None:
        """None if the episode lacks a key that this was made from, so that its own values must stand for it."""
        episode, recipe = self.episode, f"kept as {self.editions[0].folder}"
        if self.column is not None:
            return Lineage([(episode.schema[self.key].stored_as or self.key, episode[self.key])], [], recipe)
        used = [source for found in self.find_pieces() for source in found.sources]
        if not all(source and source.key for source in used):
            return None
        names = {key: episode.schema[key].stored_as or key for key in self.sources.list_keys(used)}
        meta = [(name, episode.meta_columns[key]) for key, name in names.items() if key not in episode]
        return Lineage([(name, episode[key]) for key, name in names.items() if key in episode], meta, recipe)

    def mark_rows(self, pieces: Iterable[FoundPiece]) -> Array:
        """Mark the rows that these pieces have."""
        stored = np.zeros(len(self), bool)
        for found in pieces:
            stored[max(found.rows.start, 0) : max(found.rows.stop, 0)] = True
        return stored

    def choose_form(self, layout: Layout) -> tuple[str | None, int]:
        return self.shelf.codec.choose_form(infer(self.key, self.episode.schema[self.key], layout), layout)

    def read_piece(self, found: FoundPiece, rows: Ints, out: Array) -> bool:
        """False if its pack is gone, or is damaged there."""
        piece, shelf = found.piece, self.shelf
        if (file := self.find_pack(found)) is None or found.layout != layout_of(out):
            return False
        with file.open() as stream:
            return shelf.codec.make_form(*piece.form).copy_steps(stream, piece.pack_rows, rows + found.shift, out)

    def find_pack(self, found: FoundPiece) -> File | None:
        return self.shelf.sidecar.files.get(f"{found.edition.folder}/{found.piece.pack}")

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        lacking = np.ones(len(rows), bool)
        for found in self.find_pieces():
            begin, end = rows.searchsorted([found.rows.start, found.rows.stop]).tolist()
            if (own := lacking[begin:end]).all() and begin < end:
                own[:] = not self.read_piece(found, rows[begin:end], out[begin:end])
            elif own.any() and self.read_piece(found, rows[begin:end][own], values := out[begin:end][own]):
                out[begin:end][own], own[:] = values, False
        if not lacking.any():
            return
        if self.column is None:
            raise self.describe_lack(int(rows[lacking][0]))
        fill_steps(self.column, rows[lacking], values := out[lacking])
        self.shelf.codec.make_form(*self.choose_form(layout_of(out))).degrade(values)
        out[lacking] = values

    def layout(self) -> Layout:
        if pieces := self.find_pieces():
            return pieces[0].layout
        if not len(self) and (other := next(self.shelf.sidecar.load_pieces(self.editions[0]), None)):
            return FoundPiece(self.editions[0], other, range(0), []).layout
        if self.column is None:
            raise self.describe_lack(0)
        return self.column._layout_()

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        if self.column is not None and not self.mark_rows(self.find_pieces())[rows].all():
            yield self.column, rows[0], rows[-1] + 1
        for found in self.find_pieces():
            piece, first, stop = found.piece, max(rows[0], found.rows.start), min(rows[-1] + 1, found.rows.stop)
            if first < stop and (file := self.find_pack(found)) is not None:
                places = range(first + found.shift, stop + found.shift)
                spans = self.shelf.codec.make_form(*piece.form).locate(piece.pack_rows, found.layout, places)
                yield from ((file, start, end) for start, end in spans)

    def _fresh_(self, steps: Ints) -> Array:
        pieces, fresh = self.find_pieces(), np.ones(len(steps), bool)
        for found in pieces:
            fresh &= ~np.isin(steps - found.rows.start + found.piece.start, found.piece.stale)
        if self.column is not None and (lacking := ~self.mark_rows(pieces)[steps]).any():
            fresh[lacking] = self.column._fresh_(steps[lacking])
        return fresh

    def describe_lack(self, row: int) -> DataError:
        sidecar, name, found = self.shelf.sidecar, name_of(self.episode), self.find_pieces()
        cure = "Run its job again, which computes only what is missing."
        if found:
            state = "is damaged" if self.mark_rows(found)[row] else "is missing"
            problem = f"{state} at step {self.episode.first_step + max(row * self.every - self._early, 0)}"
        elif pieces := [piece for edition in self.editions for piece in sidecar.find_pieces(edition, name)]:
            problem = "was computed from other data or other steps than the episode has now"
            lacking = [note["key"] for note in pieces[0].sources if "key" in note and not self.sources.list_named(note)]
            cure += " If the data is the same, open it with the stages that the job had before derive"
            cure += f", and keep {quoted(lacking)} until after the sidecar, which checks it." if lacking else "."
        else:
            problem = "has nothing of this episode"
        what = f'"{self.key}" of version "{self.editions[0].version}" in {sidecar}'
        return DataError(f"{self.episode.location}: {what} {problem}. {cure}")
