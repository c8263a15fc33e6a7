"""Stored values to steps, and back."""

import io
import json
import pickle
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, DataError, Layout, as_step, one_of
from episodepipes.formats.common import npy, pickles
from episodepipes.formats.common.jpeg import decode_jpeg, encode_jpeg, jpeg_shape
from episodepipes.formats.common.pickled_vectors import stack_vectors, vector
from episodepipes.libraries import torch

CodecStep = str | Callable[[Any], Any]
CodecSpec = CodecStep | Sequence[CodecStep]


def _text(data: Any) -> str:
    return str(data, "utf-8")


def _to_pickle(value: Any) -> bytes:
    return pickle.dumps(value, 4)


def _to_tensor(value: Any) -> bytes:
    return _to_pickle(torch.tensor(np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value, device="cpu"))


def _to_npy(value: Any) -> bytes:
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def _to_json(value: Any) -> bytes:
    return json.dumps(value, default=lambda array: array.tolist()).encode()


class _BothWays(NamedTuple):
    decode: Callable[[Any], Any]
    encode: Callable[[Any], Any]


_NAMED = {
    "pickle": _BothWays(pickles.loads, _to_pickle),
    "tensor": _BothWays(pickles.loads, _to_tensor),
    "jpeg": _BothWays(decode_jpeg, encode_jpeg),
    "npy": _BothWays(npy.loads, _to_npy),
    "json": _BothWays(json.loads, _to_json),
    "text": _BothWays(_text, lambda value: str(value).encode()),
    "bytes": _BothWays(bytes, lambda value: bytes(memoryview(value))),
}


class Codec:
    """Names or functions, applied in turn: `("pickle", "jpeg")` is a JPEG inside a pickle."""

    def __init__(self, spec: CodecSpec) -> None:
        steps = [spec] if isinstance(spec, str) or callable(spec) else list(spec)
        for step in steps:
            if not callable(step):
                one_of(_NAMED, codec=step)
        self._spec = steps
        self._steps = [_NAMED[step].decode if isinstance(step, str) else step for step in steps]
        self.token = uuid.uuid4().hex if any(map(callable, steps)) else repr(steps)
        """The same for two codecs only if they decode alike."""
        self.is_jpeg = steps[-1:] == ["jpeg"]
        if self.is_jpeg:
            self._steps.pop()
        self.costly = self.is_jpeg or any(map(callable, steps))
        """Whether a value may be too slow to decode unasked."""

    def encode(self, value: Any) -> bytes:
        """Encode a value, through the codec's steps from last to first."""
        for step in reversed(self._spec):
            value = (_NAMED[step].encode if isinstance(step, str) else step)(value)
        return bytes(memoryview(value))

    def _unwrap(self, value: Any) -> Any:
        for step in self._steps:
            value = step(value)
        return value

    def decode(self, data: bytes) -> Array:
        value = self._unwrap(data)
        step = decode_jpeg(value) if self.is_jpeg else as_step(value)
        return step.astype(step.dtype.newbyteorder("=") if step.dtype.kind not in "SU" else object)

    def layout(self, data: bytes) -> Layout:
        if self.is_jpeg:
            return Layout(jpeg_shape(self._unwrap(data)), np.dtype(np.uint8))
        step = self.decode(data)
        return Layout(step.shape, step.dtype)

    def decode_together(self, values: list[bytes], out: Array) -> bool:
        """`decode_into` for many values in one go. False where there is no such way."""
        if self._steps != [pickles.loads]:
            return False
        if not self.is_jpeg:
            return stack_vectors(values, out)
        jpegs = list(map(vector, values))
        with suppress(DataError):  # the caller then goes value by value, and so can name the key
            return all(j is not None and decode_jpeg(j, image) is image for j, image in zip(jpegs, out, strict=True))
        return False

    def decode_into(self, data: bytes, out: Array) -> None:
        """`decode`, into the array of one step, whose shape it must have and whose dtype must hold it."""
        value = self._unwrap(data)
        if self.is_jpeg:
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
