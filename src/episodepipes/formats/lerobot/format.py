"""A dataset's episodes, which are made only when they are wanted."""

import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from episodepipes.extending import (
    Column,
    DataError,
    Episode,
    EpisodeTable,
    File,
    Folder,
    LazyColumn,
    LazyColumns,
    Location,
    MissingKeyError,
    held,
    lists_of_names,
    quoted,
)
from episodepipes.formats.common.known_format import KnownFormat
from episodepipes.formats.lerobot.cameras import VideoFile
from episodepipes.formats.lerobot.columns import Absent, DataFile, task_texts
from episodepipes.formats.lerobot.further import FINAL
from episodepipes.formats.lerobot.metadata import INFO, Listed, Metadata
from episodepipes.formats.lerobot.schema import build_schema
from episodepipes.formats.lerobot.unfinished import dataset_files


@dataclass(eq=False, kw_only=True)
class LeRobot(KnownFormat):
    episodes: Iterable[int] | None = None
    keys: Collection[str] | None = None
    timestamps: bool = True
    final_rows: bool = True

    layout, title, sign, reader = "lerobot", "LeRobot", INFO, "read_lerobot"
    suffixes = (f"/{INFO}",)
    companions = ("video", "table")
    many = True

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        self._indexes = None if self.episodes is None else set(map(int, self.episodes))

    def find(self, item: File | Location, storage_options: Mapping[str, Any] | None) -> Folder:
        return Folder.at(item, storage_options, INFO)

    def open(self, file: Folder) -> EpisodeTable:
        dataset = Metadata(file.url, dataset_files(file))
        present = list(dict.fromkeys([*dataset.features, "task"]))
        keys = present if self.keys is None else list(self.keys)
        if unknown := [key for key in keys if key not in present]:
            raise MissingKeyError(f"{dataset.root}: no key {quoted(unknown)}; it has {quoted(present)}.")
        maker = _EpisodeMaker(dataset, keys, self.timestamps, self.final_rows)
        if self._indexes is None:
            dataset.check_list_is_whole(maker.listed)
        if unlisted := sorted((self._indexes or set()) - {listed.index for listed in maker.listed}):
            raise DataError(f"{dataset.root}: has no episode {unlisted[0]}; it lists {len(maker.listed)}.")
        chosen = [listed for listed in maker.listed if self._indexes is None or listed.index in self._indexes]
        if absent := [listed for listed in chosen if dataset.file(listed.rows) is None]:
            raise DataError(
                f"{dataset.root}: {len(absent)} of its episodes have no data file ({absent[0].rows}); "
                f"leave {quoted((listed.index for listed in absent), 8)} out of episodes=."
            )
        if self.keys is not None:
            for listed, key in product(chosen, [key for key in keys if key in dataset.videos]):
                if (message := maker.absence(listed, key)) is not None:
                    raise DataError(message)
        ids = [posixpath.join(file.id, str(listed.index)) for listed in chosen]
        lengths, numbers = [listed.length for listed in chosen], [listed.index for listed in chosen]
        return EpisodeTable(ids, lengths, partial(maker.episode, ids, chosen), numbers)


class _EpisodeMaker:
    """Makes the episodes of one dataset, which share its opened files and its schema."""

    def __init__(self, dataset: Metadata, keys: list[str], timestamps: bool, final_rows: bool) -> None:
        self._final_rows = final_rows
        self._dataset, self._keys, self._timestamps = dataset, dict.fromkeys(keys), timestamps
        self._tasks = dataset.tasks if "task" in keys and "task" not in dataset.features else None
        self._meta = {"fps": held(dataset.fps), "robot_type": held(dataset.robot)}
        self._data: dict[File, DataFile] = {}
        self._shared: list[DataFile] = []
        self._shared += map(self._data_file, dataset.shared_files)
        self._videos: dict[str, VideoFile] = {}
        self.listed = dataset.episodes([key for key in keys if key in dataset.videos])
        self._schema = build_schema(dataset, keys, (task for listed in self.listed for task in listed.tasks))
        for listed in self.listed:  # also those that are not chosen, which show where their neighbours end
            for key, (path, time) in listed.clips.items():
                if path not in self._videos and (file := dataset.file(path, key)) is not None:
                    self._videos[path] = VideoFile(file, dataset.fps, dataset.features[key].depth)
                if path in self._videos and time is not None and listed.length:
                    self._videos[path].starts.append(time)

    def _data_file(self, file: File) -> DataFile:
        if file not in self._data:
            self._data.setdefault(file, DataFile(file, self._dataset.features, self._dataset.shared, self._shared))
        return self._data[file]

    def episode(self, ids: list[str], chosen: list[Listed], place: int) -> Episode:
        listed = chosen[place]
        own = self._meta | {"tasks": held(listed.tasks)}
        meta = {key: value for key, value in own.items() if key not in self._keys}
        finals = {}
        for name, value in self._dataset.further_values(listed.index).items():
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
        return rows if name == key else task_texts(rows, self._tasks or {}, dataset.root)

    def absence(self, listed: Listed, key: str) -> str | None:
        """What to say if the camera has no file for the episode."""
        if (clip := listed.clips.get(key)) is not None and clip.path in self._videos:
            return None
        return (
            f'{self._dataset.root}: the camera "{key}" has no file for episode {listed.index}'
            f"{f' ({clip.path})' if clip else ''}; leave it out of keys=, or the episode out of episodes=."
        )

    def _frames(self, listed: Listed, key: str, data: DataFile, has_final: bool) -> Column:
        if (message := self.absence(listed, key)) is not None:
            return Absent(listed.length, message)
        video = self._videos[listed.clips[key].path]
        make = partial(video.column, listed, data if self._timestamps else None, key, has_final)
        identity = key, listed.index, listed.clips[key].time, self._dataset.stamp, self._timestamps and data.file
        return LazyColumn(video.file, listed.length + 1 if has_final else listed.length, make, identity=identity)
