"""A dataset in any known layout as a source."""

from collections.abc import Mapping, Sequence
from typing import Any

from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode
from episodepipes.pipes.layouts.recognising import located
from episodepipes.reading.format import Format
from episodepipes.storage.file import Location


def open_dataset(
    url: Location | Sequence[Location],
    *,
    layout: str | Format | None = None,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Pipe[Episode]:
    """The episodes of a folder, file, glob or fsspec URL, or of a list of them, in whichever layout they have.

    Keys are as stored. A file that holds many episodes is divided into them, by `cut` or `unstack`. If it can be read
    in several ways, an error gives the line for each. Up to `max_errors` damaged files are skipped, where each file is
    opened on its own.

    - `layout` picks one where a folder holds several, and then no more is guessed: "lerobot", "calvin", "gr1",
      "minerl", "diamond", "npz", "torch", "hdf5", "video", "table", "rlds", "zarr", "minari", "donkey", "tensordict",
      "tar" or "pickle". "flat" picks the files of arrays or tables, and still cuts them. It may also be a `Format`.
    - `options` go to the layout's reader, as in `keys=` or `header=`. RLDS also takes `split=`, by default "train".

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_robomimic
    >>> write_robomimic(folder / "lift.hdf5", [4, 6])
    >>> [(episode.id, len(episode)) for episode in ep.open_dataset(folder)]
    [('lift.hdf5/demo_0', 4), ('lift.hdf5/demo_1', 6)]
    """
    return located(url, layout, max_errors, storage_options, options).opened().episodes
