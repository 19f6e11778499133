"""Notices that a CUDA graph was replayed in a step. A replay runs no Python, so its modules' values are not seen."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step


class GraphReplaySource(Source):
    """Marks the steps in which a graph ran, so that the capture can say why it lacks their modules."""

    def __init__(self, capture: RankCapture) -> None:
        self._capture = capture

    def begin_step(self, step: Step) -> None:
        _listen(self, self.note_replay)

    def close(self) -> None:
        _stop_listening(self)

    def note_replay(self) -> None:
        for step in list(self._capture.open_steps):
            step.replayed_a_graph |= bool(step.holds)
            if step.holds and isinstance(rows := step.rows, RequestRows):
                try:
                    rows.note_replay(())  # It may move rows within any buffer that the step has filled for it.
                except Exception as error:
                    step.note_failure("following a CUDA graph", error)


@contextlib.contextmanager
def seen_through_bound_methods() -> Iterator[None]:
    """Wraps an engine's capture of its graphs. It may keep their bound `replay`, which a later patch would miss."""
    _listen(key := object(), lambda: None)
    try:
        yield
    finally:
        _stop_listening(key)


def _listen(key: object, listener: Callable[[], None]) -> None:
    with _lock:
        if not _listeners:
            _wrap_replay()
        _listeners[key] = listener


def _stop_listening(key: object) -> None:
    with _lock:
        # If another library has wrapped the method since, dumpd's wrapper stays, and only passes calls on.
        if _listeners.pop(key, None) and not _listeners and torch.cuda.CUDAGraph.replay is _wrapped[0]:
            torch.cuda.CUDAGraph.replay = _wrapped.pop().__wrapped__  # type: ignore[method-assign]


def _wrap_replay() -> None:
    plain = torch.cuda.CUDAGraph.replay

    @functools.wraps(plain)
    def replay(*args: Any, **kwargs: Any) -> Any:
        for listener in list(_listeners.values()):
            listener()
        return plain(*args, **kwargs)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
    _wrapped[:] = [replay]


_listeners: dict[object, Callable[[], None]] = {}
_wrapped: list[Any] = []
"""Holds the wrapper while it is installed."""
_lock = threading.RLock()
# A forked child closes its sources at once. The forking thread holds the lock meanwhile, so that no other thread can.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
