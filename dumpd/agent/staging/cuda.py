"""Stages CUDA tensors by copying them to pinned memory in stream order, so that the model never waits."""

import contextlib
import ctypes
import functools
import threading
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.staging import snapshot, summary
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.agent.staging.stager import PendingSlot, Slot, Stager, Transfer
from dumpd.store.format.records import Entry
from dumpd.store.format.statistics import ROW

_CAPTURE_MODE_RELAXED = 2
_CHUNK = 8192 * ROW
"""Statistics are taken this many elements at a time, since their temporaries come out of the model's own memory."""


class _PinnedCopy:
    """Runs on the model's stream, after the kernel that made the tensor and before any that changes it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = torch.empty(
            tensor.numel() * tensor.element_size(), dtype=torch.uint8, device="cpu", pin_memory=True
        )
        self._host.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        self._device = tensor.device
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> memoryview:
        prepare_background_thread(self._device)
        self._copied.synchronize()
        return memoryview(self._host.numpy().data)


@dataclass
class _CudaTransfer:
    values: list[tuple[PendingSlot, _PinnedCopy]] = field(default_factory=list)
    figures: list[tuple[Entry, _PinnedCopy, int]] = field(default_factory=list)
    """Each entry whose statistics are on their way, with the number of elements that they cover."""

    def wait(self) -> None:
        for slot, copy in self.values:
            slot.data = copy.wait()
        for entry, copy, count in self.figures:
            entry.stats = summary.from_figures(np.frombuffer(copy.wait(), np.float64), count, _CHUNK)


class CudaStager(Stager):
    """Queues one copy and one event for each tensor, on the stream that the calling thread is using."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._transfer = _CudaTransfer()

    @staticmethod
    def check(tensor: Tensor, *, may_wait: bool) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UncapturableError("a CUDA graph was being captured")
        if (tensor.layout is not torch.strided or tensor.is_quantized) and not may_wait:
            raise UncapturableError("making a sparse or quantized tensor dense would wait for the device")

    def size_of(self, tensor: Tensor) -> int:
        return _pinned_size(snapshot.stored_size(tensor))

    def stage(self, entry: Entry, tensor: Tensor) -> Slot:
        if not tensor.numel():
            return b""
        slot = PendingSlot()
        self._transfer.values.append((slot, _PinnedCopy(snapshot.as_integers(snapshot.as_dense(tensor)))))
        return slot

    def size_of_statistics(self, tensor: Tensor) -> int:
        return _pinned_size(summary.size_of_figures(tensor.numel()))

    def summarize(self, entry: Entry, tensor: Tensor) -> None:
        if not tensor.numel():
            entry.stats = summary.OF_NO_ELEMENTS
            return
        numbers = snapshot.as_real_numbers(snapshot.as_dense(tensor))
        weights = _column_weights(numbers.device, torch.cuda.current_stream(numbers.device))
        figures = _PinnedCopy(torch.cat(list(summary.figures_of(numbers, _CHUNK, weights))))
        self._transfer.figures.append((entry, figures, numbers.numel()))

    def commit(self) -> Transfer:
        transfer, self._transfer = self._transfer, _CudaTransfer()
        return transfer


def prepare_background_thread(device: torch.device) -> None:
    """Lets one of the agent's threads use the device without disturbing the model."""
    torch.cuda.set_device(device)  # Otherwise this thread would use device 0, and make a context there.
    _allow_waiting_beside_graph_capture(threading.current_thread())


@functools.lru_cache(maxsize=8)
def _allow_waiting_beside_graph_capture(thread: threading.Thread) -> None:
    """By default, waiting on an event in any thread invalidates a graph capture under way in another."""
    with contextlib.suppress(OSError, AttributeError):
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _pinned_size(nbytes: int) -> int:
    """torch's pinned allocator rounds up to a power of two."""
    return 1 << max(0, nbytes - 1).bit_length()


@functools.lru_cache(maxsize=64)
def _column_weights(device: torch.device, stream: torch.cuda.Stream) -> Tensor:
    """Each stream gets a copy of its own, so that none reads the weights before they have arrived."""
    return summary.column_weights().pin_memory().to(device, non_blocking=True)
