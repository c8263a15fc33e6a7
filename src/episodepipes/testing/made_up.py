"""Episodes whose values name themselves, and ways to see what a stage does with them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.chain.pipe import walk
from episodepipes.chain.stage import Stage
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, fill_steps
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.pipes.source import source

A = TypeVar("A")
B = TypeVar("B")


def episodes(*lengths: int, size: int = 4) -> list[Episode]:
    """Episodes "0", "1", ... of these lengths, in which every value tells where it is from.

    | key | step t of episode e |
    | --- | --- |
    | "episode", "step" | e, t |
    | "reward" | 1000 e + t, as float32 |
    | "action" | `[e, t]`, as float32 |
    | "image" | `[size, size, 3]` uint8, with e, t // 256 and t % 256 as red, green and blue |
    | "done" | true on the last step |

    >>> episodes(2, 3)[1]["action"][:].tolist(), episodes(2, 3)[1].meta["task"]
    ([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], 'task 1')
    """
    at_least(0, lengths=min(lengths, default=0))
    made = []
    for number, length in enumerate(lengths):
        own, steps = np.full(length, number), np.arange(length)
        colours = np.stack([own, steps // 256, steps], 1).astype(np.uint8)
        arrays = {
            "episode": own,
            "step": steps,
            "reward": (1000 * own + steps).astype(np.float32),
            "action": np.stack([own, steps], 1).astype(np.float32),
            "image": np.tile(colours[:, None, None], (1, size, size, 1)),
            "done": steps == length - 1,
        }
        made.append(Episode.from_arrays(arrays, id=str(number), meta={"task": f"task {number}"}))
    return made


def run_stage(stage: Stage[A, B], items: Iterable[A], *, epoch: int = 0) -> list[B]:
    """What a stage, or several joined by `|`, makes of some items in one epoch.

    >>> import episodepipes as ep
    >>> [window["step"].tolist() for window in run_stage(ep.segment(2), episodes(5))]
    [[0, 1], [2, 3], [3, 4]]
    """
    with source(list(items)) | stage as pipe:
        if pipe._link_.traits.endless:
            raise TypeError("This stage is endless; give stage | take(n).")
        pipe.set_epoch(epoch)
        return list(walk(pipe))


class ReadCounter(Map[Episode, Episode]):
    """A stage that notes, in `reads`, the episode's id, the key and the step of all that is read from its episodes.

    It sees what is read in this process, so not what process workers read.

    >>> import episodepipes as ep
    >>> counter = ReadCounter()
    >>> _ = run_stage(counter | ep.segment(3) | ep.take(1, 2) | ep.batch(1) | ep.collate(["image"]), episodes(9))
    >>> counter.count("image"), counter.count("action"), counter.reads[0]
    (3, 0, ('0', 'image', 3))
    """

    constant = True

    def __init__(self) -> None:
        self.reads: list[tuple[str, str, int]] = []

    def count(self, key: str | None = None) -> int:
        """How many steps of one key, or of any, have been read."""
        return sum(key in (None, own) for _, own, _ in self.reads)

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        return replace(episode, columns={key: _Noted(episode[key], (episode.id, key), self.reads) for key in episode})


class _Noted(Column):
    """Notes each step that is read of another column. Like any column of a user's, it is never read unasked."""

    def __init__(self, column: Column, names: tuple[str, str], reads: list[Any]) -> None:
        self._column, self._names, self._reads, self._key_ = column, names, reads, (id(reads), column._key_)

    def __len__(self) -> int:
        return len(self._column)

    def _layout_(self, near: int = 0) -> Layout:
        return self._column._layout_(near)

    def read(self, steps: Ints, out: Array) -> None:
        self._reads += [(*self._names, step) for step in steps.tolist()]
        fill_steps(self._column, steps, out)
