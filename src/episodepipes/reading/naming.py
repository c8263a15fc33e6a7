"""Naming the episodes that a format gives after their file, where they have no names of their own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.format import Format
from episodepipes.storage.file import File


def open_named(format: Format, file: Any) -> Episode | Several:
    """What the format finds in a file, checked and named."""
    found: object = format.open(file)
    if isinstance(found, Episode) and not format.many:
        return name_episode(found, file)
    if isinstance(found, Sequence) and format.many:
        if isinstance(found, EpisodeTable):
            return Several(name_table(found, file))
        if all(isinstance(episode, Episode) for episode in found):
            return Several([name_episode(one, file, k) if lacks_name(one.id) else one for k, one in enumerate(found)])
    raise TypeError(
        f"{type(format).__name__}.open gave {type(found).__name__}; it gives an Episode, or a list of them "
        "if the format sets many = True."
    )


def lacks_name(id: str) -> bool:
    """Whether an id is empty, or is that of a piece which `cut_up` took from an episode with none."""
    return not id or re.fullmatch(r"(/\d+)*", id) is not None


def _complete_id(id: str, file: Any, k: int | None) -> str:
    if not lacks_name(id):
        return id
    name = (file.id or file.name) if isinstance(file, File) else str(file)
    return name if k is None else name + (id or f"/{k}")


def name_table(table: EpisodeTable, file: Any) -> EpisodeTable:
    """Name a table's episodes after their file, if they have no names. None of them is made."""
    if not len(table) or not lacks_name(table.ids[0]):
        return table
    ids = [_complete_id(id, file, k) for k, id in enumerate(table.ids)]
    return EpisodeTable(ids, table.lengths, partial(_make_named, table, file), table.numbers)


def _make_named(table: EpisodeTable, file: Any, k: int) -> Episode:
    return name_episode(table[k], file, k)


def name_episode(episode: Episode, file: Any, k: int | None = None) -> Episode:
    """Episode `k` of the file, or its only one."""
    location = str(file) if k is None else f"{file}, episode {k}"
    unplaced = episode.location == episode.id or episode.location.partition(", ")[0] == "episode"
    return replace(
        episode,
        id=_complete_id(episode.id, file, k),
        location=location if unplaced else episode.location,
        number=getattr(file, "number", -1) if k is None else episode.number,
        file=file if isinstance(file, File) else None,
    )
