"""What is found out about a recording when it is first opened: where its messages lie, and which keys they give."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from episodepipes.extending import CodecError, DataError, File, Ints, SavedTable, Session, Texts
from episodepipes.formats.bags.contents import ZSTD_START, BagContents, Channel, ChunkError
from episodepipes.formats.bags.decoders import decoder_of
from episodepipes.formats.bags.fields import TRANSFORMS, Batch, find_field, is_of_joints, make_batches
from episodepipes.formats.bags.pictures import decode_message, find_depth_unit, find_format, find_jpeg, is_raw
from episodepipes.formats.bags.times import StampLag, choose_reference
from episodepipes.formats.bags.topic import CONTAINERS, Recording, Topic
from episodepipes.formats.bags.video import find_codec, find_opening
from episodepipes.formats.common.errors import naming, placeholder, understanding

_LARGE = 2**15  # bytes from which a message is decoded when it is wanted, and not kept
_GLANCE = 10**9  # nanoseconds of a remote topic in which its joints, frames or optional fields are sought
_LATEST = 2**62  # nanoseconds, so that differences cannot overflow


@dataclass
class TopicFacts:
    """Plain data, to be saved as JSON."""

    channel: list[str]
    span: list[int]
    """Its rows among all messages."""
    problem: str = ""
    """Why it is left out."""
    streams: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each stream, its keys. Each has its entry in `Batch.vectors`, or "joints", or an empty text."""
    joints: list[str] = field(default_factory=list)
    large: bool = False
    picture: list[Any] | None = None
    """The shape and the dtype of a picture."""
    is_jpeg: bool = False
    depth_unit: str | None = None
    video: list[Any] | None = None
    """An `Opening`."""


def survey(location: str, files: tuple[File, ...], types: tuple[tuple[str, str], ...], max_bytes: int) -> SavedTable:
    """Gives "chunks" for a `Recording`, "messages" for its topics, and the rest as JSON in "facts"."""
    chunks, lost = list[tuple[int, ...]](), ""
    listed: dict[str, list[tuple[Channel, Ints]]] = defaultdict(list)
    for number, file in enumerate(files):
        try:
            container, contents = _list_file(file, max_bytes)
        except DataError as error:
            if number == 0:
                raise
            lost = lost or str(error).rstrip(".")
            continue
        lost = lost or (contents.lost and (f"in {file.name}, " if len(files) > 1 else "") + contents.lost)
        found = contents.messages
        found[:, 2] += len(chunks)
        found = found[found[:, 0].argsort(kind="stable")]
        for id, channel in contents.channels.items():
            first, stop = found[:, 0].searchsorted([id, id + 1])
            listed[channel.topic.strip("/")].append((channel, found[first:stop, 1:]))
        chunks += [(number, container, *chunk) for chunk in contents.chunks]
    recording = Recording(location, files, np.array(chunks, np.int64).reshape(-1, 7), types, max_bytes)
    topics, lags, parts, count = dict[str, Any](), list[StampLag](), [np.empty((0, 4), np.int64)], 0
    with Session.current():
        for name, channels in sorted(listed.items()):
            messages = np.concatenate([own for _, own in channels])
            parts.append(messages := messages[np.lexsort(messages[:, 2::-1].T)])
            used = list(dict.fromkeys(channel for channel, own in channels if len(own))) or [channels[0][0]]
            facts = TopicFacts(list(used[0]), [count, count := count + len(messages)])
            try:
                with naming(location), understanding("a recorder"):
                    lags += _examine(Topic(recording, used[0], messages), used, facts, name)
            except ChunkError:
                raise
            except DataError as error:
                facts = TopicFacts(facts.channel, facts.span, str(error).removeprefix(f"{location}: ").rstrip("."))
            topics[name] = asdict(facts)
    described = json.dumps({"topics": topics, "reference": choose_reference(lags), "lost": lost})
    return {"chunks": recording.chunks, "messages": np.concatenate(parts), "facts": Texts.of([described])}


