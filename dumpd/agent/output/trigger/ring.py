"""Keeps the last few steps of a capture with a trigger in memory."""

import itertools
import time
from dataclasses import dataclass, field

from dumpd.agent.staging.batch import ENTRY_BYTES, StagedBatch
from dumpd.core.phrases import RAISE_QUEUE

NO_ROOM = f"the trigger's ring had no room for its values. Narrow the filter, or {RAISE_QUEUE}"


@dataclass
class _Kept:
    began_at: float = field(default_factory=time.monotonic)
    batches: list[StagedBatch] = field(default_factory=list)


class StepRing:
    """Holds batches within a limit of bytes. When it is full, it gives up values first and statistics last."""

    def __init__(self, keep: int, limit: int, spare_seconds: float) -> None:
        """A step stays for `spare_seconds` after it has left the `keep` newest, if there is room.

        Word of another rank's firing must arrive within that time.
        """
        self._keep = keep
        self._limit = limit
        self._spare_seconds = spare_seconds
        self._steps: dict[int, _Kept] = {}
        self._bytes = 0
        self._last_forgotten = -1

    def add(self, number: int, batch: StagedBatch, *, follows_firing: bool = False) -> None:
        """Adds a batch of step `number`. A batch that follows the firing gets only the room that is left."""
        if number > self._last_forgotten or number in self._steps:
            self._steps.setdefault(number, _Kept()).batches.append(batch)
            self._bytes += batch.cost
        while len(self._steps) > self._keep and (self._bytes > self._limit or self._is_oldest_stale()):
            self._forget(next(iter(self._steps)))
        if follows_firing and self._bytes > self._limit and number in self._steps:
            self._shed_values(batch)
            # The batch's statistics stay, which exceeds the limit by at most one step's entries.
            return
        # The newest values are those that led to a firing, so the oldest go first. Their statistics stay.
        for held in (batch for kept in self._steps.values() for batch in kept.batches):
            if self._bytes <= self._limit:
                break
            self._shed_values(held)
        while len(self._steps) > 1 and self._bytes > self._limit:
            self._forget(next(iter(self._steps)))

    def end_at(self, last: int) -> None:
        for number in [number for number in self._steps if number > last]:
            self._bytes -= sum(batch.cost for batch in self._steps.pop(number).batches)

    def take(self, number: int) -> list[StagedBatch]:
        return self._steps.pop(number, _Kept()).batches

    def clear(self) -> None:
        self._steps.clear()

    def _is_oldest_stale(self) -> bool:
        successor = next(itertools.islice(self._steps.values(), self._keep, None))
        return time.monotonic() - successor.began_at >= self._spare_seconds

    def _forget(self, number: int) -> None:
        self._last_forgotten = max(self._last_forgotten, number)
        self._bytes -= sum(batch.cost for batch in self.take(number))

    def _shed_values(self, batch: StagedBatch) -> None:
        if batch.cost > (bare := ENTRY_BYTES * len(batch.items)):
            for at, (entry, data) in enumerate(batch.items):
                if data is not None and not entry.role:
                    entry.dropped, batch.items[at] = NO_ROOM, (entry, None)
            self._bytes -= batch.cost - bare
            batch.cost = bare
