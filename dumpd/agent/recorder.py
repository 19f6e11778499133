"""One capture on one rank, from arming to its last file. The tracker's lock guards every method that changes it."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from dumpd.agent import cuda
from dumpd.agent.budget import Budget
from dumpd.agent.interception import Call, CallInterception
from dumpd.agent.meter import Meter
from dumpd.agent.observer import Observer, OpenCall
from dumpd.agent.packing import EngineStep
from dumpd.agent.plan import Plan
from dumpd.agent.rows import Rows
from dumpd.agent.sites import HOW_TO_SEE_COMPILED, Site
from dumpd.agent.step import Step, describe
from dumpd.agent.tags import current_request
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
        self.observer = Observer(plan.selection, self.window, {"", *(site.info.path for site in plan.hooked)})
        limits, halt = (settings.max_bytes, plan.min_free_bytes), functools.partial(owner.halt, self)
        self.writer = Writer(self.window, plan.selection, budget, meter, *limits, open_folder, halt)
        self.deadline = time.monotonic() + (settings.max_seconds or math.inf)
        self.open_steps: list[Step] = []
        self._sites = {id(site.module): site for site in plan.hooked}
        self._weighted = plan.weighted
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

    def site_of(self, module: nn.Module) -> Site | None:
        return self.root if self.root and self.root.module is module else self._sites.get(id(module))

    def update_hooks(self, *, runs_eagerly: bool) -> None:
        """Compiled code is compiled again if it meets a hook, so with `eager` they are there for those steps alone."""
        if self._is_eager and not runs_eagerly:
            self._unhook()
        elif self._hooks is None:
            sites = self._sites.values()
            self._hooks = [CallInterception(site.module, functools.partial(self.around, site)) for site in sites]

    def remove_hooks(self) -> None:
        self._unhook()
        cuda.unwatch_replays(self._note_replay)
        # The agent keeps finished recorders for their reports, and they must not keep the model alive.
        self._sites, self._weighted, self.root = {}, [], None

    def _unhook(self) -> None:
        for hook in self._hooks or ():
            hook.remove()
        self._hooks = None

    def seal(self, start: int) -> None:
        self.window.seal(start)
        if self.window.start is not None:
            self.writer.release()

    def step_ahead(self, counter: int) -> Step | None:
        """A step that has not begun, for what runs before the root does."""
        if self._ahead is None and self._request is None and self.window.covers(counter):
            self._ahead = self._new_step(counter)
        return self._ahead

    def begin_step(self, counter: int, described: EngineStep, *, runs_eagerly: bool) -> Step | None:
        is_wanted = self._request is None or described.holds(self._request)
        if not ((is_wanted or not self.window.is_selective) and self.window.admit(counter)):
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
        """A step that is still inside the root's forward pass is closed when that returns."""
        step.ended = True
        if not step.running and step in self.open_steps:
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
        self.writer.finish(End(steps, reason, problems, self.stopped_at_rest, never_ran))

    def observe(self, step: Step, site: Site, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Capture one call of a module, and meter the time that is dumpd's and not the module's."""
        meter, since = self._meter, time.perf_counter()
        begun = self.enter(step, site, args, kwargs)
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
        self.observer.weights(step, self._weighted)
        try:
            if step.rows is not None:
                step.rows.read_packing()
        except Exception as error:
            step.note_problem(f"the engine's adapter could not describe the batch ({describe(error)}).")
        begun = self.observer.enter(step, site, args, kwargs)
        step.add_guides()
        return begun

    def around(self, site: Site, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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

    def _new_step(self, counter: int) -> Step:
        return Step(counter, self._budget, self.writer.submit, self._flush_all if self._waits_for_disk else None)

    def _note_replay(self) -> None:
        for step in list(self.open_steps):
            step.replayed_a_graph |= bool(step.running)

    def _flush_all(self) -> None:
        for step in list(self.open_steps):
            step.flush()
