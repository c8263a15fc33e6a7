"""The layouts that tell where their episodes are."""

import posixpath
import re
from dataclasses import replace

from episodepipes.base.errors import DataError
from episodepipes.formats.donkey.format import MANIFEST, Donkey
from episodepipes.formats.lmdb.columns import kinds_of_key
from episodepipes.formats.lmdb.handles import get_values
from episodepipes.formats.minari.format import MinariArrow
from episodepipes.pipes.join import join
from episodepipes.pipes.layouts.arrays import shorter_key
from episodepipes.pipes.layouts.found import Found, Recognised
from episodepipes.pipes.read import read
from episodepipes.pipes.read_lmdb import read_lmdb
from episodepipes.pipes.read_npz import read_npz
from episodepipes.pipes.read_table import read_table
from episodepipes.pipes.read_video import read_video
from episodepipes.storage.file import File

TABLE = r"\.(csv|tsv|json|jsonl|ndjson|parquet|pq)$"
VIDEO = r"\.(mp4|mkv|mov|webm|avi)$"


def gr1(found: Found) -> Recognised:
    if None in get_values(file := found.files[0], [b"cur_step", b"cur_episode_0"]):
        raise DataError(f"{file}: is not GR-1's LMDB, so give read_lmdb its key templates; {kinds_of_key(file)}.")
    cameras = ("rgb_static", "rgb_gripper")
    keys = {name: name + "_{step}" for name in (*cameras, "abs_action", "rel_action", "robot_obs", "scene_obs")}
    keys |= {name: name + "_{episode}" for name in ("inst", "inst_token", "inst_emb")}
    keys = {name: key for name, key in keys.items() if get_values(file, [key.format(step=0, episode=0).encode()])[0]}
    jpegs = {name: ("pickle", "jpeg") for name in cameras if name in keys}
    reader = {"keys": keys, "codecs": jpegs, "episode_key": "cur_episode_{step}", "last_step_key": "cur_step"}
    return found.read("GR-1's LMDB", replace(found, max_errors=0).reader(read_lmdb, **reader))


def minerl(found: Found) -> Recognised:
    released = [file for file in found.files if file.name == "rendered.npz"]
    reader = found.reader(read_npz, length_from="reward") if released else found.reader(read_table, records="tick")
    frames = join(
        "recording.mp4", read_video("pov"), align="end", shorten=False, max_cut=1, max_errors=found.max_errors
    )
    return replace(found, files=released or found.files).read("MineRL", reader | frames)


def stem(file: File) -> str:
    return posixpath.splitext(file.id)[0]


def videos(found: Found) -> Recognised:
    stems = set(map(stem, found.files))
    beside = [file for file in found.listing if stem(file) in stems]
    arrays = [file for file in beside if file.name.endswith(".npz") and found.guessing]
    tables = [file for file in beside if re.search(TABLE, file.name, re.IGNORECASE)]
    if not arrays and not tables:
        return found.read("videos", found.reader(read_video))
    aligning, rest = found.taking("align", "shorten", "on", "tolerance")
    partners = replace(rest, files=arrays or tables, max_errors=0)
    reader = partners.reader(read_npz, length_from=partners.usual(shorter_key, None)) if arrays else None
    suffix = posixpath.splitext(partners.files[0].name)[1]
    joined = join(suffix, reader or partners.reader(read_table), max_errors=found.max_errors, **aligning)
    return found.read(f"videos with {'npz' if arrays else 'tables'}", read_video(max_errors=found.max_errors) | joined)


def minari(found: Found) -> Recognised:
    return found.read("Minari's Arrow", read(found.reader(MinariArrow), max_errors=found.max_errors))


def donkey(found: Found) -> Recognised:
    folders = {posixpath.dirname(file.url) for file in found.files}
    tubs = [file for file in found.listing if file.name == MANIFEST and posixpath.dirname(file.url) in folders]
    if not tubs:
        raise DataError(f"{found.files[0]}: is a part of a Donkey Car tub; open the folder that has its {MANIFEST}.")
    return replace(found, files=tubs).read("Donkey Car", read(found.reader(Donkey), max_errors=found.max_errors))
