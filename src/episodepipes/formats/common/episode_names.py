"""The names of the groups in a file that has one for each episode."""

import re
from collections.abc import Iterable

from episodepipes.formats.common.named_arrays import length_key

EPISODE_WORD = r"(?i:episode|eps?|demo|demonstration|traj|trajectory|rollout|trial|run|seq|sequence|game)[ _-]?"
"""A pattern for what comes before the number in the name of an episode's group."""


def find_episode_names(names: Iterable[str]) -> list[str]:
    """Find the entries of a group that are named like episodes: as "demo_3" is, or all by bare numbers.

    There are none if actions lie beside them.
    """
    names = list(names)
    if all(name.isdecimal() for name in names):
        return names
    return [] if length_key(names) else [name for name in names if re.fullmatch(EPISODE_WORD + r"\d+", name)]
