"""The memory through which a device's values reach the host. It is allocated once for a capture."""

import bisect
import contextlib
import math
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.staging.cuda import gate
from dumpd.agent.staging.cuda.streams import beside_the_model
from dumpd.agent.staging.snapshot import contiguous_strides
from dumpd.store.format.statistics import ROW, weights

ALIGNMENT = 64
_HEAD_BYTES = 4 * ROW
"""The ring begins with the weights of the statistics' fingerprint."""


@dataclass(eq=False)
class Block:
    """A stretch of the ring, at the same offsets on the device and on the host."""

    start: int
    end: int
    last_use: torch.cuda.Event | None = None
    """It follows all the work that has been queued on the block."""


class Ring:
    """Device memory, and as much pinned memory. It hands out blocks, and never waits for one."""

    def __init__(self, device: torch.device, limit: int) -> None:
        """The caller holds the gate. If the device has no memory to spare, the ring is empty and refuses all blocks."""
        self.device = device
        self.used = 0
        self._blocks: list[Block] = []
        self._abandoned: deque[Block] = deque()
        self._views: dict[torch.dtype, Tensor] = {}
        self._streams: set[torch.cuda.Stream] = set()
        self._lock = threading.Lock()
        # A tensor that was made in inference mode could not be written outside it.
        with beside_the_model(device, "transfers") as stream, torch.inference_mode(False), torch_private.unobserved():
            self.size = size_for(device, limit)
            # On a stream of dumpd's own, torch takes none of the blocks that it has cached for the model.
            self.memory = torch.empty(self.size, dtype=torch.uint8, device=device)
            self.pinned = torch.empty(self.size, dtype=torch.uint8, device="cpu", pin_memory=self.size > 0)
            self.host = self.pinned.numpy()
            self.host[:_HEAD_BYTES] = weights(0, ROW).view(np.uint8)[: self.size]
            head = self.memory[:_HEAD_BYTES].copy_(self.pinned[:_HEAD_BYTES], non_blocking=True)
            self.column_weights = head.view(torch.float32)
            self.nonzero = head[3:4]  # No weight is near zero, and this byte has the first one's exponent.
            self._ready = torch.cuda.Event()
            self._ready.record(stream)
        _rings.add(self)
        _latest[device] = weakref.ref(self), self.size, _bytes_released(device)

    def __del__(self) -> None:
        """To free the memory, torch records an event on each stream that has used it, which may be capturing by now."""
        gate.free(vars(self))

    def take(self, least: int, most: int) -> Block | None:
        """Gives the first free stretch of at least `least` bytes, cut to `most`."""
        with self._lock:
            if self._abandoned:
                with contextlib.suppress(gate.GraphCaptureError), gate.held(), torch.cuda.device(self.device):
                    self._collect_abandoned()
            start = _HEAD_BYTES
            for following in (*self._blocks, Block(self.size, self.size)):
                if following.start - start >= least:
                    block = Block(start, min(following.start, start + aligned(max(least, most))))
                    bisect.insort(self._blocks, block, key=lambda each: each.start)
                    self.used += block.end - block.start
                    return block
                start = following.end
        return None

    def shorten(self, block: Block, end: int) -> None:
        with self._lock:
            self.used -= block.end - end
            block.end = end

    def give_back(self, block: Block) -> None:
        """The caller has waited for the block's last use."""
        with self._lock:
            self._remove(block)

    def abandon(self, block: Block) -> None:
        """Frees a block once the device is done with it. It takes no lock, since the garbage collector may call it."""
        self._abandoned.append(block)

    def share_with(self, stream: torch.cuda.Stream) -> None:
        """Precedes a stream's first use. torch then reuses the ring's memory only once that stream is done with it."""
        if stream not in self._streams:
            self._streams.add(stream)
            self.memory.record_stream(stream)
            stream.wait_event(self._ready)

    def view(self, start: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] = ()) -> Tensor:
        if (whole := self._views.get(dtype)) is None:
            with torch.inference_mode(False):
                whole = self._views[dtype] = self.memory.view(dtype)
        return whole.as_strided(shape, strides or contiguous_strides(shape), start // dtype.itemsize)

    def _collect_abandoned(self) -> None:
        for _ in range(len(self._abandoned)):
            block = self._abandoned.popleft()
            is_idle = block.last_use is None or block.last_use.query()
            (self._remove if is_idle else self._abandoned.append)(block)

    def _remove(self, block: Block) -> None:
        self._blocks.remove(block)
        self.used -= block.end - block.start


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def size_for(device: torch.device, limit: int) -> int:
    """Gives the size of a ring that was allocated now. The caller holds the gate."""
    if not limit:
        return 0
    with torch.cuda.device(device):
        spare, cached = _spare_bytes(device), _cached_bytes(device)
    # A ring that is larger than the cached one would be allocated beside it.
    return min(limit, (spare + cached) // 2, max(cached, spare // 2)) // _HEAD_BYTES * _HEAD_BYTES


def _cached_bytes(device: torch.device) -> int:
    """Gives the size of the last ring if torch still keeps its memory, which the device does not count as free."""
    if device not in _latest:
        return 0
    ring, size, released = _latest[device]
    return size if ring() is None and released == _bytes_released(device) else 0


def _bytes_released(device: torch.device) -> int:
    return int(torch.cuda.memory_stats(device).get("reserved_bytes.all.freed", 0))


def _spare_bytes(device: torch.device) -> int:
    """Gives the device's free memory, less what the model would need of it to reach its peak again."""
    free, total = torch.cuda.mem_get_info(device)
    reserved = torch.cuda.memory_reserved(device)
    allowed = math.floor(total * torch.cuda.get_per_process_memory_fraction(device)) - reserved
    return max(0, min(free, allowed) - max(0, torch.cuda.max_memory_allocated(device) - reserved))


_latest: dict[torch.device, tuple[weakref.ref[Ring], int, int]] = {}
"""Each device's last ring, its size, and how much memory torch had given back to the device by then."""

# Freeing a ring calls CUDA, which a forked child cannot do. So the child keeps the parent's rings for good.
_rings: weakref.WeakSet[Ring] = weakref.WeakSet()
_inherited: list[Ring] = []
os.register_at_fork(before=lambda: _inherited.extend(_rings), after_in_parent=_inherited.clear)
