"""The Zarr stores, or groups within them, that a listing shows."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from episodepipes.extending import DataError, File, Folder, select_files
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.whole import content
from episodepipes.formats.video.format import Videos
from episodepipes.formats.zarr.stores import MARKERS

ENDS = "meta/episode_ends"
_INSIDE = re.compile(rf"(?<=\.zarr)/.*|/{ENDS}/.*|/(zarr\.json|\.zgroup)$")
_IN_A_STORE = re.compile(rf"\.zarr(/|\.zip$)|/{ENDS}/|/zarr\.json$", re.IGNORECASE)
_OF_AN_EPISODE = re.compile(r"(^|/)videos/\D*\d+[/._]")  # diffusion_policy has videos/<episode>/<camera>.mp4


def find_members(files: Sequence[File]) -> list[File]:
    """Find the files whose paths show that they are, or lie in, a store."""
    return list(select_files(files, ("zarr", ENDS), _IN_A_STORE.search))


def find_groups(members: Sequence[File], named_above: Callable[[str], str] = lambda url: "") -> list[File]:
    """Give one file for each store. If the user named a folder within a store, that group takes the store's place."""
    inside: dict[str, list[File]] = {}
    for file in members:
        inside.setdefault(max(_store_of(file), named_above(file.url), key=len), []).append(file)
    return [_stand_in(root, files) for root, files in inside.items() if not _lies_within(root, inside)]


def path_in_store(url: str) -> str:
    """Of the URL of a file that shows a store, give the part within the store."""
    return found[0][1:] if (found := _INSIDE.search(url)) else ""


def path_in_group(file: File) -> str:
    """Give `path_in_store`, unless the file is the own description of a group within the store."""
    path = path_in_store(file.url)
    if file.name == "zarr.json" and path != file.name:
        with naming(file), understanding("Zarr"):
            return file.name if json.loads(content(file)).get("node_type") == "group" else path
    return file.name if file.name == ".zgroup" else path


def refuse_cameras(listing: Sequence[File]) -> None:
    videos = Videos().recognise(listing)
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
