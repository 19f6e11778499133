"""The writer of a capture with a trigger: it examines each step, and writes only those that led to a firing."""

import dataclasses
import itertools
import time
from typing import Any

import msgspec

from dumpd.agent.output.trigger.conditions import Conditions
from dumpd.agent.output.trigger.consensus import Ballot
from dumpd.agent.output.trigger.ring import Ring
from dumpd.agent.output.writer import Writer
from dumpd.agent.session.step import Batch
from dumpd.core.wording import counted
from dumpd.protocol.triggers import Trigger
from dumpd.store.format.records import End, Firing

_HEARING_SECONDS = 5.0
_VOTING_SECONDS = 60.0
_LAST_VOTING_SECONDS = 4.0
"""For a process that is on its way out, or a watch that has found nothing."""
_TICK_SECONDS = 0.05


class WatchingWriter(Writer):
    def __init__(self, trigger: Trigger, ballot: Ballot, rank: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trigger = trigger
        self._ballot = ballot
        self._rank = rank
        self._conditions = Conditions(trigger)
        # The ring has a budget of its own, so that it cannot starve the queue that feeds it.
        self._ring = Ring(trigger.keep, self._budget.limit, _HEARING_SECONDS if ballot.is_shared else 0.0)
        self._finished = -1
        self._examined = self._unexamined = 0
        self._why_unexamined = ""
        self._last: int | None = None
        self._heard_at = 0.0

    def _pause(self) -> float | None:
        return _TICK_SECONDS

    def _take(self, batch: Batch, number: int) -> None:
        if self._last is not None and number > self._last:
            return
        self._resolve(batch, number)
        self._count_unexamined(batch)
        fired = self._ballot.earliest
        is_aftermath = fired is not None and all((number, each.order) > fired.precedence[:2] for each, _ in batch.items)
        for entry, _ in batch.items if self._ballot.voted_at is None else ():
            self._examined += entry.selected and (entry.stats is not None or entry.kind == "manual")
            if (met := self._conditions.met_by(entry)) is not None:
                place = self._rank, entry.name, entry.module, entry.call
                self._ballot.vote(Firing(met[0], *place, met[1], number, order=entry.order))
                break
        self._ring.add(number, dataclasses.replace(batch, items=list(batch.items)), is_aftermath=is_aftermath)
        self._finished = max(self._finished, number if batch.finishes_step else -1)

    def _count_unexamined(self, batch: Batch) -> None:
        """Only one reason is kept, since an error's words may change with every step of a long watch."""
        unread = [entry.dropped for entry, _ in batch.items if entry.dropped and entry.selected and not entry.stats]
        self._unexamined += len(unread) + batch.dropped.total()
        self._why_unexamined = self._why_unexamined or next(iter([*unread, *batch.dropped]), "")

    def _tick(self) -> None:
        self._ballot.poll()
        if (fired := self._ballot.earliest) is None or self._window.start is None:
            return
        if fired.watched_step != self._last:
            self._last, self._heard_at = fired.watched_step, time.monotonic()
            self._ring.end_at(self._last)
            self._halt("triggered", self._window.start + self._last + 1)
        if self._finished >= fired.watched_step:
            self._ballot.vote(None)
        elif time.monotonic() - self._heard_at > _VOTING_SECONDS:  # It is stuck, perhaps on a rank that has died.
            self._halt("failed", None)
            self.finish(End(self._window.steps, "failed"))

    def _conclude(self, end: End) -> End:
        self._await_votes(end)
        problems = list(end.problems)
        if self._unexamined:
            missed = counted(self._unexamined, "tensor")
            problems.append(f"the trigger missed {missed}. The first reason was that {self._why_unexamined}.")
        if self._conditions.is_full:
            problems.append("the trigger had no room for the history of every tensor. Narrow the filter.")
        if (fired := self._ballot.earliest) is None:
            self._ring.clear()
            if end.steps and not self._examined:
                problems.append("the filter left the trigger nothing to examine.")
            return End(0, end.reason, problems, never_ran=end.never_ran, watched=end.steps, disabled_as=end.disabled_as)
        wanted = (number for number in range(fired.watched_step, -1, -1) if not self._skips(number))
        numbers = list(itertools.islice(wanted, self._trigger.keep))[::-1]
        for saved, number in enumerate(numbers):
            if not (batches := self._ring.take(number)) and number < end.steps:
                problems.append(
                    f"the ring had no room for step {saved}. Narrow the filter, or raise DUMPD_QUEUE_BYTES."
                )
            for batch in batches:
                self._write(batch, saved)
        self._ring.clear()
        fired = msgspec.structs.replace(fired, step=len(numbers) - 1)
        self.account = fired.account
        return End(len(numbers), "triggered", problems, False, end.never_ran, fired, fired.watched_step + 1)

    def _await_votes(self, end: End) -> None:
        ballot, began = self._ballot, time.monotonic()
        ballot.vote(None)
        while not ballot.is_counted:
            is_patient = ballot.earliest is not None and end.reason != "failed" and not self.is_hurried
            if time.monotonic() - began > (_VOTING_SECONDS if is_patient else _LAST_VOTING_SECONDS):
                return
            time.sleep(_TICK_SECONDS)
            ballot.poll()
