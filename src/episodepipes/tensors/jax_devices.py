"""Moving an item's arrays to JAX's devices, and asking JAX for its processes. Nothing here imports it first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.inference import infer_quantity
from episodepipes.core.origins import copy_note, origin_of
from episodepipes.libraries import is_imported, jax
from episodepipes.tensors.values import is_tensor

_WHOLE_IN_FLOAT32 = 2**24  # beyond which it skips whole numbers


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
        place, origin = self._place, origin_of(name.strip('"'), value)
        if origin.time_first and isinstance(place, jax.sharding.NamedSharding) and any(place.spec[:1]):
            by_rows = jax.sharding.PartitionSpec(None, *place.spec)
            place = jax.sharding.NamedSharding(place.mesh, by_rows, memory_kind=place.memory_kind)
        if not isinstance(value, jax.Array):
            if (value := as_array(value)).dtype.kind in "OSUMm":
                return value
            _check_fits(value, name, origin.key)
        try:
            if getattr(place, "is_fully_addressable", True):
                return jax.device_put(value, place)
            return jax.make_array_from_process_local_data(place, value)
        except ValueError as error:
            raise ValueError(
                f"JAX cannot lay {name}, of shape {list(value.shape)}, over {place}. Use a batch size that "
                "the devices divide, and for the last batch batch(size, pad=True) or drop_last=True."
            ) from error


def _check_fits(array: Array, name: str, key: str) -> None:
    """Unless told to keep 64 bits, JAX wraps integers to 32 with no word, and rounds a Unix time to two minutes."""
    if (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return
    if array.dtype.kind == "f" and infer_quantity(key) == "time" and len(late := array[array > _WHOLE_IN_FLOAT32]):
        raise DataError(
            f"{name} holds the time {late[0]}, which JAX would round to {late[0].astype(narrow):.0f}. Leave it out, "
            'subtract its start with derive(), or call jax.config.update("jax_enable_x64", True).'
        )
    if array.dtype.kind in "iu" and len(lost := array[array != array.astype(narrow)]):
        raise DataError(
            f"{name} holds {lost[0]}, which JAX would wrap to {narrow}. Leave it out, make it smaller, or call "
            'jax.config.update("jax_enable_x64", True). A segment_id fits if collate has output="numpy".'
        )
