"""Telling tensors from other values, and making them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from episodepipes.base.errors import CodecError
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.dtypes import dtype_named, is_bfloat16
from episodepipes.libraries import is_imported, jax, load_library, torch


def import_torch() -> None:
    """Import torch on this thread, so that neither a worker nor the first batch has to."""
    load_library(torch)


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a tensor. Asking does not import torch."""
    return is_imported("torch") and isinstance(value, torch.Tensor)


def is_jax_array(value: object) -> bool:
    return is_imported("jax") and isinstance(value, jax.Array)


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor over an array's own memory."""
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(value: Any) -> Array:
    """`as_array`, but bfloat16 stays that."""
    if is_tensor(value) and value.dtype == torch.bfloat16:
        with suppress(CodecError):  # where ml_dtypes has no wheel
            return value.detach().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    return as_array(value)


def as_kind_of(array: Array, model: object) -> Any:
    """An array as a tensor on the CPU or as JAX's array, if `model` is one."""
    if is_tensor(model):
        return to_tensor(array)
    return jax.numpy.asarray(array) if is_jax_array(model) else array


def view_as_array(value: Any) -> Array | None:
    """A tensor's memory as an array. None for any other value, and for a tensor that an array cannot stand for."""
    if not is_imported("torch") or type(value) is not torch.Tensor or not value.is_cpu or value.requires_grad:
        return None
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # a dtype or layout that NumPy lacks
        return None
