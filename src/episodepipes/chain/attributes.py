"""The plain attributes of a user's stage, as text for the fingerprint."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
from typing import Any

import numpy as np

from episodepipes.base.names import digest
from episodepipes.core.arrays import as_array
from episodepipes.libraries import torch
from episodepipes.tensors.values import is_tensor

_FREE = {"workers", "executor", "device", "rank", "world_size", "storage_options"}
"""A state resumes whatever these are."""
_SECRET = re.compile("token|secret|password|credential|auth|api_?key|access_?key", re.IGNORECASE)
_LONGEST = 60  # characters, beyond which a digest stands for the text
_LARGEST_ARRAY = 2**16  # elements; a larger one is known by its shape
_DEEPEST = 8  # containers within each other, which ends a cycle too


def plain_attributes(stage: object) -> dict[str, str]:
    """The numbers, texts, arrays and containers that a stage holds, or that its own classes do.

    Functions and other objects are left out. So are locations and credentials, which may change between runs.
    """
    found: dict[str, Any] = {}
    for kind in reversed(type(stage).__mro__):
        if not kind.__module__.startswith("episodepipes."):
            found |= vars(kind)
            found |= {name: getattr(stage, name, None) for name in vars(kind).get("__slots__", ())}
    found |= vars(stage)
    found.pop("_is_protocol", None)  # which some versions of Python give every generic class
    own = {name: value for name, value in found.items() if not (name.startswith("_") and name.endswith("_"))}
    texts = _describe_entries(own, 0)
    return {name: text if len(text) <= _LONGEST else f"<digest {digest([text])}>" for name, text in texts.items()}


def _describe_entries(entries: dict[Any, Any], depth: int) -> dict[str, str]:
    texts = {}
    for key, value in entries.items():
        name = key if isinstance(key, str) else _describe(key, depth + 1)
        if name is None or name.lstrip("_") in _FREE or (_SECRET.search(name) and not isinstance(value, int | float)):
            continue
        if (text := _describe(value, depth + 1)) is not None:
            texts[name] = text
    return dict(sorted(texts.items()))


def _describe(value: Any, depth: int) -> str | None:
    """A text that is the same for equal values in any process, or None if the value is not plain."""
    if depth > _DEEPEST or (isinstance(value, str) and ("://" in value or os.path.isabs(value))):
        return None
    if isinstance(value, np.generic):
        return _describe(value.item(), depth)
    if isinstance(value, enum.Enum | str | bytes | int | float | range | slice | None):
        return repr(value)
    if isinstance(value, list | tuple | set | frozenset):
        items = [_describe(item, depth + 1) or "..." for item in value]
        return f"[{', '.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    if isinstance(value, np.ndarray) or is_tensor(value):
        return _describe(as_array(value).tolist(), depth) if _is_readable(value) else f"<array of {list(value.shape)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {text}" for key, text in _describe_entries(value, depth).items()) + "}"
    return None


def _is_readable(values: np.ndarray[Any, Any] | torch.Tensor) -> bool:
    if isinstance(values, np.ndarray):
        return values.size <= _LARGEST_ARRAY
    return values.numel() <= _LARGEST_ARRAY and values.layout == torch.strided and not values.is_meta
