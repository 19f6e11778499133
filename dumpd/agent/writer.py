"""The background thread that takes a capture's batches to disk."""

import contextlib
import logging
import math
import queue
import threading
from collections.abc import Callable

import msgspec

from dumpd.agent.budget import Budget
from dumpd.agent.cuda import DeviceCopy
from dumpd.agent.meter import Meter
from dumpd.agent.selection import Selection
from dumpd.agent.step import Batch, describe
from dumpd.agent.window import Window
from dumpd.errors import DumpdError
from dumpd.protocol.filter_operators import SlowRegexError
from dumpd.store.rank_writer import RankWriter
from dumpd.store.records import End, Entry, Segment, StopReason
from dumpd.store.segments import Payload
from dumpd.store.space import floor_reached

logger = logging.getLogger("dumpd")


class Writer:
    """Holds batches back until the window is sealed, so a capture that is never sealed leaves nothing on disk."""

    def __init__(
        self,
        window: Window,
        selection: Selection,
        budget: Budget,
        meter: Meter,
        max_bytes: int | None,
        min_free_bytes: int,
        open_folder: Callable[[], RankWriter],
        halt: Callable[[StopReason, int | None], None],
    ) -> None:
        self.selected = 0
        self.dropped = 0
        self.failure: str | None = None
        self._window = window
        self._selection = selection
        self._budget = budget
        self._meter = meter
        self._max_bytes = max_bytes
        self._min_free_bytes = min_free_bytes
        self._open_folder = open_folder
        self._halt = halt
        self._bytes = 0
        self._problems: list[str] = []
        self._batches: queue.SimpleQueue[Batch | End] = queue.SimpleQueue()
        self._accepting = True
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dumpd-writer", daemon=True)
        self._thread.start()

    def submit(self, batch: Batch) -> None:
        with self._lock:
            if self._accepting:
                self._batches.put(batch)
            else:
                self._budget.give_back(batch.cost)

    def release(self) -> None:
        self._released.set()

    def finish(self, end: End) -> None:
        with self._lock:
            self._accepting = False
            self._batches.put(end)
        self.release()

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        self._released.wait()
        folder = self._open() if self._window.start is not None else None
        while isinstance(batch := self._batches.get(), Batch):
            if batch.finishes_step:
                self._collect_unused_collectives(batch)
            try:
                if self._window.covers(batch.step.counter):
                    if folder is None:
                        self._count_drops(len(batch.items))
                    else:
                        self._write(folder, batch)
            except Exception as error:
                logger.exception("dumpd could not write a step")
                self._count_drops(len(batch.items))
                self._give_up(f"writing failed with {describe(error)}.", None)
            batch.items.clear()
            batch.by_address.clear()
            self._budget.give_back(batch.cost)
        if folder is not None:
            # Writing the last batches may itself have reached a limit, or failed.
            ended = {"steps": self._window.steps, "reason": self._window.stop_reason}
            folder.append(msgspec.structs.replace(batch, **ended, problems=batch.problems + self._problems))
            self.failure = folder.journal_error

    def _count_drops(self, count: int) -> None:
        self.dropped += count
        self._meter.dropped_tensors += count

    def _give_up(self, problem: str, before_step: int | None) -> None:
        if problem not in self._problems:
            self._problems.append(problem)
        self._halt("failed", before_step)

    def _open(self) -> RankWriter | None:
        try:
            return self._open_folder()
        except Exception as error:
            self.failure = str(error) if isinstance(error, DumpdError) else describe(error)
            self._halt("failed", None)
            return None

    def _collect_unused_collectives(self, batch: Batch) -> None:
        while batch.step.awaited:
            with contextlib.suppress(Exception):  # Its readers have counted the drop.
                batch.step.awaited.pop().settle()
        rest = batch.step.take_rest()
        batch.items += rest.items
        batch.cost += rest.cost
        batch.dropped += rest.dropped
        batch.problems += rest.problems

    def _write(self, folder: RankWriter, batch: Batch) -> None:
        step = self._window.index(batch.step.counter) or 0
        items: list[tuple[Entry, Payload | None]] = []
        counted: set[int] = set()
        size, next_step = self._bytes, batch.step.counter + 1
        fits_disk = size + (folder.spare_bytes(self._min_free_bytes) if self._min_free_bytes else math.inf)
        if fits_disk <= size:
            self._give_up(f"stopped because {floor_reached(self._min_free_bytes)}.", next_step)
        # The hooks can only note that the filter has run out of time, and would go on noting it for every module.
        if any(SlowRegexError.__name__ in problem for problem in batch.problems):
            self._give_up("stopped because its filter takes too long. Remove nested repetition from it.", next_step)
        for entry, snapshot in batch.items:
            if self._selection.uses_step and entry.selected:
                entry.selected = self._selection.selects(entry, step)
            if not (entry.selected or entry.role):
                continue
            data = snapshot.wait() if isinstance(snapshot, DeviceCopy) else snapshot
            if data is not None and id(data) not in counted:
                if self._max_bytes is not None and size + len(data) > self._max_bytes:
                    entry.dropped, data = "the capture reached max_bytes. Raise it, or narrow the filter", None
                    self._halt("max_bytes", next_step)
                elif size + len(data) > fits_disk:
                    entry.dropped, data = "the disk had no room for it", None
                    self._give_up(f"stopped because {floor_reached(self._min_free_bytes)}.", next_step)
                else:
                    size += len(data)
                    counted.add(id(data))
            items.append((entry, data))
        segment = Segment(step, dropped=batch.dropped, problems=batch.problems, finishes_step=batch.finishes_step)
        folder.write(segment, items)
        self._bytes += segment.bytes
        self._meter.written_bytes += segment.bytes
        self.selected += segment.selected
        self._count_drops(sum(segment.dropped.values()))
        if self._max_bytes is not None and self._bytes > self._max_bytes:
            self._halt("max_bytes", next_step)
