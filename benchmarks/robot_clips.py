"""Shuffled steps of one 480x640 camera in 30 files, as x264 encodes by default, resized to 224x224."""

from pathlib import Path

from robot_frames import PlainVideos, sides, write_videos

KEYS = ["observation.images.top"]


def write(folder: Path) -> None:
    write_videos(folder / "robot", 30, KEYS, "libx264", {})


SIDES = sides(KEYS, 96, PlainVideos, ["torchcodec", "pyav"])
