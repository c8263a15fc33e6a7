"""The Zarr stores, or groups within them, that a listing shows."""

import re
from dataclasses import replace

from episodepipes.base.errors import DataError
from episodepipes.formats.video.columns import Videos
from episodepipes.formats.zarr.format import path_in_group, path_in_store
from episodepipes.formats.zarr.stores import MARKERS
from episodepipes.pipes.layouts.arrays import named_arrays
from episodepipes.pipes.layouts.found import Found, Recognised
from episodepipes.pipes.read_zarr import read_zarr
from episodepipes.storage.file import File
from episodepipes.storage.listing import Folder

_OF_AN_EPISODE = re.compile(r"(^|/)videos/\D*\d+[/._]")  # diffusion_policy has videos/<episode>/<camera>.mp4


def zarr(found: Found) -> Recognised:
    if found.guessing and "keys" not in found.options:
        _check_no_cameras(found.listing)
    inside: dict[str, list[File]] = {}
    for file in found.files:
        inside.setdefault(max(_store_of(file), found.named.above(file.url), key=len), []).append(file)
    files = [_stand_in(root, members) for root, members in inside.items() if not _lies_within(root, inside)]
    return named_arrays(replace(found, files=files, alone=len(files) == 1), "Zarr", "zarr", read_zarr)


def _check_no_cameras(listing: list[File]) -> None:
    videos = (file for file in listing if file.name.lower().endswith(Videos.suffixes))
    if camera := next((file for file in videos if _OF_AN_EPISODE.search(file.id)), None):
        raise DataError(
            f"{camera}: is a video of an episode of the Zarr store beside it, but has a rate of its own. Pass "
            'layout="zarr" for the store alone, and add videos with join(path, read_video(times="time"), '
            'align="nearest", on=..., tolerance=...).'
        )


def _store_of(file: File) -> str:
    return file.url.removesuffix(f"/{path_in_store(file.url)}")


def _lies_within(url: str, roots: dict[str, list[File]]) -> bool:
    return any(url[: slash.start()] in roots for slash in re.finditer("/", url))


def _stand_in(root: str, members: list[File]) -> File:
    """Pick the file by which the reader finds the group at `root`."""
    first = members[0]
    if root == _store_of(first):
        own = (file for file in members if file.url.removesuffix(f"/{path_in_group(file)}") == root)
        return next(own, first)
    path = first.url.removeprefix(f"{root}/")
    marker = next(filter(None, map(Folder.at(first, None, path).find, MARKERS)), None)
    if marker is None or path_in_group(marker) != marker.name:
        raise DataError(f"{root}: is no Zarr group. Open the group that holds it, and choose arrays with keys=.")
    return replace(marker, id=first.id.removesuffix(path) + marker.name)
