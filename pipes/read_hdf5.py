"""Episodes from HDF5 files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from episodepipes.core.episode import Episode, Several
from episodepipes.core.errors import DataError, MissingKeyError, one_of, quoted
from episodepipes.core.libraries import h5py
from episodepipes.core.stage import Stage
from episodepipes.formats import hdf5
from episodepipes.formats.hdf5_columns import Dataset
from episodepipes.formats.hdf5_frames import Frames
from episodepipes.formats.hdf5_layouts import declared_length, episode_groups, once_an_episode, with_pictures
from episodepipes.formats.key_templates import Template
from episodepipes.formats.stored import Stored
from episodepipes.pipes.many_episodes import OneByOne
from episodepipes.pipes.reader import ArrayReader, Contents
from episodepipes.storage.file import File


@dataclass(eq=False)
class read_hdf5(ArrayReader):
    """Open each HDF5 file as a lazy episode, or as many, whose keys are the paths of its datasets.

    Attributes of groups, and datasets of one row, are meta.

    - `keys` is a list of datasets and groups, or a mapping from new names to datasets and attributes. There, a path
      with `{step}` in it stands for one dataset a step.
    - `episodes` names the groups that are episodes: "data/demo_{episode}" for robomimic, "episode_{episode}" for
      Minari. They come in numeric order, and keys are paths within them. `subset` picks those that
      "mask/<subset>" lists.
    - Rows that are JPEGs come decoded. `jpeg` gives the order in which the encoder took their colours to be: "auto" is
      "bgr" in an ALOHA file and otherwise "rgb". None leaves them as bytes.

    The other arguments are those of `read_npz`.

    >>> import h5py, episodepipes as ep
    >>> with h5py.File(folder / "0.hdf5", "w") as file:
    ...     file["robot/action"] = [5, 6]
    ...     file["frame_0"], file["frame_1"] = [0, 0], [1, 1]
    >>> reader = ep.read_hdf5({"action": "robot/action", "image": "frame_{step}"})
    >>> episode = (ep.list_files(folder, "*.hdf5") | reader).peek()
    >>> episode["action"][:], episode["image"][1]
    (array([5, 6]), array([1, 1]))
    """

    _: KW_ONLY
    episodes: str | None = None
    subset: str | None = None
    jpeg: Literal["auto", "rgb", "bgr"] | None = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(("auto", "rgb", "bgr", None), jpeg=self.jpeg)
        if self.keys is not None and not isinstance(self.keys, Mapping):
            self.keys = [key.strip("/") for key in self.keys]
        for path in self.keys.values() if isinstance(self.keys, Mapping) else ():
            if "{" in path and Template(path).names != ["step"]:
                raise ValueError("A path in keys may hold {step} and no other field.")
        if self.episodes is None and self.subset is not None:
            raise ValueError('subset picks among episodes, so it needs episodes=, such as "data/demo_{episode}".')
        if self.episodes is not None and (
            not isinstance(self.episodes, str) or self.episodes.rpartition("/")[2].count("{episode}") != 1
        ):
            raise ValueError('episodes is a path whose last part has {episode} in it, such as "data/demo_{episode}".')

    def _parts_(self) -> tuple[Stage[Any, Any], ...]:
        return super()._parts_() if self.episodes is None else (*super()._parts_(), OneByOne())

    def _contents(self, file: File) -> Contents:
        with file._headers_kept():
            arrays = self._arrays(file)
        return self._sorted(file.url, arrays, once_an_episode([arrays], [None]))

    def _arrays(self, file: File) -> Mapping[str, Stored]:
        with hdf5.opened(file) as root:
            return self._within(file, root, "", file.url)

    def _open_file(self, file: File) -> Episode | Several:
        if self.episodes is None:
            return super()._open_file(file)
        with file._headers_kept(), hdf5.opened(file) as root:
            groups = episode_groups(file, root, self.episodes.strip("/"), self.subset)
            above = hdf5.attributes_above(root, next(iter(groups))) if self.keys is None else {}
            found = [{**above, **self._within(file, root, f"{path}/", f"{file}, {path}")} for path in groups]
            lengths = [declared_length(root[path]) for path in groups]
        untimed, episodes = once_an_episode(list(found), lengths), []
        for (path, number), arrays, declared in zip(groups.items(), found, lengths, strict=True):
            id, location = f"{file.id or file.name}/{path.rpartition('/')[2]}", f"{file}, {path}"
            length, columns, meta = self._sorted(location, arrays, untimed, declared)
            episodes.append(
                Episode(id, length, columns, meta_columns=meta, location=location, number=number, file=file)
            )
        return Several(episodes)

    def _within(self, file: File, root: h5py.File, prefix: str, location: str) -> Mapping[str, Stored]:
        found: dict[str, Stored]
        if isinstance(self.keys, Mapping):  # never lists a file of thousands of datasets in full
            self._chosen(location, list(self.keys))
            found = {name: self._named(file, root, prefix + path.lstrip("/")) for name, path in self.keys.items()}
        else:
            listed = list(hdf5.paths(root[prefix or "/"]))
            if len(owners := dict(listed)) < len(listed):
                raise DataError(f"{location}: an attribute and a dataset have one name; pass keys= as a mapping.")
            found = {
                path: hdf5.attribute(*owners[path])
                if owners[path]
                else Dataset.at(file, root, prefix + path, self.max_bytes)
                for path in self._chosen(location, list(owners))
            }
        return {key: with_pictures(stored, root, self.jpeg) for key, stored in found.items()}

    def _named(self, file: File, root: h5py.File, path: str) -> Stored:
        if "{" in path:
            return Frames(file, root, Template(path), self.max_bytes)
        if path not in root:
            folder, _, last = path.rpartition("/")
            if (owner := root.get(folder or "/")) is not None and last in owner.attrs:
                return hdf5.attribute(owner, last)
            raise MissingKeyError(f'{file}: no dataset "{path}"; it has {quoted(root)} at the top.')
        return Dataset.at(file, root, path, self.max_bytes)
