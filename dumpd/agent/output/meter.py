"""Counts what captures have cost one rank since it attached."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(slots=True)
class Meter:
    """The totals that a rank reports.

    No lock guards them, since the serving thread must not wait and they are only statistics.
    """

    written_bytes: int = 0
    dropped_tensors: int = 0
    hook_seconds: float = 0.0
    """The time that sources have spent on the model's threads."""

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.hook_seconds += time.perf_counter() - began
