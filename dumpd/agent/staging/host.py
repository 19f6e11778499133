"""Stages tensors that lie in host memory, by copying their bytes on the model's thread."""

import ctypes

import xxhash
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.staging import snapshot, summary
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.agent.staging.stager import Stager
from dumpd.store.format.records import Entry, Statistics
from dumpd.store.format.segments import Payload

_MAX_KNOWN_STATISTICS = 64
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.pythonapi)
)


class HostStager(Stager):
    """Stages CPU tensors. It also serves devices that have no stager of their own, if the model may wait for them."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.copies: dict[int, Payload] = {}
        """This batch's copies, by the address that they were copied from."""
        self._known_statistics: dict[tuple[int, str | None], Statistics] = {}

    @staticmethod
    def check(tensor: Tensor, *, may_wait: bool) -> None:
        if not (tensor.is_cpu or may_wait):
            raise UncapturableError(f"copying from {tensor.device.type} would wait for the device; use dumpd.record")

    def size_of(self, tensor: Tensor) -> int:
        return snapshot.stored_size(tensor)

    def stage(self, entry: Entry, tensor: Tensor) -> Payload:
        if not tensor.numel():
            return b""
        dense = snapshot.as_integers(snapshot.as_dense(tensor)).cpu().contiguous()
        return self._copy(entry, snapshot.memory_of(dense))

    def summarize(self, entry: Entry, tensor: Tensor) -> None:
        entry.stats = summary.on_host(tensor.cpu())

    def commit(self) -> None:
        self.copies = {}

    def stage_memory(self, entry: Entry, memory: memoryview, address: int) -> Payload:
        """Stages a tensor that is plain memory, and remembers the copy for a later tensor at the same address."""
        copy = self.copies[address] = self._copy(entry, memory)
        return copy

    def summarize_memory(self, entry: Entry, tensor: Tensor, memory: memoryview) -> None:
        """Summarizes a tensor that is plain memory, in one compiled pass where its dtype allows."""
        entry.stats = summary.of_memory(memory, entry.dtype)
        if entry.stats is None:
            # The slow way runs operators. Every layer gets the same positions and mask, so it is taken once for each.
            known, content = self._known_statistics, (xxhash.xxh3_128_intdigest(memory), entry.dtype)
            if (stats := known.get(content)) is None:
                if len(known) >= _MAX_KNOWN_STATISTICS:
                    known.clear()
                with torch_private.unobserved():
                    stats = known[content] = summary.on_host(tensor)
            entry.stats = stats

    def _copy(self, entry: Entry, memory: memoryview) -> Payload:
        # Token metadata may outlive the step's other values in a trigger's ring, and would keep their slab alive.
        return memory.tobytes() if entry.role else self._budget.arena.copy(memory)


def is_unchanged(copy: Payload, memory: memoryview, address: int) -> bool:
    """Whether a copy equals the memory at `address`. The operator `==` would compare memoryviews byte by byte."""
    if len(copy) != len(memory):
        return False
    if type(copy) is bytes:
        return copy.startswith(memory)
    return not _memcmp(ctypes.addressof(ctypes.c_char.from_buffer(copy)), address, len(copy))
