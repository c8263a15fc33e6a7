"""Nested dicts, and their keys joined with "/"."""

from collections.abc import Iterator, Mapping
from typing import Any


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, each under its keys joined with "/"."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def nest_entries(batch: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in batch.items():
        *groups, leaf = name.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[leaf] = value
    return tree
