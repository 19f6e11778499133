"""How each torch dtype, known by its name, is stored in safetensors and read with numpy."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BFLOAT16_BITS = np.dtype("V2")
"""bfloat16 without ml_dtypes, which is slow to import. numpy moves such elements, and refuses them arithmetic."""
_BFLOAT16_LOWEST = 2.0**120 - 2.0**128
_EPSILONS = {"bfloat16": 2.0**-7, "float8_e4m3fn": 2.0**-3, "float8_e5m2": 2.0**-2}
"""Explaining any divergence asks for these, which should not cost the import of ml_dtypes."""

# Only the codes that every safetensors release reads. Other dtypes are stored as bytes.
SAFETENSORS_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}


def safetensors_layout(dtype: str, shape: tuple[int, ...], nbytes: int) -> tuple[str, tuple[int, ...]]:
    if code := SAFETENSORS_CODES.get(dtype):
        return code, shape
    return "U8", (*shape, nbytes // max(1, math.prod(shape)))


def to_array(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> Array:
    """A read-only array over `data`. A dtype whose elements have no numeric meaning comes as integers."""
    if dtype == "complex32":
        return np.frombuffer(data, np.float16).astype(np.float32).view(np.complex64).reshape(shape)
    is_numeric = dtype in SAFETENSORS_CODES or dtype.startswith(("complex", "float8"))
    if is_numeric and (element := element_type(dtype)) is not None:
        return np.frombuffer(data, element).reshape(shape)
    return np.frombuffer(data, f"u{len(data) // max(1, math.prod(shape)) or 1}").reshape(shape)


def as_numbers(array: Array) -> Array:
    """`BFLOAT16_BITS` as the float32 whose upper half they are. Any other array as it is."""
    if array.dtype.type is not np.void:
        return array
    bits = array.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def is_exact(array: Array) -> bool:
    return array.dtype.kind in "biu"


@functools.cache
def epsilon(dtype: str) -> float | None:
    """The spacing of `dtype`'s values near 1, or None for a dtype that does not round."""
    if dtype in _EPSILONS:
        return _EPSILONS[dtype]
    name = "float16" if dtype == "complex32" else dtype
    if not name.startswith(("float", "bfloat", "complex")) or name.endswith("_x2"):
        return None
    return None if (element := element_type(name)) is None else float(_limits(np.dtype(element)).eps)


def lowest(dtype: np.dtype[Any]) -> float:
    return _BFLOAT16_LOWEST if dtype.type is np.void else float(_limits(dtype).min)


@functools.cache
def element_type(dtype: str) -> Any:
    """None if there is none. ml_dtypes is slow to import, so it waits for a dtype that numpy lacks."""
    if own := getattr(np, "bool_" if dtype == "bool" else dtype, None):
        return own
    import ml_dtypes

    return getattr(ml_dtypes, dtype, None)


def _limits(dtype: np.dtype[Any]) -> Any:
    if issubclass(dtype.type, np.inexact):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)
