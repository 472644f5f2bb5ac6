"""Which NumPy dtypes can be stored, and their stored names."""

import functools
import re
from typing import Any

import numpy as np

_PLAIN_KINDS = "biufcSUMm"
_PLAIN_NAME = re.compile(r"[<>|][biufcSUMm]\d{1,9}(\[\w{1,12}\])?")
_ML_NAME = re.compile(r"bfloat16|float[468]_\w+|u?int[124]")


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__module__ == "ml_dtypes")


@functools.lru_cache(maxsize=256)
def is_storable(dtype: np.dtype[Any]) -> bool:
    return bool(_ML_NAME.fullmatch(dtype.name)) if is_ml_dtype(dtype) else dtype.kind in _PLAIN_KINDS


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_ml_dtype(dtype)


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    # The code of bfloat16 is "<V2", which would lose the type.
    return dtype.name if is_ml_dtype(dtype) else dtype.str


@functools.lru_cache(maxsize=256)
def named_dtype(name: str) -> np.dtype[Any]:
    """The reverse of `dtype_name`. The name may come from stored data, so it cannot give an object dtype."""
    if _PLAIN_NAME.fullmatch(name):
        return np.dtype(name)
    if _ML_NAME.fullmatch(name):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]
    raise TypeError(f"unknown dtype {name!r}")


def common_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return np.result_type(*(np.float32 if is_ml_dtype(dtype) else dtype for dtype in dtypes))
