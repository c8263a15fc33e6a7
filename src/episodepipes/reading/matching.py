"""Deciding whether a sidecar's piece was computed from an episode's data, also if the reader lacks some of its keys.

A piece that is made from a file of its own, such as a video, also notes a witness: the file of the actions, and the
paths from that to its sources. A reader without the key looks there, and if nothing is there goes by the witness alone.
"""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from episodepipes.base.errors import DataError
from episodepipes.core.episode import Episode
from episodepipes.reading.provenance import ColumnSource, Note, trace_key
from episodepipes.storage.file import File, file_if_any, place_of
from episodepipes.storage.sidecar import Piece

_MOST_PATHS = 4  # of a source. One with more files, such as a picture for each step, is checked only through its key.

Matches = list[ColumnSource | None]
"""For each source of a piece, the same here; or None if its file is absent."""


class EpisodeSources:
    """The sources of an episode's keys. A `quick` search reads none, and so finds no copy."""

    def __init__(self, episode: Episode) -> None:
        self._episode, self._traced = episode, dict[str, list[ColumnSource]]()

    def of_key(self, key: str) -> list[ColumnSource]:
        if key not in self._traced:
            self._traced[key] = [one for one in trace_key(self._episode, key) if isinstance(one, ColumnSource)]
        return self._traced[key]

    def list_keys(self, sources: Iterable[ColumnSource | None]) -> list[str]:
        """The keys through which these were found."""
        return [key for key, own in self._traced.items() if not set(own).isdisjoint(sources)]

    def list_named(self, note: Note) -> list[ColumnSource]:
        """The sources of the key that a note is of. Any other key may hold what was in this one, as after a swap."""
        episode, name = self._episode, note.get("key")
        keys = (key for key in (*episode, *episode.meta_columns) if (episode.schema[key].stored_as or key) == name)
        return list(self._list_readable(keys))

    def _list_readable(self, keys: Iterable[str]) -> Iterator[ColumnSource]:
        for key in keys:
            with suppress(DataError):  # of a key that may not matter
                yield from (source for source in self.of_key(key) if source.place)

    def _find(self, note: Note, sources: Sequence[ColumnSource], quick: bool) -> ColumnSource | None:
        """Look among these, or if there are none among all."""
        every = self._list_readable((*self._episode, *self._episode.meta_columns))
        return next((source for source in sources or every if source.is_noted(note, quick=quick)), None)

    def match_key(self, key: str, piece: Piece, *, quick: bool) -> Matches | None:
        """The sources of a key that the episode can compute, if they are the piece's."""
        pairs = zip(own := self.of_key(key), piece.sources, strict=False)
        is_same = len(own) == len(piece.sources) and all(one.is_noted(note, quick=quick) for one, note in pairs)
        return list(own) if is_same else None

    def match(self, piece: Piece, *, quick: bool) -> Matches | None:
        """None unless the piece is of this episode."""
        matches: Matches = []
        for place, note in enumerate(piece.sources):
            if (source := self._find(note, named := self.list_named(note), quick)) is None:
                if named or piece.witness is None or not (paths := piece.witness["paths"][place]):
                    return None
                if (witness := self._find(piece.witness, [], quick)) is None:
                    return None
                if (files := [_find_beside(witness.files[0], path) for path in paths])[0] is not None:
                    alignment = note["place"].rpartition(" of ")[0]
                    source = ColumnSource(witness.column, list(filter(None, files)), alignment, note["span"])
                    if not source.is_noted(note, quick=quick):
                        return None
            matches.append(source)
        return matches

    def make_witness(self, sources: Sequence[ColumnSource]) -> Note | None:
        """A note of the actions' file, or else of the smallest; if a source lies in another."""
        if not (firsts := [source.files[0] for source in sources if source.files]) or self._episode.file in firsts:
            return None
        each = (source for key in self._episode for source in self._list_plain(key) if source.files[0] not in firsts)
        if (witness := min(each, key=lambda one: ("action" not in one.key, one.files[0].size), default=None)) is None:
            return None
        paths = [_list_paths(witness.files[0], source) for source in sources]
        return {**witness.make_note(), "paths": paths} if any(paths) else None

    def _list_plain(self, key: str) -> list[ColumnSource]:
        with suppress(DataError):
            return [one for one in self.of_key(key) if len(one.named) == 1 and isinstance(one.named[0], File)]
        return []

    def renew(self, piece: Piece, matches: Matches) -> Piece:
        """The piece with notes of this copy of its sources, which spare its readers the reading of them."""
        pairs = zip(piece.sources, matches, strict=True)
        notes = [note if source is None else {**note, "stamp": source.stamp} for note, source in pairs]
        if piece.witness is not None and (same := self._find(piece.witness, [], False)):
            return piece._replace(sources=notes, witness={**piece.witness, "stamp": same.stamp})
        return piece._replace(sources=notes, witness=self.make_witness(list(filter(None, matches))) or piece.witness)


def _list_paths(witness: File, source: ColumnSource) -> list[str]:
    """The paths to a source's first files. It has none if it lies within an archive."""
    paths = [posixpath.relpath(file.url, posixpath.dirname(witness.url)) for file in source.files[:_MOST_PATHS]]
    first = _find_beside(witness, paths[0]) if paths else None
    return paths if first is not None and first.identity == source.files[0].identity else []


def _find_beside(file: File, path: str) -> File | None:
    store, own = place_of(file)
    if store is None:  # without "..", as its folder may be a link
        return file_if_any(None, os.path.normpath(os.path.join(own, os.pardir, path)))
    return file_if_any(store, store.below(posixpath.dirname(own), path))
