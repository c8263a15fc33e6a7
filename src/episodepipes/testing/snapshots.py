"""Items as plain values that compare with ==, and that nothing can change afterwards."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from episodepipes.core.arrays import as_array
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.packs import Pack
from episodepipes.storage.file import File


def snapshot(item: Any) -> Any:
    if isinstance(item, Segment):
        steps = {key: snapshot(item[key]) for key in item.episode}
        return "masked" if item.masked else (item.episode.id, item.start, item.length, item.source, steps)
    if isinstance(item, Episode):
        columns = {key: snapshot(item[key][:]) for key in item}
        return item.id, item.number, item.first_step, len(item), columns, snapshot(item.meta)
    if isinstance(item, File):
        return item.id or item.url
    if isinstance(item, torch.Tensor | np.ndarray | np.generic):
        array = as_array(item)
        content = snapshot(array.tolist()) if array.dtype.hasobject else hashlib.sha1(array.tobytes()).hexdigest()[:12]
        return f"{item.dtype} {list(array.shape)} {content}"
    if isinstance(item, Mapping):
        return {key: snapshot(value) for key, value in item.items()}
    if isinstance(item, list | tuple | Pack):
        return [snapshot(value) for value in item]
    if isinstance(item, float):
        return repr(item)  # so that NaN equals itself
    if dataclasses.is_dataclass(item):
        return {field.name: snapshot(getattr(item, field.name)) for field in dataclasses.fields(item)}
    by_identity = not any("__eq__" in vars(kind) for kind in type(item).__mro__[:-1])
    return snapshot(vars(item)) if by_identity and hasattr(item, "__dict__") else item
