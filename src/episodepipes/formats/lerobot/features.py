"""What `meta/info.json` declares of one key."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from episodepipes.extending import Meaning
from episodepipes.formats.lerobot.depth import DepthCodes

COUNTED = {"timestamp": "float32", **dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], "int64")}
"""The columns that LeRobot counts itself, with their dtypes."""
ENTRY = "lerobot"
"""The name under which a meaning's `details` have the key's entry in `info.json`."""


class Feature(NamedTuple):
    """A key's entry, and what it says about how the key is stored."""

    entry: Mapping[str, Any]
    kind: str
    """A dtype's name, "video" or "image"."""
    one_channel: bool = False
    is_depth: bool = False
    depth_unit: str | None = None
    """That of its statistics, and of pictures of depth."""
    depth: DepthCodes | None = None
    """For a video of depth."""

    @classmethod
    def parse(cls, entry: Mapping[str, Any]) -> "Feature":
        kind, shape = str(entry["dtype"]), entry.get("shape") or []
        if kind not in ("video", "image"):
            return cls(entry, kind)
        info = (entry.get("video_info") or {}) | (entry.get("info") or {})
        one_channel = len(shape) == 3 and 1 in (shape[0], shape[2])
        is_depth = bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
        if kind == "video":
            # Older sets flag videos of 8 bits too, which show depth in colours. Only deeper formats name a byte order.
            is_depth = is_depth and (info.get("video.pix_fmt") or "gray12le").endswith(("le", "be"))
        elif len(shape) == 3 and not one_channel:
            is_depth = False
        if not is_depth:
            return cls(entry, kind, one_channel)
        codes = DepthCodes.parse(info) if kind == "video" else None
        return cls(entry, kind, one_channel, True, info.get("depth_unit"), codes)

    @property
    def in_metres(self) -> bool:
        """Whether it is stored as pictures of depth in metres."""
        return self.kind == "image" and self.depth_unit == "m"

    @property
    def is_whole_number(self) -> bool:
        return self.kind.startswith(("int", "uint")) and (self.entry.get("shape") or [1]) == [1]

    @property
    def statistics_factor(self) -> int:
        """What its stored statistics must be multiplied by, beyond what `Stats` does for pictures in colour."""
        if self.is_depth:
            return 1000 if self.depth_unit == "m" else 1
        return 255 if self.one_channel else 1

    def meaning(self) -> Meaning:
        """That of the values that the reader gives. Only a video or an image is a camera, whatever its shape."""
        details = {ENTRY: self.entry}
        if self.is_depth:
            unit = "mm" if self.depth is not None or self.depth_unit in ("m", "mm") else None
            return Meaning(kind="depth", unit=unit, channels="last", details=details)
        if self.kind in ("video", "image"):
            return Meaning(kind="picture", channels="last", details=details)
        if self.kind == "string":
            return Meaning(kind="text", details=details)
        is_array = len(self.entry.get("shape") or []) > 1
        return Meaning(kind="vector" if is_array else None, names=element_names(self.entry) or None, details=details)


def element_names(entry: Mapping[str, Any]) -> list[str]:
    """The names of a vector's elements. They may be under headings, as in {"motors": [...]}, or map to places."""
    names = entry.get("names") or []
    if isinstance(names, dict) and all(isinstance(group, list) for group in names.values()):
        names = [name for group in names.values() for name in group]
    elif isinstance(names, dict) and all(isinstance(place, int) for place in names.values()):
        names = sorted(names, key=names.__getitem__)
    return list(map(str, names)) if isinstance(names, list) and entry.get("shape") == [len(names)] else []
