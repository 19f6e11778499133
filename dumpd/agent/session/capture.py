"""One capture on one rank, from arming to its last file."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch

from dumpd.agent.output.writer import Writer
from dumpd.agent.ownership.own_step import OwnStep
from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.ownership.rows import Rows
from dumpd.agent.ownership.tables import Tables
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.tags import current_request
from dumpd.agent.session.early_values import EarlyValues
from dumpd.agent.session.late_activity import LateActivity
from dumpd.agent.session.passes import FirstPass
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.staging.batch import StagedBatch
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.buffer import StagingOptions
from dumpd.agent.staging.fingerprints.taking import Fingerprinter
from dumpd.core.wording import counted
from dumpd.store.endings import in_words
from dumpd.store.format.records import End, Entry, StopReason

CUT_OFF = "the capture ended in the middle of it."
_CUT_SHORT = ("disabled", "detached", "max_bytes", "max_seconds")
RAN_COMPILED = 'it ran compiled, since the capture was sealed too late for "eager". Capture again.'

_Source = TypeVar("_Source", bound=Source)


class RankCapture:
    """Opens and closes the capture's steps, and tells its sources and its writer of that.

    The lock of `ActiveCaptures` guards every method that changes it.
    """

    def __init__(
        self,
        plan: Plan,
        window: Window,
        budget: Budget,
        make_writer: "Callable[[RankCapture], Writer]",
        make_sources: "Callable[[Plan, RankCapture], Sequence[Source]]",
        late_activity: LateActivity,
        fingerprinter: Fingerprinter | None,
        tables: Tables,
    ) -> None:
        self.settings, self.selector, self.window = plan.settings, plan.selector, window
        self.request = plan.settings.request_id
        self.root = plan.root
        self.late_activity = late_activity
        self.deadline = time.monotonic() + (plan.limits.max_seconds or math.inf)
        self.problems = list(plan.problems)
        self.open_steps: list[Step] = []
        self.last_step: Step | None = None
        """The step that began last, unless it did not hold the wanted request."""
        self.steps_by_thread: weakref.WeakKeyDictionary[object, Step] = weakref.WeakKeyDictionary()
        """The steps that may go on, since the thread that ran each is alive and has begun no other pass."""
        self.request_step: Step | None = None
        """The wanted request's latest step, if it had that to itself. All that its block runs goes there."""
        self.has_captured = False
        self.seen_before_root: set[object] = set()
        """The modules and dumps that have been seen to come before the root in their step."""
        self.stopped_at_rest = False
        self.disabled_as: Literal["replaced", "failed"] | None = None
        self._vocabulary, self._tables = plan.vocabulary, tables
        self._fingerprinter = fingerprinter
        self._is_offline = plan.is_offline
        self._staging = StagingOptions(
            budget,
            keeps_values=plan.settings.mode != "stats",
            keeps_statistics=plan.keeps_statistics,
            make_room=self._flush_all if plan.is_offline else None,
        )
        self._step_ahead: Step | None = None
        self._early_values: EarlyValues | None = None
        self._is_finished = False
        self._journaled_late_problem: str | None = None
        self._sources = {type(source): source for source in make_sources(plan, self)}
        self.writer = make_writer(self)

    def source(self, kind: type[_Source]) -> _Source:
        source = self._sources[kind]
        assert isinstance(source, kind)
        return source

    def find_source(self, kind: type[_Source]) -> _Source | None:
        return self.source(kind) if kind in self._sources else None

    @property
    def is_still_capturing(self) -> bool:
        """Whether a gradient or a trigger's verdict is yet to come, though the last step has begun."""
        return self.settings.trigger is not None or any(source.expects_more for source in self._sources.values())

    @property
    def late_problem(self) -> str | None:
        """Says what has been lost since the rank's own files were finished."""
        problem = self.late_activity.problem
        return problem if self._is_finished and problem != self._journaled_late_problem else None

    def selects(self, entry: Entry, step: Step) -> bool:
        return self.selector.selects(entry, self.window.index(step.counter))

    def may_keep(self, step: Step, *, is_its_pass: bool) -> bool:
        """Whether what this thread does now is the wanted request's, or can be cut down to it."""
        if self.request is None:
            return True
        if isinstance(step.rows, RequestRows):
            return step.rows.claimant in (None, self.request)
        return is_its_pass if (request := current_request()) is None else request == self.request

    def update_hooks(self, counter: int, *, runs_eagerly: bool) -> None:
        """Compiled code is compiled again if it meets a hook, so with `eager` only eager steps have hooks."""
        is_unwanted = (self.settings.eager and not runs_eagerly) or (not self.open_steps and self._skips(counter))
        for source in self._sources.values():
            (source.remove if is_unwanted else source.install)()

    def seal(self, start: int) -> None:
        self.window.seal(start)
        if self.window.start is not None:
            self.writer.release()

    def stop(self, before: int, reason: StopReason) -> None:
        """Ends the window before that step. A step that is left unfinished is left out, unless it is the only one."""
        self.window.halt(before, reason)
        if reason == "detached":
            self.writer.process_is_exiting.set()
        for source in self._sources.values() if reason != "triggered" else ():
            if (step := source.stop()) is not None and reason not in ("closed", "detached"):
                if self.window.index(step.counter):
                    self.window.halt(step.counter, reason)
                else:
                    step.note_problem(CUT_OFF)

    def step_ahead(self, counter: int) -> Step | None:
        """Opens a step that has not begun, for what runs before the root does."""
        if self._step_ahead is None and self.window.covers(counter) and not self._skips(counter):
            if self.request is None:
                self._step_ahead = self._open_step(counter)
            else:
                self._early_values = EarlyValues(OwnStep(EngineStep(), self._tables), self.writer.submit)
                self._step_ahead = self._open_step(counter, self._early_values.submit)
                self._step_ahead.rows = self._early_values.rows
        return self._step_ahead

    def begin_step(self, counter: int, described: EngineStep, *, runs_eagerly: bool) -> Step | None:
        """Returns the step, if it is captured."""
        self.late_activity.expect_optimizer(set())
        for earlier in self.open_steps:
            if earlier.first_pass and earlier.ended:
                earlier.first_pass.end()
        is_wanted = self.request is None or described.holds(self.request)
        if is_wanted:
            self.request_step = None
        if not ((is_wanted or not self.window.is_selective) and self.window.admit(counter)) or self._skips(counter):
            return None
        is_shared = described.packing is not None or len(described.requests) > 1
        step = (self._take_step_ahead(counter, is_shared=is_shared) if is_wanted else None) or self._open_step(counter)
        self.seen_before_root.update(series[0] if isinstance(series, tuple) else series for series in list(step.calls))
        self.last_step = step if is_wanted else None
        self.open_steps.append(step)
        if not is_wanted:
            self.close_step(step)
            return None
        self.has_captured = True
        if self.request is None:
            step.rows = Rows(described) if described.packing is not None else None
        elif is_shared:
            may_run_compiled = not runs_eagerly and torch_private.has_compiled_anything()
            step.rows = RequestRows(
                described, self.request, self._vocabulary, self._tables, may_run_compiled=may_run_compiled
            )
        else:
            step.rows, self.request_step = step.rows or OwnStep(described, self._tables), step
            step.rows.described = described
        if self.settings.eager and not runs_eagerly:
            step.note_problem(described.why_not_eager or RAN_COMPILED)
        return step

    def end_forward(self, step: Step) -> None:
        for source in self._sources.values():
            source.end_forward(step)

    def is_waiting(self, step: Step) -> bool:
        return any(source.is_waiting(step) for source in self._sources.values())

    def close_step(self, step: Step) -> None:
        """Closes the step, unless it is held or awaits its backward pass. It is then closed once that is over."""
        step.ended = True
        if not step.holds and step in self.open_steps and not self.is_waiting(step):
            for source in self._sources.values():
                source.close_step(step)
            self.open_steps.remove(step)
            step.close()

    def recomputed_step(self) -> Step | None:
        """In a backward pass, finds the step whose forward pass a checkpoint is repeating."""
        steps = list(self.open_steps)
        return next((step for step in steps if step.first_pass and step.first_pass.is_being_repeated()), None)

    def new_step(self, counter: int, submit: Callable[[StagedBatch], None] | None = None) -> Step:
        """Makes a step that no source is told of."""
        return Step(counter, self._staging, submit or self.writer.submit)

    def may_go_on(self, counter: int) -> bool:
        """Whether a step of this finished capture may yet turn out not to be over. `counter` is the next step's."""
        is_latest = self.last_step is not None and self.window.end == counter
        return is_latest or bool(self.steps_by_thread) or self.request_step is not None

    def finish(self, counter: int, *, may_linger: bool = False) -> None:
        """With `may_linger`, it goes on to watch for what its steps do late."""
        reason = self.window.stop_reason
        if not (may_linger and not self._is_offline and reason == "steps" and not self.settings.trigger):
            self.late_activity.stop()
        self._journaled_late_problem, self._is_finished = self.late_activity.problem, True
        end = End(self.window.steps, reason, at_rest=self.stopped_at_rest)
        end.disabled_as = self.disabled_as if reason == "disabled" else None
        end.problems = [*self.problems, *filter(None, [self._journaled_late_problem, *self._shortfalls(end)])]
        for source in self._sources.values():
            source.finish(end, counter)
        self.let_go_of_model()
        for step in filter(None, (*self.open_steps, self._take_step_ahead(counter, is_shared=True))):
            step.note_problem(CUT_OFF)
            step.flush()
        if self._early_values is not None:
            self._early_values.release()
        self.writer.finish(end)

    def let_go_of_model(self) -> None:
        for source in self._sources.values():
            source.close()
        self.root = None

    def _shortfalls(self, end: End) -> list[str]:
        """Says where the capture holds less than it was asked for."""
        problems, wanted = [], self.settings.steps
        # Being disabled is no fault for a replica that got no request, or for a trigger. A failure has its own words.
        is_excused = end.reason == "disabled" and (
            not end.steps or self.settings.trigger or end.disabled_as == "failed"
        )
        if wanted and end.steps < wanted and end.reason in _CUT_SHORT and not is_excused:
            why = in_words(end.disabled_as or end.reason)
            problems.append(f"stopped after {end.steps} of {counted(wanted, 'step')}: {why}.")
        if self.request is not None and self.window.is_selective and not self.has_captured:
            problems.append(f"no step held the request {self.request!r}. Send it with that id while capture is on.")
        return problems

    def _skips(self, counter: int) -> bool:
        return self.selector.skips(self.window.index(counter))

    def _take_step_ahead(self, counter: int, *, is_shared: bool) -> Step | None:
        step, self._step_ahead = self._step_ahead, None
        if step is not None and self._early_values is not None:
            step.flush()
            step.counter = counter
            self._early_values.place(counter, is_shared=is_shared)
        return step

    def _open_step(self, counter: int, submit: Callable[[StagedBatch], None] | None = None) -> Step:
        if self._fingerprinter is not None:
            self._fingerprinter.begin()
        step = self.new_step(counter, submit)
        # A reentrant checkpoint around the root turns autograd off for its first pass.
        is_training = self.root and self.root.module.training and not torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or is_training:
            step.first_pass = FirstPass()
        for source in self._sources.values():
            source.begin_step(step)
        return step

    def _flush_all(self) -> None:
        for step in list(self.open_steps):
            step.flush()


class CapturedStep(NamedTuple):
    """A step, with the capture that it belongs to."""

    capture: RankCapture
    step: Step
