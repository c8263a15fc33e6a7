"""A recording as an episode."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from episodepipes.extending import (
    DataError,
    Episode,
    File,
    Ints,
    Meaning,
    SavedTable,
    Schema,
    StorageError,
    Texts,
    Timed,
    at_least,
    quoted,
    select_files,
    timed_episode,
)
from episodepipes.formats.bags.columns import TopicStreams
from episodepipes.formats.bags.contents import Channel
from episodepipes.formats.bags.survey import TopicFacts, survey
from episodepipes.formats.bags.times import Timeline
from episodepipes.formats.bags.topic import Recording, Topic, index_files
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.whole import content
from episodepipes.libraries import yaml

_LISTING, _HEADING = "metadata.yaml", "rosbag2_bagfile_information"
_LISTINGS_ASKED = 16


@dataclass(eq=False, kw_only=True)
class Bags(KnownFormat):
    clock: str | float | None = None
    joints: Mapping[str, Sequence[str]] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    max_bytes: int = 2**28

    layout, title, sign = "bag", "recordings", "*.mcap, *.bag or *.db3"
    suffixes = (".mcap", ".bag", ".bag.active", ".db3", ".mcap.zstd", ".db3.zstd")
    also_reads = r"\.(mcap|db3)(-wal|-shm|\.zstd)?$"
    stands_in = r"metadata\.yaml"

    def __post_init__(self) -> None:
        at_least(1, max_bytes=self.max_bytes)
        if not isinstance(self.joints, Mapping) or any(isinstance(names, str) for names in self.joints.values()):
            raise TypeError(f"joints gives a list of names for each topic, not {self.joints!r}.")
        if not isinstance(self.types, Mapping) or not all(isinstance(text, str) for text in self.types.values()):
            raise TypeError(f"types gives the text of a .msg file for each type's name, not {self.types!r}.")
        self._usual_joints: dict[str, list[str]] = {}
        self._is_indexed = False
        self._in_folders: dict[str, list[str]] = {}

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        """A ROS 2 folder is stood for by its metadata.yaml, unless files of that name turn out to be the user's own."""
        if not (own := super().recognise(files)):
            return own
        folders = {posixpath.dirname(file.url) for file in own}
        named = select_files(files, [_LISTING], lambda url: posixpath.basename(url) == _LISTING)
        listings = {folder: file for file in named if (folder := posixpath.dirname(file.url)) in folders}
        if not any(map(_is_of_ros, list(listings.values())[:_LISTINGS_ASKED])):
            return own
        return list(dict.fromkeys(listings.get(posixpath.dirname(file.url), file) for file in own))

    def arrange(self, found: Found) -> Arrangement:
        """All recordings have their joints in the order of the first."""
        return found.configure(self)._settle(found)  # noqa: SLF001

    def _settle(self, found: Found) -> Arrangement:
        folders = {posixpath.dirname(file.url) for file in found.files if file.name == _LISTING}
        for file in super().recognise(found.listing) if folders else ():
            self._in_folders.setdefault(posixpath.dirname(file.url), []).append(file.name.removesuffix(".zstd"))
        topics: dict[str, TopicFacts] = {}
        chosen = {name.removeprefix("/") for name in self.joints}
        for file in found.files[:_LISTINGS_ASKED]:
            with suppress(DataError):
                topics = self._survey(file).topics | topics
                if chosen <= topics.keys():
                    break
        if topics and (absent := sorted(chosen - topics.keys())):
            raise DataError(f"joints= names {quoted(absent)}, but the recordings have the topics {quoted(topics)}.")
        self._usual_joints = {name: facts.joints for name, facts in topics.items() if facts.joints}
        self._is_indexed = not found.max_errors  # a saved row does not say that its recording has lost a part
        return Arrangement("; ".join([self.title, *_list_left_out(topics)]), found.files, self)

    def recipe(self) -> str | None:
        return f"{self!r} {self._usual_joints}" if self._is_indexed else None

    def open(self, file: File) -> Episode:
        recording, messages, surveyed, reference, lost = self._survey(file)
        topics = {
            name: Topic(recording, Channel(*facts.channel), messages[slice(*facts.span)])
            for name, facts in surveyed.items()
        }
        timeline, streams, meanings = Timeline(topics[reference] if reference else None), list[Timed](), {}
        for name, facts in surveyed.items():
            facts.problem = facts.problem or self._compare_joints(name, facts)
            if facts.problem:
                meanings[name] = Meaning(details={"left_out": facts.problem})
                continue
            own = TopicStreams(name, topics[name], facts, timeline, *self._choose_joints(name, facts, recording))
            streams += own.streams()
            meanings |= own.meanings()
        try:
            if not streams:
                raise DataError(f"{recording.location}: has no topic that can be read.")
            episode = timed_episode(streams, self.clock, location=recording.location, schema=Schema.of(meanings))
        except DataError as error:
            causes = [*_list_left_out(surveyed), *filter(None, [lost])]
            raise DataError(" ".join([str(error), *(f"{cause[0].upper()}{cause[1:]}." for cause in causes)])) from error
        id = (posixpath.dirname(file.id) or recording.files[0].name) if file.name == _LISTING else ""
        return replace(episode, id=id, lost=lost)

    def _compare_joints(self, name: str, facts: TopicFacts) -> str:
        """The problem, if a place of the topic's vectors would hold another joint than in the first recording."""
        usual, own = self._usual_joints.get(name, []), set(facts.joints)
        if {name, f"/{name}"} & self.joints.keys() or own.issuperset(usual[: len(own)]):
            return ""
        return (
            f"it has the joints {quoted(facts.joints)}, and the first recording {quoted(usual)}; name those that all "
            f'have in joints={{"/{name}": [...]}}, or open each robot\'s recordings by themselves'
        )

    def _choose_joints(self, name: str, facts: TopicFacts, recording: Recording) -> tuple[Sequence[str], bool]:
        """A topic's joints in order, and whether the user chose them."""
        if (chosen := self.joints.get(name, self.joints.get(f"/{name}"))) is None:
            usual = [joint for joint in self._usual_joints.get(name, ()) if joint in facts.joints]
            return list(dict.fromkeys(usual + facts.joints)), False
        if not recording.files[0].remote and (absent := [joint for joint in chosen if joint not in facts.joints]):
            raise DataError(
                f'{recording.location}: "{name}" has the joints {quoted(facts.joints)}, and not {quoted(absent)}.'
            )
        return chosen, True

    def _survey(self, file: File) -> "_Surveyed":
        location = posixpath.dirname(file.url) if file.name == _LISTING else file.url
        files, missing = _find_parts(file) if file.name == _LISTING else ((file,), "")
        names = {part.name.removesuffix(".zstd") for part in files}
        if unlisted := [name for name in self._in_folders.get(location, ()) if name not in names]:
            raise DataError(f"{file}: does not list {quoted(unlisted)}; run ros2 bag reindex, or pass exclude=.")
        types = tuple(sorted(self.types.items()))
        table = index_files(files, (types, self.max_bytes), lambda: survey(location, files, types, self.max_bytes))
        facts = json.loads(table["facts"][0])
        recording = Recording(location, files, table["chunks"], types, self.max_bytes)
        topics = {name: TopicFacts(**one) for name, one in facts["topics"].items()}
        return _Surveyed(recording, table["messages"], topics, facts["reference"], missing or facts["lost"])


