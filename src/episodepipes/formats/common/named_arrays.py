"""Formats whose files hold named arrays, which are sorted into columns and meta by their first axis."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from episodepipes.extending import (
    Column,
    DataError,
    Episode,
    File,
    MissingKeyError,
    at_least,
    common_length,
    keys_named,
    keys_under,
    lists_of_names,
    quoted,
)
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.common.pictures import Pictures, declare_pictures
from episodepipes.formats.common.stored import REPLAY_STEP, Stored
from episodepipes.formats.usual_names import ACTIONS, OBSERVATIONS, REWARDS

MAX_BYTES = 16 * 2**30
"""The most that an array may claim, by default."""


@dataclass(eq=False)
class NamedArrays(KnownFormat):
    keys: Collection[str] | None = None
    _: KW_ONLY
    meta: Sequence[str] = ()
    optional: Sequence[str] = ()
    length_from: str | None = None
    max_bytes: int = MAX_BYTES

    def __post_init__(self) -> None:
        at_least(0, max_bytes=self.max_bytes)
        lists_of_names(keys=self.keys, meta=self.meta, optional=self.optional)

    @abstractmethod
    def arrays(self, file: Any) -> Mapping[str, Stored]:
        """Give the chosen arrays from their headers, or none if the file lists several episodes."""

    def open(self, file: File) -> Episode | Sequence[Episode]:
        return self._make_episode(file.url, self.arrays(file))

    def _choose_keys(self, file: File | str, present: list[str]) -> list[str]:
        """The keys to read, in the file's order. A name may stand for a group."""
        names = [*(self.keys or ()), *self.meta, *([self.length_from] if self.length_from else [])]
        wanted = set(named_keys(names, present, file, self.optional))
        return [key for key in present if self.keys is None or key in wanted]

    def _make_episode(
        self,
        location: str,
        arrays: Mapping[str, Stored],
        once: Collection[str] = (),
        declared: int | None = None,
        usual: str | None = None,
        **named: Any,
    ) -> Episode:
        """Sort arrays into columns and meta. A format may know that some keys are there only `once`.

        The length is that of `length_from`, or else of the key `usual`, or else the one that the file `declared`.
        """
        untimed = {*once, *(key for name in self.meta for key in keys_under(name, arrays))}
        lengths = {key: array.rows for key, array in arrays.items() if array.rows is not None and key not in untimed}
        length_from = self.length_from or _find_own_key(lengths) or usual
        if length_from is None and declared is None:
            lengths = without_notes(lengths)
        if declared is not None and length_from is None:
            for key, rows in lengths.items():
                if rows - declared not in (0, 1):
                    raise DataError(
                        f'{location}: "{key}" has {rows} steps, where the episode is said to have {declared}; '
                        "name it in meta= if it is not per step, or pass length_from=."
                    )
        try:
            length = common_length(lengths, length_from, location) if declared is None or length_from else declared
        except DataError as error:
            error.add_note("Arrays that are not per step can be named in meta=, or left out with keys=.")
            raise
        for key, rows in lengths.items():
            if rows == length - 1:  # as meta, it would be batched whole, beside windows of the others
                raise DataError(
                    f'{location}: "{key}" has {rows} steps but "{length_from}" has {length}; '
                    f'pass length_from="{key}", or name it in meta= if it is not per step.'
                )
        per_step = {key for key, rows in lengths.items() if rows - length in (0, 1)}
        columns = {key: array.column(per_step=key in per_step) for key, array in arrays.items()}
        meta = {key: columns.pop(key) for key in arrays if key not in per_step}
        if usual is not None and self.length_from is None:
            _refuse_single_step(location, usual, columns, [key for key in meta if key not in untimed])
        schema = declare_pictures(key for key, column in columns.items() if isinstance(column, Pictures))
        id = named.pop("id", "")
        return Episode(id, length, columns, meta_columns=meta, location=location, schema=schema, **named)


def without_notes(lengths: Mapping[str, int], most_rows: int = 1) -> dict[str, int]:
    """Leave out the arrays that are plainly not per step: of up to `most_rows`, and under half as long as the longest.

    That never takes all the actions, rewards or observations, since a file that is so is damaged.
    """
    longest = max(lengths.values(), default=0)
    kept = {key: rows for key, rows in lengths.items() if rows > most_rows or 2 * rows >= longest}
    for names in (ACTIONS, REWARDS, OBSERVATIONS) if len(kept) < len(lengths) else ():
        if not keys_in_groups(names, kept):
            kept |= {key: lengths[key] for key in keys_in_groups(names, lengths)}
    return kept


def _find_own_key(keys: Collection[str]) -> str | None:
    """A key that a buffer or `n_step` wrote. It has a row for each step, where the others may have a final row too."""
    groups = [key.removesuffix("/return") for key in keys if key.endswith("/return")]
    returns = (f"{name}/return" for name in groups if f"{name}/discount" in keys and f"{name}/done" in keys)
    return REPLAY_STEP if REPLAY_STEP in keys else next(returns, None)


def _refuse_single_step(location: str, action: str, columns: Mapping[str, Column], meta: Collection[str]) -> None:
    """Refuse an action that is one vector, beside observations of which none is as long."""
    seen = keys_in_groups((*OBSERVATIONS, "image"), meta)
    if not seen or keys_in_groups(ACTIONS, columns) != list(columns):
        return
    if not columns[action].step_shape and columns[action].dtype.kind == "f":
        raise DataError(
            f'{location}: looks like one step, not an episode: "{action}" is {len(columns[action])} numbers, and '
            f'"{seen[0]}" has no row for each. If those numbers are steps, pass length_from="{action}".'
        )


def named_keys(
    names: Iterable[str], present: Collection[str], file: File | str, optional: Collection[str] = ()
) -> list[str]:
    """The keys that these names stand for, each of which is a key or a group."""
    keys = []
    for name in names:
        if not (found := keys_under(name, present)) and name not in optional:
            raise MissingKeyError(f'{file}: no key "{name}"; it has {quoted(present)}.')
        keys += found
    return keys


def length_key(keys: Iterable[str]) -> str | None:
    """The actions, or else the rewards: they have one row for each step in everybody's files."""
    keys = list(keys)
    return next(iter(keys_in_groups(ACTIONS, keys) or keys_named(REWARDS, keys)), None)


def keys_in_groups(names: Iterable[str], keys: Collection[str]) -> list[str]:
    """The keys that have one of these names, or lie in a group that has, in the keys' own order."""
    groups = keys_named(names, dict.fromkeys(key.partition("/")[0] for key in keys))
    return [key for key in keys if key.partition("/")[0] in groups]
