"""Stored values to steps."""

import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Layout, as_step
from episodepipes.core.errors import DataError, one_of
from episodepipes.formats import npy, pickles
from episodepipes.formats.jpeg import SKEW, decode_jpeg, jpeg_shape
from episodepipes.formats.pickled_vectors import stack_vectors, vector

CodecStep = str | Callable[[Any], Any]
CodecSpec = CodecStep | Sequence[CodecStep]


def _text(data: Any) -> str:
    return str(data, "utf-8")


_NAMED: dict[str, Callable[[Any], Any]] = {
    "pickle": pickles.loads,
    "jpeg": decode_jpeg,
    "npy": npy.loads,
    "json": json.loads,
    "text": _text,
    "bytes": bytes,
}


class Codec:
    """Names or functions, applied in turn: `("pickle", "jpeg")` is a JPEG inside a pickle."""

    def __init__(self, spec: CodecSpec) -> None:
        steps = [spec] if isinstance(spec, str) or callable(spec) else list(spec)
        for step in steps:
            if not callable(step):
                one_of(_NAMED, codec=step)
        self._steps = [_NAMED[step] if isinstance(step, str) else step for step in steps]
        self.token = uuid.uuid4().hex if any(map(callable, steps)) else repr(steps)
        """The same for two codecs only if they decode alike."""
        self._image = steps[-1:] == ["jpeg"]
        if self._image:
            self._steps.pop()
        self.skew = SKEW if self._image else 0

    def _unwrapped(self, value: Any) -> Any:
        for step in self._steps:
            value = step(value)
        return value

    def decode(self, data: bytes) -> Array:
        value = self._unwrapped(data)
        step = decode_jpeg(value) if self._image else as_step(value)
        return step.astype(step.dtype.newbyteorder("=") if step.dtype.kind not in "SU" else object)

    def layout(self, data: bytes) -> Layout:
        if self._image:
            return Layout(jpeg_shape(self._unwrapped(data)), np.dtype(np.uint8))
        step = self.decode(data)
        return Layout(step.shape, step.dtype)

    def decode_together(self, values: list[bytes], out: Array) -> bool:
        """`decode_into` for many values in one go. False where there is no such way."""
        if self._steps != [pickles.loads]:
            return False
        if not self._image:
            return stack_vectors(values, out)
        jpegs = list(map(vector, values))
        with suppress(DataError):  # the caller then goes value by value, and so can name the key
            return all(j is not None and decode_jpeg(j, image) is image for j, image in zip(jpegs, out, strict=True))
        return False

    def decode_into(self, data: bytes, out: Array) -> None:
        """`decode`, into the array of one step, whose shape it must have and whose dtype must hold it."""
        value = self._unwrapped(data)
        if self._image:
            value = decode_jpeg(value, out)
        elif type(value) is not np.ndarray:
            value = as_step(value)
        if value is out:
            return
        if value.shape != out.shape or (value.dtype != out.dtype and not np.can_cast(value.dtype, out.dtype)):
            raise DataError(
                f"it is {Layout(value.shape, value.dtype)} where the first value is {Layout(out.shape, out.dtype)}; "
                "end the codec with a function that makes them alike"
            )
        out[...] = value
