"""Episodes from RLDS."""

from collections.abc import Collection, Mapping
from typing import Any

from episodepipes.formats.rlds.format import Rlds
from episodepipes.pipes.read import read


def read_rlds(
    keys: Collection[str] | None = None,
    *,
    verify: bool = False,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each TFRecord shard of an RLDS dataset as its episodes, without TensorFlow. Any step can be read alone.

    The keys are those of the steps, without "steps/", and all that describes an episode is its meta. `features.json`
    and `dataset_info.json` must lie beside the shards. `open_dataset(url, split=)` finds the shards of a split.

    - `keys` leaves all others out. A name may stand for a group.
    - An episode's checksum is checked before any of its values is given. For a large one that is done once, and noted
      in the disk cache. `verify=True` checks again.
    - Up to `max_errors` damaged shards are skipped.

    Text that is not UTF-8 stays bytes, and steps that vary in shape come as objects. Audio, sequences nested twice in a
    step, and PNGs of several 16-bit channels are errors if they are asked for. ArrayRecord and Riegeli cannot be read.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_rlds
    >>> write_rlds(folder, [4, 6])
    >>> episode = (ep.list_files(folder, "*-train.tfrecord-*") | ep.read_rlds()).peek()
    >>> episode["observation/image"].shape, episode.meta["episode_metadata/name"]
    ((4, 64, 64, 3), 'ball 0')
    """
    format = Rlds(keys, verify=verify)
    return read(format, max_errors=max_errors, storage_options=storage_options)
