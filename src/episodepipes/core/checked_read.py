"""Calling the `read` of a user's column, so that a mistake in it cannot give uninitialised memory."""

from collections.abc import Callable

import numpy as np

from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.core.errors import PipeError

_UNWRITTEN = b"\x9e\x37\x79\xb9\x7f\x4a\x7c\x15"  # arbitrary, so no data is likely to start with it


def read_checked(read: Callable[[Ints, Array], object], steps: Ints, out: Array, name: str) -> None:
    """Leave the steps in `out`, whether `read` writes them there or returns them."""
    start = None
    if out.nbytes >= len(_UNWRITTEN) and not out.dtype.hasobject:
        start = out.reshape(-1).view(np.uint8).data[: len(_UNWRITTEN)]
        start[:] = _UNWRITTEN
    returned = read(steps, out)
    if start is not None and start != _UNWRITTEN:
        return
    if returned is not None and not isinstance(returned, int):  # which may be a count of bytes
        rows = as_array(returned)
        if not np.may_share_memory(rows, out):
            return _use(rows, out, name)
    if start is not None:
        raise PipeError(f"{name} left `out` unwritten. Assign to its elements, as in `out[...] = rows`.")


def _use(rows: Array, out: Array, name: str) -> None:
    if rows.shape != out.shape or not np.can_cast(rows.dtype, out.dtype, "same_kind"):
        raise PipeError(
            f"{name} returned {rows.dtype} {list(rows.shape)}, where {out.dtype} {list(out.shape)} was asked for. "
            "Write the steps into `out`, and return nothing."
        )
    out[...] = rows
