"""A chain as text, much as it was written."""

import inspect
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from episodepipes.base.errors import redacted

_LONGEST = 60  # characters of one plain value


def call_of(name: str, instance: object, *more: str) -> str:
    """Write a call with the arguments that are not defaults, as far as `instance` keeps them under their names."""
    arguments = []
    for parameter in inspect.signature(type(instance)).parameters.values():
        if parameter.name == "storage_options" or not hasattr(instance, parameter.name):
            continue
        shown = _show_value(getattr(instance, parameter.name))
        required = parameter.default is parameter.empty
        if required or shown not in (_show_value(parameter.default), "{}"):
            bare = required and parameter.kind is not parameter.KEYWORD_ONLY
            arguments.append(shown if bare else f"{parameter.name}={shown}")
    return f"{name}({', '.join([*arguments, *more])})"


def _show_value(value: Any) -> str:
    if isinstance(value, partial):
        return _show_value(value.func)
    if hasattr(value, "__name__"):
        return str(value.__name__)
    if hasattr(value, "_open_"):
        return str(value)
    if is_dataclass(value):
        return call_of(type(value).__name__, value)
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {_show_value(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show_value, value if len(value) <= 8 else [*value[:3], ..., value[-1]]))}]"
    text = "..." if value is ... else " ".join(redacted(repr(value)).split())
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
