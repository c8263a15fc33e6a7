"""Episodes from HDF5 files."""

from collections.abc import Mapping
from dataclasses import dataclass

import h5py

from episodepipes.core.errors import DataError, MissingKeyError, quoted
from episodepipes.formats import hdf5
from episodepipes.formats.hdf5_columns import Dataset, Frames
from episodepipes.formats.key_templates import Template
from episodepipes.formats.stored import Stored
from episodepipes.pipes.reader import ArrayReader
from episodepipes.storage.file import File


@dataclass(eq=False)
class read_hdf5(ArrayReader):
    """Open each HDF5 file as a lazy episode, whose keys are the paths of its datasets. Attributes of groups are meta.

    `keys` is a list of datasets and groups, or a mapping from new names to datasets and attributes. There, a path with
    `{step}` in it stands for one dataset a step. The other arguments are those of `read_npz`.

    >>> import h5py, episodepipes as ep
    >>> with h5py.File(folder / "0.hdf5", "w") as file:
    ...     file["robot/action"] = [5, 6]
    ...     file["frame_0"], file["frame_1"] = [0, 0], [1, 1]
    >>> reader = ep.read_hdf5({"action": "robot/action", "image": "frame_{step}"})
    >>> episode = (ep.list_files(folder, "*.hdf5") | reader).peek()
    >>> episode["action"][:], episode["image"][1]
    (array([5, 6]), array([1, 1]))
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keys is not None and not isinstance(self.keys, Mapping):
            self.keys = [key.strip("/") for key in self.keys]
        paths = self.keys if isinstance(self.keys, Mapping) else {}
        self._templates = {name: Template(path.lstrip("/")) for name, path in paths.items() if "{" in path}
        if any(template.names != ["step"] for template in self._templates.values()):
            raise ValueError("A path in keys may hold {step} and no other field.")

    def _arrays(self, file: File) -> Mapping[str, Stored]:
        with hdf5.opened(file) as root:
            if isinstance(self.keys, Mapping):  # never lists a file of thousands of datasets in full
                self._chosen(file, list(self.keys))
                return {name: self._named(file, root, name, path) for name, path in self.keys.items()}
            listed = list(hdf5.paths(root))
            if len(owners := dict(listed)) < len(listed):
                raise DataError(f"{file}: an attribute and a dataset have one name; pass keys= as a mapping.")
            return {
                path: Dataset.at(file, root, path, self.max_bytes)
                if owners[path] is None
                else hdf5.attribute(*owners[path])
                for path in self._chosen(file, list(owners))
            }

    def _named(self, file: File, root: h5py.File, name: str, path: str) -> Stored:
        if name in self._templates:
            return Frames(file, root, self._templates[name], self.max_bytes)
        if path not in root:
            folder, _, last = path.rpartition("/")
            if (owner := root.get(folder or "/")) is not None and last in owner.attrs:
                return hdf5.attribute(owner, last)
            raise MissingKeyError(f'{file}: no dataset "{path}"; it has {quoted(root)} at the top.')
        return Dataset.at(file, root, path, self.max_bytes)
