"""The episodes of arrays that have an axis for them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import mode

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import as_names
from episodepipes.chain.opening import Divider
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.cutting import PieceRows, Pieces, read_counts, rows_of
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable
from episodepipes.core.unstacking import chain_lists, unstack_first_axis, unstack_second_axis
from episodepipes.formats.common.named_arrays import length_key
from episodepipes.formats.flat.axes import count_steps_in_lists, keys_of_steps, usual_width
from episodepipes.formats.flat.boundaries import read_flags


@dataclass(eq=False)
class unstack(Divider):
    """Make an episode of each row of arrays that are `[episodes, T, ...]`. One with T + 1 has final rows.

    - `lengths` names the key with each one's length, or with a mask of its real steps or of its padding. `ends`
      names flags instead, after the first of which all is padding. With neither, all have T steps.
    - Arrays with no second axis become meta, and so do those whose second axis is not T or T + 1.
    - With `time_first`, the arrays are `[T, environments, ...]`, and each environment is an episode. All of them get an
      array that lacks that axis.
    - Rows that are lists of different lengths are episodes of those lengths.

    >>> import episodepipes as ep
    >>> padded = ep.source([ep.Episode.from_arrays({"x": [[1, 2, 0], [3, 4, 5]], "n": [2, 3]})])
    >>> [episode["x"][:].tolist() for episode in padded | ep.unstack("n")]
    [[1, 2], [3, 4, 5]]
    """

    lengths: str | None = None
    _: KW_ONLY
    ends: str | Sequence[str] | None = None
    time_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lengths is not None and self.ends is not None:
            raise TypeError("unstack takes lengths= or ends=, not both.")

    def _table(self, episode: Episode) -> EpisodeTable:
        widths = {key: column.step_shape[0] for key, column in episode.columns.items() if column.step_shape}
        action = length_key(episode)
        plain = not self.time_first and self.lengths is None and self.ends is None
        if plain and action not in widths and (lists := count_steps_in_lists(episode.columns)):
            return _unstack_lists(episode, lists, lists.get(action or "", min(lists.values(), key=np.sum)))
        if not widths:
            raise DataError(f"{episode.location}: none of its arrays has a second axis, for time.")
        if self.time_first:
            count = widths.get(action or "", mode(widths.values()))
            return unstack_second_axis(episode, self._find_lengths(episode, count, len(episode)))
        width = usual_width(list(widths.values()))
        return unstack_first_axis(episode, width, self._find_lengths(episode, len(episode), width))

    def _find_lengths(self, episode: Episode, count: int, width: int) -> Ints:
        """The real steps of each of `count` episodes, which have room for `width`."""
        lengths = np.full(count, width)
        for key in as_names(self.ends):
            flags = self._read_grid(episode, key)
            lengths = np.minimum(lengths, np.where(flags.any(1), flags.argmax(1) + 1, width))
        if self.lengths is not None:
            lengths = self._read_lengths(episode, self.lengths)
        if len(lengths) != count:
            raise DataError(f'{episode.location}: "{self.lengths}" has {len(lengths)} lengths for {count} episodes.')
        if lengths.max(initial=0) > width:
            raise DataError(f"{episode.location}: an episode of {lengths.max()} steps does not fit in rows of {width}.")
        return lengths

    def _read_lengths(self, episode: Episode, key: str) -> Ints:
        column = rows_of(episode, key)
        if column.dtype != bool and column.step_shape in ((), (1,)):
            return read_counts(episode, key)
        mask = self._read_grid(episode, key)
        if mask.any() and not mask[:, 0].any():  # it marks the padding
            mask = ~mask
        if (mask[:, 1:] > mask[:, :-1]).any():
            raise DataError(f'{episode.location}: "{key}" has a real step after padding.')
        lengths: Ints = mask.sum(1)
        return lengths

    def _read_grid(self, episode: Episode, key: str) -> Array:
        """A key's flags as `[episodes, T]`."""
        values = episode[key][: len(episode)]
        grid = read_flags(values.ravel(), episode.location, key).reshape(len(episode), -1)
        return grid.T if self.time_first else grid


def _unstack_lists(episode: Episode, counts: Mapping[str, Ints], lengths: Ints) -> EpisodeTable:
    timed = {key: own for key, own in counts.items() if set((own - lengths).tolist()) in ({0}, {1})}
    columns: dict[str, PieceRows] = {}
    for key, own in timed.items():
        parts = keys_of_steps(episode[key])
        prefix = "" if length_key(parts) else f"{key}/"  # whole steps keep their own keys
        names: dict[str, str | None] = {prefix + part: part for part in parts} or {key: None}
        for name, part in names.items():
            chained = chain_lists(episode[key], int(own.sum()), parts, part, f'{episode.location}: "{key}"')
            columns[name] = PieceRows(chained, own.cumsum() - own, bool(own[0] > lengths[0]))
    each = {key: episode[key] for key in episode if key not in timed and key not in columns}
    return Pieces(episode, lengths, columns, each).table()
