"""Episodes from tar shards."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from episodepipes.formats.common.named_arrays import MAX_BYTES
from episodepipes.formats.tar.format import Tar
from episodepipes.pipes.read import read


def read_tar(
    keys: Collection[str] | None = None,
    *,
    meta: Sequence[str] = (),
    optional: Sequence[str] = (),
    length_from: str | None = None,
    max_bytes: int = MAX_BYTES,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each tar shard in WebDataset's convention, with each sample as an episode. Members are read in place.

    "clip7.front.mp4" gives the sample "clip7" the key "front", and a bare "clip7.mp4" the key "image". Videos, arrays
    and numbered pictures ("clip7.wrist_001.jpg") are columns. JSON, text and single pictures are meta. A sample's
    members may lie anywhere in its shard. The arguments are those of `read_npz`.

    A hyphen before every frame's number is a separator, and any other a minus: "t-2", "t-1" and "t0" come oldest first.
    Refused are frames such as "t-1" and "t-2" alone, which could be either; a sample that looks like one step; hard
    links; and a shard that is compressed as a whole. One bad sample fails its shard.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_tar
    >>> write_tar(folder / "0.tar", [4, 6])
    >>> (ep.list_files(folder) | ep.read_tar()).peek()
    <Episode '0.tar/clip0': 4 steps of "action", "front">
    """
    format = Tar(keys, meta=meta, optional=optional, length_from=length_from, max_bytes=max_bytes)
    return read(format, max_errors=max_errors, storage_options=storage_options)
