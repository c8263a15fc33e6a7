"""Where the windows of an episode start. `segment` and `sample` share it, on files and on buffers."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from episodepipes.base.errors import DataError, DataWarning, at_least, none_or_at_least, one_of, quoted
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.reader import StepReader

PerStep = str | Callable[[Episode], Any]
Pad = Literal["start", "end", "both"] | None


class Placement:
    """The arguments of `segment`, checked and turned into arithmetic. Its methods take one length, or an array."""

    def __init__(
        self, length: int | None, stride: int | None, pad: Pad, min_steps: int, margin: tuple[int, int], drop_last: bool
    ) -> None:
        none_or_at_least(1, length=length, stride=stride)
        at_least(1, min_steps=min_steps)
        one_of((None, "start", "end", "both"), pad=pad)
        if np.shape(margin) != (2,):
            raise TypeError(f"margin must be a pair (before, after), not {margin!r}.")
        before, after = margin
        at_least(0, margin=min(before, after))
        self._reader = StepReader()
        self.length, self.steps = length, int(length or 1)
        self.stride = int(stride or self.steps)
        if min_steps > self.steps:
            raise ValueError(f"min_steps={min_steps} is more than a window's {self.steps} steps.")
        at_start, at_end = pad in ("start", "both"), pad in ("end", "both")
        if (before and at_start) or (after and at_end):
            raise ValueError(f"pad={pad!r} and margin={margin} ask for opposite things at the same end.")
        if drop_last and pad:
            raise ValueError(f"drop_last is for windows without padding, and cannot go with pad={pad!r}.")
        overhang = self.steps - min_steps
        self.first = int(-overhang if at_start else before)
        """The least start."""
        self.slack = int(min_steps if at_end else self.steps + after)
        """An episode's length less its greatest start."""
        self.room = self.first, self.slack - self.steps
        """How many steps of its episode lie before every window, and after."""
        self.shortest = int(before + after + (min_steps if pad else self.steps))
        """The fewest steps of an episode that has a window."""
        self.adds_last = pad is None and self.stride > 1 and not drop_last
        """Whether one more window ends with the steps that the stride would miss."""
        self._ends_at_end = pad == "start"
        self._arguments: dict[str, Any] = {"length": length, "stride": self.stride, "pad": pad, "min_steps": min_steps}
        self._arguments["margin"] = [int(before), int(after)]

    def count_windows(self, lengths: Any) -> Any:
        reach = lengths - self.slack - self.first
        if self.adds_last:
            reach = reach + self.stride - 1
        return (reach // self.stride + 1) * (lengths >= self.shortest)

    def find_starts(self, lengths: Any, k: Any) -> Any:
        """The start of each episode's window `k`. With `pad="start"` all are moved, so the last ends at the end."""
        if self.adds_last:
            return np.minimum(self.first + k * self.stride, lengths - self.slack)
        moved = (lengths - self.slack - self.first) % self.stride if self._ends_at_end else 0
        return self.first + moved + k * self.stride

    def arguments(self) -> dict[str, Any]:
        """All that decides where the windows start, for a fingerprint."""
        return self._arguments | {"last_window": self.adds_last}

    def weigh_windows(self, episode: Episode, rule: PerStep) -> Array:
        """For each window of an episode, the flag or weight that `rule` gives its first real step."""
        if not (count := self.count_windows(len(episode))):
            return np.zeros(0)
        with self._reader.episode():
            values = as_array(episode[rule][:] if isinstance(rule, str) else rule(episode))
        fits = values.ndim and values.size == len(values) and len(values) - len(episode) in (0, 1)
        if not fits or values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values >= 0)).all():
            giver = quoted([rule]) if isinstance(rule, str) else "the function"
            raise DataError(
                f"{episode.location}: each of its {len(episode)} steps needs a flag or a weight that is not negative, "
                f"but {giver} gives {values.dtype} {list(values.shape)}."
            )
        chosen: Array = values.reshape(-1).take(self.find_starts(len(episode), np.arange(count)), mode="clip")
        return chosen

    def weigh_table(self, table: EpisodeTable, rule: PerStep) -> Array:
        """`weigh_windows` for all episodes of a table, end to end. Some window must be wanted."""
        values = np.concatenate(table.evaluate(partial(self.weigh_windows, rule=rule)))
        if not values.any():
            raise none_wanted(len(values))
        return values

    def check_lengths(self, table: EpisodeTable, stage: object) -> EpisodeTable:
        """Give the table, after `report_short` on its episodes."""
        short = np.flatnonzero(table.lengths < self.shortest)
        longest = table[int(short[table.lengths[short].argmax()])] if len(short) else None
        self.report_short(len(table), len(short), longest, stage)
        return table

    def report_short(self, total: int, short: int, longest: Episode | None, stage: object) -> None:
        """Warn of the episodes that are too short for a window, and raise if all are."""
        if total == 0:
            raise DataError(f"No episode reached {type(stage).__name__}: the stages before it left none.")
        if longest is None:
            return
        found = f"shorter than the {self.shortest} steps that a window needs; the longest, {longest.location}, has "
        cure = f"{len(longest)}. Use a shorter window, or pass pad="
        if short == total:
            raise DataError(f"Every episode is {found}{cure}.")
        message = f"{short} of {total} episodes are left out, being {found}{cure}, or filter them out."
        warnings.warn(message, DataWarning, stacklevel=1)


def none_wanted(windows: int) -> DataError:
    return DataError(f"Of the {windows:,} windows, none starts at a step that is wanted.")
