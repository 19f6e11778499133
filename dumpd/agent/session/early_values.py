"""Holds back what a request's block captures ahead of its first forward pass.

Until that pass begins, other requests may take any number of steps, and nothing shows that it will serve no other.
"""

import threading
from collections.abc import Callable

from dumpd.agent.ownership.own_step import IN_A_CACHE, OwnStep
from dumpd.agent.staging.batch import StagedBatch

_SHARED = "it came before a step that held other requests too. Dump it after the model's call"


class EarlyValues:
    """Stands between the request's first step and the writer."""

    def __init__(self, rows: OwnStep, submit: Callable[[StagedBatch], None]) -> None:
        self.rows = rows
        self._submit = submit
        self._held: list[StagedBatch] = []
        self._counter: int | None = None
        self._is_shared = False
        self._lock = threading.RLock()

    def place(self, counter: int, *, is_shared: bool) -> None:
        """Gives the step its number. What was held follows once the root's arguments are known."""
        self._counter, self._is_shared = counter, is_shared

    def submit(self, batch: StagedBatch) -> None:
        with self._lock:
            if self._counter is None:
                self._held.append(batch)
                return
            if self._is_shared or self.rows.knows_arguments or batch.finishes_step:
                self.release()
            self._pass_on(batch)

    def release(self) -> None:
        """Passes on what was held, and counts as dropped whatever may be another request's."""
        with self._lock:
            held, self._held = self._held, []
            in_caches = {id(entry) for entry in self.rows.early_entries_in_caches()}
            for batch in held:
                items, batch.items = batch.items, []
                for item in items:
                    if not (self._is_shared or id(item[0]) in in_caches):
                        batch.items.append(item)
                    elif item[0].selected:
                        batch.dropped[_SHARED if self._is_shared else IN_A_CACHE] += 1
                self._pass_on(batch)

    def _pass_on(self, batch: StagedBatch) -> None:
        assert self._counter is not None
        batch.counter = self._counter
        self._submit(batch)
