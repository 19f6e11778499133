"""Reads a weight a few rows at a time, while the model may be using it, replacing it or freeing its memory."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils import dlpack

from dumpd.agent.runtime.torch_private import STORAGE_ADDRESS, STORAGE_SIZE
from dumpd.agent.staging import snapshot
from dumpd.agent.staging.chunks import flat_chunks
from dumpd.agent.staging.cuda.arrival import to_host
from dumpd.store.format.dtypes import Array

Block = Array | Tensor

_HOST_ELEMENTS = 2**18
"""A block stays in the cache between passes, and copying it holds the GIL for a tenth of a millisecond."""
_DEVICE_ELEMENTS = 2**22
"""This bounds the temporaries, which come out of the model's own memory."""
_MAX_ROWS = 2**10
"""A longer sum in float32 would round enough to pass for a difference."""


def blocks_of(tensor: Tensor, width: int) -> Iterator[Block]:
    """Gives the values in float32, as whole rows of `width`. On the host it uses numpy, which starts no threads."""
    rows = min(max(1, (_HOST_ELEMENTS if tensor.is_cpu else _DEVICE_ELEMENTS) // width), _MAX_ROWS)
    if _is_plain_memory(tensor):
        for start in range(0, tensor.numel(), rows * width):
            values = _numbers(_copied(tensor, start, start + rows * width), tensor.dtype)
            yield values.astype(np.float32, copy=False).reshape(-1, width)
    else:
        for chunk in flat_chunks(fixed := _at_fixed_address(tensor), rows * width):
            yield chunk.float().reshape(-1, width)
            _check_unmoved(tensor, fixed)


def values_of(tensor: Tensor) -> Array:
    """Copies all of a small tensor to a flat array on the host."""
    if _is_plain_memory(tensor):
        return _numbers(_copied(tensor, 0, tensor.numel()), tensor.dtype)
    return to_host(_at_fixed_address(tensor)).to(torch.float64, copy=True).reshape(-1).numpy()


def ends_of(tensor: Tensor, count: int) -> bytes:
    """Gives the first and last elements in memory, which change when the tensor is loaded again or trained."""
    size = tensor.numel()
    if not (size and tensor.is_contiguous()):
        return b""
    if _is_plain_memory(tensor):
        return _copied(tensor, 0, count) + _copied(tensor, max(0, size - count), size)
    flat = snapshot.as_integers(_at_fixed_address(tensor)).view(-1)
    return to_host(torch.cat([flat[:count], flat[-count:]])).numpy().tobytes()


def in_memory_order(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """Permutes a weight into the order of its memory. The list gives the original axis of each new one."""
    if tensor.is_contiguous():
        return tensor, list(range(tensor.ndim))
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return tensor.permute(order), order


def squarest_split(shape: tuple[int, ...]) -> int:
    """Chooses how many leading axes count as rows, so that the rows' and the columns' sums take the least memory."""
    return min(range(1, len(shape)), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))


def _is_plain_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _copied(tensor: Tensor, start: int, stop: int) -> bytes:
    """Copies some elements, unless their storage has been freed.

    FSDP may free a weight's memory between any two lines of this thread, and reading it then would crash. So a single
    call both checks the storage and copies from it. That call runs only C iterators, and never releases the GIL.
    """
    storage, size = tensor.untyped_storage(), tensor.element_size()
    place = storage.data_ptr(), storage.nbytes()
    memory = snapshot.memory_of(tensor)[start * size : stop * size]
    places = zip(map(STORAGE_ADDRESS, [storage]), map(STORAGE_SIZE, [storage]), strict=True)
    if (copy := next(map(bytes, itertools.compress([memory], map(place.__eq__, places))), None)) is None:
        raise snapshot.UncapturableError(snapshot.FREED)
    return copy


def _at_fixed_address(tensor: Tensor) -> Tensor:
    """Gives a view that keeps its address if the storage is resized.

    A kernel that met a null address would end the process.
    """
    if not tensor.is_cuda:
        return tensor
    capsule = dlpack.to_dlpack(snapshot.as_integers(tensor))  # type: ignore[attr-defined]
    fixed = dlpack.from_dlpack(capsule).view(tensor.dtype)
    _check_unmoved(tensor, fixed)
    return fixed


def _check_unmoved(tensor: Tensor, fixed: Tensor) -> None:
    snapshot.check_storage(tensor)
    if tensor.data_ptr() != fixed.data_ptr():
        raise snapshot.UncapturableError(snapshot.FREED)


def _numbers(data: bytes, dtype: torch.dtype) -> Array:
    if dtype is torch.bfloat16:
        return np.left_shift(np.frombuffer(data, np.uint16), 16, dtype=np.uint32).view(np.float32)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _every_value(dtype).take(np.frombuffer(data, np.uint8))
    return np.frombuffer(data, snapshot.dtype_name(dtype))


@functools.cache
def _every_value(dtype: torch.dtype) -> Array:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
