"""The write policy of a capture with a trigger."""

import dataclasses
import itertools
import threading
import time

import msgspec

from dumpd.agent.output.rank_output import Halt, RankOutput
from dumpd.agent.output.trigger.conditions import TriggerConditions
from dumpd.agent.output.trigger.consensus import TriggerConsensus
from dumpd.agent.output.trigger.ring import StepRing
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime.agreement import Agreement
from dumpd.agent.staging.batch import StagedBatch
from dumpd.core.phrases import RAISE_QUEUE
from dumpd.core.wording import counted
from dumpd.store.format.records import End, Firing

_NOTICE_SECONDS = 5.0
"""How long word of another rank's firing may take to arrive."""
_VOTE_TIMEOUT_SECONDS = 60.0
_SHORT_VOTE_TIMEOUT_SECONDS = 4.0
"""It applies when the process is exiting, and when no rank is known to have fired."""
_TICK_SECONDS = 0.05


class TriggerWatcher:
    """Examines each step, keeps the last few in a ring, and writes only those that led to a firing."""

    def __init__(
        self, plan: Plan, output: RankOutput, window: Window, ring_bytes: int, halt: Halt, is_exiting: threading.Event
    ) -> None:
        assert plan.settings.trigger is not None
        self.firing_report: str | None = None
        self._keep = plan.settings.trigger.keep
        self._rank = plan.rank
        self._selector = plan.selector
        self._output = output
        self._window = window
        self._halt = halt
        self._is_exiting = is_exiting
        self._conditions = TriggerConditions(plan.settings.trigger)
        self._consensus = TriggerConsensus(Agreement(plan.trigger_key) if plan.trigger_key else None, plan.rank_count)
        # The ring has a budget of its own, so that it cannot starve the queue that feeds it.
        self._ring = StepRing(self._keep, ring_bytes, _NOTICE_SECONDS if plan.trigger_key else 0.0)
        self._last_finished = -1
        self._examined = self._unexamined = 0
        self._why_unexamined = ""
        self._fired_step: int | None = None
        self._heard_at = 0.0

    def take(self, batch: StagedBatch, number: int) -> None:
        if self._fired_step is not None and number > self._fired_step:
            return
        items = batch.wait()
        self._count_unexamined(batch)
        fired = self._consensus.earliest
        follows_firing = fired is not None and all((number, each.order) > fired.precedence[:2] for each, _ in items)
        for entry, _ in () if self._consensus.has_voted else items:
            self._examined += entry.selected and (entry.stats is not None or entry.kind == "manual")
            if (met := self._conditions.met_by(entry)) is not None:
                place = self._rank, entry.name, entry.module, entry.call
                self._consensus.vote(Firing(met[0], *place, met[1], number, order=entry.order))
                break
        self._ring.add(number, dataclasses.replace(batch, items=list(items)), follows_firing=follows_firing)
        self._last_finished = max(self._last_finished, number if batch.finishes_step else -1)

    def seconds_until_tick(self) -> float:
        return _TICK_SECONDS

    def tick(self) -> End | None:
        self._consensus.poll()
        if (fired := self._consensus.earliest) is None or self._window.start is None:
            return None
        if fired.watched_step != self._fired_step:
            self._fired_step, self._heard_at = fired.watched_step, time.monotonic()
            self._ring.end_at(self._fired_step)
            self._halt("triggered", self._window.start + self._fired_step + 1)
        if self._last_finished >= fired.watched_step:
            self._consensus.vote(None)
        elif time.monotonic() - self._heard_at > _VOTE_TIMEOUT_SECONDS:
            # The model has not reached that step. It may be waiting for a rank that has died.
            self._halt("failed", None)
            return End(self._window.steps, "failed")
        return None

    def conclude(self, end: End) -> End:
        self._await_votes(end)
        problems = list(end.problems)
        if self._unexamined:
            missed = counted(self._unexamined, "tensor")
            problems.append(f"the trigger missed {missed}. The first reason was that {self._why_unexamined}.")
        if self._conditions.is_full:
            problems.append("the trigger had no room for the history of every tensor. Narrow the filter.")
        if (fired := self._consensus.earliest) is None:
            self._ring.clear()
            if end.steps and not self._examined:
                problems.append("the filter left the trigger nothing to examine.")
            return End(0, end.reason, problems, never_ran=end.never_ran, watched=end.steps, disabled_as=end.disabled_as)
        wanted = (number for number in range(fired.watched_step, -1, -1) if not self._selector.skips(number))
        numbers = list(itertools.islice(wanted, self._keep))[::-1]
        for saved, number in enumerate(numbers):
            if not (batches := self._ring.take(number)) and number < end.steps:
                problems.append(f"the ring had no room for step {saved}. Narrow the filter, or {RAISE_QUEUE}.")
            for batch in batches:
                self._output.write(batch, saved)
        self._ring.clear()
        fired = msgspec.structs.replace(fired, step=len(numbers) - 1)
        self.firing_report = fired.account
        watched = fired.watched_step + 1
        return End(len(numbers), "triggered", problems, False, end.never_ran, fired, watched, fused=end.fused)

    def _count_unexamined(self, batch: StagedBatch) -> None:
        """Keeps only the first reason, since an error's words may change with every step of a long capture."""
        unread = [entry.dropped for entry, _ in batch.items if entry.dropped and entry.selected and not entry.stats]
        self._unexamined += len(unread) + batch.dropped.total()
        self._why_unexamined = self._why_unexamined or next(iter([*unread, *batch.dropped]), "")

    def _await_votes(self, end: End) -> None:
        consensus, began = self._consensus, time.monotonic()
        consensus.vote(None)
        while not consensus.is_final:
            has_time = consensus.earliest is not None and end.reason != "failed" and not self._is_exiting.is_set()
            if time.monotonic() - began > (_VOTE_TIMEOUT_SECONDS if has_time else _SHORT_VOTE_TIMEOUT_SECONDS):
                return
            time.sleep(_TICK_SECONDS)
            consensus.poll()
