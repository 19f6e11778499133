"""Begins and ends one model's captures. Its base class is the side that the serving threads run."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable

from torch import nn

from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import optimizers, torch_private
from dumpd.agent.runtime.inner_models import stand_ins_of
from dumpd.agent.runtime.interception import ForwardInterception
from dumpd.agent.session.capture import Recorder
from dumpd.agent.session.eager import AgreedEagerSteps, EagerSteps
from dumpd.agent.session.late_activity import Latecomers
from dumpd.agent.session.step_counter import StepCounter
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.fingerprints.taking import Fingerprinter
from dumpd.store.format.records import StopReason
from dumpd.store.rank_writer import RankWriter

_PACE_SECONDS = 0.25

trackers: list["Tracker"] = []
"""Those that `dump` and `step` reach."""


class Tracker(StepCounter):
    def __init__(self, model: nn.Module | None, *, auto_step: bool, offline: bool, queue_bytes: int) -> None:
        super().__init__(model, auto_step=auto_step, offline=offline)
        self.budget = Budget(queue_bytes)
        self._offline = offline
        self._root = weakref.ref(ForwardInterception(model, self._around_root)) if model is not None else None
        for inner in stand_ins_of(model) if model is not None else ():
            around = functools.partial(self._around_stand_in, weakref.ref(inner))
            self._stand_ins[id(inner)] = weakref.ref(ForwardInterception(inner, around))
        self.on_news: Callable[[], None] = lambda: None
        """Called on a serving thread, when there is more to report of a capture that has ended."""
        trackers.append(self)

    @property
    def has_model(self) -> bool:
        return self._root is not None

    @property
    def is_capturing(self) -> bool:
        return bool(self._recorders.active)

    @property
    def may_be_inside_a_graph(self) -> bool:
        """A root that has never been seen to run may be called from compiled code, which hooks would invalidate."""
        is_seen = self.eager.root_is_visible or self.only_engine_steps or self.is_tapped
        return not is_seen and torch_private.has_compiled_anything()

    def safe_step(self) -> int:
        """A step that is far enough ahead to tell the other ranks of it in time. It takes a moment to find out."""
        before = self.counter
        if self._is_at_rest:
            return before
        time.sleep(_PACE_SECONDS)
        passed = self.counter - before
        return self.counter + (3 * passed + 2 if passed or self._running else 0)

    def arm(self, plan: Plan, open_folder: Callable[[], RankWriter]) -> Recorder:
        fingerprinter = Fingerprinter.of(plan, model_waits=self._offline)  # Outside the lock, which steps need.
        earliest = self.safe_step() if plan.agreement_key else 0
        with self._lock:
            # Where steps call neither the root nor `dump`, one may be under way unseen, with no hooks in place.
            unseen = not self._seen_activity and self.counter > 1 and not self._is_at_rest
            first = max(earliest, self.counter + (unseen and self._between_steps))
            self._recorders.stop_lingering()
            recorder = Recorder(
                plan,
                first,
                self.budget,
                self.meter,
                open_folder,
                self,
                Latecomers(self.on_news),
                fingerprinter=fingerprinter,
                waits_for_disk=self._offline,
            )
            self._recorders.active.append(recorder)
            if self._offline:
                recorder.seal(first)
            if plan.settings.eager:
                steps, key = (recorder.window, plan.awaited_request), plan.agreement_key
                self.eager.captures.append(AgreedEagerSteps(*steps, key) if key else EagerSteps(*steps))
                self._switch_between_steps()
            if self._offline or not (self._running or self.may_be_inside_a_graph):
                self._update_hooks()
        return recorder

    def seal(self, recorder: Recorder, start: int) -> None:
        with self._lock:
            recorder.seal(start)

    def halt(self, recorder: Recorder, reason: StopReason, step: int | None = None, problem: str | None = None) -> None:
        """`problem` goes into the capture, unless it was over already."""
        with self._lock:
            if not recorder.window.is_over(self.counter):
                recorder.stopped_at_rest = self._is_at_rest
                recorder.problems += [problem] if problem else []
            # A rank that lags behind the one that fired has yet to run the step.
            is_ahead = reason == "triggered"
            recorder.stop(self.counter if step is None else step if is_ahead else min(step, self.counter), reason)

    def tick(self) -> None:
        """Close the steps of a server that has gone idle, and apply time limits."""
        for steps in list(self.eager.captures):
            steps.follow(self.safe_step)
        with self._lock:
            self._recorders.close_idle_steps(auto_step=self._auto_step)
            self._recorders.retire(self.counter, is_idle=self._auto_step and not self._running)
            self._switch_between_steps()

    def close(self, reason: StopReason) -> None:
        with self._lock:
            self._recorders.close(self.counter, reason)
            optimizers.tidy_if_safe()
            self.eager.close()
            for reference in (self._root, *self._stand_ins.values()):
                if reference is not None and (interception := reference()) is not None:
                    interception.remove()
        with contextlib.suppress(ValueError):
            trackers.remove(self)

    def forget_parent_process(self) -> None:
        """After a fork: the writers did not come along, and any lock may have been held."""
        self._recorders.stop_lingering()
        for recorder in self._recorders.active:
            recorder.remove_hooks()
        self.eager.close()
        thread, running = self._thread, int(self._thread.running)
        self._start_afresh()
        self.budget = Budget(self.budget.limit)
        thread.captured, self._thread, self._running = None, thread, running


def trackers_of(model: nn.Module | None) -> list[Tracker]:
    return [tracker for tracker in trackers if tracker.has_model and tracker.model() is model]


def _after_fork() -> None:
    for tracker in trackers:
        tracker.forget_parent_process()


os.register_at_fork(after_in_child=_after_fork)
