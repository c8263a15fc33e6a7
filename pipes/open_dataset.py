"""A dataset in any known layout as a source."""

from collections.abc import Mapping
from typing import Any

from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode
from episodepipes.pipes.layouts import recognised
from episodepipes.reading.format import Format
from episodepipes.storage.file import Location


def open_dataset(
    url: Location,
    *,
    layout: str | Format | None = None,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipe[Episode]:
    """The episodes of a folder, file or fsspec URL, with their keys as stored, in whichever layout it has.

    The layouts are "lerobot", "calvin", "gr1", "minerl", "diamond", "npz", "torch", "hdf5" (robomimic, ALOHA, Minari or
    plain), "video" (with a table beside each, if there is one) and "table". A folder with more than one is an error
    unless `layout` picks one. `layout` may also be a `Format` of your own.
    Up to `max_errors` damaged files are skipped, where each file is opened on its own.

    >>> import episodepipes as ep
    >>> from episodepipes.cli.demo_robots import write_robomimic
    >>> write_robomimic(folder / "lift.hdf5", [4, 6])
    >>> [(episode.id, len(episode)) for episode in ep.open_dataset(folder)]
    [('lift.hdf5/demo_0', 4), ('lift.hdf5/demo_1', 6)]
    """
    return recognised(url, layout, max_errors, storage_options).episodes
