"""Frames through the cache that worker processes share."""

from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.errors import DataError
from episodepipes.core.job import count
from episodepipes.core.meter import HITS, MISSES
from episodepipes.core.shared_blocks import SharedBlocks
from episodepipes.formats.video.index import Video
from episodepipes.formats.video.pool import kept_decoder


class Wanted(NamedTuple):
    """Some frames of one block."""

    key: bytes
    first: int
    stop: int
    steps: Ints
    out: Array


def read_shared(video: Video, shared: SharedBlocks, wanted: list[Wanted], *, whole: bool) -> list[Wanted]:
    """Fill each `out`, and give the blocks that had to be decoded: `whole`, or only as far as they are wanted.

    Another process cannot go on from where this one's decoder stopped, so a block that was too short is made whole.
    """
    with shared.reading():
        absent = [block for block in wanted if not _copied(shared, block)]
    decoded = []
    for wait in (False, True):  # first those that no other process is at
        absent, blocks = [], absent
        for block in blocks:
            with shared.claim(block.key, wait=wait) as mine:
                if not mine:
                    absent.append(block)
                    continue
                with shared.reading():
                    done, begun = _copied(shared, block), shared.find(block.key) is not None
                if not done:
                    _decode(video, shared, block, block.stop if whole or begun else int(block.steps[-1]) + 1)
                    decoded.append(block)
    count(HITS, len(wanted) - len(decoded))
    count(MISSES, len(decoded))
    return decoded


def _copied(shared: SharedBlocks, block: Wanted) -> bool:
    if (data := shared.find(block.key)) is None:
        return False
    frames = np.frombuffer(data, block.out.dtype).reshape(-1, *block.out.shape[1:])
    if enough := bool(block.steps[-1] - block.first < len(frames)):
        frames.take(block.steps - block.first, 0, block.out, "clip")
    return enough


def _decode(video: Video, shared: SharedBlocks, block: Wanted, stop: int) -> None:
    frames = np.empty((stop - block.first, *video.layout.shape), video.layout.dtype)
    with kept_decoder(video, block.first) as decoder:
        try:
            decoder.read(np.arange(block.first, stop), frames)
        except DataError:  # the damage may lie beyond what is wanted, and no executor may change which rows fail
            decoder.read(block.steps, block.out)
            return
    shared.put(block.key, frames)
    frames.take(block.steps - block.first, 0, block.out, "clip")
