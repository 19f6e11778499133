"""Takes a tensor's value as it is at this moment, without running any operator that the model could notice."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent import cuda, torch_private
from dumpd.store.records import Placement

PLAIN_TYPES = (Tensor, nn.Parameter)

# `Tensor.numpy` would do, but it refuses many dtypes and makes the storage unresizable, which the model could notice.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Snapshot = bytes | memoryview | cuda.DeviceCopy


class UncapturableError(Exception):
    """The message is the reason that the drop is counted under."""


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def host_memory(tensor: Tensor) -> memoryview | None:
    """The tensor's own bytes, where they are on the host and spell out its value in order."""
    if not (type(tensor) in PLAIN_TYPES and tensor.is_cpu and tensor.layout is torch.strided):
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return None
    return memory_of(tensor)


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


def take(tensor: Tensor) -> Snapshot:
    """The value of any tensor that `check_capturable` passes: dense, in row-major order."""
    if not tensor.numel():
        return b""
    tensor = as_integers(as_dense(tensor))
    if tensor.is_cuda:
        return cuda.DeviceCopy(tensor)
    dense = tensor.cpu().contiguous()
    return memory_of(dense).tobytes()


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
    if not (elements := tensor.numel()):
        return memoryview(b"")
    _check_storage(tensor, elements)
    memory: memoryview = _view_memory(tensor.data_ptr(), tensor.nbytes, _READ_ONLY)
    return memory


def _check_storage(tensor: Tensor, span: int) -> None:
    """Reading past a freed or shrunken storage, as FSDP leaves behind, would crash the process."""
    storage = tensor.untyped_storage()
    if (tensor.storage_offset() + span) * tensor.element_size() > storage.nbytes() or not storage.data_ptr():
        raise UncapturableError("its storage was freed")
