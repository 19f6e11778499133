"""Turns the arrays of other libraries into tensors: numpy's, and any that have DLPack, such as JAX's or CuPy's."""

import contextlib
import ctypes
from typing import Any

import numpy as np
import torch

_DLPACK_CPU = 1
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""Where the DLTensor lies in what a capsule of each name points to, as dlpack.h has it."""
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def is_dlpack_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not issubclass(type(value), torch.Tensor)


def as_tensor(array: Any) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    if array.__dlpack_device__()[0] == _DLPACK_CPU:
        # numpy takes any strides, and no bfloat16 or float8.
        with contextlib.suppress(BufferError, RuntimeError):
            return _from_numpy(np.from_dlpack(array))
    return torch.from_dlpack(_ForwardStrides(array))  # type: ignore[attr-defined]


def _from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    copy = np.array(array, array.dtype.newbyteorder("="), order="C")
    if not copy.dtype.name.startswith(("bfloat16", "float8")):
        return torch.from_numpy(copy)
    # These come from ml_dtypes, whose types torch has under the same names and does not convert.
    return torch.from_numpy(copy.view(f"i{copy.itemsize}")).view(getattr(torch, copy.dtype.name))


class _ForwardStrides:
    """Refuses an array with a negative stride, on which `torch.from_dlpack` aborts the process."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        held = _DLTensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
        if held.strides and min(held.strides[: held.ndim], default=0) < 0:
            raise ValueError("torch takes no negative stride. Dump a contiguous copy")
        return capsule
