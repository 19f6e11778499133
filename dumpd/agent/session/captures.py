"""Begins and ends one model's captures."""

import functools
import threading
import time
from collections.abc import Callable, Sequence

from dumpd.agent.output.meter import Meter
from dumpd.agent.output.writer import Writer
from dumpd.agent.ownership.tables import Tables
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import optimizers
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.tags import current_request
from dumpd.agent.runtime.warning_log import WarningLog, describe
from dumpd.agent.session.capture import CUT_OFF, CapturedStep, RankCapture
from dumpd.agent.session.containment import contained
from dumpd.agent.session.eager import AgreedEagerSteps, EagerSteps, EagerSwitch
from dumpd.agent.session.late_activity import LateActivity
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.session.step_counter import QUIET_SECONDS, StepCounter
from dumpd.agent.staging import devices
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.fingerprints.taking import Fingerprinter
from dumpd.protocol.messages import SETTLE_SECONDS
from dumpd.store.format.records import StopReason
from dumpd.store.rank_writer import RankWriter

BACKWARD_SECONDS = 60.0
"""The longest that a backward pass is expected to follow its forward pass."""
_MAX_LAST_STEP_TIMEOUT = 15.0
_PLAIN_STEP = EngineStep()

MakeSources = Callable[[Plan, RankCapture], Sequence[Source]]


