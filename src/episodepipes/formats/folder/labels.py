"""The words in the names of a folder's files that tell episodes apart, as "ep1" does in "ep1_frame0.png"."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from episodepipes.extending import DataError, Ints, Texts, quoted
from episodepipes.formats.common.episode_names import EPISODE_WORD
from episodepipes.formats.folder.names import (
    DEVICE,
    STREAM,
    names_episode,
    names_only_stream,
    names_stream,
    split_stem,
    stem_of,
    tell_kind,
)

_EPISODE = re.compile(rf"(?<![A-Za-z]){EPISODE_WORD}\d+")
_COUNTER = r"(?<!\d)0*\d{1,4}"  # a longer number is a serial number or a time
_OF_CAMERA = re.compile(rf"((?!video|recording){STREAM}\d*|{DEVICE.pattern})$", re.IGNORECASE)
_OF_STEP = re.compile(r"(frame|step|image|img)[_-]?\d+$", re.IGNORECASE)
_COUNTS_STEPS = re.compile(r"(frame|step)[_-]?\d", re.IGNORECASE)
_MOST_CAMERAS = 8

_Places = Mapping[str, Sequence[int]]


class Labels(NamedTuple):
    """For each label, the places of its files among a folder's. The label of those that have none is empty."""

    places: _Places
    homes: Mapping[str, str]
    """For each label, the folder that its files count as lying in."""
    is_sure: bool
    """Whether the labels are those of episodes. They may otherwise be those of cameras or steps."""
    log: str | None
    """The path of a log that is named as one of them."""

    def describe_doubt(self, location: str) -> DataError:
        homes = [next(iter(self.homes.values())).rstrip("/"), *([stem_of(self.log)] if self.log else [])]
        patterns = [re.sub(r"\d+(?=[^/\d]*$)", "*", home) for home in homes]
        if homes[0].startswith(homes[-1]):
            pattern = json.dumps(re.sub(r"[^/]+/", "*/", patterns[-1]))
        else:
            pattern = json.dumps(patterns)
        return DataError(
            f"{location}: in the names of its pictures, {quoted(filter(None, self.places), 3)} may stand for episodes. "
            f'If so, pass layout="folder", episodes={pattern}. If they are cameras or steps, pass layout="folder"; '
            "and if the pictures are not wanted, exclude=."
        )


