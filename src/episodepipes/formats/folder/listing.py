"""The parts in a listing: each file that can be read, and each folder's files of one step each."""

import posixpath
import re
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from episodepipes.extending import File, FileSet, Ints, ids_of, natural, places_by_suffix, take_files
from episodepipes.formats.common.picture_files import PICTURE
from episodepipes.formats.folder.labels import Labeller, Labels
from episodepipes.formats.folder.names import (
    DATE,
    EACH_STEP,
    names_episode,
    names_only_stream,
    names_stream,
    stem_of,
    suffix_of,
    tell_kind,
)
from episodepipes.formats.tables.format import Tables
from episodepipes.formats.video.format import Videos

_OF_ONE_STEP = (".npy", ".npz", ".json", ".pkl", ".txt")
_SUFFIXES = (*Videos.suffixes, *Tables.suffixes, *_OF_ONE_STEP, ".h5", ".hdf5", ".pt", ".pth", ".pickle")
_BACKUP = re.compile(r"(?<![^/])backups?/|([ _.-](backup|bak|orig)| copy( \d+)?)(?=\.\w+$)", re.IGNORECASE)
_FIRST_STEPS = re.compile(r".*/((?:time)?step|frame)[_-]?0*(0\.\w+\0.*/\1[_-]?0*1|1\.\w+\0.*/\1[_-]?0*2)\.\w+\0")
"""The ids of two files that can only be an episode's first steps."""
_SAMPLED = 24  # files from each of as many folders, for each suffix


@dataclass(frozen=True, kw_only=True)
class LabelledSet(FileSet):
    """An episode's files, with the word that stands for it in the names of some parts' pictures."""

    labels: Mapping[str, str] = field(repr=False, compare=False)


