"""Decoded steps on disk."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

from episodepipes.base.errors import lists_of_names
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.column import ArrayColumn, Column
from episodepipes.core.episode import Episode, keys_under, missing_key
from episodepipes.core.mappings import LazyColumns
from episodepipes.formats.common.jpeg import decode_jpeg, encode_jpeg
from episodepipes.formats.common.stored import RangeColumn
from episodepipes.reading.disk_forms import CodecChoice, Form, Plain
from episodepipes.reading.on_disk import DiskUser, keep_on_disk


@dataclass(eq=False)
class cache(EpisodeMap):
    """Keep `keys`, or all columns that need decoding, in the disk cache once decoded, and read them from there.

    After a first pass, a full shuffle of video or compressed npz costs only copying, whatever the memory. All ranks
    on a machine share the work. What comes straight from files serves later runs too, until one of them changes; what
    a function of yours made serves only this pipe, as nothing shows when a function has changed. An entry that fails
    its checksum is decoded again. If not all fits, what was stored first stays, and the rest is read as without it.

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
    codec: Literal["jpeg", "zstd"] | None = None
    quality: int = 90

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        self._codec, self._user = CodecChoice(self.codec, self.quality, encode_jpeg, decode_jpeg), DiskUser()

    def edit(self, episode: Episode) -> Episode:
        named = set()
        for name in self.keys or ():
            if not (keys := keys_under(name, episode.columns)):
                raise missing_key(episode, name)
            named.update(keys)
        return replace(episode, columns=LazyColumns(episode.keys(), partial(self._make_column, episode, named)))

    def _make_column(self, episode: Episode, named: set[str], key: str) -> Column:
        column = episode[key]
        chosen = not isinstance(column, ArrayColumn | RangeColumn) if self.keys is None else key in named
        return keep_on_disk(column, self._choose_form(episode, key), self._user) if chosen else column

    def _choose_form(self, episode: Episode, key: str) -> Form:
        if self.codec is None:  # which needs no look at the column
            return Plain()
        return self._codec.make_form(*self._codec.choose_form(episode.meaning(key), episode[key]._layout_()))
