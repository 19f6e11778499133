"""One capture on one rank, from arming to its last file. The tracker's lock guards every method that changes it."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from dumpd.agent.output.meter import Meter
from dumpd.agent.output.trigger.watcher import WatchingWriter
from dumpd.agent.output.writer import Writer
from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.ownership.rows import Rows
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.plain_data import plain_tags
from dumpd.agent.runtime.tags import current_request, current_tags
from dumpd.agent.session.late_activity import Latecomers
from dumpd.agent.session.missed_modules import Silence
from dumpd.agent.session.passes import FirstPass
from dumpd.agent.session.step import Step
from dumpd.agent.session.summarizing_step import SummarizingStep, WatchedStep
from dumpd.agent.sources.modules import CallRecorder, Owner
from dumpd.agent.staging import cuda
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.fingerprints.taking import Fingerprinter
from dumpd.core.wording import counted
from dumpd.store.endings import in_words
from dumpd.store.format.records import End, Entry, StopReason
from dumpd.store.rank_writer import RankWriter

CUT_OFF = "the capture ended in the middle of it."
_CUT_SHORT = ("disabled", "detached", "max_bytes", "max_seconds")
_TOO_LATE = 'it ran compiled, since the capture was sealed too late for "eager". Capture again.'


class Recorder(CallRecorder):
    def __init__(
        self,
        plan: Plan,
        first: int,
        budget: Budget,
        meter: Meter,
        open_folder: Callable[[], RankWriter],
        owner: Owner,
        latecomers: Latecomers,
        *,
        fingerprinter: Fingerprinter | None,
        waits_for_disk: bool,
    ) -> None:
        settings = plan.settings if waits_for_disk else plan.settings.with_default_limits()
        self.window = Window(first, settings.steps, is_selective=plan.awaited_request is not None)
        super().__init__(plan, self.window, meter, owner, latecomers)
        self._request, self._is_eager = settings.request_id, settings.eager
        self._vocabulary = plan.vocabulary
        self._saw_request = False
        self._settings, self._selection = settings, plan.selection
        limits, halt = (settings.max_bytes, plan.min_free_bytes), functools.partial(owner.halt, self)
        self._fingerprinter = fingerprinter
        writing = (self.window, plan.selection, budget, meter, *limits, open_folder, halt, fingerprinter)
        if settings.trigger and plan.ballot:
            self.writer: Writer = WatchingWriter(settings.trigger, plan.ballot, plan.rank, *writing)
        else:
            self.writer = Writer(*writing)
        self._step_class = SummarizingStep if settings.mode == "stats" else WatchedStep if settings.trigger else Step
        self.deadline = time.monotonic() + (settings.max_seconds or math.inf)
        self.problems = list(plan.problems)
        self._wanted_steps = plan.settings.steps
        self._budget = budget
        self._expected_paths = plan.expected_paths
        self._silence = Silence(plan.expected_paths, self.window)
        self._ahead: Step | None = None
        self.stopped_at_rest = self._is_finished = False
        self.disabled_as: Literal["replaced", "failed"] | None = None
        self._preludes: set[object] = set()
        """The modules and dumps that have been seen to come before the root."""
        self._last_step: Step | None = None
        self._told_late: str | None = None
        self._waits_for_disk = waits_for_disk
        cuda.watch_replays(self._note_replay)

    @property
    def is_still_capturing(self) -> bool:
        """Though its last step has begun, a gradient or a trigger's verdict is to come."""
        is_training = self._training is not None and any(step.first_pass for step in list(self.open_steps))
        return is_training or self._settings.trigger is not None

    @property
    def late_problem(self) -> str | None:
        """What has been lost since the rank's own files were finished."""
        problem = self.latecomers.problem
        return problem if self._is_finished and problem != self._told_late else None

    def update_hooks(self, counter: int, *, runs_eagerly: bool) -> None:
        """Compiled code is compiled again if it meets a hook, so with `eager` they are there for those steps alone."""
        if (self._is_eager and not runs_eagerly) or (not self.open_steps and self._skips(counter)):
            self._unhook()
        else:
            self._hook()

    def remove_hooks(self) -> None:
        self._unhook()
        cuda.unwatch_replays(self._note_replay)
        # The agent keeps finished recorders for their reports, and they must not keep the model alive.
        self._sites, self.root = {}, None
        if self._training is not None:
            self._training.finish()

    def seal(self, start: int) -> None:
        self.window.seal(start)
        if self.window.start is not None:
            self.writer.release()

    def stop(self, before: int, reason: StopReason) -> None:
        """No gradient is taken from now on, so a step that awaits one is left out, unless it is the only one."""
        self.window.halt(before, reason)
        self.writer.is_hurried |= reason == "detached"
        if (training := self._training) is not None and reason != "triggered" and not training.is_stopped:
            training.is_stopped = True
            cut = (step for step in self.open_steps if step.first_pass and (step.running or training.awaits(step)))
            if reason not in ("closed", "detached") and (step := next(cut, None)) is not None:
                if self.window.index(step.counter):
                    self.window.halt(step.counter, reason)
                else:
                    step.note_problem(CUT_OFF)

    def is_waiting(self, step: Step) -> bool:
        return self._training is not None and self._training.is_waiting(step)

    def step_ahead(self, counter: int) -> Step | None:
        """A step that has not begun, for what runs before the root does."""
        if self._ahead is None and self._request is None and self.window.covers(counter) and not self._skips(counter):
            self._ahead = self._new_step(counter)
        return self._ahead

    def begin_step(self, counter: int, described: EngineStep, *, runs_eagerly: bool) -> Step | None:
        self.latecomers.expect_optimizer(set())
        for earlier in self.open_steps:
            if earlier.first_pass and earlier.ended:
                earlier.first_pass.end()
        is_wanted = self._request is None or described.holds(self._request)
        if not ((is_wanted or not self.window.is_selective) and self.window.admit(counter)) or self._skips(counter):
            return None
        step, self._ahead = self._ahead or self._new_step(counter), None
        self._preludes.update(series[0] if isinstance(series, tuple) else series for series in list(step.calls))
        self._last_step = step if is_wanted else None
        self.open_steps.append(step)
        if not is_wanted:
            self.close_step(step)
            return None
        self._saw_request = True
        if self._request is None:
            step.rows = Rows(described) if described.packing is not None else None
        elif described.packing is not None or len(described.requests) > 1:
            may_run_compiled = not runs_eagerly and torch_private.has_compiled_anything()
            step.rows = RequestRows(described, self._request, self._vocabulary, may_run_compiled=may_run_compiled)
        if self._is_eager and not runs_eagerly:
            step.note_problem(_TOO_LATE)
        return step

    def may_keep(self, step: Step, *, is_its_pass: bool) -> bool:
        """Whether what this thread does now is the wanted request's, or can be cut down to it."""
        if self._request is None:
            return True
        if isinstance(step.rows, RequestRows):
            return step.rows.claimant in (None, self._request)
        return is_its_pass if (request := current_request()) is None else request == self._request

    def note_silence(self, step: Step) -> None:
        """As a step's forward pass ends."""
        if self.root is not None:
            self._silence.note(step)

    def close_step(self, step: Step) -> None:
        """A step that is inside its forward pass, or awaits its backward pass, is closed when that is over."""
        step.ended = True
        if not step.running and step in self.open_steps and not self.is_waiting(step):
            if self._training is not None:
                self._training.close(step)
            self.open_steps.remove(step)
            step.flush(close=True)

    def note_late_dump(self, name: str, tags: dict[str, Any]) -> None:
        step, tags = self._last_step, {**(current_tags() or {}), **plain_tags(tags)}
        layer_id = tags.get("layer_id") if type(tags.get("layer_id")) is int else None
        entry = Entry(name, "manual", 0, None, None, layer_id, None, 0, tags)
        is_ours = step is not None and name not in self._preludes and self.may_keep(step, is_its_pass=False)
        if is_ours and self._selection.selects(entry, self.window.steps - 1):
            self.latecomers.note("a dump" if self._request else f"the dump {name[:200]!r}")

    def finish(self, counter: int, *, may_linger: bool = False) -> None:
        """With `may_linger`, no later step has begun, so the last one may yet turn out not to be over."""
        has_final_weights = self._keep_final_weights(counter)
        step, sites = self._last_step, list(self._sites.values())
        self.remove_hooks()
        if not (may_linger and step is not None and self.window.stop_reason == "steps" and not self._settings.trigger):
            self.latecomers.stop()
        elif not torch_private.has_compiled_anything():  # Compiled code is compiled again if it meets a hook.
            due = set(self._expected_paths) - self._preludes - step.calls.keys()
            is_ours = functools.partial(self.may_keep, step, is_its_pass=False)
            self.latecomers.expect_calls((site for site in sites if site.info.path in due), is_ours)
        self._told_late, self._is_finished = self.latecomers.problem, True
        for step in filter(None, (*self.open_steps, self._ahead)):
            step.note_problem(CUT_OFF)
            step.flush()
        problems = [*self.problems, *filter(None, [self._told_late])]
        reason, steps = self.window.stop_reason, self.window.steps
        disabled_as = self.disabled_as if reason == "disabled" else None
        # A replica that got no request is called off, a watch ends at its user's will, and a fault has its own words.
        is_excused = reason == "disabled" and (not steps or self._settings.trigger or disabled_as == "failed")
        if self._wanted_steps and steps < self._wanted_steps and reason in _CUT_SHORT and not is_excused:
            why = in_words(disabled_as or reason)
            problems.append(f"stopped after {steps} of {counted(self._wanted_steps, 'step')}: {why}.")
        never_ran = self._silence.never_ran(self.observer.called)
        if self._request is not None and self.window.is_selective and not self._saw_request:
            problems.append(f"no step held the request {self._request!r}. Send it with that id while capture is on.")
        if steps and self._saw_request:
            keeps_first_step = self._settings.trigger is None and not self._selection.skips(0)
            problems += self._silence.at_the_end(never_ran, keeps_first_step=keeps_first_step)
            problems += self._unmet_settings()
        end = End(steps, reason, problems, self.stopped_at_rest, never_ran)
        end.disabled_as, end.final_weights = disabled_as, has_final_weights
        self.writer.finish(end)

    def _keep_final_weights(self, counter: int) -> bool:
        """A step's update shows in the next step's weights, and the last step has no next."""
        if self._training is None or not self._training.has_trained or self._settings.trigger or not self.window.steps:
            return False
        if self.window.end == counter and not self.open_steps:
            step = self._step_class(counter, self._budget, self.writer.submit, self._make_room)
            self._training.read_final_weights(step)
            step.flush(close=True)
        return True

    def _skips(self, counter: int) -> bool:
        return self._selection.skips(self.window.index(counter))

    def _unmet_settings(self) -> Iterator[str]:
        if self._settings.grads and self._training and not self._training.saw_backward:
            yield '"grads" was on, and no backward pass went through what was captured. Run one while capture is on.'
        if self._operators and self._operators.is_idle:
            yield '"ops" was on, and no operator was selected. Filter by `module` or `layer_id`, which they share.'

    @property
    def _make_room(self) -> Callable[[], None] | None:
        return self._flush_all if self._waits_for_disk else None

    def _new_step(self, counter: int) -> Step:
        if self._fingerprinter is not None:
            self._fingerprinter.begin()
        step = self._step_class(counter, self._budget, self.writer.submit, self._make_room)
        # A reentrant checkpoint around the root turns autograd off for its first pass.
        is_training = self.root and self.root.module.training and not torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or is_training:
            step.first_pass = FirstPass()
        if self._training is not None:
            self._training.begin(step)
        return step

    def _note_replay(self) -> None:
        for step in list(self.open_steps):
            step.replayed_a_graph |= bool(step.running)

    def _flush_all(self) -> None:
        for step in list(self.open_steps):
            step.flush()
