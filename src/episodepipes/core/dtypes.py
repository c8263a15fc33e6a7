"""bfloat16, which NumPy lacks. It is held as that of `ml_dtypes`, which NumPy takes for raw bytes, of the kind "V"."""

from typing import Any

import numpy as np

from episodepipes.libraries import ml_dtypes


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: np.dtype[Any]) -> str:
    """`dtype.kind`, but "f" for bfloat16."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def name_dtype(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if is_bfloat16(dtype) else dtype.str


def dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
