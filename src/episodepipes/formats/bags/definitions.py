"""A ROS message's definition as plain data.

`rosbags` decodes with Python that it generates from definitions and executes, so no definition is ever registered with
it. It only parses IDL, and lists the standard types. Its parser of .msg text refuses what ROS 1 allows, such as
constants in lower case, and so that is read here.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from episodepipes.extending import DataError
from episodepipes.libraries import rosbags_typesys

_DEEPEST = 32
_SECTION = re.compile(r"^={3,}\s*\n(?:MSG|IDL): *(\S+)", re.MULTILINE)
_FIELD = re.compile(r"([\w/]+)(?:<=\d+)?(?:\[(<=)?(\d*)\])?\s+(\w+)\s*(=?)")
_NUMBERS = {f"{kind}{8 * size}": f"{kind[0]}{size}" for kind in ("int", "uint") for size in (1, 2, 4, 8)}
_BASES: dict[str, Any] = {**_NUMBERS, "float32": "f4", "float64": "f8", "bool": "?", "char": "u1", "string": "string"}
_OF_ROS1: dict[str, Any] = {
    "byte": "i1",
    "time": (("sec", "u4"), ("nsec", "u4")),
    "duration": (("sec", "i4"), ("nsec", "i4")),
}
_OF_ROS2: dict[str, Any] = {"byte": "u1", "octet": "u1"}
PLACEHOLDER = "structure_needs_at_least_one_member"


class Repeated(NamedTuple):
    """A list, whose length each message gives unless it is fixed."""

    item: "Form"
    length: int | None


Form = str | Repeated | tuple[tuple[str, "Form"], ...]
"""A dtype or "string", a list, or named fields."""
_Declared = dict[str, list[tuple[str, Any]]]
"""For each type, its fields. Each is a type's name, or `Repeated` with a name for its item."""


def form_of(kind: str, definition: str, supplied: Mapping[str, str], *, ros1: bool) -> Form:
    """Types that the definition leaves out are taken from `supplied`, and then from those that ROS 2 comes with."""
    declared: _Declared = {}
    for name, text in [*supplied.items(), *([(kind, definition)] if definition or ros1 else [])]:
        declared |= _parse(name, text)
    forms: dict[str, Form] = _BASES | (_OF_ROS1 if ros1 else _OF_ROS2)

    def resolve(name: Any, depth: int) -> Form:
        if isinstance(name, Repeated):
            return Repeated(resolve(name.item, depth), name.length)
        if name not in forms:
            if depth > _DEEPEST:
                raise DataError("its type is nested too deeply")
            if "/" not in name or name.endswith("/wstring"):
                raise DataError(f"its type has a {name.rpartition('/')[2]}, which cannot be read")
            fields = declared[name] if name in declared else None if ros1 else _list_standard_types().get(name)
            if fields is None:
                raise DataError(f'the bag does not define "{name}"; pass types={{"{name}": text_of_its_msg_file}}')
            forms[name] = tuple((field, resolve(inner, depth + 1)) for field, inner in fields)
            if not (fields or ros1):
                forms[name] = ((PLACEHOLDER, "u1"),)
        return forms[name]

    return resolve(_shorten(kind), 0)


def _shorten(name: str) -> str:
    """A type is spelled both with and without the middle of "package/msg/Name"."""
    return re.sub(r"/(msg|srv|action)/", "/", name)


def _parse(kind: str, text: str) -> _Declared:
    first, *rest = _SECTION.split(text)
    declared: _Declared = {}
    for name, body in zip([kind, *rest[::2]], [first, *rest[1::2]], strict=True):
        if re.search(r"^[ \t]*module \w+ *\{", body, re.MULTILINE):
            try:
                declared |= _convert(rosbags_typesys.get_types_from_idl(body))
            except (rosbags_typesys.TypesysError, AssertionError) as error:
                raise DataError(f'the IDL of "{name}" is malformed') from error
        else:
            declared[_shorten(name)] = _parse_msg(name.partition("/")[0], body)
    return declared


def _parse_msg(package: str, text: str) -> list[tuple[str, Any]]:
    fields = []
    for line in text.split("\n"):
        if not (line := line.partition("#")[0].strip()):
            continue
        if (match := _FIELD.match(line)) is None:
            raise DataError(f"its definition has the line {line[:80]!r}")
        kind, bounded, length, name, constant = match.groups()
        if "/" not in kind and kind not in (*_BASES, *_OF_ROS1):
            kind = "std_msgs/Header" if kind == "Header" else f"{package}/{kind}"
        if not constant:
            fixed = int(length) if length and not bounded else None
            fields.append((name, _shorten(kind) if length is None else Repeated(_shorten(kind), fixed)))
    return fields


def _convert(types: Mapping[str, Any]) -> _Declared:
    def convert(node: Any, detail: Any) -> Any:
        if node.name in ("ARRAY", "SEQUENCE"):
            return Repeated(convert(*detail[0]), detail[1] if node.name == "ARRAY" else None)
        return detail[0] if node.name == "BASE" else _shorten(detail)

    return {_shorten(kind): [(name, convert(*form)) for name, form in fields] for kind, (_, fields) in types.items()}


@cache
def _list_standard_types() -> _Declared:
    """Those of Humble, the last release whose bags have no definitions."""
    return _convert(rosbags_typesys.get_typestore(rosbags_typesys.Stores.ROS2_HUMBLE).fielddefs)
