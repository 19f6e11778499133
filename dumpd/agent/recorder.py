"""One capture on one rank, from arming to its last file. The tracker's lock guards every method that changes it."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from dumpd.agent import cuda
from dumpd.agent import torch_private_autograd as autograd
from dumpd.agent.budget import Budget
from dumpd.agent.deep_observer import DeepObserver
from dumpd.agent.interception import Call, CallInterception
from dumpd.agent.meter import Meter
from dumpd.agent.observer import Observer, OpenCall
from dumpd.agent.packing import EngineStep
from dumpd.agent.passes import FirstPass, Occasion
from dumpd.agent.plan import Plan
from dumpd.agent.rows import Rows
from dumpd.agent.sites import HOW_TO_SEE_COMPILED, Site
from dumpd.agent.step import Step, describe
from dumpd.agent.summarizing_step import SummarizingStep, WatchedStep
from dumpd.agent.tags import current_request
from dumpd.agent.watching_writer import WatchingWriter
from dumpd.agent.window import Window
from dumpd.agent.writer import Writer
from dumpd.protocol.names import counted, listing
from dumpd.store.rank_writer import RankWriter
from dumpd.store.records import End, StopReason

CUT_OFF = "the capture ended in the middle of it."
_CUT_SHORT = {
    "detached": "its process ended or dumpd was detached",
    "max_bytes": "it reached max_bytes",
    "max_seconds": "it reached max_seconds",
}
_TOO_LATE = 'it ran compiled, since the capture was sealed too late for "eager". Capture again.'


class Owner(Protocol):
    """What a recorder needs of the tracker."""

    def current(self) -> "tuple[Recorder, Step] | None": ...

    def hold(self, step: Step) -> None: ...

    def release(self, recorder: "Recorder", step: Step) -> None: ...

    def halt(self, recorder: "Recorder", reason: StopReason, step: int | None) -> None: ...


class Recorder:
    def __init__(
        self,
        plan: Plan,
        first: int,
        budget: Budget,
        meter: Meter,
        open_folder: Callable[[], RankWriter],
        owner: Owner,
        *,
        waits_for_disk: bool,
    ) -> None:
        settings = plan.settings if waits_for_disk else plan.settings.with_default_limits()
        self.root = plan.root
        self.window = Window(first, settings.steps, is_selective=plan.awaited_request is not None)
        self._request, self._is_eager = settings.request_id, settings.eager
        self._saw_request = False
        is_training = settings.grads or settings.params
        deep = DeepObserver(plan, self.window, self._held) if is_training or settings.ops else None
        self.observer = deep or Observer(plan, self.window)
        self._training = deep.training if deep and is_training else None
        self._operators = deep.operators if deep and settings.ops else None
        self._settings, self._selection = settings, plan.selection
        limits, halt = (settings.max_bytes, plan.min_free_bytes), functools.partial(owner.halt, self)
        writing = (self.window, plan.selection, budget, meter, *limits, open_folder, halt)
        if settings.trigger and plan.ballot:
            self.writer: Writer = WatchingWriter(settings.trigger, plan.ballot, plan.rank, *writing)
        else:
            self.writer = Writer(*writing)
        self._step_class = SummarizingStep if settings.mode == "stats" else WatchedStep if settings.trigger else Step
        self.deadline = time.monotonic() + (settings.max_seconds or math.inf)
        self.open_steps: list[Step] = []
        self._sites = {id(site.module): site for site in plan.hooked}
        self.problems = list(plan.problems)
        self._meter = meter
        self._wanted_steps = plan.settings.steps
        self._budget = budget
        self._owner = owner
        self._paths = plan.expected_paths
        self._ahead: Step | None = None
        self.stopped_at_rest = False
        self._waits_for_disk = waits_for_disk
        self._hooks: list[CallInterception] | None = None
        cuda.watch_replays(self._note_replay)

    @property
    def is_still_capturing(self) -> bool:
        """Though its last step has begun, a gradient or a trigger's verdict is to come."""
        is_training = self._training is not None and any(step.first_pass for step in list(self.open_steps))
        return is_training or self._settings.trigger is not None

    def site_of(self, module: nn.Module) -> Site | None:
        return self.root if self.root and self.root.module is module else self._sites.get(id(module))

    def update_hooks(self, counter: int, *, runs_eagerly: bool) -> None:
        """Compiled code is compiled again if it meets a hook, so with `eager` they are there for those steps alone."""
        if (self._is_eager and not runs_eagerly) or (not self.open_steps and self._skips(counter)):
            self._unhook()
        elif self._hooks is None:
            sites = self._sites.values()
            self._hooks = [CallInterception(site.module, functools.partial(self.around, site)) for site in sites]

    def remove_hooks(self) -> None:
        self._unhook()
        cuda.unwatch_replays(self._note_replay)
        # The agent keeps finished recorders for their reports, and they must not keep the model alive.
        self._sites, self.root = {}, None
        if self._training is not None:
            self._training.finish()

    def _unhook(self) -> None:
        for hook in self._hooks or ():
            hook.remove()
        self._hooks = None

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

    def recomputed_step(self) -> Step | None:
        node, _ = autograd.running_node()
        return next((step for step in list(self.open_steps) if step.first_pass and step.first_pass.made(node)), None)

    def step_ahead(self, counter: int) -> Step | None:
        """A step that has not begun, for what runs before the root does."""
        if self._ahead is None and self._request is None and self.window.covers(counter) and not self._skips(counter):
            self._ahead = self._new_step(counter)
        return self._ahead

    def begin_step(self, counter: int, described: EngineStep, *, runs_eagerly: bool) -> Step | None:
        for earlier in self.open_steps:
            if earlier.first_pass and earlier.ended:
                earlier.first_pass.end()
        is_wanted = self._request is None or described.holds(self._request)
        if not ((is_wanted or not self.window.is_selective) and self.window.admit(counter)) or self._skips(counter):
            return None
        step, self._ahead = self._ahead or self._new_step(counter), None
        self.open_steps.append(step)
        if not is_wanted:
            self.close_step(step)
            return None
        self._saw_request = True
        if described.packing is not None or (self._request is not None and len(described.requests) > 1):
            step.rows = Rows(described, self._request)
        if self._is_eager and not runs_eagerly:
            step.note_problem(_TOO_LATE)
        return step

    def may_keep(self, step: Step, *, is_its_pass: bool) -> bool:
        """Whether what this thread does now is the wanted request's, or can be cut down to it."""
        if self._request is None or step.rows is not None:
            return True
        return is_its_pass if (request := current_request()) is None else request == self._request

    def note_silence(self, step: Step) -> None:
        """As a step's forward pass ends. Without a sign of a graph, a module may simply not have been needed."""
        if self.root is None or (step.calls[""] and not step.replayed_a_graph):
            return
        if silent := [path for path in self._paths if not step.calls[path]] or ([] if step.calls[""] else ["the root"]):
            step.note_problem(
                f"{counted(len(silent), 'selected module')} ({listing(silent, 4)}) stayed silent, since a CUDA graph "
                'or a compiled one ran in their place. Set "eager": true, or turn the graphs off.'
            )

    def close_step(self, step: Step) -> None:
        """A step that is inside its forward pass, or awaits its backward pass, is closed when that is over."""
        step.ended = True
        if not step.running and step in self.open_steps and not self.is_waiting(step):
            if self._training is not None:
                self._training.close(step)
            self.open_steps.remove(step)
            step.flush(close=True)

    def finish(self) -> None:
        self.remove_hooks()
        for step in filter(None, (*self.open_steps, self._ahead)):
            step.note_problem(CUT_OFF)
            step.flush()
        problems = list(self.problems)
        reason, steps = self.window.stop_reason, self.window.steps
        if self._wanted_steps and steps < self._wanted_steps and reason in _CUT_SHORT:
            problems.append(f"stopped after {steps} of {counted(self._wanted_steps, 'step')}: {_CUT_SHORT[reason]}.")
        never_ran = [path for path in self._paths if path not in self.observer.called]
        if self._request is not None and self.window.is_selective and not self._saw_request:
            problems.append(f"no step held the request {self._request!r}. Send it with that id while capture is on.")
        elif steps and never_ran and never_ran == self._paths and self._saw_request:
            problems.append(
                f"all {counted(len(never_ran), 'selected module')} ({listing(never_ran, 4)}) stayed silent: they were "
                f"not needed, or ran inside a fused kernel or a graph. For a graph: {HOW_TO_SEE_COMPILED}."
            )
        if steps and self._saw_request:
            problems += self._unmet_settings()
        self.writer.finish(End(steps, reason, problems, self.stopped_at_rest, never_ran))

    def observe(
        self,
        step: Step,
        site: Site,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        repeated: Occasion | None = None,
    ) -> Any:
        """Capture one call of a module, and meter the time that is dumpd's and not the module's."""
        meter, since = self._meter, time.perf_counter()
        begun = (
            self.observer.enter(step, site, args, kwargs, repeated)
            if repeated
            else self.enter(step, site, args, kwargs)
        )
        meter.hook_seconds += time.perf_counter() - since
        try:
            result = call(*args, **kwargs)
        except BaseException as error:
            self.observer.abandon(step, begun, type(error).__name__)
            raise
        since = time.perf_counter()
        self.observer.leave(step, begun, result)
        meter.hook_seconds += time.perf_counter() - since
        return result

    def enter(self, step: Step, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpenCall:
        if site is not self.root or step.calls[""]:
            return self.observer.enter(step, site, args, kwargs)
        if self._training is not None:
            self._training.read_weights(step)
        try:
            if step.rows is not None:
                step.rows.read_packing()
        except Exception as error:
            step.note_problem(f"the engine's adapter could not describe the batch ({describe(error)}).")
        begun = self.observer.enter(step, site, args, kwargs)
        step.add_guides()
        return begun

    def around(self, site: Site, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if autograd.backward_task() >= 0:
            return self._recompute(site, call, args, kwargs)
        current = self._owner.current()
        if current is None or current[0] is not self:
            return call(*args, **kwargs)
        if self.observer.is_inside_a_call:
            return self.observe(current[1], site, call, args, kwargs)
        self._owner.hold(current[1])
        try:
            return self.observe(current[1], site, call, args, kwargs)
        finally:
            self._owner.release(*current)

    def _recompute(self, site: Site, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self.recomputed_step()
        if step is None or step.first_pass is None or (self._training and self._training.is_stopped):
            return call(*args, **kwargs)
        self._owner.hold(step)
        try:
            return self.observe(step, site, call, args, kwargs, step.first_pass.repeat(site.info.path))
        finally:
            self._owner.release(self, step)

    def _held(self, step: Step, action: Callable[[], None]) -> None:
        self._owner.hold(step)
        since = time.perf_counter()
        try:
            if not step.closed:
                action()
        finally:
            self._meter.hook_seconds += time.perf_counter() - since
            self._owner.release(self, step)

    def _skips(self, counter: int) -> bool:
        return self._selection.skips(self.window.index(counter))

    def _unmet_settings(self) -> Iterator[str]:
        if self._settings.grads and self._training and not self._training.saw_backward:
            yield '"grads" was on, and no backward pass went through what was captured. Run one while capture is on.'
        if self._operators and not self._operators.saw_any:
            yield '"ops" was on, and no operator was selected. Filter by `module` or `layer_id`, which they share.'

    def _new_step(self, counter: int) -> Step:
        make_room = self._flush_all if self._waits_for_disk else None
        step = self._step_class(counter, self._budget, self.writer.submit, make_room)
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
