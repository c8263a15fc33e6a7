"""Refusing, from its opcodes alone, a pickle that would cost far more than its size.

A few bytes can make Python's unpickler fill gigabytes for its memo, overflow the C stack by hashing nested tuples, or
build a value that names one part 2**100 times.
"""

import os
import pickletools
from types import SimpleNamespace
from typing import IO, Any

from episodepipes.extending import DataError

DEEPEST = 100
_SPARE, _MOST_GROWTH = 2**24, 16  # once all that is shared is copied, a value may have these parts, and these a byte
_PART = 256  # bytes of text or data that count as one part
_PUTS, _GETS = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}, {"GET", "BINGET", "LONG_BINGET"}
_CHANGES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER"}
_LENGTH_BYTES = {"BINFLOAT": 0, "BININT": 0, "BININT1": 0, "BININT2": 0, "SHORT_BINBYTES": 1, "BINBYTES": 4}
_LENGTH_BYTES |= {"BYTEARRAY8": 8}
"""For the opcodes of plain data: what lies between the opcode and the data."""

Node = list[Any]
"""A value's own count of parts, then the nodes that it holds."""
Outline = list[tuple[int, bytes]]
"""All of a pickle but its plain data, as pieces with their places."""

_passed: dict[int, Outline] = {}


def check_bytes(data: bytes, stream: IO[bytes]) -> None:
    """`check` for a stream over `data`. The values of an LMDB are alike, so the latest of each size is remembered."""
    if (known := _passed.get(len(data))) is not None:
        for place, piece in known:
            if not data.startswith(piece, place):
                break
        else:
            return
    edges = check(stream)
    if len(edges) <= 256 and sum(edges[1::2]) - sum(edges[::2]) <= 4096:
        if len(_passed) >= 1024:
            _passed.clear()
        _passed[len(data)] = [(start, data[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def check(stream: IO[bytes]) -> list[int]:
    """Check the pickle at the stream's place, and go back there. Give the edges of all that is not plain data."""
    edges, size = [stream.tell()], stream.seek(0, os.SEEK_END)
    stream.seek(edges[0])
    # A file makes room for all that is asked of it.
    bounded: Any = SimpleNamespace(read=lambda n: stream.read(min(n, size)), readline=stream.readline, tell=stream.tell)
    stack: list[Node] = []
    marks: list[int] = []
    memo: dict[int, Node] = {}
    holders: list[Node] = []
    for opcode, argument, place in pickletools.genops(bounded):
        assert place is not None
        name, before, end = opcode.name, opcode.stack_before, stream.tell()
        if name in _PUTS:
            if argument is not None and not 0 <= argument <= len(memo) + 1:  # Python 2 counts from 1
                raise DataError("the pickle's memo is damaged")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _GETS or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name == "FRAME" and argument > size:  # type: ignore[operator]
            raise DataError("the pickle is cut short")
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "POP" and marks[-1:] == [len(stack)]:
            marks.pop()
        elif not before:
            if opcode.stack_after:
                stack.append([1 + (end - place) // _PART])
            if name in _LENGTH_BYTES:
                edges += place + 1 + _LENGTH_BYTES[name], end
        else:
            marked = pickletools.markobject in before
            first = marks.pop() - before.index(pickletools.markobject) if marked else len(stack) - len(before)
            taken, stack[first:] = stack[first:], []
            holders.append(node := taken.pop(0) if name in _CHANGES else [1])
            node += taken
            if opcode.stack_after:
                stack.append(node)
    sizes: dict[int, tuple[int, int]] = {}
    most = _SPARE + _MOST_GROWTH * (end - edges[0])
    if any(_measure_node(node, DEEPEST, sizes)[0] > most for node in holders):
        raise DataError(
            f"the pickle names the same values so often that it would have over {most:,} parts; save arrays"
        )
    stream.seek(edges[0])
    return [*edges, end]


def _measure_node(node: Node, room: int, sizes: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Give a node's parts, with what is shared counted each time, and its depth."""
    if (found := sizes.get(id(node))) is None and room:
        inner = [_measure_node(held, room - 1, sizes) if len(held) > 1 else (held[0], 0) for held in node[1:]]
        parts, depths = zip((node[0], 0), *inner, strict=True)
        found = sizes[id(node)] = sum(parts), 1 + max(depths)
    if found is None or found[1] > room:
        raise DataError(f"the pickle is nested too deeply (over {DEEPEST} levels), or holds itself")
    return found
