"""Which bytes an operator writes by an index or a mask."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.ownership import picks
from dumpd.agent.ownership.accesses import Access
from dumpd.agent.ownership.byte_sets import Offsets, Runs
from dumpd.agent.runtime import torch_private_dispatch as dispatch

_Axis = tuple[int, int]
"""A size and a stride."""


class IndexWrites:
    """Reads an index on the host. Of one on a device it knows only that a sort's result names each place once."""

    def __init__(self) -> None:
        self._orders: dict[int, tuple[object, _Axis, list[_Axis]]] = {}
        """For the indices that a sort has returned: their pin, the sorted axis, and all axes."""

    def note(self, access: Access, result: Any) -> None:
        for tensor in access.changed if self._orders else ():
            self._orders.pop(dispatch.storage_address(tensor), None)
        if (
            access.name == "sort"
            and not access.changed
            and dispatch.has_plain_storage(order := result[1])
            and order.ndim
        ):
            self._orders = {address: each for address, each in self._orders.items() if not dispatch.is_freed(each[0])}
            along = _axis(order, access.named.get("dim", -1))
            self._orders[dispatch.storage_address(order)] = dispatch.pin_address(order), along, _long_axes(order)

    def bytes_written(self, access: Access, target: Tensor) -> Runs | None:
        """None where that is not known."""
        named = access.named
        if not target.ndim:
            return None
        if "mask" in named:
            return _masked(target, named["mask"])
        if "indices" in named:
            return self._indexed(target, named["indices"])
        dim, index = named["dim"] % target.ndim, named["index"]
        if not access.name.startswith("scatter"):
            return self._indexed(target, [*[None] * dim, index])
        if index.shape == target.shape and self._is_order(index, dim):
            return Runs.of(target)
        if index.ndim != target.ndim or (places := picks.index_values(index)) is None:
            return None
        offsets = _offsets(target, [1 if axis == dim else size for axis, size in enumerate(index.shape)])
        step = target.stride(dim) * target.element_size()
        return Runs.of(target, range(target.ndim)).at_each(offsets + places.astype(np.int64) * step)

    def _indexed(self, target: Tensor, indices: list[Tensor | None]) -> Runs | None:
        given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        axis, index = given[0]
        if len(given) == 1 and index.shape == (target.shape[axis],) and self._is_order(index, 0):
            return Runs.of(target)
        keys = [slice(None) if index is None else picks.index_values(index) for index in indices]
        if any(key is None for key in keys):
            return None
        count = sum(index.ndim if index is not None and index.dtype is torch.bool else 1 for index in indices)
        return Runs.of(target, range(count)).at_each(np.asarray(_offsets(target, target.shape[:count])[tuple(keys)]))

    def _is_order(self, index: Tensor, dim: int) -> bool:
        if (known := self._orders.get(dispatch.storage_address(index))) is None or index.dtype is not torch.int64:
            return False
        return not index.storage_offset() and (_axis(index, dim), _long_axes(index)) == known[1:]


def _masked(target: Tensor, mask: Tensor) -> Runs | None:
    if (flags := picks.index_values(mask)) is None:
        return None
    flags = flags.reshape((1,) * (target.ndim - flags.ndim) + flags.shape)
    count = max((axis + 1 for axis, size in enumerate(flags.shape) if size > 1), default=1)
    flags = np.broadcast_to(flags.reshape(flags.shape[:count]), target.shape[:count])
    return Runs.of(target, range(count)).at_each(_offsets(target, flags.shape)[flags])


def _offsets(tensor: Tensor, sizes: Any) -> Offsets:
    """How many bytes each index of the leading axes lies after the first."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(sizes, tensor.stride(), strict=False):
        offsets = np.add.outer(offsets, np.arange(size) * stride * tensor.element_size())
    return offsets


def _axis(tensor: Tensor, dim: int) -> _Axis:
    return tensor.shape[dim], tensor.stride(dim) if tensor.shape[dim] > 1 else 0


def _long_axes(tensor: Tensor) -> list[_Axis]:
    return sorted(axis for dim in range(tensor.ndim) if (axis := _axis(tensor, dim))[1])
