"""Keeps the memory that tensors are copied into, reuses it, and returns it to the system when a capture ends.

malloc would do neither. Fresh pages cost more than the copy into them, and copies that lie among the model's own
tensors leave holes that stay resident.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable

import numpy as np

SLAB_BYTES = 4 * 2**20
_NO_SLAB = memoryview(b"")


class _Slabs(list[mmap.mmap]):
    """A list that can be referred to weakly."""


class Arena:
    """Copies bytes into slabs. A slab is reused only once every view of it is gone, so a copy may be kept for any
    time."""

    def __init__(self, spare_bytes: Callable[[], int]) -> None:
        """`spare_bytes` says how much memory may be kept in idle slabs."""
        self._spare_bytes = spare_bytes
        self._lock = threading.RLock()
        self._idle = _Slabs()
        self._slab: mmap.mmap | None = None
        self._view = _NO_SLAB
        self._filled = 0

    def copy(self, memory: memoryview) -> memoryview:
        if room := self.reserve(len(memory)):
            room[:] = memory
        return room

    def reserve(self, size: int) -> memoryview:
        with self._lock:
            if self._filled + size > len(self._view):
                return self._fresh_room(size)
            start = self._filled
            self._filled = start + size + -size % 64
            return self._view[start : start + size]

    def release(self) -> None:
        """Frees the idle slabs. Each slab that is still in use is freed with its last view."""
        with self._lock:
            self._idle, self._slab, self._view, self._filled = _Slabs(), None, _NO_SLAB, 0

    def _fresh_room(self, size: int) -> memoryview:
        slab = self._take_slab(size)
        lease = np.frombuffer(slab, np.uint8)
        weakref.finalize(lease, _put_back, weakref.ref(self._idle), slab).atexit = False
        view = lease.data
        if size >= SLAB_BYTES:
            _discard_from(slab, size)
        else:
            if self._slab is not None:
                _discard_from(self._slab, self._filled)
            self._slab, self._view, self._filled = slab, view, size + -size % 64
        return view[:size]

    def _take_slab(self, size: int) -> mmap.mmap:
        """Gives a large tensor a slab to itself.

        Small tensors never use such a slab, since one could keep it all alive.
        """
        idle = self._idle
        fitting = [slab for slab in idle if size <= len(slab) and (len(slab) > SLAB_BYTES) == (size > SLAB_BYTES)]
        if (slab := min(reversed(fitting), key=len, default=None)) is not None:
            idle.remove(slab)
        excess = sum(map(len, idle)) - self._spare_bytes()
        while excess > 0 and idle:
            excess -= len(idle.pop(0))
        # The mapping is private, or a forked child would write into its parent's copies.
        return slab or mmap.mmap(-1, max(size, SLAB_BYTES), flags=mmap.MAP_PRIVATE)


def _put_back(idle: "weakref.ref[_Slabs]", slab: mmap.mmap) -> None:
    """Returns a slab to its list.

    The list is held weakly, or one copy that outlives its capture would keep all that capture's slabs.
    """
    if (slabs := idle()) is not None:
        slabs.append(slab)


def _discard_from(slab: mmap.mmap, start: int) -> None:
    """Gives a slab's unused end back to the system, since the budget is not charged for it."""
    start += -start % mmap.PAGESIZE
    if len(slab) - start > len(slab) // 16:
        with contextlib.suppress(OSError):  # The system refuses this in a process that locks its memory.
            slab.madvise(mmap.MADV_DONTNEED, start)
