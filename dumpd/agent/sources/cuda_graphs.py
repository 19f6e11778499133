"""Notices that a CUDA graph was replayed in a step. A replay runs no Python, so its modules' values are not seen."""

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
                if not _sources:
                    torch.cuda.CUDAGraph.replay = _plain_replay.pop()  # type: ignore[method-assign]

    def note_replay(self) -> None:
        for step in list(self._capture.open_steps):
            step.replayed_a_graph |= bool(step.holds)


def _wrap_replay() -> None:
    _plain_replay.append(plain := torch.cuda.CUDAGraph.replay)

    def replay(graph: torch.cuda.CUDAGraph) -> None:
        for source in list(_sources):
            source.note_replay()
        plain(graph)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign,assignment]


_sources: set[GraphReplaySource] = set()
_plain_replay: list[Any] = []
_lock = threading.RLock()
# A forked child closes its sources at once. The forking thread holds the lock meanwhile, so that no other thread can.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
