"""What a user's stage was made with, as short texts that a saved state can hold and another process can compare."""

import dataclasses
import enum
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from episodepipes.base.names import digest
from episodepipes.core.arrays import as_array

Arguments = dict[str, str]

_FREE = {"workers", "executor", "device", "rank", "world_size", "storage_options"}
"""A state resumes whatever these are."""
_SECRET = re.compile("token|secret|password|credential|auth|api_?key|access_?key", re.IGNORECASE)
_LONGEST = 60  # characters, beyond which a digest stands for the text
_LARGEST_ARRAY = 2**16  # elements; a larger one is known by its shape


def arguments_of(kind: type[Any], positional: tuple[Any, ...], named: dict[str, Any]) -> Arguments:
    """Defaults included. Empty if they do not fit, which `__init__` will report, or if a copy is being made."""
    try:
        bound = inspect.signature(kind.__init__).bind(None, *positional, **named)
    except (TypeError, ValueError):
        return {}
    bound.apply_defaults()
    _, *given = bound.arguments.items()
    return {name: _short(name, value) for name, value in given if name not in _FREE}


def _short(name: str, value: Any) -> str:
    """Checkpoints get shared, so what may be a credential is only ever a digest."""
    text = _text(value)
    secret = _SECRET.search(f"{name} {text}") and not isinstance(value, int | float | None)
    return f"<digest {digest([text])}>" if secret or "://" in text or len(text) > _LONGEST else text


def _text(value: Any, depth: int = 0) -> str:
    """The same for equal values in any process. Functions and other objects are known by their type alone."""

    def inner(item: Any) -> str:
        return _text(item, depth + 1) if depth < 8 else "..."

    if isinstance(value, np.generic):
        return inner(value.item())
    if isinstance(value, enum.Enum | str | bytes | int | float | complex | range | torch.dtype | np.dtype | None):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(str(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, dict):
        return _entries({inner(key): inner(item) for key, item in value.items() if key not in _FREE})
    if isinstance(value, np.ndarray | torch.Tensor):
        return inner(as_array(value).tolist()) if _comparable(value) else f"<array of {list(value.shape)}>"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return inner({name: getattr(value, name) for name in fields})
    return "<function>" if inspect.isroutine(value) else f"<{type(value).__name__}>"


def _entries(texts: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {text}" for key, text in sorted(texts.items())) + "}"


def _comparable(values: np.ndarray[Any, Any] | torch.Tensor) -> bool:
    if isinstance(values, np.ndarray):
        return values.size <= _LARGEST_ARRAY
    return values.numel() <= _LARGEST_ARRAY and values.layout == torch.strided and not values.is_meta
