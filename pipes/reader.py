"""What the readers of one episode a file have in common."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from episodepipes.core.bases import Context, Map
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, Several, common_length, keys_under
from episodepipes.core.errors import DataError, MissingKeyError, at_least, lists_of_names, quoted
from episodepipes.core.link import Place
from episodepipes.core.stage import A, Stage
from episodepipes.core.view import View
from episodepipes.formats.stored import Stored
from episodepipes.pipes.filter import SkipDamaged
from episodepipes.pipes.opening import Scout
from episodepipes.storage.file import File, Location, as_file

REPLAY_STEP = "replay/step"
"""In a file from a `ReplayBuffer`, the column that gives the length."""

Contents = tuple[int, Mapping[str, Column], Mapping[str, Column]]
"""An episode's length, columns and meta."""


@dataclass(eq=False, kw_only=True)
class Opener(Map[A, Episode]):
    """Opens files, and skips up to `max_errors` damaged ones."""

    max_errors: int = 0
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    constant = True
    _any_thread_ = True

    def __post_init__(self) -> None:
        at_least(0, max_errors=self.max_errors)

    @abstractmethod
    def _episode(self, item: A) -> Any: ...

    def _parts_(self) -> tuple[Stage[Any, Any], ...]:
        return (self, SkipDamaged(self.max_errors)) if self.max_errors else (self,)

    def _view_(self, upstream: View, place: Place) -> View:
        place.run.scouts[id(self)] = Scout(place, upstream.size)
        return super()._view_(upstream, place)

    def apply(self, item: A, context: Context) -> Episode:
        try:
            episode: Episode = self._episode(item)
        except DataError as error:
            if self.max_errors:
                return error  # type: ignore[return-value]  # for SkipDamaged, which takes it out
            raise
        return episode


class Reader(Opener[File | Location]):
    """Opens each file once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._opened: dict[File, Episode | Several] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}  # a column may refer to its reader, and must not bring all others along

    @abstractmethod
    def _contents(self, file: File) -> Contents: ...

    def _episode(self, item: File | Location) -> Episode | Several:
        file = as_file(item, self.storage_options)
        if file not in self._opened:
            self._opened[file] = self._open_file(file)
        return self._opened[file]

    def _open_file(self, file: File) -> Episode | Several:
        length, columns, meta = self._contents(file)
        return Episode(
            file.id or file.name,
            length,
            columns,
            meta_columns=meta,
            location=file.url,
            number=file.number,
            file=file,
            _length_in_file=length,
        )


@dataclass(eq=False)
class ArrayReader(Reader):
    """Sorts a file's named arrays into columns and meta, by their first axis."""

    keys: Collection[str] | None = None
    _: KW_ONLY
    meta: Sequence[str] = ()
    optional: Sequence[str] = ()
    length_from: str | None = None
    max_bytes: int = 16 * 2**30

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(0, max_bytes=self.max_bytes)
        lists_of_names(keys=self.keys, meta=self.meta, optional=self.optional)

    @abstractmethod
    def _arrays(self, file: File) -> Mapping[str, Stored]: ...

    def _chosen(self, file: File | str, present: list[str]) -> list[str]:
        """The keys to read, in the file's order. A name may stand for a group."""
        wanted = set()
        for name in (*(self.keys or ()), *self.meta, *([self.length_from] if self.length_from else [])):
            if not (found := keys_under(name, present)) and name not in self.optional:
                raise MissingKeyError(f'{file}: no key "{name}"; it has {quoted(present)}.')
            wanted.update(found)
        return [key for key in present if self.keys is None or key in wanted]

    def _contents(self, file: File) -> Contents:
        with file._headers_kept():
            arrays = self._arrays(file)
        return self._sorted(file.url, arrays)

    def _sorted(
        self, location: str, arrays: Mapping[str, Stored], once: Collection[str] = (), declared: int | None = None
    ) -> Contents:
        """A format may know that some keys are there only `once`, and may have `declared` the length."""
        untimed = {*once, *(key for name in self.meta for key in keys_under(name, arrays))}
        lengths = {key: array.rows for key, array in arrays.items() if array.rows is not None and key not in untimed}
        length_from = self.length_from or (REPLAY_STEP if REPLAY_STEP in lengths else None)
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
        return length, columns, meta
