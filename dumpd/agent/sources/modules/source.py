"""Intercepts the modules that a capture's filter can match, and finds the step that each call belongs to."""

import contextlib
from collections.abc import Container
from time import perf_counter
from typing import Any

from torch import nn

from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime.interception import Call, CallInterception, ForwardInterception, Interception
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.torch_private import is_function_mode_on
from dumpd.agent.runtime.torch_private_autograd import backward_task
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.passes import CallContext
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.modules.missed import MissedModules, report_displaced, report_unseen_steps
from dumpd.agent.sources.modules.observers import (
    CallObserver,
    DeepObserver,
    HiddenObserver,
    ResidualObserver,
    RootObserver,
)
from dumpd.agent.sources.modules.values import ModuleValues, OpenCalls
from dumpd.agent.sources.operators.source import OperatorSource
from dumpd.agent.sources.training.source import TrainingSource
from dumpd.store.format.records import End


class ObservedModule:
    """One module's part in one capture."""

    def __init__(
        self,
        values: ModuleValues,
        observer: CallObserver,
        capture: RankCapture,
        tracker: Tracker,
        open_calls: OpenCalls,
        training: TrainingSource | None,
    ) -> None:
        self.values = values
        self.observer = observer
        self._capture = capture
        self._tracker = tracker
        self._meter = tracker.captures.meter
        self._open_calls = open_calls
        self._training = training
        self._is_inner_model = id(values.site.module) in tracker.inner_models

    def hook(self) -> Interception:
        site = self.values.site
        around = self._around_in_operator if site.is_in_operator else self.around
        return (ForwardInterception if site.is_called_by_forward else CallInterception)(site.module, around)

    def around(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one call of the module, and observes it if it belongs to a step of this capture."""
        if backward_task() >= 0:
            return self._recompute(call, args, kwargs)
        if self._is_inner_model and self._tracker.runs_as_root(self.values.site.module):
            return call(*args, **kwargs)  # `RootCalls` observes it.
        if (captured := self._tracker.current()) is None or captured.capture is not self._capture:
            return call(*args, **kwargs)
        if self._open_calls.paths:  # An outer call holds the step already.
            return self.observe(captured.step, call, args, kwargs)
        return self._observe_held(captured.step, call, args, kwargs, None)

    def observe(
        self, step: Step, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None = None
    ) -> Any:
        """Runs one call of the module in that step, and meters the time that is dumpd's and not the module's."""
        observer, began = HiddenObserver(self.observer) if is_function_mode_on() else self.observer, perf_counter()
        open_call = observer.enter(step, args, kwargs, repeated)
        self._meter.hook_seconds += perf_counter() - began
        try:
            result = call(*args, **kwargs)
        except BaseException as error:
            observer.abandon(step, open_call, type(error).__name__)
            raise
        began = perf_counter()
        observer.leave(step, open_call, result)
        self._meter.hook_seconds += perf_counter() - began
        return result

    def _around_in_operator(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rows = captured.step.rows if (captured := self._tracker.current()) else None
        with rows.in_an_operator() if isinstance(rows, RequestRows) else contextlib.nullcontext():
            return self.around(call, args, kwargs)

    def _recompute(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self._capture.recomputed_step()
        if step is None or step.first_pass is None or (self._training and self._training.is_stopped):
            return call(*args, **kwargs)
        return self._observe_held(step, call, args, kwargs, step.first_pass.repeat(self.values.site.info.path))

    def _observe_held(
        self, step: Step, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None
    ) -> Any:
        self._tracker.captures.hold(step)
        try:
            return self.observe(step, call, args, kwargs, repeated)
        finally:
            self._tracker.captures.release(self._capture, step)


class ModuleSource(Source):
    """Hooks the modules below the root. `RootCalls` and `CompiledCalls` bring it the calls that need no hook."""

    def __init__(
        self,
        plan: Plan,
        capture: RankCapture,
        tracker: Tracker,
        open_calls: OpenCalls,
        training: TrainingSource | None,
        operators: OperatorSource | None,
    ) -> None:
        paths = {"", *(site.info.path for site in plan.hooked)}
        engines = adapters.active()

        def observed(site: Site) -> ObservedModule:
            values = ModuleValues(site, capture, open_calls, is_parent_observed=site.info.parent in paths)
            observer: CallObserver = values
            if training or operators:
                observer = DeepObserver(values, open_calls, training, operators)
            if residual := adapters.ask(lambda engine: engine.residual_of(site.module), engines):
                observer = ResidualObserver(observer, values, residual)
            outer = RootObserver(observer, site, training) if site is plan.root else observer
            return ObservedModule(values, outer, capture, tracker, open_calls, training)

        self.root = None if plan.root is None else observed(plan.root)
        self._modules = {id(site.module): observed(site) for site in plan.hooked}
        self._capture = capture
        self._tracker = tracker
        self._needs_hooks = not tracker.is_tapped
        self._hooks: list[Interception] = []
        self._missed = MissedModules(plan, capture.window)

    def observed(self, module: nn.Module) -> ObservedModule | None:
        """Finds a module below the root, unless the filter cannot match it."""
        return self._modules.get(id(module))

    @property
    def _is_all_compiled(self) -> bool:
        return self._tracker.is_called_compiled and not self._capture.settings.eager

    def install(self) -> None:
        if self._is_all_compiled:
            self.remove()
        elif self._needs_hooks and not self._hooks:
            self._hooks = [each.hook() for each in self._modules.values()]

    def note_called(self, paths: Container[object]) -> None:
        """For the modules of a CUDA graph, whose replay passes their hooks by."""
        for each in self._modules.values():
            each.values.was_called |= each.values.site.info.path in paths

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def end_forward(self, step: Step) -> None:
        if self.root is not None:
            self._missed.note(step, is_all_compiled=self._is_all_compiled)

    def finish(self, end: End, counter: int) -> None:
        capture, every = self._capture, [each.values for each in self._modules.values()]
        self.remove()
        # Compiled code is compiled again if it meets a hook.
        if capture.late_activity.is_watching and not torch_private.has_compiled_anything():
            steps = filter(None, [capture.last_step, capture.request_step, *capture.steps_by_thread.values()])
            expected = set(self._missed.expected_paths) - capture.seen_before_root
            due = {path for step in steps for path in expected - step.calls.keys()}
            sites = (each.site for each in every if each.site.info.path in due)
            capture.late_activity.expect_calls(sites, self._is_late)
        end.never_ran = self._missed.never_ran({each.site.info.path for each in every if each.was_called})
        end.fused = self._missed.fused
        if end.steps and capture.has_captured:
            keeps_first_step = capture.settings.trigger is None and not capture.selector.skips(0)
            end.problems += self._missed.at_the_end(end, keeps_first_step=keeps_first_step)
        tracker = self._tracker
        if self.root is not None and not (capture.settings.eager or tracker.is_tapped or tracker.only_engine_steps):
            end.problems += report_unseen_steps(self.root.values.site.module)
        if self.root is not None and (last := capture.last_step) is not None:
            ceased = [each.site for each in every if each.was_called and each.site.info.path not in last.calls]
            sees_compiled = capture.settings.eager or not self._needs_hooks
            end.problems += report_displaced(self.root.values.site.module, ceased, sees_compiled=sees_compiled)

    def close(self) -> None:
        self.remove()
        self._modules, self.root = {}, None

    def _is_late(self, path: str) -> bool:
        return (step := self._tracker.late_step(self._capture)) is not None and path not in step.calls
