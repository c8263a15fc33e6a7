"""What a dataset holds, from its headers and a sample of its episodes, and a chain that suits it."""

import statistics
from dataclasses import dataclass, field, replace

from episodepipes.base.errors import DataError
from episodepipes.base.progress import SlowProgress
from episodepipes.cli.dataset import GivenDataset
from episodepipes.core.arrays import Layout
from episodepipes.core.episode import Episode
from episodepipes.core.schema import Meaning
from episodepipes.pipes.collate import collate
from episodepipes.pipes.open_dataset import open_recognised
from episodepipes.reading.reader import StepReader

SAMPLED = 32  # episodes whose shapes are looked at, as that may mean opening their videos


@dataclass
class KeySurvey:
    """What the episodes show of one key."""

    per_step: bool
    episodes: int = 0
    rows: int = 0
    layouts: list[Layout] = field(default_factory=list)
    meaning: Meaning | None = None
    problem: str | None = None

    @property
    def size(self) -> int:
        """The key's bytes in all episodes, once decoded."""
        sizes = [layout.nbytes for layout in self.layouts if not layout.dtype.hasobject]
        return self.rows * max(sizes, default=0)


class Survey:
    """A dataset's episodes, their lengths, and their keys."""

    def __init__(self, dataset: GivenDataset) -> None:
        self.left_out: list[str] = []
        self.layout, self.pipe = open_recognised(replace(dataset.recognise(), report=self.left_out.extend))
        with SlowProgress("Opening", len(self.pipe), "episode") as progress:
            self.episodes = list(progress.over(self.pipe))
        self.lengths = sorted(map(len, self.episodes))
        if not sum(self.lengths):
            raise DataError(f"{dataset.url}: holds no steps.")
        self.keys: dict[str, KeySurvey] = {}
        every = -(-len(self.episodes) // SAMPLED)
        for number, episode in enumerate(self.episodes):
            self._note_keys(episode, sampled=number % every == 0)

    def _note_keys(self, episode: Episode, sampled: bool) -> None:
        for name, column in episode._all_columns_.items():
            key = self.keys.setdefault(name, KeySurvey(name in episode))
            key.rows += len(column)
            if key.per_step == (name in episode):
                key.episodes += 1
            if len(column) and (sampled or not (key.layouts or key.problem)):
                try:
                    with StepReader().episode():
                        if (layout := column._layout_()) not in key.layouts:
                            key.layouts.append(layout)
                        key.meaning = key.meaning or episode.meaning(name)
                except DataError as error:
                    key.problem = key.problem or str(error)

    def list_batchable(self) -> list[str]:
        """The per-step keys that all episodes have, in one shape and a dtype that a batch can hold."""
        return [
            name
            for name, key in self.keys.items()
            if key.per_step and key.episodes == len(self.episodes) and len(key.layouts) == 1 and not key.problem
            if key.layouts[0].dtype.kind in "biufcOSU" and name not in ("mask", "segment_id")
        ]

    def suggest_length(self) -> int:
        """A length of window that most episodes can fill."""
        return max(min(16, statistics.median_low(self.lengths)), 1)

    def suggest_lanes(self, keys: list[str]) -> int | None:
        """The lanes for `shuffle`: a power of two of episodes that fill half the default cache, or None if all fit."""
        size = sum(self.keys[key].size for key in keys if key in self.keys)
        if size <= collate.cache_bytes:
            return None
        return 1 << max(collate.cache_bytes * len(self.episodes) // size // 2, 1).bit_length() - 1