def _list_file(file: File, max_bytes: int) -> tuple[int, BagContents]:
    with naming(file), file.open() as stream:
        start = stream.read(64)
        for number, container in enumerate(CONTAINERS):
            if start.startswith(container.MAGIC):
                return number, container.list_messages(file, stream, max_bytes)
        if start.startswith(ZSTD_START):
            raise DataError("it is compressed as a whole, so no message can be read alone; run zstd -d --rm on it")
        raise DataError(placeholder(start) or "it is no MCAP file, ROS 1 bag of version 2 or ROS 2 database")


def _examine(topic: Topic, channels: list[Channel], facts: TopicFacts, name: str) -> list[StampLag]:
    """Fill in the facts from the first and the last message, or from more if their keys depend on their content."""
    logged, kind, types = topic.logged, topic.channel.type, topic.recording.types
    if not len(logged):
        raise DataError("it has no messages")
    if logged[0] < 0 or logged[-1] > _LATEST:
        raise DataError("its times of logging are damaged")
    decoder = decoder_of(topic.channel, types)
    outline = list(make_batches(kind, np.zeros(1, np.int64), decoder.outline()))
    if any((one.encoding, decoder_of(one, types).form) != (topic.channel.encoding, decoder.form) for one in channels):
        raise DataError(f"its publishers disagree on its type: {sorted({channel.type for channel in channels})}")
    ends = np.unique([0, len(logged) - 1])
    sample = sorted(topic.decode(ends), key=lambda batch: batch.rows[0])
    if sample and (format := find_format(kind, sample[0].fields)) is not None:
        _examine_pictures(topic, format, sample, facts)
    else:
        is_named = kind.endswith(TRANSFORMS) or any(batch.joints for batch in outline + sample)
        facts.large = not is_named and max(map(len, topic.read(ends))) >= _LARGE
        seen: Iterable[Batch] = sample
        if is_named or (not facts.large and _may_omit_fields(topic.channel.encoding, outline, sample)):
            stop = logged.searchsorted(logged[0] + _GLANCE) if topic.recording.files[0].remote else len(logged)
            seen, outline = chain(topic.decode(np.arange(stop)), sample), []
        _list_keys(chain(outline, seen), facts)
    stamped = [
        (int(logged[row]), stamp) for one in sample for row, stamp in zip(one.rows, one.stamps.tolist(), strict=True)
    ]
    (_, first), (ended, last) = min(stamped, default=(0, 0)), max(stamped, default=(0, 0))
    return [StampLag(name, len(logged), ended - last)] if 0 <= first < last < _LATEST else []


def _examine_pictures(topic: Topic, format: str, sample: list[Batch], facts: TopicFacts) -> None:
    facts.streams, facts.large = {"": {"": ""}}, True
    if not is_raw(sample[0].fields) and (codec := find_codec(format)):
        try:
            facts.video = list(opening := find_opening(topic, codec))
        except CodecError as error:
            raise DataError(str(error)) from error
        facts.picture = [[opening.height, opening.width, 3], "|u1"]
        return
    try:
        picture = decode_message(sample[0].fields)
    except DataError:  # a camera's first frame is often torn
        picture = decode_message(topic.decode_one(len(topic.logged) - 1).fields)
    facts.picture, facts.depth_unit = [picture.shape, picture.dtype.str], find_depth_unit(format)
    facts.is_jpeg = not is_raw(sample[0].fields) and find_jpeg(topic.read_one(0)) is not None


def _may_omit_fields(encoding: str, outline: list[Batch], sample: list[Batch]) -> bool:
    if encoding != "protobuf":
        return encoding == "json"
    return any(find_field(batch.fields, key) is None for batch in sample for key in outline[0].fields)


def _list_keys(batches: Iterable[Batch], facts: TopicFacts) -> None:
    """Joints keep the order in which they are first named. A field that is empty in all batches is no key."""
    firsts: dict[str, tuple[int, int]] = {}
    for batch in batches:
        keys = facts.streams.setdefault(batch.stream, {})
        for place, joint in enumerate(batch.joints):
            firsts[joint] = min(here := (int(batch.rows[0]), place), firsts.get(joint, here))
        for key, values in batch.fields.items():
            if values.size:
                keys[key] = "joints" if batch.joints and is_of_joints(key, values) else batch.vectors.get(key, "")
    facts.joints = sorted(firsts, key=firsts.__getitem__)
