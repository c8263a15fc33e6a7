"""Rows of a column in blocks, from the cache or from decoding. Two workers that want a block decode it once."""

import numpy as np

from episodepipes.base.meter import HITS, MISSES
from episodepipes.base.session import count
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.blocks.cuts import Block, Blocks
from episodepipes.core.blocks.groups import fetch_frames


def fetch(
    blocks: Blocks,
    rows: Ints,
    out: Array,
    cache: BatchCache,
    *,
    wait: bool = True,
    keep: bool = True,
    batch_rows: Ints | None = None,
) -> bool:
    """Fill `out` with these ascending rows.

    - Without `wait`, a block that another worker is decoding is passed over, and the result is then False.
    - Without `keep`, a block that goes whole into `out` is not also cached.
    - `batch_rows` are all rows of the column that this batch will ask for.
    """
    if blocks.unit == "step":
        count(MISSES)
        blocks.decode_into(blocks.at(int(rows[0])), rows, out)
        return True
    if blocks.unit == "prefix":
        return fetch_frames(blocks, rows, out, cache, wait, rows if batch_rows is None else batch_rows)
    done = True
    for block, part in blocks.split(rows):
        done &= _fetch_block(blocks, block, rows[part], out[part], cache, wait, keep)
    return done


def _fetch_block(
    blocks: Blocks, block: Block, rows: Ints, out: Array, cache: BatchCache, wait: bool, keep: bool
) -> bool:
    key, length, within = (blocks.key, block.number), block.stop - block.first, rows - block.first
    backing = cache.backing(out, length)
    if cache.get(key, within, out, backing):
        count(HITS)
        return True
    if not keep and len(rows) == length and backing is cache.memory:
        blocks.decode_into(block, rows, out)
        cache.note_decoded(key, out, blocks.cheap_below)
        return True

    def decode_all() -> Array:
        room = np.empty((length, *out.shape[1:]), out.dtype)
        values = blocks.decode(block.number, np.arange(block.first, block.stop), room)
        cache.note_decoded(key, values, blocks.cheap_below)
        cache.hold(key, values)
        return values

    done = backing.get_or_make(key, within, out, decode_all, wait=wait)
    if done and cache.latest_key != key:  # another worker has made it meanwhile
        count(HITS)
    return done