class ActiveCaptures:
    """One model's captures that have not ended yet, and the budget that they share.

    The control thread arms, seals, halts and ticks. Serving threads begin and close steps, holding `lock`.
    """

    def __init__(self, steps: StepCounter, eager: EagerSwitch, queue_bytes: int) -> None:
        self.lock = threading.RLock()
        self.budget = Budget(queue_bytes)
        self.meter = Meter()
        self.active: list[RankCapture] = []
        self.latest: CapturedStep | None = None
        """The step that began last, if it is captured."""
        self.lingering: RankCapture | None = None
        """A capture that has ended, and one of whose steps may yet show that it was not over."""
        self._steps = steps
        self._eager = eager
        self._lingers_from = 0.0
        self._last_step_timeout = QUIET_SECONDS
        """How long a capture's last step stays open while the model is idle. It grows once it has been too short."""
        self._warn = WarningLog()

    def arm(
        self,
        plan: Plan,
        open_folder: Callable[[], RankWriter],
        make_sources: MakeSources,
        on_late_activity: Callable[[], None],
        tables: Tables,
        *,
        may_hook_now: bool,
    ) -> RankCapture:
        """Captures provisionally from the next step on. Without `may_hook_now`, hooks wait for that step to begin."""
        # These take time, so they come before the lock, which steps need.
        device_memory = devices.hold_memory(self.budget)
        if plan.root is not None:
            device_memory.prepare(plan.root.module, for_statistics=plan.keeps_statistics)
        fingerprinter = _fingerprinter_for(plan)
        earliest = self._steps.safe_step() if plan.eager_key else 0

        def make_writer(capture: RankCapture) -> Writer:
            halt = functools.partial(self.halt, capture)
            return Writer(plan, capture.window, self.budget, self.meter, open_folder, halt, fingerprinter)

        with self.lock:
            self._stop_lingering()
            first = max(earliest, self._steps.next_whole_step())
            window = Window(first, plan.limits.steps, is_selective=plan.awaited_request is not None)
            late = LateActivity(on_late_activity)
            capture = RankCapture(plan, window, self.budget, make_writer, make_sources, late, fingerprinter, tables)
            self.active.append(capture)
            if plan.is_offline:
                capture.seal(first)
            if plan.settings.eager:
                steps, key = (window, plan.awaited_request), plan.eager_key
                self._eager.captures.append(AgreedEagerSteps(*steps, key) if key else EagerSteps(*steps))
                self.switch_eager_between_steps()
            if plan.is_offline or (may_hook_now and not self._steps.running_passes):
                self.update_hooks()
        return capture

    def seal(self, capture: RankCapture, start: int) -> None:
        with self.lock:
            capture.seal(start)

    def halt(
        self, capture: RankCapture, reason: StopReason, step: int | None = None, problem: str | None = None
    ) -> None:
        """Ends the capture before `step`, or before the next step. `problem` goes into it, unless it was over."""
        with self.lock:
            count = self._steps.count
            if not capture.window.is_over(count):
                capture.stopped_at_rest = self._steps.is_at_rest
                capture.problems += [problem] if problem else []
            # A rank that lags behind the one whose trigger fired has yet to run that step.
            may_be_ahead = reason == "triggered"
            capture.stop(count if step is None else step if may_be_ahead else min(step, count), reason)

    def tick(self) -> None:
        """Closes the steps of a server that has gone idle, and applies time limits."""
        for steps in list(self._eager.captures):
            steps.follow(self._steps.safe_step)
        with self.lock:
            self._close_idle_steps()
            self._retire()
            self.switch_eager_between_steps()

    def close(self, reason: StopReason) -> None:
        with self.lock:
            self._stop_lingering()
            for capture in self.active:
                capture.stop(self._steps.count, reason)
                for step in list(capture.open_steps):
                    capture.close_step(step)
                capture.finish(self._steps.count)
            self.active, self.latest = [], None
            optimizers.tidy_if_safe()
            self._eager.close()

    def abandon_after_fork(self) -> None:
        """Takes no lock, since a thread of the parent may have held it. The writers did not come along."""
        self._stop_lingering()
        for capture in self.active:
            capture.let_go_of_model()
        self._eager.close()

    def give_up(self, error: Exception) -> None:
        """Ends every capture after a fault of dumpd's own. It runs as little as it can of the code that just raised."""
        problem = f"stopped because dumpd itself failed with {describe(error)}."
        with self.lock:
            self._warn(f"failed with {describe(error)}, and stops capturing. The model runs on.")
            for capture in self.active:
                capture.window.halt(self._steps.count, "failed")
                if problem not in capture.problems:
                    capture.problems.append(problem)

    @contained
    def begin_step(self, described: EngineStep | None) -> None:
        """Is called before the step is counted. It sets `latest` if a capture takes the step."""
        self.latest = None
        if self.lingering is not None:
            self._review_lingering(self.lingering, described)
        if self.active or self._eager.captures or self._eager.is_on:
            count, request = self._steps.count, current_request()
            described = described or (_PLAIN_STEP if request is None else EngineStep((request,)))
            is_in_use = any(step.holds for capture in self.active for step in capture.open_steps)
            self._eager.begin_step(count, described, is_in_use=is_in_use)
            self._retire(as_a_step_begins=True)
            self.update_hooks()
            if self.lingering is not None:  # It may have ended just now.
                self._review_lingering(self.lingering, described)
            for capture in self.active:
                if (step := capture.begin_step(count, described, runs_eagerly=self._eager.is_on)) is not None:
                    self.latest = CapturedStep(capture, step)
        elif optimizers.handles:
            optimizers.tidy()

    @contained
    def step_ahead(self) -> CapturedStep | None:
        """Gives the newest capture's first step before it has begun, if the server has been idle.

        What wakes an idle server, such as an encoder, runs before the root and belongs to the root's step.
        """
        with self.lock:
            if not self.active or (self._steps.count and self._steps.quiet_seconds < SETTLE_SECONDS):
                return None
            capture = self.active[-1]
            has_begun = self.latest is not None and self.latest.capture is capture
            step = None if has_begun or capture.request is not None else capture.step_ahead(self._steps.count)
            return None if step is None else CapturedStep(capture, step)

    @contained
    def step_of_request(self) -> CapturedStep | None:
        """Finds the step for what runs in the wanted request's block, whichever threads run the passes."""
        with self.lock:
            capture = self.active[-1] if self.active else None
            if capture is None or capture.request is None or capture.request != current_request():
                return None
            step = capture.request_step if capture.has_captured else capture.step_ahead(self._steps.count)
            return None if step is None else CapturedStep(capture, step)

    def recomputed(self) -> CapturedStep | None:
        """In a backward pass, finds the step whose forward pass a checkpoint is repeating."""
        steps = ((capture, capture.recomputed_step()) for capture in list(self.active))
        return next((CapturedStep(capture, step) for capture, step in steps if step is not None), None)

    def hold(self, step: Step) -> None:
        """Keeps a step open until `release`, however long the work takes."""
        with self.lock:
            step.holds += 1

    @contained
    def release(self, capture: RankCapture, step: Step, *, flush: bool = False) -> None:
        with self.lock:
            step.holds -= 1
            step.last_active = time.monotonic()
            if step.ended:
                capture.close_step(step)
            if flush or step.closed:
                step.flush()

    def run_held(self, capture: RankCapture, step: Step, action: Callable[[], None]) -> None:
        """Runs a source's own work with the step held open, and meters its time."""
        self.hold(step)
        began = time.perf_counter()
        try:
            action()
        finally:
            self.meter.hook_seconds += time.perf_counter() - began
            self.release(capture, step)

    @contained
    def note_tokens(self, captured: CapturedStep) -> None:
        """As a pass ends. If a graph ran in the root's place, only the engine can say which tokens it had."""
        step = captured.step
        if step.rows is not None and step.rows.awaits_packing and not step.calls[""]:
            step.read_packing({})
            step.add_token_metadata()

    @contained
    def end_forward(self, captured: CapturedStep) -> None:
        captured.capture.end_forward(captured.step)

    @contained
    def close_step(self, captured: CapturedStep) -> None:
        captured.capture.close_step(captured.step)

    @contained
    def update_hooks(self, *, may_run_eagerly: bool = True) -> None:
        self._retire()
        for capture in self.active:
            capture.update_hooks(self._steps.count, runs_eagerly=may_run_eagerly and self._eager.is_on)

    @contained
    def switch_eager_between_steps(self) -> None:
        """Leaves or re-enters compiled code, unless a step or the backward pass of an eager one is under way."""
        eager = self._eager
        is_backward_due = eager.awaits_backward and self._steps.quiet_seconds < BACKWARD_SECONDS
        must_stay = self._steps.is_in_step or (is_backward_due and eager.is_on and eager.root_is_visible)
        if (eager.captures or eager.is_on) and not must_stay:
            if eager.is_on:  # The hooks must be gone before compiled code can meet them.
                self.update_hooks(may_run_eagerly=False)
            eager.between_steps(self._steps.count)
            if eager.is_on:
                self.update_hooks()

    def _close_idle_steps(self) -> None:
        now, auto_step = time.monotonic(), self._steps.auto_step
        for capture in self.active:
            window = capture.window
            for step in list(capture.open_steps):
                # Only `dumpd.step` ends a manual step, unless the capture has been stopped.
                may_end = auto_step or step.ended or window.stop_reason != "steps"
                # A step that another thread's has overtaken may be the last to end.
                may_be_last = window.is_over(step.counter + 1) or step.counter + 1 < self._steps.count
                timeout = self._last_step_timeout if may_be_last and window.stop_reason == "steps" else QUIET_SECONDS
                if may_end and not step.holds and now - step.last_active >= timeout and not capture.is_waiting(step):
                    if not (auto_step or step.ended):
                        step.note_problem(CUT_OFF)
                    capture.close_step(step)

    def _retire(self, *, as_a_step_begins: bool = False) -> None:
        """Finishes the captures whose last step has closed."""
        count = self._steps.count
        for capture in list(self.active):
            if time.monotonic() >= capture.deadline:
                capture.stop(count, "max_seconds")
            for step in [step for step in capture.open_steps if step.ended]:
                capture.close_step(step)  # It may have waited for a backward pass that will not come.
            if capture.window.is_over(count) and not capture.open_steps:
                self.active.remove(capture)
                may_go_on = self._steps.auto_step and capture.may_go_on(count + as_a_step_begins)
                capture.finish(count, may_linger=may_go_on and not self.active)
                if capture.late_activity.is_watching:
                    self.lingering, self._lingers_from = capture, time.monotonic()
                if self.latest is not None and self.latest.capture is capture:
                    self.latest = None

    def _review_lingering(self, capture: RankCapture, described: EngineStep | None) -> None:
        """As a step begins. It proves an earlier one over only if the same thread runs it, or the same request."""
        if (request := capture.request) and (described.holds(request) if described else request == current_request()):
            capture.request_step = None
        if not capture.may_go_on(self._steps.count + 1):
            self._stop_lingering()
        elif not capture.steps_by_thread or time.monotonic() - self._lingers_from > _MAX_LAST_STEP_TIMEOUT:
            capture.late_activity.remove_hooks()  # A pool's thread may rest for ever, and hooks cost every step.

    def _stop_lingering(self) -> None:
        if (capture := self.lingering) is not None:
            self.lingering = None
            capture.late_activity.stop()
            if (delay := capture.late_activity.noted_at - self._lingers_from) > 0:
                self._last_step_timeout = min(_MAX_LAST_STEP_TIMEOUT, 2 * (self._last_step_timeout + delay))


def _fingerprinter_for(plan: Plan) -> Fingerprinter | None:
    if not plan.settings.fingerprints or plan.root is None:
        return None
    keeps_buffers = plan.settings.request_id is None
    return Fingerprinter(plan.root, plan.selected, model_waits=plan.is_offline, keeps_buffers=keeps_buffers)
