"""One model's captures that have not ended yet. The tracker's lock guards them."""

import time

from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.session.capture import CUT_OFF, Recorder
from dumpd.agent.session.late_activity import LINGER_SECONDS
from dumpd.agent.session.step import Step
from dumpd.store.format.records import StopReason

QUIET_SECONDS = 0.5
"""How long after its last activity a step closes on a server that has gone idle."""
_MOST_PATIENCE = 15.0

Captured = tuple[Recorder, Step]


class Recorders:
    def __init__(self) -> None:
        self.active: list[Recorder] = []
        self.latest: Captured | None = None
        """The step that began last, if it is captured."""
        self.lingering: Recorder | None = None
        """One that has ended on an idle server, whose last step may yet show that it was not over."""
        self._lingers_from = 0.0
        self._patience = QUIET_SECONDS
        """How long a capture's last step stays open, which grows once that has been too short."""

    def stop_lingering(self) -> None:
        if (recorder := self.lingering) is not None:
            self.lingering = None
            recorder.latecomers.stop()
            if (delay := recorder.latecomers.noted_at - self._lingers_from) > 0:
                self._patience = min(_MOST_PATIENCE, 2 * (self._patience + delay))

    def begin_step(self, counter: int, described: EngineStep, *, runs_eagerly: bool) -> None:
        for recorder in self.active:
            if (step := recorder.begin_step(counter, described, runs_eagerly=runs_eagerly)) is not None:
                self.latest = recorder, step

    def step_ahead(self, counter: int) -> Captured | None:
        """The newest capture's first step, before it has begun."""
        recorder = self.active[-1]
        has_begun = self.latest is not None and self.latest[0] is recorder
        return None if has_begun or (step := recorder.step_ahead(counter)) is None else (recorder, step)

    def recomputed(self) -> Captured | None:
        """In a backward pass, the step whose forward pass it goes back through."""
        steps = ((recorder, recorder.recomputed_step()) for recorder in list(self.active))
        return next(((recorder, step) for recorder, step in steps if step is not None), None)

    def close_idle_steps(self, *, auto_step: bool) -> None:
        now = time.monotonic()
        for recorder in self.active:
            for step in list(recorder.open_steps):
                # Only `step` ends a manual step, unless the user has called the capture off.
                may_end = auto_step or step.ended or recorder.window.stop_reason != "steps"
                is_last = recorder.window.stop_reason == "steps" and recorder.window.is_over(step.counter + 1)
                is_idle = not step.running and now - step.last_active >= (self._patience if is_last else QUIET_SECONDS)
                if may_end and is_idle and not recorder.is_waiting(step):
                    if not (auto_step or step.ended):
                        step.note_problem(CUT_OFF)
                    recorder.close_step(step)

    def retire(self, counter: int, *, is_idle: bool = False) -> None:
        if self.lingering is not None and time.monotonic() - self._lingers_from > LINGER_SECONDS:
            self.stop_lingering()
        for recorder in list(self.active):
            if time.monotonic() >= recorder.deadline:
                recorder.stop(counter, "max_seconds")
            for step in [step for step in recorder.open_steps if step.ended]:
                recorder.close_step(step)  # It may have waited for a backward pass that will not come.
            if recorder.window.is_over(counter) and not recorder.open_steps:
                self.active.remove(recorder)
                recorder.finish(counter, may_linger=is_idle and recorder.window.end == counter and not self.active)
                if recorder.latecomers.is_watching:
                    self.lingering, self._lingers_from = recorder, time.monotonic()
                if self.latest is not None and self.latest[0] is recorder:
                    self.latest = None

    def fail(self, counter: int, problem: str) -> None:
        """Runs as little of the recorders' code as it can, since that has just raised."""
        for recorder in self.active:
            recorder.window.halt(counter, "failed")
            recorder.problems += [problem] * (problem not in recorder.problems)

    def close(self, counter: int, reason: StopReason) -> None:
        self.stop_lingering()
        for recorder in self.active:
            recorder.stop(counter, reason)
            for step in list(recorder.open_steps):
                recorder.close_step(step)
            recorder.finish(counter)
        self.active, self.latest = [], None
