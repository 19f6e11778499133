"""The background thread that takes a capture's batches to disk."""

import contextlib
import itertools
import logging
import math
import queue
import threading
from collections.abc import Callable
from typing import cast

import msgspec

from dumpd.agent.output.meter import Meter
from dumpd.agent.output.repeats import settle_repeats
from dumpd.agent.planning.selection import Selection
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime.source_lines import with_code
from dumpd.agent.session.step import Batch, describe
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda import DeviceCopy
from dumpd.agent.staging.fingerprints.taking import Fingerprinter
from dumpd.core.errors import DumpdError
from dumpd.protocol.filter_operators import SlowFilterError
from dumpd.store.format.fingerprints import encode_fingerprints
from dumpd.store.format.records import End, Segment, SkippedSteps, StopReason
from dumpd.store.format.segments import Item
from dumpd.store.rank_writer import RankWriter
from dumpd.store.space import floor_reached

logger = logging.getLogger("dumpd")

_FLUSH_SECONDS = 0.5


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
        fingerprinter: Fingerprinter | None,
    ) -> None:
        self.selected = 0
        self.dropped = 0
        self.failure: str | None = None
        self.account: str | None = None
        """What set the trigger off, in words, once the steps before it are saved."""
        self.is_hurried = False
        """Whether the process is on its way out."""
        self._folder: RankWriter | None = None
        self._reached = 0
        self._window = window
        self._selection = selection
        self._budget = budget
        self._meter = meter
        self._max_bytes = max_bytes
        self._min_free_bytes = min_free_bytes
        self._open_folder = open_folder
        self._halt = halt
        self._fingerprinter = fingerprinter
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
        self._folder = self._open() if self._window.start is not None else None
        while not isinstance(batch := self._next(), End):
            try:
                if batch is not None:
                    self._receive(batch)
                self._tick()
            except Exception as error:
                self._fail(error)
        if (folder := self._folder) is not None:
            try:
                end = self._conclude(batch)
            except Exception as error:
                self._fail(error)
                end = msgspec.structs.replace(batch, reason="failed")
            end = self._with_fingerprints(end, folder)
            folder.append(msgspec.structs.replace(end, problems=end.problems + self._problems))
            self.failure = folder.journal_error
        if self._fingerprinter is not None:
            self._fingerprinter.close()
        self._budget.arena.release()

    def _with_fingerprints(self, end: End, folder: RankWriter) -> End:
        if self._fingerprinter is None or not end.steps:
            return end
        try:
            folder.flush(even_if_early=True)
            data = encode_fingerprints(self._fingerprinter.result(lambda: self.is_hurried))
        except Exception as error:
            return msgspec.structs.replace(end, no_fingerprints=f"taking them failed with {describe(error)}")
        if len(data) > min(self._max_bytes or math.inf, folder.spare_bytes(self._min_free_bytes)):
            return msgspec.structs.replace(end, no_fingerprints="max_bytes or the disk left no room for them")
        return folder.with_fingerprints(end, data)

    def _next(self) -> Batch | End | None:
        try:
            return self._batches.get(timeout=self._pause())
        except queue.Empty:
            return None

    def _pause(self) -> float | None:
        """How long to wait for a batch before the next `_tick`."""
        return _FLUSH_SECONDS if self._folder and self._folder.is_holding_back else None

    def _tick(self) -> None:
        if self._folder is not None:
            self._folder.flush()

    def _receive(self, batch: Batch) -> None:
        try:
            if batch.finishes_step:
                self._collect_unused_collectives(batch)
            number = self._window.index(batch.step.counter) or 0
            # The weights of the step after the last show what its update did.
            if is_next := self._selection.keeps_final_weights and number and batch.step.counter == self._window.end:
                batch.items = [item for item in batch.items if item[0].kind == "param"]
            if (is_next or self._window.covers(batch.step.counter)) and not self._skips(number):
                if self._folder is None:
                    self._count_drops(len(batch.items))
                else:
                    self._take(batch, number)
        except Exception:
            self._count_drops(len(batch.items))
            raise
        finally:
            batch.items.clear()
            batch.by_address.clear()
            self._budget.give_back(batch.cost)

    def _take(self, batch: Batch, number: int) -> None:
        self._note_skips(number)
        self._resolve(batch, number)
        self._write(batch, number)

    def _conclude(self, end: End) -> End:
        # Writing the last batches may itself have reached a limit, or failed.
        self._note_skips(self._window.steps)
        return msgspec.structs.replace(end, steps=self._window.steps, reason=self._window.stop_reason)

    def _skips(self, number: int) -> bool:
        return self._selection.skips(number)

    def _note_skips(self, before: int) -> None:
        if self._folder is not None and self._selection.may_skip:
            for is_skipped, numbers in itertools.groupby(range(self._reached, before), self._skips):
                if is_skipped:
                    self._folder.append(SkippedSteps(next(numbers), 1 + sum(1 for _ in numbers)))
            self._reached = max(self._reached, before + 1)

    def _fail(self, error: Exception) -> None:
        logger.exception("dumpd could not write a step")
        self._give_up(f"writing failed with {describe(error)}.", None)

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

    def _resolve(self, batch: Batch, number: int) -> None:
        """Leaves in the batch what is wanted of it, once the device has delivered that."""
        # The hooks can only note that the filter has run out of time, and would go on noting it for every module.
        if any(SlowFilterError.__name__ in problem for problem in batch.problems):
            problem = "stopped because its filter takes too long. Remove nested repetition from it."
            self._give_up(problem, batch.step.counter + 1)
        summaries, uses_step, items, batch.items = batch.step.summaries, self._selection.uses_step, batch.items, []
        for item in items:
            entry, snapshot = item
            if summaries and (summary := summaries.pop(id(entry), None)) is not None:
                entry.stats = summary()
            if uses_step and entry.selected:
                entry.selected = self._selection.selects(entry, number)
            if entry.selected or entry.role:
                batch.items.append((entry, snapshot.wait()) if type(snapshot) is DeviceCopy else item)

    def _write(self, batch: Batch, number: int) -> None:
        folder, step, next_step = self._folder, batch.step, batch.step.counter + 1
        assert folder is not None
        items, before = cast(list[Item], batch.items), folder.bytes
        if step.first_pass is not None:
            items = settle_repeats(step, items, batch.problems)
        for entry, _ in items:
            if entry.op is not None:
                entry.op = with_code(entry.op)
        if items:
            items = self._within_limits(items, folder, next_step)
        segment = Segment(number, dropped=batch.dropped, problems=batch.problems, finishes_step=batch.finishes_step)
        segment.gradients = step.gradients if batch.finishes_step else None
        folder.write(segment, items)
        self._meter.written_bytes += max(0, folder.bytes - before)
        self.selected += segment.selected
        self._count_drops(sum(segment.dropped.values()))
        if self._max_bytes is not None and folder.bytes > self._max_bytes:
            self._halt("max_bytes", next_step)

    def _within_limits(self, items: list[Item], folder: RankWriter, next_step: int) -> list[Item]:
        size = folder.bytes
        fits_disk = size + (folder.spare_bytes(self._min_free_bytes) if self._min_free_bytes else math.inf)
        if fits_disk <= size:
            self._give_up(f"stopped because {floor_reached(self._min_free_bytes)}.", next_step)
        if size + sum([len(data) for _, data in items if data]) <= min(fits_disk, self._max_bytes or math.inf):
            return items
        kept: list[Item] = []
        counted: set[int] = set()
        for entry, data in items:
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
            kept.append((entry, data))
        return kept
