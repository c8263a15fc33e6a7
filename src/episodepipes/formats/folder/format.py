"""An episode that is put together from parts: videos, pictures, arrays and tables, in a folder or split by kind."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from episodepipes.extending import DataError, Episode, File, FileSet, keys_under, one_of, quoted
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays
from episodepipes.formats.common.stored import Stored
from episodepipes.formats.flat.dividing import divide, guess_dataset, guess_division
from episodepipes.formats.flat.guess import Guess, Sample
from episodepipes.formats.folder.grouping import choose_rule, group_by_patterns
from episodepipes.formats.folder.habits import Habit, find_usual
from episodepipes.formats.folder.listing import LabelledSet, Parts
from episodepipes.formats.folder.names import (
    EACH_STEP,
    SPLIT,
    blank_episode,
    names_episode,
    names_only_stream,
    names_stream,
    stem_of,
    suffix_of,
    tell_kind,
)
from episodepipes.formats.folder.parts import PartArray, name_part, open_part
from episodepipes.formats.folder.steps import Assembly
from episodepipes.formats.folder.times import is_times
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.tables.signs import is_udacity_log, names_pictures
from episodepipes.formats.video.format import Videos
from episodepipes.libraries import av

_OF_TABLES = [argument.name for argument in fields(Tables) if argument.name != "max_bytes"]
_MOST_TRIED = 2**24  # bytes of a file that must be read whole to see whether it is a part
_POLLED = 64  # episodes
_COMPARED, _TRIED = 3, 6  # episodes that are opened to find the habits, and of which damaged ones are passed over


@dataclass(eq=False)
class Folders(NamedArrays):
    _: KW_ONLY
    clock: str | float | None = None
    align: Literal["exact", "start", "end"] = "exact"
    gaps: bool = False
    tables: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `read_table`."""
    needs_log: bool = False
    habits: Mapping[str, Habit] | None = None
    """Those of the dataset's first episodes."""

    layout, title, sign = "folder", "folders", "an episode's videos, pictures and arrays"
    companions = ("diamond", "npz", "torch", "hdf5", "video", "table", "tar", "pickle", "npy")
    indexed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("exact", "start", "end"), align=self.align)
        self._tables = Tables(**self.tables)

    def recipe(self) -> str | None:
        recipe = self._tables.recipe() and super().recipe()
        return recipe and f"{recipe} PyAV {av.__version__}"

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        return self.find_episodes(files, {}, guessing=True)

    def find_episodes(self, listing: Sequence[File], options: Mapping[str, Any], guessing: bool) -> list[FileSet]:
        """Group the files as `episodes=` says, or else as their paths show. A guess must also be borne out."""
        if (given := options.get("episodes")) is not None:
            parts = Parts(listing, patterns := [given] if isinstance(given, str) else given)
            return [] if guessing else parts.gather(group_by_patterns(parts.list_all(), patterns))
        parts = Parts(listing, ())
        folder, doubt = next(iter(parts.doubts.items())) if guessing and parts.doubts else ("", None)
        location = listing[0].url.removesuffix(listing[0].id) + folder if doubt else ""
        if doubt is not None and doubt.log is not None:
            raise doubt.describe_doubt(location)
        if (rule := choose_rule(sample := parts.list_sample())) is None:
            return []
        trial = replace(self, tables={name: options[name] for name in _OF_TABLES if name in options})
        if guessing and not trial.are_episodes(parts.gather(rule.group(sample))):
            return []
        episodes = rule.group(paths := parts.list_all())
        grouped = {path for own in episodes.values() for path in own.values()}
        others = sum(tell_kind(path) != "note" for path in paths if path not in grouped)
        if guessing and others > len(grouped):
            return []
        if doubt is not None:  # which a log with a row for each picture ends
            for one in parts.gather({id: own for id, own in episodes.items() if folder + EACH_STEP in own.values()}):
                if not trial._fit(one, [name for name in one.parts if tell_kind(name) == "log"]):  # noqa: SLF001
                    raise doubt.describe_doubt(location)
        return parts.gather(episodes)

    def are_episodes(self, sets: Sequence[FileSet]) -> bool:
        """Whether files that may be parts are so. Where their names leave that open, they must fit each other."""
        one = max(sets, key=lambda files: len(files.parts))
        cameras, logs = ([name for name in one.parts if tell_kind(name) == kind] for kind in ("camera", "log"))
        with suppress(DataError):
            if len(logs) == 1 and all(name.endswith(EACH_STEP) for name in cameras) and self._is_index(one, logs[0]):
                return False
        if cameras:
            return not logs or _show_parts(sets, one) or self._fit(one, logs)
        stems = list(map(stem_of, logs))
        if all(stem.endswith(EACH_STEP) for stem in stems):
            return True
        if names_episode(posixpath.basename(one.id)) and all(map(names_only_stream, stems)):  # as "left" and "right"
            return True
        if all(suffix_of(name) == ".npy" for name in logs):  # which would else be episodes with one key each
            return (len(sets) > 1 or any(map(names_stream, logs))) and self._differ(one, logs)
        is_usual = len(sets) > 1 and len(set(map(suffix_of, logs))) == 1
        return self._differ(one, logs) and (is_usual or self._fit(one, logs))

    def _is_index(self, files: FileSet, name: str) -> bool:
        """Whether a part is a table that names its pictures itself."""
        if suffix_of(name) not in Tables.suffixes:
            return False
        table = files.parts[name][0]
        return is_udacity_log(table) or any(
            names_pictures(table, one) for one in self._tables.open(table).columns.values()
        )

    def _differ(self, files: FileSet, logs: Sequence[str]) -> bool:
        """Whether logs mostly have keys of their own, where episodes would have the same."""
        by_header = (".npy", ".npz", ".h5", ".hdf5", ".parquet")
        with suppress(DataError):
            if all(suffix_of(name) in by_header or files.parts[name][0].size < _MOST_TRIED for name in logs):
                entries = [entry for name in logs for entry in self._open_part(files, name)]
                counts = Counter(entry.key for entry in entries if entry.rows and not is_times(entry))
                return len({entry.part for entry in entries if counts[entry.key] == 1}) > 1 and (
                    2 * list(counts.values()).count(1) > len(counts)
                )
        return False

    def _fit(self, files: FileSet, logs: Sequence[str]) -> bool:
        """Whether several parts give steps, and a log is among them."""
        with suppress(DataError):
            entries = self._list_entries(files)
            parts = {entries[key].part for key in self.open(files) if key in entries}
            return len(parts) > 1 and not parts.isdisjoint(logs)
        return False

    def arrange(self, found: Found) -> Arrangement:
        tables, found = found.take_options(*_OF_TABLES)
        _, found = found.take_options("episodes")
        sets = [files for files in found.files[:_POLLED] if isinstance(files, FileSet)]
        format = found.configure(self, tables=tables, needs_log=2 * sum(map(_has_log, sets)) >= len(sets))
        format = replace(format, habits=format.find_habits(sets))

        def look(files: File, thorough: bool) -> Guess:
            with suppress(DataError):  # which the reader reports
                if not any(tell_kind(name) == "camera" for name in sets[0].parts):
                    return guess_division(Sample(format.open(files).columns, found.alone, thorough))
            return Guess()

        title = f"folders of {quoted(max(sets, key=lambda files: len(files.parts)).parts, 8)}"
        guess = guess_dataset(found, self.layout, look)
        return divide(Arrangement(title, found.files, format), guess, self.layout, found)

    def find_habits(self, sets: Sequence[FileSet]) -> dict[str, Habit]:
        """What the first sound episodes show of their final rows, if a lost file or frame could hide behind one."""
        found: list[Mapping[str, Habit]] = []
        names = [name for files in sets[:_TRIED] for name in files.parts]
        is_fragile = any(tell_kind(name) == "camera" or stem_of(name).endswith(EACH_STEP) for name in names)
        for files in sets[:_TRIED] if is_fragile and self.align == "exact" and len(sets) > 1 else ():
            with suppress(DataError):  # which the reader reports
                (assembly := self._assemble(files)).make_episode(self.clock, self.length_from, "exact", self.gaps, None)
                found.append(assembly.habits)
            if len(found) == _COMPARED:
                break
        return find_usual(found)

    def arrays(self, file: FileSet) -> Mapping[str, Stored]:
        return {key: entry.array for key, entry in self._list_entries(file).items()}

    def open(self, file: File) -> Episode:
        assert isinstance(file, FileSet)
        return self._assemble(file).make_episode(self.clock, self.length_from, self.align, self.gaps, self.habits)

    def _assemble(self, file: FileSet) -> Assembly:
        if self.needs_log and not _has_log(file):
            raise DataError(
                f"{file}: has only {quoted(own[0].name for own in file.parts.values())}, and no partner with its "
                "other keys, as the other episodes have; to skip such episodes, pass max_errors=."
            )
        entries = self._list_entries(file)
        meta = {key for name in self.meta for key in keys_under(name, entries)}
        if self.length_from in entries:  # which makes meta of arrays of another length, as in any file
            length = entries[self.length_from].rows
            meta |= {key for key, one in entries.items() if abs(one.rows - length) > 1 and tell_kind(one.part) == "log"}
        own = [key for key, entry in entries.items() if _is_own_video(entry.part)]
        return Assembly(file.url, entries, [*own, *self._choose_keys(file, list(entries))], meta)

    def _list_entries(self, files: FileSet) -> dict[str, PartArray]:
        """The parts' arrays by key. Of those that share a key, only a sole stream beside notes keeps it."""
        entries = [entry for name in files.parts if self._may_want(name) for entry in self._open_part(files, name)]
        streams = [entry for entry in entries if entry.rows and tell_kind(entry.part) != "note"]
        counts, of_streams = (Counter(entry.key for entry in some) for some in (entries, streams))
        plain = {entry for entry in streams if of_streams[entry.key] == 1}
        named: dict[str, PartArray] = {}
        for entry in entries:
            key = entry.key if counts[entry.key] == 1 or entry in plain else entry.path
            named[key if key not in named else f"{entry.part}/{entry.key}"] = entry
        return named

    def _may_want(self, name: str) -> bool:
        """A video that is not asked for stays unopened, so that it can do no harm."""
        if self.keys is None or tell_kind(name) != "camera" or name.endswith(EACH_STEP) or _is_own_video(name):
            return True
        return any(keys_under(str(key), [name_part(name)]) for key in (*self.keys, self.length_from, self.clock))

    def _open_part(self, files: FileSet, name: str) -> list[PartArray]:
        label = files.labels.get(name, "") if isinstance(files, LabelledSet) else ""
        try:
            return open_part(name, files.parts[name], label, self._tables, self.max_bytes)
        except DataError as error:
            if not stem_of(name):
                raise
            id = files.parts[name][0].id
            glob = name if fnmatchcase(id, f"*{name}") else re.sub(r"\d+(?=.*\.)", "*", id)
            raise type(error)(f'{error} To do without such files, pass exclude=["{glob}"].') from error


def _show_parts(sets: Sequence[FileSet], one: FileSet) -> bool:
    """Whether names alone show that cameras and logs are parts, and not a collection of clips with its labels."""
    streams = [name for name in one.parts if tell_kind(name) in ("camera", "log")]
    lasts = [name_part(name).rpartition("/")[2] for name in streams]
    if len(sets) > 1 and not SPLIT.search(f"{one.id}/"):
        is_usual = len({tuple(files.parts) for files in sets}) < len(sets)
        if is_usual or not any(suffix_of(name) in Tables.suffixes for name in streams):
            return True
    return len(set(map(blank_episode, lasts))) == len(lasts) and (
        names_episode(one.id) or any(map(names_stream, lasts))
    )


def _is_own_video(name: str) -> bool:
    """Whether a part is the video that its episode is named after. `keys=` chooses only among the others."""
    return name in Videos.suffixes


def _has_log(files: FileSet) -> bool:
    return any(tell_kind(name) == "log" for name in files.parts)
