"""Reads a tensor's value as it is at this moment, without running an operator that the model could notice."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage, nn

from dumpd import kernels
from dumpd.kernels import PlainMemory

PLAIN_TYPES = (Tensor, nn.Parameter)
FREED = "its storage was freed"

# `Tensor.numpy` refuses many dtypes, and it makes the storage unresizable, which the model could notice.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100
# Slicing one view of all memory costs a tenth of a call through ctypes. The view starts at address 1, since Python
# refuses a null pointer. A tagged pointer lies beyond its end, and gives an empty slice.
_ADDRESS_SPACE: memoryview = _view_memory(1, sys.maxsize, _READ_ONLY)
_STRIDED = torch.strided
_REAL_DTYPES = {torch.float32: 2, torch.bfloat16: 4, torch.float16: 2, torch.int64: 0, torch.int32: 0, torch.bool: 6}
"""The usual dtypes, each with DLPack's code for its kind of number."""
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class UncapturableError(Exception):
    """A value cannot be stored. The message is the reason that the drop is counted under."""


class NoRoomError(UncapturableError):
    """The memory that dumpd has on a device is full."""


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether the tensor's own bytes are on the host, and spell out its value in row-major order."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and (tensor.dtype in _REAL_DTYPES or not (tensor.is_conj() or tensor.is_quantized))
    )


def plain_memory(tensor: Tensor) -> PlainMemory | None:
    """Describes a tensor that `is_plain_memory`."""
    if not is_plain_memory(tensor):
        return None
    return tensor.data_ptr(), memory_of(tensor), dtype_name(tensor.dtype), tuple(tensor.shape)


def _compiled_plain_memory() -> Callable[[Tensor], PlainMemory | None] | None:
    exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if exchange is None or kernels.memory_finder is None:
        return None
    names = {code << 8 | 8 * dtype.itemsize: dtype_name(dtype) for dtype, code in _REAL_DTYPES.items()}
    storage_methods = Tensor.untyped_storage, UntypedStorage.data_ptr, UntypedStorage.nbytes
    return kernels.memory_finder(exchange, names, Tensor.is_neg, *storage_methods)


usual_plain_memory = _compiled_plain_memory() or plain_memory
"""A quicker `plain_memory` for tensors of `PLAIN_TYPES`. It may give None for a rare dtype, or in place of an error."""


def memory_of(tensor: Tensor) -> memoryview:
    """Views the bytes of a contiguous tensor on the host. The view does not keep them alive."""
    if not (size := tensor.nbytes):
        return memoryview(b"")
    # FSDP frees and shrinks storages, and reading past the end of one would crash the process.
    address, storage = tensor.data_ptr(), tensor.untyped_storage()
    if not (base := storage.data_ptr()) or address + size > base + storage.nbytes():
        raise UncapturableError(FREED)
    return _ADDRESS_SPACE[address - 1 : address - 1 + size] or _view_memory(address, size, _READ_ONLY)


def span_of(tensor: Tensor) -> int:
    """Counts the places in memory from a strided tensor's first element to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_storage(tensor: Tensor) -> None:
    """Raises if a strided tensor, on any device, reaches past the end of its storage."""
    storage = tensor.untyped_storage()
    if (tensor.storage_offset() + span_of(tensor)) * tensor.element_size() > storage.nbytes() or not storage.data_ptr():
        raise UncapturableError(FREED)


def stored_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_quantized else tensor.dtype


def stored_size(tensor: Tensor) -> int:
    return tensor.numel() * stored_dtype(tensor).itemsize


def as_dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg()


def as_integers(tensor: Tensor) -> Tensor:
    """Views the tensor as integers of the same width, since packed and bit dtypes have no copy kernels."""
    return tensor.view(_INTEGERS_BY_SIZE.get(tensor.element_size(), tensor.dtype))


def as_copyable(tensor: Tensor) -> Tensor:
    """Does the same as `as_integers` where that is needed, and otherwise saves the view."""
    return tensor if tensor.dtype in _REAL_DTYPES else as_integers(tensor)


@functools.lru_cache(maxsize=1024)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_real_numbers(tensor: Tensor) -> Tensor:
    """Views a dense tensor in a dtype that can be summed."""
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    is_packed = (name := dtype_name(tensor.dtype)).startswith("bits") or name.endswith("_x2")
    return as_integers(tensor) if is_packed else tensor
