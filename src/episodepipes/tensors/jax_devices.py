"""Moving an item's arrays to JAX's devices, and asking JAX for its processes. Nothing here imports it first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.origins import copy_note
from episodepipes.libraries import is_imported, jax
from episodepipes.tensors.values import is_tensor


def is_jax_place(device: object) -> bool:
    """Whether this is a device or a sharding of JAX."""
    return is_imported("jax") and isinstance(device, jax.Device | jax.sharding.Sharding)


def is_jax_started() -> bool:
    """Whether JAX may be asked for its processes. Asking sooner would start it, and take the memory of every GPU."""
    # On a TPU pod JAX has several processes without jax.distributed, and only this private function tells of that.
    return is_imported("jax") and (jax.distributed.is_initialized() or jax._src.xla_bridge.backends_are_initialized())  # noqa: SLF001


class JaxCopier:
    """Starts copying items' numbers to a device, or over a sharding. Text stays as it is.

    JAX holds on to each array for as long as it reads it or shares its memory, so no later batch is written there.
    """

    def __init__(self, place: Any) -> None:
        self._place = place

    def select_gpu(self) -> AbstractContextManager[None]:
        return nullcontext()

    def __call__(self, item: Any) -> Callable[[], Any]:
        moved = self._move(item, "the item")
        return lambda: moved

    def _move(self, value: Any, name: str) -> Any:
        if type(value) is dict:  # JAX's own walk would sort the keys
            return {key: self._move(inner, f'"{key}"') for key, inner in value.items()}
        if isinstance(value, np.ndarray | jax.Array) or is_tensor(value):
            return copy_note(self._move_array(value, name), value)
        if jax.tree_util.all_leaves([value]):
            return value
        return jax.tree.map(lambda inner: self._move(inner, name), value, is_leaf=lambda inner: inner is not value)

    def _move_array(self, value: Any, name: str) -> Any:
        if not isinstance(value, jax.Array):
            if (value := as_array(value)).dtype.kind in "OSUMm":
                return value
            _check_fits(value, name)
        try:
            if getattr(self._place, "is_fully_addressable", True):
                return jax.device_put(value, self._place)
            return jax.make_array_from_process_local_data(self._place, value)
        except ValueError as error:
            raise ValueError(
                f"JAX cannot lay {name}, of shape {list(value.shape)}, over {self._place}. Use a batch size that "
                "the devices divide, and for the last batch batch(size, pad=True) or drop_last=True."
            ) from error


def _check_fits(array: Array, name: str) -> None:
    """Unless told to keep 64 bits, JAX wraps integers to 32 with no word."""
    if array.dtype.kind not in "iu" or (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return
    if len(lost := array[array != array.astype(narrow)]):
        raise DataError(
            f"{name} holds {lost[0]}, which JAX would wrap to {narrow}. Leave it out, make it smaller, or call "
            'jax.config.update("jax_enable_x64", True). A segment_id fits if collate has output="numpy".'
        )
