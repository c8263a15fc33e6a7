"""Results that are computed once, and kept in a folder of their own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal

from episodepipes.base.errors import MissingKeyError, StorageError, lists_of_names
from episodepipes.chain.indexing import save_indexes
from episodepipes.chain.link import Link
from episodepipes.chain.report import Outcome
from episodepipes.chain.sidecars import Keeper
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, keys_under, missing_key
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.schema import Meaning
from episodepipes.formats.common.jpeg import decode_jpeg, encode_jpeg
from episodepipes.reading.disk_forms import CodecChoice
from episodepipes.reading.kept import Shelf, add_column, find_kept, keep_column
from episodepipes.storage.file import Location
from episodepipes.storage.sidecar import Sidecar


@dataclass(eq=False)
class sidecar(EpisodeMap, Keeper):
    """Keep the table of episodes, and the columns `keys`, in a folder or on S3. `run()` writes what is missing there.

    `open_dataset(url, sidecar=folder)` then has those keys, on any machine, and opens only the files that it reads.
    So has this stage, for the `keys` that its episodes lack. Rows of a changed source or of another `version`, and
    damaged ones, are never served. They are computed again if the episode has the key, and are otherwise an error.

    - `version` names your function and its weights, whose changes nothing else shows.
    - `codec` and `quality` are for pictures, as in `cache`.
    - A job may be killed and run again. With `shard`, ranks or machines share it.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez(folder / "0.npz", reward=[1, 2, 3])
    >>> totals = ep.open_dataset(folder / "0.npz") | ep.derive("total", np.cumsum, "reward")
    >>> report = (totals | ep.sidecar(folder / "side", ["total"], version="1")).run()
    >>> ep.open_dataset(folder / "0.npz", sidecar=folder / "side").peek()["total"][:]
    array([1, 3, 6])
    """

    folder: Location
    keys: Sequence[str] = ()
    _: KW_ONLY
    version: str | None = None
    codec: Literal["jpeg", "zstd"] | None = None
    quality: int = 90
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)
        version = None if self.version is None else str(self.version)
        codec = CodecChoice(self.codec, self.quality, encode_jpeg, decode_jpeg)
        self._shelf_ = Shelf(Sidecar(self.folder, self.storage_options), version, codec)

    def edit(self, episode: Episode) -> Episode:
        own, added = self._choose_keys(episode)
        if not (own or added):
            return episode
        keys = dict.fromkeys([*episode, *added])
        meanings = {key: _parse_meaning(self._shelf_, self._shelf_.sidecar.look, key, tuple(keys)) for key in added}
        meta = {key: column for key, column in episode.meta_columns.items() if key not in added}
        columns = LazyColumns(keys, partial(self._make_column, episode, own, added))
        return replace(episode, columns=columns, meta_columns=meta, schema=episode.schema.declare(meanings))

    def _choose_keys(self, episode: Episode) -> tuple[list[str], list[str]]:
        """The keys that the episode can compute, and those that only the sidecar has."""
        own, added, shelf = list[str](), list[str](), self._shelf_
        for name in self.keys:
            keys = keys_under(name, episode.columns)
            if keys := [key for key in keys if not self._is_attached(episode[key], key)]:
                own += keys
            elif keys := keys_under(name, shelf.list_keys()):
                added += keys
            else:
                held = sorted({(one.key, one.version) for one in shelf.sidecar.editions})
                start = (
                    f'{episode.location}: "{name}" is not'
                    if name in episode
                    else f"{missing_key(episode, name)} Nor is it"
                )
                wanted = "" if shelf.version is None else f' as version "{shelf.version}"'
                raise MissingKeyError(f"{start} in {shelf.sidecar}{wanted}; its keys and versions are {held}.")
        return own, added

    def _is_attached(self, column: Column, key: str) -> bool:
        """Whether an earlier stage has read the column from this folder, perhaps in another version."""
        if (kept := find_kept(column)) is None or kept.column is not None:
            return False
        return (kept.key, str(kept.shelf.sidecar)) == (key, str(self._shelf_.sidecar))

    def _make_column(self, episode: Episode, own: list[str], added: list[str], key: str) -> Column:
        if key in added:
            return add_column(self._shelf_, episode, key)
        return keep_column(self._shelf_, episode, key) if key in own else episode[key]

    def _begin_job_(self, link: Link) -> list[Outcome] | None:
        (folder := self._shelf_.sidecar).refresh()
        folder.write_manifest()
        if not self.keys:
            return save_indexes(link, folder)
        with suppress(StorageError):  # a read-only sidecar may have all that is asked of it
            save_indexes(link, folder)
        return None


class AllOfSidecar(sidecar):
    """What `open_dataset` attaches: every key in its latest version, in place of the dataset's own. It never writes."""

    _name_ = "sidecar"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._shelf_.writes = False

    def _choose_keys(self, episode: Episode) -> tuple[list[str], list[str]]:
        self._shelf_.sidecar.check_exists()
        return [], self._shelf_.list_keys()


@lru_cache(256)
def _parse_meaning(shelf: Shelf, look: str, key: str, keys: tuple[str, ...]) -> Meaning:
    plain = dict(shelf.find_editions(key)[0].meaning)
    plain |= {"texts": {int(index): text for index, text in plain["texts"].items()}} if "texts" in plain else {}
    plain |= {"mask": ""} if plain.get("mask", key) not in keys else {}
    return Meaning(**plain)
