"""Episodes from RLDS."""

from dataclasses import dataclass

from episodepipes.formats.rlds.format import Rlds
from episodepipes.pipes.read import Reader


@dataclass(eq=False)
class read_rlds(Reader, Rlds):
    """Open each TFRecord shard of an RLDS dataset as its episodes, without TensorFlow. Any step can be read alone.

    The keys are those of the steps, without "steps/", and all that describes an episode is its meta. `features.json`
    and `dataset_info.json` must lie beside the shards. `open_dataset(url, split=)` finds the shards of a split.

    - `keys` leaves all others out. A name may stand for a group.
    - An episode's checksum is checked before any of its values is given. For a large one that is done once, and noted
      in the disk cache. `verify=True` checks again.
    - Up to `max_errors` damaged shards are skipped.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_rlds
    >>> write_rlds(folder, [4, 6])
    >>> episode = (ep.list_files(folder, "*-train.tfrecord-*") | ep.read_rlds()).peek()
    >>> episode["observation/image"].shape, episode.meta["episode_metadata/name"]
    ((4, 64, 64, 3), 'ball 0')
    """
