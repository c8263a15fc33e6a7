"""Episodes from HDF5 files."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from episodepipes.formats.common.named_arrays import MAX_BYTES
from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.pipes.read import read


def read_hdf5(
    keys: Collection[str] | None = None,
    *,
    meta: Sequence[str] = (),
    optional: Sequence[str] = (),
    length_from: str | None = None,
    max_bytes: int = MAX_BYTES,
    episodes: str | None = None,
    subset: str | None = None,
    jpeg: Literal["auto", "rgb", "bgr"] | None = "auto",
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each HDF5 file as a lazy episode, or as many, whose keys are the paths of its datasets.

    Attributes of groups, and datasets of one row, are meta.

    - `keys` is a list of datasets and groups, or a mapping from new names to datasets and attributes. There, a path
      with `{step}` in it stands for one dataset a step.
    - `episodes` names the groups that are episodes: "data/demo_{episode}" for robomimic, "episode_{episode}" for
      Minari. They come in numeric order, and keys are paths within them. `subset` picks those that
      "mask/<subset>" lists.
    - Rows that are JPEGs or PNGs come decoded. `jpeg` gives the order in which the encoder took the colours to be:
      "auto" is "bgr" in an ALOHA file and otherwise "rgb". None leaves them as bytes.
    - An episode's meta has the attributes of its group and of those above. `num_samples` or `total_steps` gives its
      length. ALOHA's files are known by `compress` or `compress_len`.
    - With `{step}`, each key counts from 0 or 1 without a gap, and all steps have the shape of the first, which rules
      out JPEGs. If each step is a group, every group must have every key.
    - Strings are `str` if they are marked as UTF-8, and otherwise `bytes`.
    - External links, external storage and virtual datasets would read other files, and are refused unless `keys` leaves
      them out. A filter that is not installed is a `CodecError`; importing `hdf5plugin` adds the common ones.
    - `max_bytes` bounds one step or one compressed chunk. The other arguments are those of `read_npz`.

    >>> import h5py, episodepipes as ep
    >>> with h5py.File(folder / "0.hdf5", "w") as file:
    ...     file["robot/action"] = [5, 6]
    ...     file["frame_0"], file["frame_1"] = [0, 0], [1, 1]
    >>> reader = ep.read_hdf5({"action": "robot/action", "image": "frame_{step}"})
    >>> episode = (ep.list_files(folder, "*.hdf5") | reader).peek()
    >>> episode["action"][:], episode["image"][1]
    (array([5, 6]), array([1, 1]))
    """
    format = Hdf5(
        keys,
        meta=meta,
        optional=optional,
        length_from=length_from,
        max_bytes=max_bytes,
        episodes=episodes,
        subset=subset,
        jpeg=jpeg,
    )
    return read(format, max_errors=max_errors, storage_options=storage_options)
