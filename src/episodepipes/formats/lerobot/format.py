"""A dataset's episodes, which are made only when they are wanted."""

import posixpath
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    Column,
    DataError,
    Episode,
    EpisodeTable,
    File,
    Folder,
    Ints,
    LazyColumn,
    LazyColumns,
    Location,
    MissingKeyError,
    Texts,
    held,
    lists_of_names,
    quoted,
)
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.lerobot.cameras import VideoFile
from episodepipes.formats.lerobot.columns import Absent, DataFile, task_texts
from episodepipes.formats.lerobot.episodes import EpisodeList, Listed
from episodepipes.formats.lerobot.further import FINAL
from episodepipes.formats.lerobot.metadata import INFO, Metadata
from episodepipes.formats.lerobot.schema import build_schema
from episodepipes.formats.lerobot.unfinished import dataset_files
from episodepipes.formats.lerobot.verifying import read_first_indexes, verify_index


@dataclass(eq=False, kw_only=True)
class LeRobot(KnownFormat):
    episodes: Iterable[int] | None = None
    keys: Collection[str] | None = None
    timestamps: bool = True
    final_rows: bool = True
    verify: bool = False

    layout, title, sign, reader = "lerobot", "LeRobot", INFO, "read_lerobot"
    suffixes = (f"/{INFO}",)
    companions = ("video", "table", "bag")  # the recordings that it was made from may lie in it
    also_reads = r"(^|/)(meta|data|videos|images)/"
    many = True

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        self._indexes = None if self.episodes is None else set(map(int, self.episodes))
        self._listings: dict[str, list[File]] = {}

    def arrange(self, found: Found) -> Arrangement:
        """On a store, a dataset whose whole folder has just been listed is not listed again."""
        format = found.configure(self)
        if len(found.places.given) == 1 and found.files[0].remote:
            listing = sorted(found.listing, key=lambda file: file.id)
            ids = [file.id for file in listing]
            for info in found.files:
                folder, prefix = self.find(info, None), info.id.removesuffix(INFO)
                if prefix != info.id and 0 < len(found.places.named_above(info.url)) <= len(folder.url):
                    own = listing[bisect_left(ids, prefix) : bisect_left(ids, prefix + chr(sys.maxunicode))]
                    format._listings[folder.url] = [replace(file, id=file.id.removeprefix(prefix)) for file in own]  # noqa: SLF001
        return Arrangement(self.title, found.files, format)

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Folder:
        return Folder.at(item, storage_options, INFO)

    def open(self, file: Folder) -> EpisodeTable:
        dataset = Metadata(file.url, self._listings.get(file.url) or dataset_files(file))
        present = list(dict.fromkeys([*dataset.features, "task"]))
        keys = present if self.keys is None else list(self.keys)
        if unknown := [key for key in keys if key not in present]:
            raise MissingKeyError(f"{dataset.root}: no key {quoted(unknown)}; it has {quoted(present)}.")
        maker = _EpisodeMaker(dataset, keys, self.timestamps, self.final_rows, self.verify)
        listed = maker.listed
        if self._indexes is None:
            dataset.check_list_is_whole(listed.indexes)
            chosen = np.arange(len(listed.indexes))
        else:
            if unlisted := sorted(self._indexes.difference(listed.indexes.tolist())):
                raise DataError(f"{dataset.root}: has no episode {unlisted[0]}; it lists {len(listed.indexes)}.")
            chosen = listed.indexes.searchsorted(np.array(sorted(self._indexes), np.int64))
        if len(absent := chosen[maker.mark_absent(listed.data[chosen])]):
            raise DataError(
                f"{dataset.root}: {len(absent)} of its episodes have no data file ({listed[absent[0]].rows}); "
                f"leave {quoted(listed.indexes[absent].tolist(), 8)} out of episodes=."
            )
        if self.keys is not None:
            firsts = {key: chosen[maker.mark_absent(clips[chosen], key)][:1] for key, clips in listed.clips.items()}
            if lacking := {key: int(first[0]) for key, first in firsts.items() if len(first)}:
                key = min(lacking, key=lacking.__getitem__)
                raise DataError(maker.describe_absence(listed[lacking[key]], key))
        numbers, prefix = listed.indexes[chosen], posixpath.join(file.id, "")
        ids = Texts.of(f"{prefix}{number}" for number in numbers.data)
        return EpisodeTable(ids, listed.lengths[chosen], partial(maker.episode, ids, chosen), numbers)


