"""Implements the `eager` setting, which makes the captured steps leave their compiled code."""

import os
import threading
import time
from collections.abc import Callable

from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.agreement import Agreement
from dumpd.agent.runtime.packing import EngineStep

_POLL_SECONDS = 0.1


class EagerSteps:
    """Says which steps run eagerly for one capture. On a single rank, they are just the captured ones."""

    def __init__(self, window: Window, request: str | None) -> None:
        self.window = window
        self.request = request

    def takes(self, counter: int, step: EngineStep) -> bool:
        return (self.request is None or step.holds(self.request)) and self.window.admit(counter)

    def would_take(self, counter: int, request: str | None) -> bool:
        """Says ahead what `takes` will, of a step that no engine describes."""
        return self.request in (None, request) and self.window.covers(counter)

    def is_sure_of(self, counter: int) -> bool:
        """Whether it is known, before that step begins, that it will be taken."""
        return self.request is None and self.window.covers(counter)

    def follow(self, safe_step: Callable[[], int]) -> None:
        """Learns what other ranks have decided. `safe_step` gives a step that no rank will reach before it hears of
        it."""


class AgreedEagerSteps(EagerSteps):
    """Makes all ranks switch, and switch back, on the same step, since eager code may issue other collectives.

    A stop reaches each rank at a different step, and may reach only one rank. So the ranks agree on both ends.
    """

    def __init__(self, captured: Window, request: str | None, key: str) -> None:
        super().__init__(Window(captured.first, captured.length, captured.is_selective), request)
        self._captured = captured
        self._key = key
        self._polled_at = 0.0

    def takes(self, counter: int, step: EngineStep) -> bool:
        # A selective window must also be told of the steps before the seal, so that it counts as other ranks do.
        return super().takes(counter, step) and self.window.start is not None

    def would_take(self, counter: int, request: str | None) -> bool:
        return super().would_take(counter, request) and self.window.start is not None

    def is_sure_of(self, counter: int) -> bool:
        return False

    def follow(self, safe_step: Callable[[], int]) -> None:
        window, captured = self.window, self._captured
        has_news = (captured.start is not None and window.start is None) or captured.was_halted
        if window.was_halted or not (has_news or time.monotonic() - self._polled_at >= _POLL_SECONDS):
            return
        self._polled_at = time.monotonic()
        if window.start is None and (start := self._agreed("start", captured.start)) is not None:
            window.seal(start)
        if (end := self._agreed("end", safe_step() if captured.was_halted else None)) is not None:
            window.halt(end, "disabled")

    def _agreed(self, what: str, own: int | None) -> int | None:
        try:
            agreement = Agreement(f"{self._key}/{what}")
            agreed = agreement.read() if own is None else agreement.propose(str(own).encode())
        except Exception:  # The store has gone, and with it the other ranks.
            return own
        return int(agreed) if agreed else None


class EagerSwitch:
    """Turns eager execution on and off for one model. The lock of its captures guards it."""

    def __init__(self) -> None:
        self.captures: list[EagerSteps] = []
        self.is_on = False
        self.awaits_backward = False
        """Whether a backward pass may follow the last eager forward pass."""
        self.root_is_visible = False
        """Whether the root has been seen to run outside any graph. If not, it can be reached only by switching before
        its step begins."""

    def begin_step(self, counter: int, step: EngineStep, *, is_in_use: bool) -> None:
        """Switches for a step that begins.

        With `is_in_use`, another thread is in a captured step, which must stay eager.
        """
        taken = [steps.takes(counter, step) for steps in self.captures]
        self._turn((any(taken) and step.why_not_eager is None) or (is_in_use and self.is_on))

    def between_steps(self, counter: int) -> None:
        """Switches ahead of the next step.

        It must not be called before a backward pass, whose recompute must run as the forward pass did.
        """
        self.captures = [steps for steps in self.captures if not steps.window.is_over(counter)]
        self._turn(not self.root_is_visible and any(steps.is_sure_of(counter) for steps in self.captures))

    def close(self) -> None:
        self.captures = []
        self._turn(False)

    def _turn(self, on: bool) -> None:
        self.is_on = on
        hold_eager(self, on=on)


def hold_eager(holder: object, *, on: bool) -> None:
    """Compiled functions that are called while anything holds this run eagerly."""
    with _lock:
        (_holders.add if on else _holders.discard)(holder)
        if _holders and not _undo:
            _undo.extend(filter(None, [torch_private.force_eager()]))
        elif _undo and not _holders:
            _undo.pop()()


# The switch holds for the whole process.
_lock = threading.Lock()
_holders: set[object] = set()
_undo: list[Callable[[], None]] = []


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
