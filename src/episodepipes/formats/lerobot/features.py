"""What `meta/info.json` declares of one key."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from episodepipes.formats.lerobot.depth import DepthCodes


class Feature(NamedTuple):
    kind: str
    """A dtype's name, "video" or "image"."""
    one_channel: bool
    depth: DepthCodes | None
    """For a video of depth."""
    in_metres: bool
    """For pictures of depth."""

    @classmethod
    def declared(cls, entry: Mapping[str, Any]) -> "Feature":
        kind, shape = entry["dtype"], entry.get("shape") or []
        if kind not in ("video", "image"):
            return cls(kind, False, None, False)
        info = (entry.get("video_info") or {}) | (entry.get("info") or {})
        is_depth = bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
        # Older sets flag videos of 8 bits too, which show depth in colours. Only deeper formats name a byte order.
        coded = is_depth and kind == "video" and (info.get("video.pix_fmt") or "gray12le").endswith(("le", "be"))
        return cls(
            kind,
            one_channel=len(shape) == 3 and 1 in (shape[0], shape[2]),
            depth=DepthCodes.declared(info) if coded else None,
            in_metres=is_depth and kind == "image" and info.get("depth_unit") == "m",
        )
