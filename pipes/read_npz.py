"""Episodes from npz files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from episodepipes.core.bases import Context, Map
from episodepipes.core.episode import Episode, common_length
from episodepipes.core.errors import DataError, MissingKeyError, at_least, quoted
from episodepipes.core.stage import Stage
from episodepipes.formats.npz import read_members
from episodepipes.pipes.filter import SkipDamaged
from episodepipes.storage.file import File, Location, as_file


@dataclass(eq=False, kw_only=True)
class read_npz(Map[File | Location, Episode]):
    """Open each npz file as a lazy episode. Only headers are read, once; arrays are read when asked for.

    - Arrays with a first axis are columns and must be equally long. Scalars, and the keys in `meta`, are meta.
    - `length_from` names the array that sets the length. One with a row more is then a column too, one with a row
      fewer is an error, and any other is meta.
    - `keys` leaves all other arrays out.
    - `verify=True` reads large uncompressed arrays whole, like all others, so that their checksums are checked.
    - An array that claims more than `max_bytes` is refused.
    - Up to `max_errors` damaged files are skipped, each with a warning and an entry in `pipe.skipped`.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez_compressed(folder / "0.npz", reward=np.arange(4), seed=7)
    >>> episode = (ep.list_files(folder, "*.npz") | ep.read_npz()).peek()
    >>> episode.id, episode["reward"][1:3], int(episode.meta["seed"])
    ('0.npz', array([1, 2]), 7)
    """

    keys: Sequence[str] | None = None
    meta: Sequence[str] = ()
    length_from: str | None = None
    verify: bool = False
    max_bytes: int = 16 * 2**30
    max_errors: int = 0

    constant = True

    def __post_init__(self) -> None:
        at_least(0, max_bytes=self.max_bytes, max_errors=self.max_errors)
        if isinstance(self.keys, str) or isinstance(self.meta, str):
            raise TypeError("keys and meta are lists of names; put the name in a list.")
        self._named = [*(self.keys or ()), *self.meta, *([self.length_from] if self.length_from else [])]
        self._opened: dict[File, Episode] = {}

    def _parts(self) -> tuple[Stage[Any, Any], ...]:
        return (self, SkipDamaged(self.max_errors)) if self.max_errors else (self,)

    def apply(self, item: File | Location, context: Context) -> Episode:
        file = as_file(item)
        if file not in self._opened:
            try:
                self._opened[file] = self._episode(file)
            except DataError as error:
                if self.max_errors:
                    return error  # type: ignore[return-value]  # for SkipDamaged, which takes it out
                raise
        return self._opened[file]

    def _episode(self, file: File) -> Episode:
        members, present = read_members(file, lambda key: self.keys is None or key in self._named, self.max_bytes)
        for key in self._named:
            if key not in members:
                raise MissingKeyError(f'{file}: no key "{key}"; it has {quoted(present)}.')
        lengths = {key: m.header.shape[0] for key, m in members.items() if m.header.shape and key not in self.meta}
        try:
            length = common_length(lengths, self.length_from, file.url)
        except DataError as error:
            error.add_note("Arrays that are not per step can be named in meta=, or left out with keys=.")
            raise
        for key, rows in lengths.items():
            if rows == length - 1:  # as meta, it would be batched whole, beside windows of the others
                raise DataError(
                    f'{file}: "{key}" has {rows} steps but "{self.length_from}" has {length}; '
                    f'pass length_from="{key}", or name it in meta= if it is not per step.'
                )
        per_step = {key for key, rows in lengths.items() if rows - length in (0, 1)}
        columns = {key: m.column(per_step=key in per_step, verify=self.verify) for key, m in members.items()}
        meta = {key: columns.pop(key) for key in members if key not in per_step}
        return Episode(file.id or file.name, length, columns, meta_columns=meta, location=file.url, number=file.number)
