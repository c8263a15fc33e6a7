"""Shuffled steps of three 480x640 AV1 cameras in 30 files, as LeRobot encodes them, resized to 224x224."""

from functools import partial
from pathlib import Path

from measure import rows
from robot_frames import PlainVideos, shuffled, sides, write_videos

import episodepipes as ep

KEYS, SAMPLES = [f"observation.images.{name}" for name in ("top", "left", "right")], 320


def write(folder: Path) -> None:
    write_videos(folder / "robot", 10, KEYS, "libsvtav1", {"g": "2", "crf": "30", "preset": "12"})


def prepared(folder: Path, codec: str | None):
    small = ep.conform(dict.fromkeys(KEYS, (224, 224, 3)))
    episodes = ep.open_dataset(folder / "robot") | ep.select(*KEYS) | small | ep.cache(codec=codec)
    episodes.run()
    return rows(shuffled(episodes, KEYS, 10 * SAMPLES), KEYS[0])


SIDES = sides(KEYS, SAMPLES, PlainVideos, ["torchcodec", "pyav"])
SIDES |= {f"prepared, codec={codec}": partial(prepared, codec=codec) for codec in (None, "jpeg", "zstd")}
