"""What the name of a file or a folder says of its part in an episode."""

import posixpath
import re
from functools import lru_cache
from typing import Literal

from episodepipes.formats.common.episode_names import EPISODE_WORD
from episodepipes.formats.video.format import Videos

EACH_STEP = "*"
"""In the place of a file's name, this stands for a folder's pictures. With a suffix, it stands for a file each step."""

_STREAMS = (
    "cam|camera|view|rgbd?|colou?r|depth|image|img|frame|video|mp4|recording|mask|latent|front|wrist|left|right|top|"
    "side|head|hand|state|action|obs|observation|reward|joint|qpos|pose|gripper|force|imu|robot|arm|sensor|proprio|"
    "annotation|measurement"
)
STREAM = rf"(?<![a-z])(?i:{_STREAMS})s?(?![a-z])"
"""A pattern for a word that names a kind of stream."""
SPLIT = re.compile(r"(?<![^/])(train|val|test|eval)(ing|id|idation)?[/.]")
DEVICE = re.compile(r"((?:cam|camera|view|images|imu|robot|arm|sensor)[_-]?)\d+", re.IGNORECASE)
DATE = r"(20\d\d)-?(0[1-9]|1[0-2])-?([0-3]\d)[T_ -]?([0-2]\d)[-:_]?([0-5]\d)[-:_]?([0-5]\d)"
"""A pattern for a date and its time, with a group for each number from the year to the second."""
_NOTE = re.compile(
    r"(meta(data)?|info)(?![a-z])|config|calib|param|trinsic|(^|/)(stat(istic)?s\.|(plot|fig(ure)?|preview)s?/)",
    re.IGNORECASE,
)
_STREAM_LAST = re.compile(rf"(.+?)[_.-]({STREAM}.*)")
_STREAM_FIRST = re.compile(rf"({STREAM}\D*?)[_-]?(\d+)")
_TIMES = re.compile(r"(?<![a-z])((time_?)?stamps?|times?|ts?)(?![a-z])", re.IGNORECASE)


@lru_cache(4096)
def tell_kind(name: str) -> Literal["camera", "log", "times", "note"]:
    """Tell from a part's name what it holds. Only cameras and logs show where the episodes are."""
    last, suffix = posixpath.basename(name), suffix_of(name)
    if suffix in Videos.suffixes or (last == EACH_STEP and not _NOTE.search(name)):
        return "camera"
    if names_times(last):
        return "times"
    return "note" if _NOTE.search(name) or (suffix == ".txt" and not names_stream(name)) else "log"


def suffix_of(name: str) -> str:
    """A name's suffix in lower case. That of ".mp4" is all of it."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return dot and dot + suffix.lower()


def stem_of(name: str) -> str:
    return name[: len(name) - len(suffix_of(name))]


def split_stem(stem: str) -> tuple[str, str] | None:
    """The names of an episode and of its stream, if a file's name has both."""
    if found := _STREAM_LAST.fullmatch(stem):
        return found[1], found[2]
    return (found[2], found[1]) if (found := _STREAM_FIRST.fullmatch(stem)) and not DEVICE.search(stem) else None


def names_stream(name: str) -> bool:
    return bool(re.search(STREAM, stem_of(name)))


def names_times(name: str) -> bool:
    return bool(_TIMES.search(name))


def names_episode(name: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){EPISODE_WORD}\d", name))


@lru_cache(4096)
def names_only_stream(name: str) -> bool:
    """Whether a name is that of a stream and of nothing else, as "depth_images", "imu0" and "cam_high" are."""
    rest = re.sub(rf"^cam(era)?[_-]\D*$|{STREAM}", "", DEVICE.sub(r"\1", name))
    return rest != name and not rest.strip("_-. ")


@lru_cache(4096)
def blank_episode(name: str) -> str:
    """A part's name without what may tell episodes apart: numbers but for a device's, and folders of no stream."""
    *folders, last = stem_of(name).split("/")
    kept = "/".join([*(folder if names_stream(folder) else "" for folder in folders), last])
    return re.sub(rf"{DEVICE.pattern}|\d+", lambda found: found[0] if found[1] else "", kept) + suffix_of(name)
