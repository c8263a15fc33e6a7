"""Episodes to npz files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from episodepipes.base.errors import DataError
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.link import Helper
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.chain.sieve import Sieve, Skip
from episodepipes.chain.traits import Traits
from episodepipes.core.aligning import ConflictCheck
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.freshness import settle_stale
from episodepipes.core.slices import Extent, untrimmed_extent
from episodepipes.formats.npz.exporting import NpzFolder, find_changed_keys, name_file, write_back
from episodepipes.reading.reader import keep_reader
from episodepipes.storage.atomic import write_errors
from episodepipes.storage.file import Location, below, place_of, resolve
from episodepipes.storage.listing import Folder
from episodepipes.storage.writing import Target, target


@dataclass(eq=False)
class write_npz(Map[Episode, Outcome]):
    """Write each episode as an npz file that `np.load` reads: into `folder`, or else back into its own file.

    A file is replaced in one step and keeps its permissions, so a kill or a full disk leaves the old or the new one.
    Arrays that come unchanged from an npz file are copied without being decompressed.

    - In its own file, an episode's new and changed keys are written, and every other member stays, read or not.
      One with no change is "skipped". A file of any other format is refused, and left as it is.
    - In `folder`, its name is its id with the suffix ".npz", made safe where it must be. Meta that is a list or a dict
      is written as JSON text.
    - Unless `overwrite` is set, a file in `folder` that holds the episode already is "skipped", and one that holds
      something else is an error. With `compare=False` only its keys and lengths must agree, as suits random values.
      Values are compared as far as that is cheap: a stored key of over 1 MiB only if its file has changed, and a
      function that takes over 50 ms a file only at first, now and then, and where its source has changed.
    - Two episodes with one name are an error, before anything is written unless they come through `locked`.
    - `compress` deflates the new arrays that gain by it.
    - On S3, a write is conditional on the version that was read, or on the file being new. Other stores are refused.

    >>> import numpy as np, episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"reward": [1, 2]}, id="walk/0")])
    >>> len((episodes | ep.write_npz(folder)).run().written), np.load(folder / "walk/0.npz")["reward"]
    (1, array([1, 2]))
    """

    folder: Location | None = None
    _: KW_ONLY
    compress: bool = True
    overwrite: bool = False
    workers: int | None = 0
    executor: Executor = "threads"
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    compare: bool = True

    def __post_init__(self) -> None:
        self._store, self._folder = (None, "") if self.folder is None else resolve(self.folder, self.storage_options)
        self._owners: dict[str, str] = {}
        self._files = NpzFolder(
            Folder(self._folder, self._store), compress=self.compress, overwrite=self.overwrite, compare=self.compare
        )
        target(self._store, self._folder)  # which refuses a store that cannot be written safely

    def __ror__(self, pipe: Pipe[Episode]) -> Pipe[Outcome]:
        return super().__ror__(pipe if self.folder is None else pipe | _OneEach(self._find_target))

    def _find_target(self, item: Episode) -> Target:
        episode = expect_episode(item, self)
        if self.folder is not None:
            return target(self._store, below(self._store, self._folder, name_file(episode)))
        if episode.file is None:
            raise ValueError(f"{episode.location!r} is not from a file, so write_npz needs a folder.")
        return target(*place_of(episode.file))

    def apply(self, item: Episode, context: Context) -> Outcome:
        place = self._find_target(item)
        owner = self._owners.setdefault(place.url, item.location)  # under locked, they come singly
        if owner != item.location:
            raise DataError(f"{owner} and {item.location} would both be written to {place.url}.")
        with write_errors(place.url):
            if not (wrote := self._write(item, place)):
                place.tidy()
        return Outcome("written" if wrote else "skipped", place.url)

    def _write(self, episode: Episode, place: Target) -> bool:
        """Give False if the file holds the episode already."""
        episode = settle_stale(episode, self._name_)
        if self.folder is not None:
            with keep_reader().episode():
                return self._files.export(episode, place)
        if changed := find_changed_keys(episode, trimmed=untrimmed_extent(episode) != Extent.of(episode)):
            with keep_reader().episode():
                write_back(episode, changed, place, compress=self.compress)
        return bool(changed)


@dataclass(eq=False)
class _OneEach(Helper, Sieve):
    """Refuses two episodes for one file, of which the second would replace the first or pass for done."""

    find_target: Callable[[Episode], Target]

    _name_ = "write_npz"

    def _traits_(self, upstream: Traits) -> Traits:
        traits = super()._traits_(replace(upstream, balanced=False))  # it leaves none out, so it may follow shard
        return replace(traits, balanced=upstream.balanced, endless=upstream.endless, steady=upstream.steady)

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        owners, conflicts = dict[str, str](), ConflictCheck()
        for position, episode in enumerate(items):
            if (path := self.find_target(episode).url) in owners:
                raise DataError(f"{owners[path]} and {episode.location} would both be written to {path}.")
            owners[path] = episode.location
            conflicts.check(episode.schema, episode, episode.location)
            yield position, episode
