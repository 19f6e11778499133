"""Copies CUDA tensors to the host in stream order, so that a hook never waits for the device."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CAPTURE_MODE_RELAXED = 2

_watch_lock = threading.Lock()
_watchers: list[Callable[[], None]] = []
_plain_replay: list[Any] = []


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def watch_replays(on_replay: Callable[[], None]) -> None:
    """A replayed graph runs no Python, so this is the only sign of it. `unwatch_replays` undoes it."""
    with _watch_lock:
        if not _watchers:
            _plain_replay[:] = [plain := torch.cuda.CUDAGraph.replay]

            def replay(graph: torch.cuda.CUDAGraph) -> None:
                for watcher in list(_watchers):
                    watcher()
                plain(graph)

            torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign,assignment]
        _watchers.append(on_replay)


def unwatch_replays(on_replay: Callable[[], None]) -> None:
    with _watch_lock:
        if on_replay in _watchers:
            _watchers.remove(on_replay)
            if not _watchers:
                torch.cuda.CUDAGraph.replay = _plain_replay[0]  # type: ignore[method-assign]


def _after_fork() -> None:
    global _watch_lock
    _watch_lock = threading.Lock()


# Ahead of the trackers' own handler, which takes the lock: their module imports this one.
os.register_at_fork(after_in_child=_after_fork)


def stream_of(tensor: Tensor) -> object:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def pinned_size(nbytes: int) -> int:
    """torch's pinned allocator rounds up to a power of two."""
    return 1 << max(0, nbytes - 1).bit_length()


class DeviceCopy:
    """The copy follows the kernel that made the tensor and precedes any that changes it, since they share a stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = torch.empty(
            tensor.numel() * tensor.element_size(), dtype=torch.uint8, device="cpu", pin_memory=True
        )
        self._host.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        self._device = tensor.device
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record(torch.cuda.current_stream(tensor.device))

    def wait(self) -> memoryview:
        """Called by the writer, and never by a serving thread."""
        # Otherwise this thread would use device 0, and make a context there.
        torch.cuda.set_device(self._device)
        allow_waiting_beside_graph_capture(threading.current_thread())
        self._copied.synchronize()
        return memoryview(self._host.numpy().data)


@functools.lru_cache(maxsize=8)
def allow_waiting_beside_graph_capture(thread: threading.Thread) -> None:
    """By default, waiting on an event in any thread invalidates a graph capture under way in another."""
    with contextlib.suppress(OSError, AttributeError):
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