class Labeller:
    """Finds labels by the names of the logs among `list_paths()`, by words for episodes, or by the user's patterns."""

    def __init__(self, list_paths: Callable[[], Sequence[str]], patterns: Sequence[str]) -> None:
        self._list_paths = list_paths
        globs = ("[^/]+?".join(map(re.escape, pattern.strip("/").split("*"))) for pattern in patterns)
        self._pattern = f"(?:{'|'.join(globs)})" if patterns else ""

    @cached_property
    def _logs(self) -> dict[str, str]:
        """The logs by their stems. A name that comes in several folders is a stream's, unless it ends in a counter."""
        paths = [path for logs in self._by_folder.values() for path in logs.values()]
        counts = Counter(stems := [path[path.rfind("/") + 1 : path.rfind(".")] for path in paths])
        named = dict(zip(stems, paths, strict=True))
        return {stem: path for stem, path in named.items() if counts[stem] == 1 or re.search(f"{_COUNTER}$", stem)}

    @cached_property
    def _by_folder(self) -> dict[str, dict[str, str]]:
        """For each folder, the paths of its logs by their stems."""
        logs = defaultdict[str, dict[str, str]](dict)
        for path in self._list_paths():
            if tell_kind(path) == "log":
                logs[path[: (start := path.rfind("/") + 1)]][stem_of(path[start:])] = path
        return logs

    def find_labels(self, folder: str, ids: Texts, own: Ints) -> Labels | None:
        """The labels of a folder's files, which lie at `own` among the ids, if most have several numbered files."""
        probes = [ids[own.item(at)][len(folder) :] for at in (0, 1, len(own) // 2, -2, -1)]  # spare most the search
        for way in self._find_usual, _find_episode, _find_counter, partial(self._match, folder):
            seen, guessed = list(map(way, probes)), way is _find_counter
            if not any(label and _read_number(name, label) for name, label in zip(probes, seen, strict=True)):
                continue
            if guessed and seen[0] != seen[1] and seen[-2] != seen[-1]:
                continue
            if len(set(seen)) == 1 and all(name.startswith(seen[0]) for name in probes):
                found = self._judge(folder, probes, {seen[0]: range(len(probes))}, guessed)
                labels = found and found._replace(places={seen[0]: range(len(own))})
            else:
                names, places = [id[len(folder) :] for id in ids.take(own)], defaultdict[str, list[int]](list)
                for place, name in enumerate(names):
                    places[way(name)].append(place)
                labels = self._judge(folder, names, places, guessed)
            if labels is not None:
                return labels
        return None

    def _judge(self, folder: str, names: Sequence[str], places: _Places, guessed: bool) -> Labels | None:
        found = {label: own for label, own in places.items() if label}
        counts = [len({_read_number(names[at], label) for at in own} - {""}) for label, own in found.items()]
        if 2 * sum(count > 1 for count in counts) < len(counts):
            return None
        name = names[found[label := next(iter(found))][0]]
        partners = self._find_partners(folder, found)
        log = self._logs.get(label) or next(iter(partners.values()), None)
        labels = Labels(places, {one: _name_home(folder, one, partners) for one in found}, True, log)
        paths = folder + label, stem_of(log or "")
        if (self._pattern and any(re.fullmatch(self._pattern, path) for path in paths)) or _EPISODE.search(label):
            return labels
        if len(found) < 2 or names_episode(folder) or (guessed and self._pattern):
            return None
        may_be_cameras = len(set(counts)) == 1 and counts[0] <= _MOST_CAMERAS and not _COUNTS_STEPS.search(name, 1)
        may_be_steps = may_be_cameras and label[-1].isdecimal() and not (log or "").endswith((".csv", ".parquet"))
        return labels._replace(is_sure=log is not None and not may_be_steps)

    def _find_partners(self, folder: str, labels: Collection[str]) -> dict[str, str]:
        """Each label's log, beside the pictures or their camera's folder: by name, or by number if all have one."""
        above = folder[: folder.rfind("/", 0, -1) + 1]
        for place in (folder, above) if names_stream(folder[len(above) :]) else (folder,):
            logs = self._by_folder.get(place, {})
            if named := {label: logs[label] for label in labels if label in logs}:
                return named
            numbers = {_list_numbers(label): label for label in labels}
            if 1 < len(labels) == len(numbers) <= len(logs):
                numbered = {key: path for stem, path in logs.items() if (key := _list_numbers(stem))}
                if numbered.keys() == numbers.keys():
                    return {label: numbered[key] for key, label in numbers.items()}
        return {}

    def _find_usual(self, name: str) -> str:
        """The longest start of a name that is a log's; or else all up to its episode's number, but a stream's name."""
        for end in reversed([found.start() for found in re.finditer("[_.-]", stem_of(name))]):
            is_stream = _OF_CAMERA.search(stem := name[:end]) or _OF_STEP.search(stem) or names_only_stream(stem)
            if not is_stream and stem in self._logs:
                return stem
        if not (word := _find_episode(name)):
            return ""
        before = name[: name.rfind(word)]
        return word if word in self._logs or names_only_stream(before) else before + word

    def _match(self, folder: str, name: str) -> str:
        found = self._pattern and re.match(rf"{self._pattern}(?=[_.-][^/]*\d[^/]*$)", folder + stem_of(name))
        return found[0][len(folder) :] if found else ""


def drop_label(name: str, label: str) -> str:
    """A file's name without its label, unless no more would be left than its suffix."""
    return rest + name[len(stem_of(name)) :] if label and (rest := _drop_word(name, label)) else name


def _drop_word(name: str, label: str) -> str:
    if (stem := stem_of(name)).startswith(label):
        return stem[len(label) :].lstrip("_-")
    before, _, after = stem.rpartition(label)  # the last, as "step1_ep1" has "ep1" twice
    return before.rstrip("_-") + after


def _name_home(folder: str, label: str, partners: Mapping[str, str]) -> str:
    """The folder for a label's files that makes them parts of the same episode as its log."""
    log = partners.get(label) or next(iter(partners.values()), folder)
    above = log[: log.rfind("/") + 1]
    if label in partners and (stem := stem_of(log[len(above) :])) != label:
        split = split_stem(stem)
        label = split[0] if split else stem
    return f"{above}{label}/{folder[len(above) :]}"


def _list_numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", DEVICE.sub("", name))))


def _read_number(name: str, label: str) -> str:
    """The digits that a name has beside its label and a device's number."""
    return re.sub(r"\D", "", DEVICE.sub("", _drop_word(name, label)))


def _find_episode(name: str) -> str:
    words: list[str] = _EPISODE.findall(name)
    return words[-1] if words else ""


def _find_counter(name: str) -> str:
    found = re.match(rf"\D*{_COUNTER}(?=[^\d.])", name)
    return found[0] if found and not _OF_CAMERA.search(found[0]) else ""
