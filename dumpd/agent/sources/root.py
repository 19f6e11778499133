"""Intercepts the root's `forward`, whose calls are the model's steps. Only this runs while nothing is captured."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.inner_models import inner_models_of
from dumpd.agent.runtime.interception import Call, ForwardInterception
from dumpd.agent.runtime.torch_private_frames import CompiledRest
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.functions import CompiledFunctions
from dumpd.agent.sources.compiled.wrappers import CompiledWrappers
from dumpd.agent.sources.cuda_graphs.watch import through_watch, watches
from dumpd.agent.sources.modules.source import ModuleSource


class RootCalls:
    """Tells the tracker of each forward pass, and has the capture of that step observe the root's call."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def install(self, model: nn.Module) -> None:
        tracker, inner_models = self._tracker, inner_models_of(model)
        interceptions = [ForwardInterception(model, self._around_plain_root)]
        for inner in inner_models:
            tracker.inner_models.add(id(inner))
            around = functools.partial(self._around_inner_model, weakref.ref(inner))
            interceptions.append(ForwardInterception(inner, around))
        self._wrappers = CompiledWrappers(tracker, interceptions[0], interceptions[1:], self._around_root)
        self._functions = CompiledFunctions(tracker, self._wrappers, [model, *inner_models], self._around_plain_root)
        tracker.remove_on_close(self._wrappers)
        tracker.remove_on_close(self._functions)
        for each in interceptions:
            tracker.remove_on_close(each)

    def _around_plain_root(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        if type(call) is CompiledRest:  # As after `model.compile()`, and in the decode steps of transformers.
            if tracker.is_tapped:
                return call(*args, **kwargs)
            if not tracker.thread.is_in_pass:
                return self._wrappers.around_compiled_root(call, args, kwargs)
        elif tracker.is_called_compiled and not tracker.thread.is_in_pass:
            self._wrappers.note_call(is_compiled=False)
        return self._around_root(call, args, kwargs)

    def _around_root(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        if watches:
            call = through_watch(tracker.model(), call, may_hook=not (tracker.is_called_compiled or tracker.is_tapped))
        if autograd.backward_task() >= 0:  # A checkpoint around the root repeats its step, and begins no new one.
            again = tracker.captures.recomputed()
            root = None if again is None else again.capture.source(ModuleSource).root
            return call(*args, **kwargs) if root is None else root.around(call, args, kwargs)
        if tracker.only_engine_steps and not tracker.thread.is_in_pass:
            with tracker.warm_up():
                return call(*args, **kwargs)
        if not (tracker.eager.is_on or type(call) is CompiledRest or self._functions.is_in_one):
            tracker.eager.root_is_visible = True
        is_outermost = tracker.enter_pass()
        try:
            captured = tracker.unless_anothers(tracker.thread.captured) if is_outermost else tracker.current()
            if captured is None or (root := captured.capture.source(ModuleSource).root) is None:
                return call(*args, **kwargs)
            return root.observe(captured.step, call, args, kwargs)
        finally:
            if is_outermost:
                tracker.leave_pass()

    def _around_inner_model(
        self, module: Callable[[], Any], call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """An inner model that runs in the root's place is observed twice: as the root, and under its own path."""
        if not self._tracker.runs_as_root(inner := module()) or autograd.backward_task() >= 0:
            return call(*args, **kwargs)
        is_compiled = type(call) is CompiledRest
        if is_compiled and self._tracker.is_tapped:
            return call(*args, **kwargs)
        self._wrappers.note_call(is_compiled=is_compiled)
        return self._around_root(functools.partial(self._under_its_own_path, inner, call), args, kwargs)

    def _under_its_own_path(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        captured = None if self._tracker.is_tapped else self._tracker.current()
        observed = None if captured is None else captured.capture.source(ModuleSource).observed(module)
        return call(*args, **kwargs) if observed is None else observed.around(call, args, kwargs)
