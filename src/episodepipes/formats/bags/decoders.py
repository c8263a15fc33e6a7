"""The decoder for a channel, and those of protobuf and JSON. None of them generates code."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from episodepipes.extending import DataError, Ints
from episodepipes.formats.bags.contents import Channel
from episodepipes.formats.bags.definitions import form_of
from episodepipes.formats.bags.fields import MOST_FIELDS, Tree, group_places
from episodepipes.formats.bags.ros_messages import RosDecoder
from episodepipes.libraries import descriptor_pb2, descriptor_pool, message_factory, protobuf_message

_DTYPES = dict(enumerate([np.int32, np.int64, np.uint32, np.uint64, np.float64, np.float32, np.bool_, np.int32], 1))
"""By protobuf's number for a field's C++ type."""


@lru_cache(1024)
def decoder_of(channel: Channel, supplied: tuple[tuple[str, str], ...]) -> "RosDecoder | ProtobufDecoder | JsonDecoder":
    """A decoder has a `form` that equals another's if both read alike, an `outline` of all its fields, and `decode`."""
    if channel.encoding in ("cdr", "ros1"):
        ros1 = channel.encoding == "ros1"
        form = form_of(channel.type, channel.definition, {} if ros1 else dict(supplied), ros1=ros1)
        return RosDecoder(form, ros1=ros1, exact=not channel.definition)
    if channel.encoding == "protobuf":
        return ProtobufDecoder(channel.type, channel.definition.encode("latin-1"))
    if channel.encoding == "json":
        return JsonDecoder()
    raise DataError(f'its messages are in "{channel.encoding}", and not in CDR, ROS 1, protobuf or JSON')


class ProtobufDecoder:
    """`definition` is a `FileDescriptorSet`, which the protobuf library interprets in a pool of its own."""

    def __init__(self, kind: str, definition: bytes) -> None:
        pool = descriptor_pool.DescriptorPool()

        def add(name: str) -> None:
            if (file := files.pop(name, None)) is not None:
                for needed in file.dependency:
                    add(needed)
                pool.Add(file)

        try:
            files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(definition).file}
            while files:
                add(next(iter(files)))
            self._class = message_factory.GetMessageClass(pool.FindMessageTypeByName(kind))
        except (protobuf_message.DecodeError, TypeError, KeyError) as error:
            raise DataError(f'the definition of "{kind}" is malformed ({error})') from error
        self.form = kind, _list_fields(self._class.DESCRIPTOR)

    def outline(self) -> Tree:
        room = iter(range(MOST_FIELDS))

        def outline(kind: Any, around: tuple[Any, ...]) -> Tree:
            tree: dict[str, Tree] = {}
            for field in kind.fields:
                if next(room, None) is None:
                    raise DataError(f"its type has more than {MOST_FIELDS:,} fields")
                if (inner := field.message_type) is None:
                    tree[field.name] = np.zeros(1, _DTYPES.get(field.cpp_type, object))
                elif inner not in around and not inner.GetOptions().map_entry:
                    tree[field.name] = outline(inner, (*around, inner))
            return tree

        return outline(self._class.DESCRIPTOR, (self._class.DESCRIPTOR,))

    def decode(self, payloads: Sequence[Any]) -> Iterator[tuple[Ints, Tree]]:
        try:
            return _stack_alike([_as_plain(self._class.FromString(bytes(data)), None) for data in payloads])
        except protobuf_message.DecodeError as error:
            raise DataError(f"a message is damaged ({error})") from error


def _list_fields(root: Any) -> set[tuple[Any, ...]]:
    """All that decides how a type and those within it are read. Comments and options may differ between publishers."""
    fields, pending, seen = set[tuple[Any, ...]](), [root], {root}
    while pending:
        for field in pending.pop().fields:
            inner, default = field.message_type, repr(field.default_value)  # which is a list if the field repeats
            fields.add(
                (field.full_name, field.number, field.type, default, field.has_presence, inner and inner.full_name)
            )
            if inner is not None and inner not in seen:
                seen.add(inner)
                pending.append(inner)
    return fields


def _as_plain(value: Any, dtype: Any) -> Any:
    """A message as dicts, lists and NumPy's numbers. Fields that are known to be unset are left out."""
    if isinstance(value, protobuf_message.Message):
        fields = (one for one in value.DESCRIPTOR.fields if not one.has_presence or value.HasField(one.name))
        return {one.name: _as_plain(getattr(value, one.name), _DTYPES.get(one.cpp_type)) for one in fields}
    if isinstance(value, int | float):
        return dtype(value) if dtype else value
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else np.frombuffer(value, np.uint8)
    if hasattr(value, "items"):
        return {str(key): _as_plain(value[key], None) for key in sorted(value)}
    return np.array(list(value), dtype) if dtype else [_as_plain(item, None) for item in value]


class JsonDecoder:
    """Writers drop the ".0" of whole numbers, so all that a float64 holds exactly are of that dtype."""

    form = "json"

    def outline(self) -> Tree:
        return {}

    def decode(self, payloads: Sequence[Any]) -> Iterator[tuple[Ints, Tree]]:
        return _stack_alike([json.loads(bytes(data), parse_int=_parse_whole) for data in payloads])


def _parse_whole(text: str) -> float:
    return int(text) if 2**53 < abs(number := float(text)) < 2**63 else number


def _stack_alike(messages: list[Any]) -> Iterator[tuple[Ints, Tree]]:
    for places in group_places(map(_describe, messages)).values():
        yield places, _stack([messages[place] for place in places.tolist()])


def _describe(value: Any) -> Any:
    """All that messages must have in common to be stacked."""
    if isinstance(value, dict):
        return frozenset((name, _describe(inner)) for name, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_describe, value))
    return len(value) if isinstance(value, np.ndarray) else type(value)


def _stack(values: list[Any]) -> Tree:
    first = values[0]
    if isinstance(first, dict):
        return {name: _stack([value[name] for value in values]) for name in first if first[name] is not None}
    if isinstance(first, list) and not (first and all(type(item) is float for item in first)):
        return [_stack(list(items)) for items in zip(*values, strict=True)]
    if first is None:
        return np.full(len(values), math.nan)
    return np.array(values, object if isinstance(first, str) else None)
