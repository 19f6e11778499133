"""The side of a capture that the serving threads run: it intercepts modules, and gives their calls to the observer."""

import functools
import time
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from dumpd.agent.output.meter import Meter
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.interception import Call, CallInterception
from dumpd.agent.runtime.sites import Site
from dumpd.agent.session.late_activity import Latecomers
from dumpd.agent.session.passes import Occasion
from dumpd.agent.session.step import Step, describe
from dumpd.agent.sources.deep_observer import DeepObserver
from dumpd.agent.sources.module_values import Observer, OpenCall
from dumpd.store.format.records import StopReason


class Owner(Protocol):
    """What a recorder needs of the tracker."""

    def current(self) -> "tuple[CallRecorder, Step] | None": ...

    def hold(self, step: Step) -> None: ...

    def stands_in_here(self, module: nn.Module) -> bool: ...

    def release(self, recorder: Any, step: Step) -> None: ...

    def halt(self, recorder: Any, reason: StopReason, step: int | None) -> None: ...


class CallRecorder:
    def __init__(self, plan: Plan, window: Window, meter: Meter, owner: Owner, latecomers: Latecomers) -> None:
        self.latecomers = latecomers
        settings = plan.settings
        is_training = settings.grads or settings.params
        deep = DeepObserver(plan, window, self._held, latecomers) if is_training or settings.ops else None
        self.observer = deep or Observer(plan, window)
        self._training = deep.training if deep and is_training else None
        self._operators = deep.operators if deep and settings.ops else None
        self.root = plan.root
        self.open_steps: list[Step] = []
        self._sites = {id(site.module): site for site in plan.hooked}
        self._hooks: list[CallInterception] | None = None
        self._meter = meter
        self._owner = owner

    def site_of(self, module: nn.Module) -> Site | None:
        return self.root if self.root and self.root.module is module else self._sites.get(id(module))

    def recomputed_step(self) -> Step | None:
        steps = list(self.open_steps)
        return next((step for step in steps if step.first_pass and step.first_pass.is_being_repeated()), None)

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
        if repeated or site is not self.root:
            begun = self.observer.enter(step, site, args, kwargs, repeated)
        else:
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
        if self._training is not None:
            self._training.read_weights(step)
        try:
            if step.rows is not None:
                names = (*site.parameters, *map(str, range(len(site.parameters), len(args))))
                step.rows.read_packing(dict(zip(names, args, strict=False)) | kwargs)
        except Exception as error:
            # An adapter words its own refusals. Any other error may quote a request.
            why = describe(error) if type(error) is ValueError else type(error).__name__
            step.note_problem(f"the engine's adapter could not describe the batch ({why}).")
        begun = self.observer.enter(step, site, args, kwargs)
        try:
            step.add_guides()
        except Exception as error:
            step.note_problem(f"the step's tokens could not be noted ({describe(error)}).")
        return begun

    def around(self, site: Site, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if autograd.backward_task() >= 0:
            return self._recompute(site, call, args, kwargs)
        current = None if self._owner.stands_in_here(site.module) else self._owner.current()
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

    def _unhook(self) -> None:
        for hook in self._hooks or ():
            hook.remove()
        self._hooks = None

    def _hook(self) -> None:
        if self._hooks is None:
            sites = self._sites.values()
            self._hooks = [CallInterception(site.module, functools.partial(self.around, site)) for site in sites]
