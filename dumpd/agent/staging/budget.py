"""Bounds, in bytes, what has been captured and not yet written."""

import threading

from dumpd.agent.staging.arena import Arena


class Budget:
    """Counts the bytes that staging takes and the writer gives back. All of one model's captures share it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self.arena = Arena(lambda: limit - self.used)

    def take(self, size: int, *, overdraw: bool = False) -> bool:
        with self._lock:
            if self.used + size > self.limit and not overdraw:
                return False
            self.used += size
            return True

    def wait_and_take(self, size: int, timeout: float) -> bool:
        """Waits for room, and takes it. An item that is larger than the whole budget is let in when it is alone."""
        with self._freed:
            if not self._freed.wait_for(lambda: self.used + size <= self.limit or not self.used, timeout):
                return False
            self.used += size
            return True

    def give_back(self, size: int) -> None:
        with self._freed:
            self.used -= size
            self._freed.notify_all()
