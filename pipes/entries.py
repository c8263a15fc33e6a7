"""The entries of a batch, by keys that may name a path through nested dicts."""

from collections.abc import Callable, Mapping
from typing import Any

from episodepipes.base.errors import quoted
from episodepipes.core.episode import flattened


def changed(batch: object, changes: Mapping[str, Callable[[Any], Any]], stage: str) -> dict[str, Any]:
    """A new batch, with a function applied to each of some entries."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"{stage} takes batches, not {type(batch).__name__}; put it after collate.")
    present = dict(flattened(batch))
    if absent := [key for key in changes if key not in present]:
        raise KeyError(f"{stage}: the batch has no {quoted(absent)}; it has {quoted(present)}.")

    def rebuilt(value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            return {key: rebuilt(inner, f"{path}/{key}") for key, inner in value.items()}
        return changes[path[1:]](value) if path[1:] in changes else value

    return dict(rebuilt(batch, ""))
