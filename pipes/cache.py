"""Decoded steps on disk."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.base.errors import at_least, lists_of_names, one_of
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.core.column import ArrayColumn
from episodepipes.core.episode import Episode, expect_episode, keys_under, missing_key
from episodepipes.formats.common.stored import RangeColumn
from episodepipes.pipes.cache_column import keep_on_disk
from episodepipes.pipes.cache_forms import Codec


@dataclass(eq=False)
class cache(Map[Episode, Episode]):
    """Keep `keys`, or all columns that need decoding, in the disk cache once decoded, and read them from there.

    After a first pass, a full shuffle of video or compressed npz costs only copying, whatever the memory. All ranks
    on a machine share the work. What comes straight from files serves later runs too, until one of them changes; what
    a function of yours made serves only this pipe, as nothing shows when a function has changed. An entry that fails
    its checksum is decoded again.

    - `codec="zstd"` compresses pictures without loss. `"jpeg"` stores RGB pictures at that `quality`, and so changes
      their pixels, from the first epoch on; other pictures get "zstd". Other keys are stored as they are.
    - `run()` on a pipe of these episodes fills the cache ahead of training, on all cores.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez_compressed(folder / "0.npz", image=np.arange(9))
    >>> (ep.list_files(folder, "*.npz") | ep.read_npz() | ep.cache(["image"])).peek()["image"][2:4]
    array([2, 3])
    """

    keys: Sequence[str] | None = None
    _: KW_ONLY
    codec: Codec | None = None
    quality: int = 90

    constant = True

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        one_of((None, "jpeg", "zstd"), codec=self.codec)
        at_least(1, quality=self.quality)
        if self.quality > 100:
            raise ValueError(f"quality is at most 100, not {self.quality}.")

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        chosen = [key for key in episode if not isinstance(episode[key], ArrayColumn | RangeColumn)]
        if self.keys is not None:
            chosen = [key for name in self.keys for key in keys_under(name, episode.columns)]
            for name in self.keys:
                if not keys_under(name, chosen):
                    raise missing_key(episode, name)
        stored = {key: keep_on_disk(episode[key], self.codec, self.quality) for key in chosen}
        return replace(episode, columns={**episode.columns, **stored})