class _EpisodeMaker:
    """Makes the episodes of one dataset, which share its opened files and its schema."""

    def __init__(self, dataset: Metadata, keys: list[str], timestamps: bool, final_rows: bool, verify: bool) -> None:
        self._first_indexes = Lazy(partial(read_first_indexes, dataset)) if verify and dataset.shared else None
        self._final_rows = final_rows
        self._dataset, self._keys, self._timestamps = dataset, dict.fromkeys(keys), timestamps
        self._tasks = dataset.tasks if "task" in keys and "task" not in dataset.features else None
        self._meta = {"fps": held(dataset.fps), "robot_type": held(dataset.robot)}
        self._data: dict[File, DataFile] = {}
        self._shared: list[DataFile] = []
        self._shared += map(self._data_file, dataset.shared_files)
        self._videos: dict[int, VideoFile] = {}
        self.listed = EpisodeList(dataset, [key for key in self._keys if key in dataset.videos])
        self._schema = build_schema(dataset, keys, self.listed.each_task())

    def mark_absent(self, paths: Ints, camera: str | None = None) -> Array:
        """Which of these places in the list of paths have no file. Nor has -1."""
        is_used = np.zeros(len(self.listed.paths) + 1, bool)
        is_used[paths] = True
        is_absent = np.ones_like(is_used)
        for path in np.flatnonzero(is_used[:-1]).tolist():
            is_absent[path] = self._dataset.file(self.listed.paths[path], camera) is None
        return is_absent[paths]

    def _data_file(self, file: File) -> DataFile:
        if file not in self._data:
            self._data.setdefault(file, DataFile(file, self._dataset.features, self._dataset.shared, self._shared))
        return self._data[file]

    def episode(self, ids: Sequence[str], chosen: Ints, place: int) -> Episode:
        listed = self.listed[row := int(chosen[place])]
        own = self._meta | {"tasks": held(listed.tasks)}
        meta = {key: value for key, value in own.items() if key not in self._keys}
        finals = {}
        for name, value in self.listed.further_values(row).items():
            if not name.startswith(FINAL) or name.removeprefix(FINAL) not in self._dataset.features:
                is_taken = name in self._dataset.features or name in ("task", "fps")
                meta[f"episode.{name}" if is_taken else name] = held(value)
            elif self._final_rows and listed.length:
                finals[name.removeprefix(FINAL)] = value
        columns = LazyColumns(self._keys, partial(self._column, listed, finals))
        location = f"{self._dataset.root}, episode {listed.index}"
        return Episode(
            ids[place],
            listed.length,
            columns,
            meta_columns=meta,
            location=location,
            number=listed.index,
            schema=self._schema,
        )

    def _column(self, listed: Listed, finals: Mapping[str, Any], key: str) -> Column:
        dataset, file = self._dataset, self._dataset.file(listed.rows)
        assert file is not None
        data = self._data_file(file)
        if key in dataset.videos:
            return self._frames(listed, key, data, has_final=bool(finals.get(key)))
        name = "task_index" if key == "task" and self._tasks is not None else key
        make = partial(data.column, listed.index, listed.length, name, finals.get(key))
        length = listed.length + 1 if key in finals else listed.length
        rows = LazyColumn(file, length, make, identity=(name, listed.index, dataset.stamp))
        if key == "index" and self._first_indexes and (first := self._first_indexes().get(listed.index)) is not None:
            return verify_index(rows, first, dataset.root)
        return rows if name == key else task_texts(rows, self._tasks or {}, dataset.root)

    def describe_absence(self, listed: Listed, key: str) -> str:
        where = f" ({self.listed.paths[listed.clips[key].path]})" if key in listed.clips else ""
        return (
            f'{self._dataset.root}: the camera "{key}" has no file for episode {listed.index}{where}; '
            "leave it out of keys=, or the episode out of episodes=."
        )

    def _find_video(self, path: int, key: str) -> VideoFile | None:
        dataset = self._dataset
        if path not in self._videos and (file := dataset.file(self.listed.paths[path], key)) is not None:
            starts = self.listed.starts_in(path)  # also of episodes that are not chosen, where their neighbours end
            self._videos.setdefault(path, VideoFile(file, dataset.fps, dataset.features[key].depth, starts))
        return self._videos.get(path)

    def _frames(self, listed: Listed, key: str, data: DataFile, has_final: bool) -> Column:
        if key not in listed.clips or (video := self._find_video(listed.clips[key].path, key)) is None:
            return Absent(listed.length, self.describe_absence(listed, key))
        make = partial(video.column, listed, data if self._timestamps else None, key, has_final)
        identity = key, listed.index, listed.clips[key].time, self._dataset.stamp, self._timestamps and data.file
        return LazyColumn(video.file, listed.length + 1 if has_final else listed.length, make, identity=identity)
