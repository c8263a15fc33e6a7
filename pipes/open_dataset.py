"""A dataset in any known layout as a source."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast
from weakref import WeakSet

from episodepipes.base.errors import DataError
from episodepipes.chain.indexing import Divider, EpisodeOpener
from episodepipes.chain.opening import KeepsRows
from episodepipes.chain.pipe import Pipe
from episodepipes.core.episode import Episode
from episodepipes.core.slices import sliced
from episodepipes.core.table import EpisodeTable
from episodepipes.extending import File, Format, Location, Places, StepReader
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.known import Recognised, recognise_dataset
from episodepipes.pipes.cut import cut
from episodepipes.pipes.join import join
from episodepipes.pipes.load_pictures import load_pictures
from episodepipes.pipes.read import read
from episodepipes.pipes.sidecar import AllOfSidecar
from episodepipes.pipes.source import source
from episodepipes.pipes.unstack import unstack
from episodepipes.storage.file_set import stand_for_folders
from episodepipes.storage.listing import LocalFiles


def open_dataset(
    url: Location | Sequence[Location],
    *,
    layout: str | Format | None = None,
    exclude: Sequence[str] = (),
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    sidecar: Location | None = None,
    **options: Any,
) -> Pipe[Episode]:
    """The episodes of a folder, file, glob or fsspec URL, or of a list of them, in whichever layout they have.

    Keys are as stored. A file that holds many episodes is divided into them, by `cut` or `unstack`. If it can be read
    in several ways, an error gives the line for each. Up to `max_errors` damaged files are skipped, where each file is
    opened on its own.

    - `layout` picks one where a folder holds several, and then no more is guessed: "lerobot", "calvin", "gr1",
      "minerl", "diamond", "npz", "torch", "hdf5", "video", "table", "rlds", "zarr", "minari", "donkey", "tensordict",
      "tar", "pickle", "npy", "bag" or "folder". "flat" picks files of arrays or tables, and cuts them. It may also
      be a `Format`.
    - `exclude` lists globs of files or folders to pass over. Any other file that is left out is named in a warning.
    - `sidecar` is the folder of a `sidecar` stage, whose index is then used, and whose keys the episodes have.
    - `options` go to the layout's reader, as in `keys=` or `header=`. RLDS also takes `split=`, by default "train".
      MCAP files and ROS bags take `clock=`, `joints=`, `types=` and `max_bytes=`.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import write_robomimic
    >>> write_robomimic(folder / "lift.hdf5", [4, 6])
    >>> [(episode.id, len(episode)) for episode in ep.open_dataset(folder)]
    [('lift.hdf5/demo_0', 4), ('lift.hdf5/demo_1', 6)]
    """
    options["exclude"] = exclude
    _, episodes = open_recognised(recognise_dataset(Places(url, storage_options), layout, options, max_errors))
    return episodes if sidecar is None else episodes | AllOfSidecar(sidecar, storage_options=storage_options)


def open_recognised(dataset: Recognised) -> tuple[str, Pipe[Episode]]:
    """Give the layout in words, and the stages that the format's arrangement stands for."""
    with StepReader().episode():
        arranged = dataset.arrange()
    max_errors, storage_options = dataset.found.max_errors, dataset.found.places.storage_options
    files = _cover_folders(arranged, dataset.found)
    if not isinstance(files, LocalFiles):
        files = [replace(file, number=k) if isinstance(file, File) else file for k, file in enumerate(files)]
    reader = read if arranged.check is None else partial(_ReadWhole, check=arranged.check)
    skipped_files = max_errors if arranged.may_skip_files else 0
    episodes = source(files) | reader(arranged.format, max_errors=skipped_files, storage_options=storage_options)
    if partner := arranged.partner:
        episodes |= _JoinBeside(partner.path, read(partner.format), max_errors=max_errors, **partner.alignment)
    if arranged.pictures:
        episodes |= _LoadPictures(arranged.pictures)
    if arranged.count_filled is not None:
        episodes |= _DropSpareRows(arranged.count_filled, max_errors=max_errors)
    if arranged.unstack is not None:
        episodes |= unstack(**arranged.unstack, max_errors=max_errors)
    if arranged.choose_cut is not None:
        episodes |= _CutEach(arranged.choose_cut, max_errors=max_errors)
    elif arranged.cut is not None:
        episodes |= cut(**arranged.cut, max_errors=max_errors)
    return arranged.title, episodes


def _cover_folders(arranged: Arrangement, found: Found) -> Sequence[File | Location]:
    """The files, of which each that is read with others from its folder shows their changes too."""
    pattern, files = getattr(arranged.format, "stands_in", None), arranged.files
    if not (own := pattern and [file for file in files if isinstance(file, File) and re.fullmatch(pattern, file.name)]):
        return files
    has_all = all(found.places.named_above(file.url) for file in own)  # unlike a list of files, or a glob for them
    stand_ins: Mapping[Any, File] = stand_for_folders(own, found.unfiltered if has_all else ())
    return [stand_ins.get(file, file) for file in files]


class _JoinBeside(join):
    """`join` with a `Partner`, whose changes show in the version of the episode's folder."""

    _name_ = "join"

    def _recipe(self) -> str | None:
        recipe = cast(read, self.reader)._recipe()  # noqa: SLF001
        return recipe and f"join {self.path} {recipe} {self._alignment}"


class _LoadPictures(load_pictures, KeepsRows):
    _name_ = "load_pictures"

    def _recipe(self) -> str:
        return f"load_pictures {self.keys}"


@dataclass(eq=False)
class _DropSpareRows(EpisodeOpener):
    """Leaves out the rows of a buffer that were never filled."""

    count_filled: Callable[[Episode], int] = field(repr=False)

    _name_ = "drop_spare_rows"

    def _recipe(self) -> str:
        return f"{self._name_} {self.count_filled.__qualname__}"

    def _episode(self, item: Episode) -> Episode:
        return sliced(item, 0, filled, extra=False) if (filled := self.count_filled(item)) < len(item) else item


@dataclass(eq=False)
class _ReadWhole(read):
    """A reader that refuses a file of several episodes among files of one each, whatever `max_errors` allows."""

    check: Callable[[Episode], None] = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._checked: WeakSet[Episode] = WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_checked": WeakSet()}

    def _recipe(self) -> str | None:
        recipe = super()._recipe()
        return recipe and f"{recipe} {self.check!r}"

    def _examine(self, item: File | Location) -> Episode | DataError:
        if isinstance(found := super()._examine(item), Episode) and found not in self._checked:
            with found.file.headers_kept() if found.file else nullcontext():
                self.check(found)
            self._checked.add(found)
        return found


@dataclass(eq=False)
class _CutEach(Divider):
    """`cut`, with the arguments that suit each file."""

    choose_cut: Callable[[Episode], Mapping[str, Any]] = field(repr=False)

    _name_ = "cut"

    def _recipe(self) -> str:
        return f"cut {self.choose_cut!r}"

    def _table(self, episode: Episode) -> EpisodeTable:
        return cut(**self.choose_cut(episode))._table(episode)  # noqa: SLF001
