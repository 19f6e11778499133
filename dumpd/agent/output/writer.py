"""The background thread that takes a capture's batches to the disk."""

import logging
import queue
import threading
from collections.abc import Callable

import msgspec

from dumpd.agent.output.meter import Meter
from dumpd.agent.output.policy import WriteEveryStep, WritePolicy
from dumpd.agent.output.rank_output import Halt, RankOutput
from dumpd.agent.output.trigger.watcher import TriggerWatcher
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.staging.batch import StagedBatch
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.devices import hold_memory
from dumpd.agent.staging.fingerprints.taking import Fingerprinter
from dumpd.protocol.filter_operators import SlowFilterError
from dumpd.store.format.fingerprints import encode_fingerprints
from dumpd.store.format.records import End
from dumpd.store.rank_writer import RankWriter

logger = logging.getLogger("dumpd")


class Writer:
    """Queues batches, waits for their devices, and gives those of the capture's steps to its policy.

    It holds everything back until the window is sealed, so a capture that is never sealed leaves nothing on disk.
    """

    def __init__(
        self,
        plan: Plan,
        window: Window,
        budget: Budget,
        meter: Meter,
        open_folder: Callable[[], RankWriter],
        halt: Halt,
        fingerprinter: Fingerprinter | None,
    ) -> None:
        self.output = RankOutput(plan, meter, open_folder, halt)
        self.process_is_exiting = threading.Event()
        """Once it is set, the writer waits only briefly for other ranks and for fingerprints."""
        self.policy: WritePolicy = (
            TriggerWatcher(plan, self.output, window, budget.limit, halt, self.process_is_exiting)
            if plan.settings.trigger
            else WriteEveryStep(self.output, window, plan.selector)
        )
        self._window = window
        self._selector = plan.selector
        self._budget = budget
        self._device_memory: object = hold_memory(budget)
        self._fingerprinter = fingerprinter
        self._queue: queue.SimpleQueue[StagedBatch | End] = queue.SimpleQueue()
        self._is_accepting = True
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dumpd-writer", daemon=True)
        self._thread.start()

    def submit(self, batch: StagedBatch) -> None:
        with self._lock:
            if self._is_accepting:
                self._queue.put(batch)
            else:
                self._budget.give_back(batch.cost)

    def release(self) -> None:
        """Lets the writing begin, once the window is sealed."""
        self._released.set()

    def finish(self, end: End) -> None:
        with self._lock:
            self._is_accepting = False
            self._queue.put(end)
        self.release()

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        self._released.wait()
        if self._window.start is not None:
            self.output.open()
        while not isinstance(message := self._next(), End):
            try:
                if message is not None:
                    self._receive(message)
                if (end := self.policy.tick()) is not None:
                    self.finish(end)
            except Exception as error:
                self._fail(error)
        if (folder := self.output.folder) is not None:
            try:
                end = self.policy.conclude(message)
            except Exception as error:
                self._fail(error)
                end = msgspec.structs.replace(message, reason="failed")
            self.output.close(self._with_fingerprints(end, folder))
        if self._fingerprinter is not None:
            self._fingerprinter.close()
        self._budget.arena.release()
        self._device_memory = None

    def _next(self) -> StagedBatch | End | None:
        try:
            return self._queue.get(timeout=self.policy.seconds_until_tick())
        except queue.Empty:
            return None

    def _receive(self, batch: StagedBatch) -> None:
        try:
            batch.complete()
            number = self._window.index(batch.counter) or 0
            # The weights of the step after the last are kept, since they show what the last update did.
            if is_after_last := self._selector.keeps_final_weights and number and batch.counter == self._window.end:
                batch.items = [item for item in batch.items if item[0].kind == "param"]
            if (is_after_last or self._window.covers(batch.counter)) and not self._selector.skips(number):
                if self.output.folder is None:
                    self.output.count_drops(len(batch.items))
                else:
                    self._apply_filter(batch, number)
                    self.policy.take(batch, number)
        except Exception:
            self.output.count_drops(len(batch.items))
            raise
        finally:
            batch.items.clear()
            batch.transfers.clear()
            self._budget.give_back(batch.cost)

    def _apply_filter(self, batch: StagedBatch, number: int) -> None:
        """Asks a filter that names `step` again, since a step has no number until the window is sealed."""
        # A source can only note that the filter ran out of time, and it would note that again for every module.
        if SlowFilterError in batch.error_types:
            problem = "stopped because its filter takes too long. Remove nested repetition from it."
            self.output.give_up(problem, batch.counter + 1)
        if self._selector.uses_step:
            for entry, _ in batch.items:
                entry.selected = entry.selected and self._selector.selects(entry, number)
            batch.items = [item for item in batch.items if item[0].selected or item[0].role]

    def _with_fingerprints(self, end: End, folder: RankWriter) -> End:
        if self._fingerprinter is None or not end.steps:
            return end
        try:
            folder.flush(even_if_early=True)
            data = encode_fingerprints(self._fingerprinter.result(self.process_is_exiting))
        except Exception as error:
            return msgspec.structs.replace(end, no_fingerprints=f"taking them failed with {describe(error)}")
        return self.output.write_fingerprints(end, data)

    def _fail(self, error: Exception) -> None:
        logger.exception("dumpd could not write a step")
        self.output.give_up(f"writing failed with {describe(error)}.", None)