class _Surveyed(NamedTuple):
    recording: Recording
    messages: Ints
    topics: dict[str, TopicFacts]
    reference: str | None
    lost: str


def _list_left_out(topics: Mapping[str, TopicFacts]) -> list[str]:
    return [f'"{name}" is left out, as {facts.problem}' for name, facts in topics.items() if facts.problem]


def _is_of_ros(listing: File) -> bool:
    """An empty one is what a killed recorder may leave."""
    with listing.open() as stream:
        return _HEADING.encode() in stream.read(4096) or not listing.size


def _find_parts(listing: File) -> tuple[tuple[File, ...], str]:
    """The files of a ROS 2 folder, and in words any that are missing."""

    def list_names() -> SavedTable:
        with naming(listing), understanding("rosbag2"):
            try:
                paths = yaml.YAML(typ="safe").load(content(listing))[_HEADING]["relative_file_paths"]
            except yaml.error.YAMLError as error:
                raise DataError("it is not YAML") from error
            return {"names": Texts.of(posixpath.basename(path.replace("\\", "/")) for path in paths)}

    files, missing = [], []
    for name in dict.fromkeys(listing.index("bag 1 parts", list_names)["names"]):
        if (file := _find_part(listing, name.removesuffix(".zstd")) or _find_part(listing, name)) is None:
            missing.append(name)
        else:
            files.append(file)
    if not files:
        raise DataError(f"{listing}: none of the files that it lists is there: {quoted(missing)}.")
    return tuple(files), f"{quoted(missing)} of its files cannot be found" if missing else ""


def _find_part(listing: File, name: str) -> File | None:
    try:
        return listing.sibling(name) if name.lower().endswith(Bags.suffixes) and "\0" not in name else None
    except StorageError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
    return None
