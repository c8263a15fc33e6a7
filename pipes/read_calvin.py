"""Episodes from CALVIN as it is published."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from episodepipes.core.episode import Episode
from episodepipes.core.errors import DataError, lists_of_names
from episodepipes.formats import npy
from episodepipes.formats.step_files import StepFiles, StepFilesColumn
from episodepipes.formats.stored import held
from episodepipes.formats.whole import content, parsing
from episodepipes.pipes.many_episodes import FolderReader
from episodepipes.storage.file import File, Location, below, file_if_any

ANNOTATIONS = "lang_annotations/auto_lang_ann.npy"
SPLITS = ("training", "validation")


@dataclass(eq=False)
class read_calvin(FolderReader):
    """Open a folder of CALVIN's `episode_0000000.npz` files, each one step, as an episode for each language annotation.

    The folder may also hold `training` and `validation`, which come in that order. Episodes may overlap, and steps with
    no annotation are in none. Meta holds the "instruction", the name of its "task", and its "embedding" if it has one.
    `keys` leaves all other arrays out, and `annotations` is the path of another file of them within each split.

    >>> import episodepipes as ep
    >>> from episodepipes.cli.demo_robots import write_calvin
    >>> write_calvin(folder / "training", [4, 6])
    >>> [(len(episode), episode.meta["instruction"]) for episode in ep.source([folder]) | ep.read_calvin(["actions"])]
    [(4, 'follow ball 0'), (6, 'follow ball 1')]
    """

    keys: Sequence[str] | None = None
    _: KW_ONLY
    annotations: str = ANNOTATIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        lists_of_names(keys=self.keys)
        self._marker = self.annotations

    def _episodes(self, item: File | Location) -> list[Episode]:
        store, root, prefix = self._root(item)
        for splits in ([""], SPLITS):
            found = {
                split: file_if_any(store, below(store, root, posixpath.join(split, self.annotations)))
                for split in splits
            }
            if labelled := {split: list(_annotations(file)) for split, file in found.items() if file is not None}:
                break
        else:
            raise DataError(f"{item}: has no {self.annotations}, neither itself nor in {' or '.join(SPLITS)}.")
        total = sum(length for rows in labelled.values() for _, length, _ in rows)
        episodes: list[Episode] = []
        for split, rows in ((split, rows) for split, rows in labelled.items() if rows):
            files = StepFiles(store, below(store, root, split), "episode_{:07d}.npz", self.keys, rows[0][0])
            for number, (first, length, meta) in enumerate(rows):
                columns = {key: StepFilesColumn(files, key, first, length, total) for key in files.layouts}
                id, location = os.path.join(prefix, split, str(number)), f"{found[split]}, annotation {number}"
                meta = {key: held(value) for key, value in meta.items()}
                episodes.append(
                    Episode(id, length, columns, meta_columns=meta, location=location, number=len(episodes))
                )
        return episodes


def _annotations(file: File) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each one's first step, length and meta. The stored end is the last step."""
    with parsing(file):
        stored: Any = npy.loads(content(file))
        try:
            language, ranges = stored[()]["language"], stored[()]["info"]["indx"]
            named = {"instruction": list(map(str, language["ann"])), "task": list(map(str, language["task"]))}
            named |= {"embedding": list(language["emb"])} if len(language.get("emb", ())) else {}
            for (first, last), *values in zip(ranges, *named.values(), strict=True):
                if not 0 <= int(first) <= int(last) < 2**40:
                    raise ValueError(f"a range goes from {first} to {last}")
                yield int(first), int(last) + 1 - int(first), dict(zip(named, values, strict=True))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"these are not CALVIN's annotations ({error!r})") from error
