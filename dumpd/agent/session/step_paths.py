"""Remembers which threads run a model's steps, and by way of which calls, so that a hang between steps can be told."""

import re
import sys
import threading
import time
import weakref
from types import CodeType, FrameType
from typing import Any

Path = list[tuple[CodeType, int]]
"""Each frame's code and the offset of its instruction, outermost first. It holds no frame, and so no tensor."""

_NOTE_EVERY_SECONDS = 0.02
_MAX_KINDS = 64


def path_of(innermost: FrameType | None) -> Path:
    path = []
    while innermost is not None:
        path.append((innermost.f_code, innermost.f_lasti))
        innermost = innermost.f_back
    return path[::-1]


def thread_stacks() -> dict[int, Path]:
    """Gives the other threads' stacks. This thread's frame would hold theirs in a reference cycle."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {ident: path_of(frame) for ident, frame in frames.items()}


def kind_of(thread: threading.Thread) -> object:
    """Gives a key that the workers of one pool share, as do a server's threads that each take one request."""
    return type(thread), getattr(getattr(thread, "_target", None), "__code__", None), _unnumbered(thread.name)


def _unnumbered(name: str) -> str:
    return re.sub(r"^Thread-\d+|\d+$", "", name)


class _Noted(threading.local):
    next_at = 0.0


class StepPaths:
    """The call stacks from which steps have lately begun."""

    def __init__(self) -> None:
        self.by_kind: dict[object, Path] = {}
        """The path to a recent step, for each kind of thread. The latest is last."""
        self.by_task: dict[weakref.ref[Any], Path] = {}
        """The same for asyncio's tasks, which wait on no thread's stack."""
        self._noted = _Noted()

    def note(self) -> None:
        """Is called as a step begins. Steps in quick succession come by the same path, so most are passed over."""
        if (now := time.monotonic()) < self._noted.next_at:
            return
        self._noted.next_at = now + _NOTE_EVERY_SECONDS
        kind, path = kind_of(threading.current_thread()), path_of(sys._getframe(1))
        # Replaced and never changed, since another thread reads them.
        others = [pair for pair in self.by_kind.items() if pair[0] != kind]
        self.by_kind = dict([*others[-_MAX_KINDS:], (kind, path)])
        asyncio = sys.modules.get("asyncio")
        if asyncio and asyncio._get_running_loop() and (task := asyncio.current_task()):
            waiting = {ref: each for ref, each in self.by_task.items() if (known := ref()) and not known.done()}
            self.by_task = waiting | {weakref.ref(task): path}
