"""Episodes from HDF5 files."""

from dataclasses import dataclass

from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.pipes.read import Reader


@dataclass(eq=False)
class read_hdf5(Reader, Hdf5):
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
