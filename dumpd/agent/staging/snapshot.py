"""Takes a tensor's value as it is at this moment, without running any operator that the model could notice."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.staging import cuda
from dumpd.store.format.records import Placement

PLAIN_TYPES = (Tensor, nn.Parameter)

# `Tensor.numpy` would do, but it refuses many dtypes and makes the storage unresizable, which the model could notice.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_STRIDED = torch.strided
_READ_ONLY = 0x100
# A slice of this costs a tenth of a call through ctypes. It starts at 1, since Python refuses a null pointer,
# and a slice beyond it, as for a tagged pointer, is empty.
_ADDRESS_SPACE: memoryview = _view_memory(1, sys.maxsize, _READ_ONLY)
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.pythonapi)
)
_FREED = "its storage was freed"
_REAL_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Snapshot = bytes | memoryview | cuda.DeviceCopy


class UncapturableError(Exception):
    """The message is the reason that the drop is counted under."""


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def host_memory(tensor: Tensor) -> memoryview | None:
    """The tensor's own bytes, where they are on the host and spell out its value in order."""
    if (
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and (tensor.dtype in _REAL_DTYPES or not (tensor.is_conj() or tensor.is_quantized))
    ):
        return memory_of(tensor)
    return None


def holds(copy: bytes | memoryview, memory: memoryview, address: int) -> bool:
    """Whether a copy equals the memory at `address`. `==` would go through a memoryview byte by byte."""
    if len(copy) != len(memory):
        return False
    if type(copy) is bytes:
        return copy.startswith(memory)
    return not _memcmp(ctypes.addressof(ctypes.c_char.from_buffer(copy)), address, len(copy))


def check_capturable(tensor: Tensor, *, may_wait: bool) -> None:
    if torch_private.has_own_dispatch(tensor):
        raise UncapturableError(f"the tensor subclass {type(tensor).__name__} has no memory that dumpd can read")
    if tensor.is_meta:
        raise UncapturableError("a tensor on the meta device has no values")
    if tensor.is_cuda:
        if cuda.is_capturing_graph():
            raise UncapturableError("a CUDA graph was being captured")
        if (tensor.layout is not torch.strided or tensor.is_quantized) and not may_wait:
            raise UncapturableError("making a sparse or quantized tensor dense would wait for the device")
    elif not (tensor.is_cpu or may_wait):
        raise UncapturableError(f"copying from {tensor.device.type} would wait for the device; use dumpd.record")
    if tensor.layout is torch.strided and tensor.numel() and not tensor.is_quantized:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        _check_storage(tensor, span)


def stored_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_quantized else tensor.dtype


def snapshot_size(tensor: Tensor) -> int:
    nbytes = tensor.numel() * stored_dtype(tensor).itemsize
    return cuda.pinned_size(nbytes) if tensor.is_cuda else nbytes


def take(tensor: Tensor, copy: Callable[[memoryview], Snapshot]) -> Snapshot:
    """The value of any tensor that `check_capturable` passes: dense, in row-major order."""
    if not tensor.numel():
        return b""
    tensor = as_integers(as_dense(tensor))
    if tensor.is_cuda:
        return cuda.DeviceCopy(tensor)
    dense = tensor.cpu().contiguous()
    return copy(memory_of(dense))


def as_dense(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return tensor.resolve_conj().resolve_neg()


def as_integers(tensor: Tensor) -> Tensor:
    """Packed and bit dtypes have no copy kernels, and integers of their size do."""
    return tensor.view(_INTEGERS_BY_SIZE.get(tensor.element_size(), tensor.dtype))


def placements_of(dtensor: Any) -> tuple[Placement, ...]:
    mesh = dtensor.device_mesh
    places = mesh_places(mesh).items()
    return tuple(
        Placement(axis, index, size, *_placement_kind(placement))
        for (axis, (index, size)), placement in zip(places, dtensor.placements, strict=False)
    )


def mesh_places(mesh: Any) -> dict[str, tuple[int, int]]:
    """This rank's index and the size, along each axis of a device mesh."""
    names = mesh.mesh_dim_names or [f"mesh{axis}" for axis in range(mesh.ndim)]
    return {names[axis]: (index, mesh.size(axis)) for axis, index in enumerate(mesh.get_coordinate() or ())}


def _placement_kind(placement: Any) -> tuple[str, int | None]:
    if placement.is_replicate():
        return "replicate", None
    if type(placement).__name__ == "Shard":
        return "shard", placement.dim
    if type(placement).__name__ == "Partial" and placement.reduce_op == "sum":
        return "partial", None
    return repr(placement), None


def memory_of(tensor: Tensor) -> memoryview:
    if not (size := tensor.nbytes):
        return memoryview(b"")
    # Reading past a freed or shrunken storage, as FSDP leaves behind, would crash the process.
    storage = tensor.untyped_storage()
    start = tensor.data_ptr() - 1
    if not (base := storage.data_ptr()) or start + size >= base + storage.nbytes():
        raise UncapturableError(_FREED)
    return _ADDRESS_SPACE[start : start + size] or _view_memory(start + 1, size, _READ_ONLY)


def _check_storage(tensor: Tensor, span: int) -> None:
    storage = tensor.untyped_storage()
    if (tensor.storage_offset() + span) * tensor.element_size() > storage.nbytes() or not storage.data_ptr():
        raise UncapturableError(_FREED)
