"""Keeps the calls that would spoil a CUDA graph's capture apart from every such capture.

By default CUDA invalidates a capture if any thread allocates or frees memory, waits, or queries an event meanwhile.
Queueing work on another stream does no harm. So dumpd makes the first kind of call only while it holds this gate.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from dumpd.agent.runtime.interception import Call
from dumpd.agent.runtime.method_patch import MethodPatch
from dumpd.agent.staging.snapshot import UncapturableError

_CLASSES = ("torch.cuda", "CUDAGraph"), ("torch.accelerator", "Graph")
BEGINNINGS = [MethodPatch(*each, "capture_begin", in_compiled_code=True) for each in _CLASSES]
ENDINGS = [MethodPatch(*each, "capture_end", in_compiled_code=True) for each in _CLASSES]


class GraphCaptureError(UncapturableError):
    """The call must wait until no graph is being captured."""

    def __init__(self) -> None:
        super().__init__("a CUDA graph was being captured")


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that are being captured, or are about to be."""
        self.holders: dict[int, float] = {}
        """Each thread that holds the gate, and its deadline."""
        self.kept: list[object] = []

    def enter(self, deadline: float) -> None:
        with self.changed:
            if not self.changed.wait_for(lambda: not self.graphs, deadline - time.monotonic()):
                raise GraphCaptureError
            self.holders[threading.get_ident()] = deadline

    def leave(self) -> None:
        with self.changed:
            self.holders.pop(threading.get_ident(), None)
            self.changed.notify_all()


_gate = _Gate()


def follow_graphs() -> None:
    """It lasts as long as the process, since a writer may outlive its agent."""
    for beginning, ending in zip(BEGINNINGS, ENDINGS, strict=True):
        beginning.add(_begin)
        ending.add(_end)


def check_outside_graph() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise GraphCaptureError


def is_held() -> bool:
    return threading.get_ident() in _gate.holders


@contextlib.contextmanager
def held(deadline: float = 0.0) -> Iterator[None]:
    """Raises `GraphCaptureError` if a graph is being captured, and still is at that time of `time.monotonic`.

    No graph begins until the block ends, so the block must not wait for the device.
    """
    if is_held():
        yield
        return
    _gate.enter(deadline)
    try:
        yield
    finally:
        _gate.leave()


@contextlib.contextmanager
def let_go() -> Iterator[None]:
    """Lets graphs begin in the middle of `held`."""
    deadline = _gate.holders[threading.get_ident()]
    _gate.leave()
    yield
    _gate.enter(deadline)


def free(attributes: dict[str, Any]) -> None:
    """Empties an object that holds torch's memory, at once or when no graph is being captured any more."""
    if sys.is_finalizing():  # Python may have stopped a thread that holds the lock.
        return
    with _gate.changed:
        if _gate.graphs:
            _gate.kept.append(attributes.copy())
        attributes.clear()


def _begin(call: Call, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _gate.changed:
        is_new = graph not in _gate.graphs
        _gate.graphs.add(graph)
    try:
        with _gate.changed:
            # This thread is among them only in a finalizer or a signal's handler, or after an interrupt.
            _gate.changed.wait_for(lambda: _gate.holders.keys() <= {threading.get_ident()})
        return call(graph, *args, **kwargs)
    except BaseException:
        if is_new:
            _forget(graph)
        raise


def _end(call: Call, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return call(graph, *args, **kwargs)
    finally:
        _forget(graph)


def _forget(graph: Any) -> None:
    with _gate.changed:
        _gate.graphs.discard(graph)
        if not _gate.graphs:
            _gate.kept.clear()
            _gate.changed.notify_all()


def _start_afresh() -> None:
    """A forked child has none of the holders. It cannot call CUDA, so it frees nothing that was kept."""
    global _gate
    kept, _gate = _gate.kept, _Gate()
    _gate.kept = kept


os.register_at_fork(after_in_child=_start_afresh)
