"""Episodes from LeRobot datasets."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial

from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.errors import DataError, MissingKeyError, lists_of_names, quoted
from episodepipes.formats.lerobot.cameras import VideoFile
from episodepipes.formats.lerobot.columns import DataFile, TaskText
from episodepipes.formats.lerobot.metadata import INFO, Listed, Metadata
from episodepipes.formats.stored import held
from episodepipes.pipes.many_episodes import FolderReader
from episodepipes.storage.file import File, Location
from episodepipes.storage.lazy import Absent, LazyColumn
from episodepipes.storage.listing import files_below


@dataclass(eq=False, kw_only=True)
class read_lerobot(FolderReader):
    """Open each LeRobot dataset (v2.0, v2.1 or v3.0), by its folder or its meta/info.json, as lazy episodes.

    Only the metadata is read now. The keys are its features, with pictures as `[H, W, 3]` uint8 RGB and depth as
    `[H, W, 1]` millimetres, and "task", the text of each step. An episode's number is its `episode_index`, and its
    meta holds "fps", "robot_type" and "tasks".

    - `episodes` lists the indexes to open; by default all. One that has no data file is an error.
    - `keys` leaves all others out. A camera with no files is an error now if it is named, and otherwise when read.
    - A row gets the frame at its "timestamp", and is an error if there is none. With `timestamps=False`, row i gets
      the episode's frame i.

    >>> import episodepipes as ep
    >>> from episodepipes.cli.demo_robots import write_lerobot
    >>> write_lerobot(folder, [4, 6])
    >>> episode = (ep.source([folder]) | ep.read_lerobot(episodes=[1])).peek()
    >>> episode.number, episode["observation.images.top"][:2].shape, episode["task"][0]
    (1, (2, 64, 64, 3), 'follow ball 1')
    """

    episodes: Iterable[int] | None = None
    keys: Collection[str] | None = None
    timestamps: bool = True

    _marker = INFO

    def __post_init__(self) -> None:
        super().__post_init__()
        lists_of_names(keys=self.keys)
        self._indexes = None if self.episodes is None else set(map(int, self.episodes))

    def _episodes(self, item: File | Location) -> list[Episode]:
        store, root, prefix = self._root(item)
        dataset = Metadata(root if store is None else store.url(root), files_below(store, root))
        present = list(dict.fromkeys([*dataset.features, "task"]))
        keys = present if self.keys is None else list(self.keys)
        if unknown := [key for key in keys if key not in present]:
            raise MissingKeyError(f"{dataset.root}: no key {quoted(unknown)}; it has {quoted(present)}.")
        builder = _Builder(dataset, keys, self.timestamps)
        if unlisted := sorted((self._indexes or set()) - {listed.index for listed in builder.listed}):
            raise DataError(f"{dataset.root}: has no episode {unlisted[0]}; it lists {len(builder.listed)}.")
        chosen = [listed for listed in builder.listed if self._indexes is None or listed.index in self._indexes]
        if absent := [listed for listed in chosen if dataset.file(listed.rows) is None]:
            raise DataError(
                f"{dataset.root}: {len(absent)} of its episodes have no data file ({absent[0].rows}); "
                f"leave {quoted((listed.index for listed in absent), 8)} out of episodes=."
            )
        episodes = [builder.episode(listed, os.path.join(prefix, str(listed.index))) for listed in chosen]
        for column in (c for episode in episodes if self.keys is not None for c in episode.columns.values()):
            if isinstance(column, Absent):
                raise DataError(column.message)
        return episodes


class _Builder:
    def __init__(self, dataset: Metadata, keys: list[str], timestamps: bool) -> None:
        self._dataset, self._keys, self._timestamps = dataset, keys, timestamps
        self._tasks = dataset.tasks() if "task" in keys and "task" not in dataset.features else None
        self._meta = {"fps": held(dataset.fps), "robot_type": held(dataset.robot)}
        self._data: dict[File, DataFile] = {}
        self._videos: dict[str, VideoFile] = {}
        self.listed = dataset.episodes([key for key in keys if key in dataset.videos])
        for listed in self.listed:  # also those that are not chosen, which show where their neighbours end
            for key, (path, time) in listed.clips.items():
                if path not in self._videos and (file := dataset.file(path, key)) is not None:
                    self._videos[path] = VideoFile(file, dataset.fps, dataset.features[key].depth)
                if path in self._videos and time is not None and listed.length:
                    self._videos[path].starts.append(time)

    def episode(self, listed: Listed, id: str) -> Episode:
        dataset, index, length = self._dataset, listed.index, listed.length
        file = dataset.file(listed.rows)
        assert file is not None
        if file not in self._data:
            self._data[file] = DataFile(file, dataset.features, dataset.shared)
        rows, columns = partial(self._data[file].column, index, length), dict[str, Column]()
        for key in self._keys:
            if key in dataset.videos:
                columns[key] = self._frames(listed, key, self._data[file])
            elif key == "task" and self._tasks is not None:
                columns[key] = TaskText(LazyColumn(file, "task_index", length, rows, index), self._tasks, dataset.root)
            else:
                columns[key] = LazyColumn(file, key, length, rows, (index, dataset.stamp))
        meta = {key: value for key, value in (self._meta | {"tasks": held(listed.tasks)}).items() if key not in columns}
        return Episode(
            id, length, columns, meta_columns=meta, location=f"{dataset.root}, episode {index}", number=index
        )

    def _frames(self, listed: Listed, key: str, data: DataFile) -> Column:
        clip = listed.clips.get(key)
        if clip is None or clip.path not in self._videos:
            return Absent(
                listed.length,
                f'{self._dataset.root}: the camera "{key}" has no file for episode {listed.index}'
                f"{f' ({clip.path})' if clip else ''}; leave it out of keys=, or the episode out of episodes=.",
            )
        video = self._videos[clip.path]
        make = partial(video.column, listed, data if self._timestamps else None)
        part = listed.index, clip.time, self._dataset.stamp, self._timestamps and data.file._stamp
        return LazyColumn(video.file, key, listed.length, make, part)
