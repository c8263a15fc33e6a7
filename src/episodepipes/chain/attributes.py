"""The plain attributes of a stage, as JSON for the fingerprint."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from episodepipes.base.names import digest
from episodepipes.core.arrays import as_array
from episodepipes.libraries import torch
from episodepipes.tensors.values import is_tensor

_FREE = {"workers", "num_workers", "executor", "device", "rank", "world_size", "storage_options"}
"""A state resumes whatever these are."""
_FLAGS = {"constant", "keeps_count", "_is_protocol"}
"""What a class says of its kind. Some versions of Python give every generic class the last."""
_SECRET = re.compile("token|secret|password|credential|auth|api_?key|access_?key", re.IGNORECASE)
_LONGEST = 60  # characters, beyond which a digest stands for the value
_LARGEST_ARRAY = 2**16  # elements; a larger one is known by its shape
_DEEPEST = 8  # containers within each other, which ends a cycle too
_NOT_PLAIN = "..."
_LAST_RUN = "_last_run_"  # on a stage: its arguments when it last ran, and its attributes afterwards, if that is over


def find_arguments(stage: object) -> dict[str, Any]:
    """A stage's plain attributes, of which those that a run has changed are as they were before it."""
    now = _list_attributes(stage)
    if _LAST_RUN not in vars(stage):
        return now
    before, after = vars(stage)[_LAST_RUN]
    if after is None:
        return dict(before)
    set_since = {name: value for name, value in now.items() if name not in after or after[name] != value}
    return {**before, **set_since}


@contextmanager
def watching(stage: object, arguments: dict[str, Any]) -> Iterator[None]:
    """Note what a run makes of the stage's attributes, as it may count in them or keep a memo."""
    vars(stage)[_LAST_RUN] = arguments, None
    try:
        yield
    finally:
        vars(stage)[_LAST_RUN] = arguments, _list_attributes(stage)


def _list_attributes(stage: object) -> dict[str, Any]:
    """The numbers, texts, arrays and containers that a stage holds, or that its classes do.

    Functions and other objects are left out. So are locations and credentials, which may change between runs.
    """
    found: dict[str, Any] = {}
    for kind in reversed(type(stage).__mro__[:-1]):
        found |= {name: value for name, value in vars(kind).items() if name not in _FLAGS}
        found |= {name: getattr(stage, name, None) for name in vars(kind).get("__slots__", ())}
    found |= vars(stage)
    own = {name: value for name, value in found.items() if not (name.startswith("_") and name.endswith("_"))}
    return {name: _shorten(value) for name, value in _convert_entries(own, 0).items()}


def _shorten(value: Any) -> Any:
    if isinstance(value, int | float | None) or len(text := json.dumps(value, sort_keys=True)) <= _LONGEST:
        return value
    return f"<digest {digest([text])}>"


def _convert_entries(entries: dict[Any, Any], depth: int) -> dict[str, Any]:
    converted = {}
    for key, value in list(entries.items()):  # a copy, as a stage may be running on another thread
        if (name := key if isinstance(key, str) else _convert(key, depth + 1)) is _NOT_PLAIN:
            continue
        name = name if isinstance(name, str) else json.dumps(name)
        if name.lstrip("_") in _FREE or (_SECRET.search(name) and not isinstance(value, int | float)):
            continue
        if (plain := _convert(value, depth + 1)) is not _NOT_PLAIN:
            converted[name] = plain
    return converted


def _convert(value: Any, depth: int) -> Any:
    """JSON that is the same for equal values in any process, or `_NOT_PLAIN`."""
    if depth > _DEEPEST or (isinstance(value, str) and ("://" in value or os.path.isabs(value))):
        return _NOT_PLAIN
    if isinstance(value, np.generic):
        return _convert(value.item(), depth + 1)
    if isinstance(value, enum.Enum | bytes | range | slice) or (isinstance(value, float) and not math.isfinite(value)):
        return repr(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        items = [_convert(item, depth + 1) for item in list(value)]
        return items if isinstance(value, list | tuple) else sorted(items, key=json.dumps)
    if isinstance(value, np.ndarray) or is_tensor(value):
        return _convert(as_array(value).tolist(), depth) if _is_readable(value) else f"<array of {list(value.shape)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return _convert_entries(value, depth) if isinstance(value, dict) else _NOT_PLAIN


def _is_readable(values: np.ndarray[Any, Any] | torch.Tensor) -> bool:
    if isinstance(values, np.ndarray):
        return values.size <= _LARGEST_ARRAY
    return values.numel() <= _LARGEST_ARRAY and values.layout == torch.strided and not values.is_meta