class Parts:
    """`places` has the places in the listing of the parts that have been asked for, by their paths.

    Files with an episode's label in their names count as lying in a folder of that name. `patterns` are the user's.
    """

    def __init__(self, listing: Sequence[File], patterns: Sequence[str]) -> None:
        self._listing, self._ids = listing, ids_of(listing)
        by_suffix = places_by_suffix(listing)
        self._single = {suffix: by_suffix[suffix] for suffix in _SUFFIXES if suffix in by_suffix}
        pictures = [places for suffix, places in by_suffix.items() if PICTURE.search(suffix)]
        logs = np.concatenate([np.empty(0, np.int64), *self._single.values()])
        self._labeller, self._labels = Labeller(lambda: list(self._ids.take(logs)), patterns), dict[str, str]()
        self.doubts: dict[str, Labels] = {}
        """The folders whose pictures may be of several episodes."""
        cameras = self._by_label(self._by_folder(np.sort(np.concatenate(pictures))), True) if pictures else {}
        self.places = {folder + EACH_STEP: places for folder, places in cameras.items()}
        self._find_steps(cameras)
        self._series = list(self.places)

    def _by_folder(self, places: Ints) -> dict[str, Ints]:
        """Group the files that have a number in their name by their folder, with its slash. One alone is no group."""
        folders = re.findall(r"((?:[^/\0]*/)*)[^\d\0]*(\d?)[^\0]*\0", self._ids.take(places).joined())
        runs: dict[str, list[Ints]] = {}
        done = 0
        for (folder, digit), run in groupby(folders):
            start, done = done, done + len(list(run))
            if digit:
                runs.setdefault(folder, []).append(places[start:done])
        return {folder: joined for folder, own in runs.items() if len(joined := np.concatenate(own)) > 1}

    def _by_label(self, folders: Mapping[str, Ints], are_pictures: bool) -> dict[str, Ints]:
        """Divide the folders that have files of several episodes, or of one that is named beside its log."""
        groups: dict[str, list[Ints]] = {}
        for folder, own in folders.items():
            labels = (
                None if tell_kind(folder + EACH_STEP) == "note" else self._labeller.find_labels(folder, self._ids, own)
            )
            if labels is None or not labels.is_sure:
                groups.setdefault(folder, []).append(own)
                if labels is not None and are_pictures:
                    self.doubts[folder] = labels
                continue
            several = len(labels.places.keys() - {""}) > 1
            for label, places in labels.places.items():
                apart = label and (several or (labels.log and label not in folder.split("/")))
                groups.setdefault(inner := labels.homes[label] if apart else folder, []).append(own[list(places)])
                if label and are_pictures:
                    self._labels[inner + EACH_STEP] = label
        return {folder: joined for folder, own in groups.items() if len(joined := np.sort(np.concatenate(own))) > 1}

    def _find_steps(self, cameras: Mapping[str, Ints]) -> None:
        """Take numbered files for steps where about as many pictures lie beside them, or where they say so."""
        named = {folder: len(own) for folder, own in cameras.items() if _names_steps(folder)}
        counts = {_parent(folder): count for folder, count in named.items() if not self._is_home(folder)}
        names = set(map(_last, named))
        for suffix in sorted(self._single.keys() & _OF_ONE_STEP):
            if not named and not self._start_steps(self._single[suffix]):
                continue
            folders = self._by_folder(self._single[suffix])
            for folder, places in (self._by_label(folders, False) if self._labels else folders).items():
                if stem_of(_last(self._ids[places.item(0)])) in names:  # a log for each folder of pictures
                    continue
                count = named.get(folder) or counts.get(_parent(folder), 0)
                fits = abs(len(places) - count) <= count // 4 or named.get(folder) == 2 * len(places)  # with depth
                if (fits or self._start_steps(places)) and tell_kind(f"{_last(folder)}.npy") != "note":
                    self.places[folder + EACH_STEP + suffix] = places
            steps = [places for path, places in self.places.items() if path.endswith(suffix)]
            self._single[suffix] = np.setdiff1d(self._single[suffix], np.concatenate(steps) if steps else [])

    def _is_home(self, folder: str) -> bool:
        """Whether a folder stands for an episode's label, so that those beside it are of other episodes."""
        return folder + EACH_STEP in self._labels and not names_only_stream(_last(folder))

    def _start_steps(self, places: Ints) -> bool:
        return bool(_FIRST_STEPS.fullmatch(self._ids.take(places[:2]).joined()))

    def list_all(self) -> list[str]:
        return _without_backups([*self._series, *(path for own in self._single.values() for path in self._add(own))])

    def list_sample(self) -> list[str]:
        """The first parts of each suffix in the first folders, so that an episode's are likely to be all there."""
        series = np.arange(len(self._series))
        paths = [self._series[place] for place in _sample(series, self._series).tolist()]
        paths += [path for own in self._single.values() for path in self._add(_sample(own, self._ids))]
        return _without_backups(paths)

    def _add(self, places: Ints) -> list[str]:
        self.places.update(zip(paths := list(self._ids.take(places)), places[:, None], strict=True))
        return paths

    def gather(self, episodes: Mapping[str, Mapping[str, str]]) -> list[FileSet]:
        """The files of episodes, which have the path of each part by its name."""
        return [self._gather_one(id, episodes[id]) for id in sorted(episodes, key=natural)]

    def _gather_one(self, id: str, paths: Mapping[str, str]) -> FileSet:
        """A video with only files of its own name is known by that video, as it would be with none."""
        named = sorted(paths.items(), key=lambda part: (tell_kind(part[0]) != "camera", natural(part[0])))
        named = [(name, path) for name, path in named if not name.endswith(EACH_STEP) or tell_kind(name) == "camera"]
        streams = [path for name, path in named if tell_kind(name) != "note"]
        first = self._listing[int(self.places[named[0][1]][0])]
        root, own = first.url.removesuffix(first.id), posixpath.basename(id)
        if suffix_of(first.id) in Videos.suffixes and len(streams) > 1 and len(set(map(stem_of, streams))) == 1:
            id, named = first.id, [(suffix_of(path) if path in streams else name, path) for name, path in named]
        elif own and not own.isdecimal():  # a key must not have its episode's name in it
            named = [(_drop_word(name, own), path) for name, path in named]
        undated = [(re.sub(rf"[_-]?{DATE}[_-]?(?=\D)", "", name), path) for name, path in named]  # nor its date
        named = undated if len(dict(undated)) == len(named) else named
        parts = {name: take_files(self._listing, self.places[path]) for name, path in named}
        url = (root + id).rstrip("/")
        files = FileSet.of(url, id or posixpath.basename(url), parts)
        labels = {name: self._labels[path] for name, path in named if path in self._labels}
        return LabelledSet(**vars(files), labels=labels) if labels else files


def _without_backups(paths: Sequence[str]) -> list[str]:
    """Leave out a path that is named as the backup of another."""
    known = set(paths)
    return [path for path in paths if (original := _BACKUP.sub("", path)) == path or original not in known]


def _drop_word(name: str, word: str) -> str:
    folder, slash, last = name.rpartition("/")
    return (
        folder + slash + last[len(word) :].lstrip("_-") if last.startswith(tuple(word + end for end in "_-.")) else name
    )


def _parent(folder: str) -> str:
    return posixpath.dirname(folder.rstrip("/"))


def _last(folder: str) -> str:
    return posixpath.basename(folder.rstrip("/"))


def _names_steps(folder: str) -> bool:
    return names_stream(_last(folder)) or names_episode(_last(folder))


def _sample(places: Ints, paths: Sequence[str]) -> Ints:
    starts = {start for depth in (1, 2) for start in _find_starts(places, paths, depth)}
    return np.unique(np.concatenate([places[:0], *(places[start : start + _SAMPLED] for start in starts)]))


def _find_starts(places: Ints, paths: Sequence[str], depth: int) -> Iterator[int]:
    """Where the first few folders at a depth start, by halving the sorted paths."""

    def folder_of(place: int) -> list[str]:
        return paths[place].split("/")[:-1][:depth]

    start = 0
    for _ in range(_SAMPLED):
        if start < len(places):
            yield start
            own = folder_of(places[start])
            start = bisect(places, False, start + 1, key=lambda place, own=own: folder_of(place) != own)  # type: ignore[misc]
