"""Telling from their paths which parts belong to which episode.

    path                    episode     name of the part
    monday/front/*          monday      front/*
    videos/7/top.mp4        7           videos/top.mp4      with `kind_at=0`
    ep3_wrist.mp4           ep3         wrist.mp4           with `split_names`

An episode is the innermost folder or name below which lie parts that belong together. Paths are read in each of
these ways, and the one that shows most episodes wins.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from episodepipes.formats.folder.names import (
    EACH_STEP,
    SPLIT,
    blank_episode,
    names_episode,
    names_only_stream,
    names_stream,
    split_stem,
    stem_of,
    suffix_of,
    tell_kind,
)

Episodes = dict[str, dict[str, str]]
"""For each episode's id, the path of each part by its name."""

_KIND_LEVELS = (None, 0, 1, 2, 3)
_MOST_ALIKE = 8  # cameras whose names differ only as episodes' would
_MOST_LOGS = 64
_EPISODE_FOLDER = re.compile(r"(^|/)(episode|ep|demo|traj|trajectory)[_-]?\d+$", re.IGNORECASE)


class Rule(NamedTuple):
    """A way to read paths."""

    belong: Callable[[str, Mapping[str, str]], bool]
    """Whether the parts below an id belong together."""
    kind_at: int | None
    """The level of the folder that names a kind of file, and is no part of an id."""
    split_names: bool
    """Whether a file's name may have both its episode's and its stream's."""

    def cut(self, path: str) -> Iterator[tuple[str, str]]:
        """Each id that a path may belong to, with the name that its part then has."""
        steps = stem_of(path).split("/")
        if self.kind_at is not None and self.kind_at >= len(steps) - 1:
            return
        kind = [] if self.kind_at is None else [steps.pop(self.kind_at)]
        if self.split_names and (split := split_stem(steps[-1])):
            steps[-1:] = split
        for depth in range(len(steps) + (steps[-1] != EACH_STEP)):
            yield "/".join(steps[:depth]), "/".join([*kind, *steps[depth:]]) + suffix_of(path)

    def group(self, paths: Collection[str], partial: bool = True) -> Episodes:
        """Find the episodes; with `partial`, also those that have too few parts to show that they are episodes."""
        below: Episodes = defaultdict(dict)
        for path in paths:
            for id, name in self.cut(path):
                below[id][name] = path
        episodes: Episodes = {}
        outer: set[str] = set()
        for id in sorted(below, key=len, reverse=True):
            own = posixpath.basename(id.removesuffix("/data"))  # EuRoC has cam0/data/ beside cam0/data.csv
            if id not in outer and not names_only_stream(own) and self.belong(id, below[id]):
                outer.update(_list_above(id))
                if not _holds_episodes(below[id]):
                    episodes[id] = below[id]
        episodes = _widen(episodes, below)
        usual = {name for parts in episodes.values() for name in _list_streams(parts)}
        usual -= {name for name in usual if not stem_of(name) and tell_kind(name) == "log"}  # as any table would pass
        for id in sorted(below.keys() - outer, key=len) if partial else ():
            if not usual.isdisjoint(below[id]) and episodes.keys().isdisjoint(_list_above(id)):
                episodes[id] = below[id]
        return episodes


def choose_rule(paths: Collection[str]) -> Rule | None:
    """The rule that shows most episodes. Cameras with logs are the surest sign, and pictures alone the least sure."""
    tests = [_has_camera_and_log, _has_several_streams]
    if all(stem_of(path).endswith(EACH_STEP) for path in _list_streams(paths)):
        tests.append(lambda id, parts: bool(_list_streams(parts)))
    best, most = None, 0
    for belong in tests:
        for rule in (Rule(belong, level, split) for split in (False, True) for level in _KIND_LEVELS):
            if (count := len(rule.group(paths, partial=False))) > most:
                best, most = rule, count
        if most > 1:
            break
    return best


def group_by_patterns(paths: Collection[str], patterns: Sequence[str]) -> Episodes:
    """Find the episodes that the user's patterns match. With several, an id is what the stars match, unpadded."""
    episodes: Episodes = defaultdict(dict)
    for pattern in (pattern.strip("/") for pattern in reversed(patterns)):
        rule = re.compile("([^/]+?)".join(map(re.escape, pattern.split("*"))) + r"(/.*|\.\w+|(?<![^/]).*)")
        kind = "/".join(filter(None, re.sub(r"[_-]?\*[_-]?", "", pattern).split("/"))) if patterns[1:] else ""
        for found in filter(None, map(rule.fullmatch, paths)):
            *stars, rest = found.groups()
            id = re.sub(r"\b0+\B", "", "/".join(stars)) if patterns[1:] else found[0].removesuffix(rest)
            if EACH_STEP not in stars:
                episodes[id][(kind + rest).lstrip("/")] = found[0]
    return episodes


def _list_streams(names: Collection[str], *kinds: str) -> list[str]:
    return [name for name in names if tell_kind(name) in (kinds or ("camera", "log"))]


def _list_above(id: str) -> list[str]:
    steps = id.split("/") if id else []
    return ["/".join(steps[:depth]) for depth in range(len(steps))]


def _has_camera_and_log(id: str, parts: Mapping[str, str]) -> bool:
    return {"camera", "log"} <= set(map(tell_kind, parts))


def _has_several_streams(id: str, parts: Mapping[str, str]) -> bool:
    """Whether files of one kind are an episode's streams. Logs need less of a sign, as their keys are compared too."""
    if len(streams := _list_streams(parts)) < 2 or _EPISODE_FOLDER.search(id):
        return len(streams) > 1
    shared = len(posixpath.commonpath(streams).split("/")) if posixpath.commonpath(streams) else 0
    if any(names_only_stream(stem_of(name).split("/")[shared]) for name in streams):
        return True
    files = {blank_episode(posixpath.basename(parts[name])) for name in _list_streams(streams, "log")}
    return len(files) == len(streams)


def _holds_episodes(parts: Collection[str]) -> bool:
    """Whether some parts are named alike, as those of several episodes would be."""
    streams = _list_streams(parts)
    if len(_list_streams(streams, "log")) > _MOST_LOGS or (any(map(SPLIT.search, streams)) and len(streams) > 2):
        return True
    counts = Counter(map(blank_episode, streams))
    return any(
        counts[blank_episode(name)] > (1 if tell_kind(name) == "log" or names_episode(name) else _MOST_ALIKE)
        for name in streams
    )


def _widen(episodes: Episodes, below: Episodes) -> Episodes:
    """Take the folders above instead, if each has a stream that would be left out: "a/zed/" may be one camera."""
    taken = {path for parts in episodes.values() for path in parts.values()}
    above = {parent: below[parent] for parent in {posixpath.dirname(id) for id in episodes}}
    for parts in above.values():
        others = [name for name, path in parts.items() if path not in taken and "/" not in name]
        is_dataset = _holds_episodes(parts) and (len(above) == 1 or any(map(names_episode, parts)))
        if is_dataset or not any(map(names_stream, _list_streams(others, "log"))):
            return episodes
    return above if len(episodes) <= _MOST_ALIKE * len(above) else episodes
