"""Telling tensors from other values, and making them."""

from __future__ import annotations

from typing import Any, TypeGuard

from episodepipes.core.arrays import Array
from episodepipes.libraries import is_imported, jax, load_library, torch


def import_torch() -> None:
    """Import torch on this thread, so that neither a worker nor the first batch has to."""
    load_library(torch)


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a tensor. Asking does not import torch."""
    return is_imported("torch") and isinstance(value, torch.Tensor)


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor over an array's own memory."""
    return torch.from_numpy(array)


def as_kind_of(array: Array, model: object) -> Any:
    """An array as a tensor on the CPU or as JAX's array, if `model` is one."""
    if is_tensor(model):
        return to_tensor(array)
    return jax.numpy.asarray(array) if is_imported("jax") and isinstance(model, jax.Array) else array


def view_as_array(value: Any) -> Array | None:
    """A tensor's memory as an array. None for any other value, and for a tensor that an array cannot stand for."""
    if not is_imported("torch") or type(value) is not torch.Tensor or not value.is_cpu or value.requires_grad:
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # a dtype or layout that NumPy lacks
        return None
