"""A topic as streams of columns. Nothing is read until a key or its times are wanted."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    Ints,
    Layout,
    LazyColumns,
    Meaning,
    Pose,
    SavedTable,
    Session,
    Timed,
    layout_of,
)
from episodepipes.formats.bags.fields import find_field, join_path
from episodepipes.formats.bags.pictures import decode_message, find_jpeg
from episodepipes.formats.bags.survey import TopicFacts
from episodepipes.formats.bags.times import Timeline, has_leading_stamp, read_stamps
from episodepipes.formats.bags.topic import Topic
from episodepipes.formats.bags.values import SavedValues, tabulate
from episodepipes.formats.bags.video import Opening, open_frames, tabulate_frames
from episodepipes.formats.common.jpeg import decode_jpeg
from episodepipes.formats.common.once import Lazy

_MEANINGS = {
    "": Meaning(),
    "xyz": Meaning(kind="vector", names=("x", "y", "z")),
    "xyzw": Meaning(kind="vector", names=("qx", "qy", "qz", "qw"), poses=[Pose(rotation=0, form="quat_xyzw")]),
    "pose": Meaning(
        kind="vector",
        names=("x", "y", "z", "qx", "qy", "qz", "qw"),
        poses=[Pose(position=0, rotation=3, form="quat_xyzw")],
    ),
}


class TopicStreams:
    """`joints` are those of its vectors, in order. If they were `chosen`, its messages may have others."""

    def __init__(
        self, name: str, topic: Topic, facts: TopicFacts, timeline: Timeline, joints: Sequence[str], chosen: bool
    ) -> None:
        self.topic, self.facts = topic, facts
        self._name, self._timeline, self._joints, self._chosen = name, timeline, tuple(joints), chosen
        self.table = Lazy(self._load_table)

    def meanings(self) -> dict[str, Meaning]:
        if self.facts.picture:
            unit = self.facts.depth_unit
            return {self._name: Meaning(kind="depth" if unit else None, unit=unit, channels="last")}
        return {
            join_path(self._name, stream, key): _MEANINGS.get(mark) or Meaning(kind="vector", names=self._joints)
            for stream, keys in self.facts.streams.items()
            for key, mark in keys.items()
        }

    def streams(self) -> Iterator[Timed]:
        for number, (stream, keys) in enumerate(self.facts.streams.items()):
            name = join_path(self._name, stream)
            fields = {join_path(name, key): (place, key) for place, key in enumerate(keys)}
            columns = LazyColumns(fields, partial(self._make_column, number, fields))
            times, logged = (partial(self._look_up, f"{number} {which}") for which in ("times", "logged"))
            yield Timed(
                name,
                times,
                columns,
                logged=logged if stream or self._joints else self._convert_logged,
                camera=self.facts.picture is not None,
                on_change=self._name.endswith("tf_static"),
            )

    def _look_up(self, name: str) -> Any:
        return self.table()[name]

    def _convert_logged(self) -> Ints:
        """The times of logging of a stream that has a row for each message, which the index gives."""
        return self._timeline.convert(self.topic.logged[Opening(*self.facts.video).first if self.facts.video else 0 :])

    def _load_table(self) -> SavedTable:
        name = self._name, self._joints, self._chosen, self.facts.streams, self.facts.video
        return self.topic.recording.index(name, self._make_table)

    def _make_table(self) -> SavedTable:
        topic, facts = self.topic, self.facts
        with topic.explaining():
            if facts.video:
                return tabulate_frames(topic, self._timeline, Opening(*facts.video))
            if facts.large and has_leading_stamp(topic):
                rows = np.arange(len(topic.logged))
                return {"0 times": self._timeline.choose(topic, rows, read_stamps(topic))}
            streams = {stream: [] if facts.large else list(keys) for stream, keys in facts.streams.items()}
            return tabulate(topic, self._timeline, streams, self._joints, self._chosen)

    def _make_column(self, number: int, fields: dict[str, tuple[int, str]], key: str) -> Column:
        (place, field), facts = fields[key], self.facts
        if facts.video:
            return open_frames(self.topic, Opening(*facts.video), self.table())
        if facts.picture:
            return _Pictures(self, Layout(tuple(facts.picture[0]), np.dtype(facts.picture[1])))
        if facts.large:
            return _LargeField(self, field)
        identity = self.topic.identity, self._joints, key
        return _Values(SavedValues(self.table(), f"{number} {place}"), identity)


class _Values(EncodedColumn):
    unit = "step"

    def __init__(self, values: SavedValues, identity: object) -> None:
        super().__init__(values.shape[0], tuple(values.shape[1:]), values.dtype, identity=identity)
        self._values = values

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        self._values.read(rows, out)


class _Messages(EncodedColumn):
    """Each step is decoded from its own message."""

    unit = "step"

    def __init__(self, streams: TopicStreams, field: str) -> None:
        super().__init__(len(streams.topic.logged), identity=(streams.topic.identity, field), blocks=1)
        self._streams, self._topic, self._field = streams, streams.topic, field

    def _must_check(self) -> bool:
        """Making the topic's table checks all its chunks, once for all runs. From a store that would fetch them all."""
        if self._topic.recording.files[0].remote:
            return self._streams.table.value is None
        self._streams.table()
        return False

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        remote = self._topic.recording.files[0].remote
        return self._topic.locate(rows, check=self._must_check()) if remote else ()


class _Pictures(_Messages):
    def __init__(self, streams: TopicStreams, layout: Layout) -> None:
        super().__init__(streams, "")
        self._layout = layout

    def layout(self) -> Layout:
        return self._layout

    def _decode_picture(self, row: int, check: bool, out: Array | None) -> Array:
        if self._streams.facts.is_jpeg and (data := find_jpeg(self._topic.read_one(row, check=check))):
            return decode_jpeg(data, out)
        return decode_message(self._topic.decode_one(row, check=check).fields, out)

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        check = self._must_check()
        with self._topic.explaining():
            for row, target in zip(rows.tolist(), out, strict=True):
                try:
                    picture = self._decode_picture(row, check, target if out.dtype == np.uint8 else None)
                except DataError as error:
                    raise DataError(f"message {row}: {error}") from error.__cause__
                if picture is not target:
                    if (layout := layout_of(picture[None])) != self._layout:
                        raise DataError(f"message {row} is {layout}, where the first is {self._layout}")
                    target[...] = picture


class _LargeField(_Messages):
    """Bytes are an object for each step, as is any field whose first and last messages differ in shape."""

    def _read_field(self, row: int) -> Array:
        check = self._must_check()
        with self._topic.explaining():
            if (values := find_field(self._topic.decode_one(row, check=check).fields, self._field)) is None:
                raise DataError(f'message {row} has no "{self._field}"')
        return values.astype(values.dtype.newbyteorder("="))

    def layout(self) -> Layout:
        first, last = (layout_of(self._read_field(row)) for row in (0, len(self) - 1))
        is_bytes = first.dtype == np.uint8 and first.shape
        return first if first == last and not is_bytes else Layout((), np.dtype(object))

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        for place, row in enumerate(rows.tolist()):
            values = self._read_field(row)
            if layout_of(out) not in (layout_of(values), Layout((), np.dtype(object))):
                with self._topic.explaining():
                    raise DataError(
                        f'"{self._field}" is {layout_of(values)} in message {row}, and {layout_of(out)} at first'
                    )
            out[place] = values[0]
