"""An episode's columns and meta as the arrays of an npz file."""

import json
from contextlib import suppress

import numpy as np

from episodepipes.extending import Array, Column, DataError, Episode


def list_columns(episode: Episode) -> dict[str, Column]:
    """List all that is written, which is the meta too."""
    return {**episode.columns, **episode.meta_columns}


def read_values(episode: Episode, key: str) -> Array:
    """Read a key as it is written: meta with no time axis, and text as NumPy's own."""
    values: Array = (episode[key] if key in episode else episode.meta_columns[key])[:]
    if values.dtype.hasobject:
        if key not in episode and isinstance(value := values.flat[0], list | dict) and values.size == 1:
            with suppress(TypeError, ValueError):  # such as LeRobot's list of tasks, which would pass for a column
                return np.array(json.dumps(value, ensure_ascii=False))
        if not all(isinstance(value, str) for value in values.flat):
            raise DataError(
                f'{episode.location}: "{key}" holds Python objects, which npz could only pickle; '
                "leave it out with select(), or derive() numbers or text from it."
            )
        values = values.astype(str)
    return values if key in episode else values.reshape(values.shape[1:])
