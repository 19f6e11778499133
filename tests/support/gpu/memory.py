"""The simulated device's memory. As torch does, it gives a freed block to the next tensor of its stream and pool."""

import bisect
import mmap
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

NO_POOL = (0, 0)
_ADDRESS_SPACE = 2**32
_NO_RESERVE = 0x4000
"""Linux's MAP_NORESERVE. Without it, the address spaces of many tests add up until a fork is refused."""


@dataclass(eq=False)
class Allocation:
    address: int
    size: int
    stream: object
    pool: tuple
    is_live: bool = False
    is_mapped: bool = True
    other_streams: set = field(default_factory=set)
    busy_until: list = field(default_factory=list)
    accesses: list = field(default_factory=list)


class Memory:
    def __init__(self, timeline):
        self.total = 2**30
        self.held_elsewhere = 0
        """What an engine's cache, or another process, has taken."""
        self.allocated = self.reserved = self.peak = self.released = 0
        self.allocations = []
        self._timeline = timeline
        self._map = mmap.mmap(-1, _ADDRESS_SPACE, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._base = self._top = self._bytes.ctypes.data
        self._free = defaultdict(list)

    @property
    def free(self):
        return self.total - self.held_elsewhere - self.reserved

    def info(self, device=None):
        self._timeline.check_beside_capture("asked for the free memory")
        return self.free, self.total

    def holds(self, address):
        return self._base <= address < self._base + _ADDRESS_SPACE

    def allocate(self, size, stream, pool):
        """Gives a storage that holds whatever its last owner left."""
        rounded = size + -size % 512
        idle, is_done = self._free[stream, pool, rounded], self._timeline.is_done
        block = next((each for each in reversed(idle) if all(map(is_done, each.busy_until))), None)
        if block is not None:
            idle.remove(block)
        elif rounded > self.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        else:
            if stream.capture is None:  # For a stream that captures, torch relaxes the thread's mode itself.
                self._timeline.check_beside_capture("allocated memory")
            self.allocations.append(block := Allocation(self._top, rounded, stream, pool))
            self._top, self.reserved = self._top + rounded, self.reserved + rounded
        block.is_live, self.allocated = True, self.allocated + rounded
        self.peak = max(self.peak, self.allocated)
        lease = self.bytes_at(block.address, size)
        weakref.finalize(lease, self._release, block).atexit = False
        return torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()

    def bytes_at(self, address, size):
        return self._bytes[address - self._base : address - self._base + size]

    def alias(self, tensor):
        """Views the same addresses without owning them, as a graph's kernel does."""
        storage = tensor.untyped_storage()
        return on_storage(
            torch.frombuffer(self.bytes_at(storage.data_ptr(), storage.nbytes()), dtype=torch.uint8), tensor
        )

    def block_at(self, address):
        return self.allocations[bisect.bisect_right(self.allocations, address, key=lambda each: each.address) - 1]

    def empty_cache(self):
        for (_, pool, _), idle in list(self._free.items()):
            while idle and pool == NO_POOL:
                self._timeline.check_beside_capture("freed memory")
                block = idle.pop()
                block.is_mapped, self.reserved = False, self.reserved - block.size
                self.released += block.size

    def snapshot(self):
        mapped = [each for each in self.allocations if each.is_mapped]
        return [{"address": each.address, "total_size": each.size, "segment_pool_id": each.pool} for each in mapped]

    def _release(self, block):
        if block.pool == NO_POOL and any(each.capture for each in block.other_streams):
            self._timeline.faults.append("freeing a tensor recorded an event on a stream that captures a graph")
        block.is_live, self.allocated = False, self.allocated - block.size
        block.busy_until, block.other_streams = [dict(each.clock) for each in block.other_streams], set()
        self._free[block.stream, block.pool, block.size].append(block)


def on_storage(storage, like):
    storage = storage.untyped_storage() if isinstance(storage, torch.Tensor) else storage
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


def span_of(tensor):
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size()
