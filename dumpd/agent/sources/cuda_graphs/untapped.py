"""Notices that a CUDA graph was replayed in a step. A replay runs no Python, so its modules' values are not seen."""

import functools
import os
import threading
from typing import Any

import torch

from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step


class GraphReplaySource(Source):
    """Marks the steps in which a graph ran, so that the capture can say why it lacks their modules."""

    def __init__(self, capture: RankCapture) -> None:
        self._capture = capture

    def begin_step(self, step: Step) -> None:
        with _lock:
            if not _sources:
                _wrap_replay()
            _sources.add(self)

    def close(self) -> None:
        with _lock:
            if self in _sources:
                _sources.remove(self)
                # If another library has wrapped the method since, dumpd's wrapper stays, and only passes calls on.
                if not _sources and torch.cuda.CUDAGraph.replay is _wrapped[0]:
                    torch.cuda.CUDAGraph.replay = _wrapped.pop().__wrapped__  # type: ignore[method-assign]

    def note_replay(self) -> None:
        for step in list(self._capture.open_steps):
            step.replayed_a_graph |= bool(step.holds)


def _wrap_replay() -> None:
    plain = torch.cuda.CUDAGraph.replay

    @functools.wraps(plain)
    def replay(*args: Any, **kwargs: Any) -> Any:
        for source in list(_sources):
            source.note_replay()
        return plain(*args, **kwargs)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
    _wrapped[:] = [replay]


_sources: set[GraphReplaySource] = set()
_wrapped: list[Any] = []
"""Holds the wrapper while it is installed."""
_lock = threading.RLock()
# A forked child closes its sources at once. The forking thread holds the lock meanwhile, so that no other thread can.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
