"""Turns what taps report into forward passes and observed calls, where no Python frame spans a module's call."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.interception import Call
from dumpd.agent.runtime.sites import find_sites
from dumpd.agent.session.capture import RAN_COMPILED
from dumpd.agent.session.step import Step
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.taps import Arguments, Tap, define_operator
from dumpd.agent.sources.modules.observers import CallObserver
from dumpd.agent.sources.modules.source import ModuleSource


class _OpenCall(NamedTuple):
    module: nn.Module
    observer: CallObserver
    step: Step
    call: Any


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[_OpenCall] = []
        self.began_pass = False


class CompiledCalls:
    """Taps every module of a model that was attached with `compiled=True`, and listens to those taps."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._thread = _PerThread()

    def install(self, model: nn.Module, dump: Callable[..., None]) -> None:
        """`dump` is called for each `dumpd.dump` in a graph, when that graph runs."""
        define_operator(dump)
        self._tracker.is_tapped = True
        for site in find_sites(model, sees_compiled=True):
            # A compiled root's own `forward` is the way into the graph, and `RootCalls` sees it.
            if not site.obstacle and not (site.module is model and torch_private.is_compiled(model)):
                self._tracker.remove_on_close(Tap(site.module, self))

    def around(self, module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        captured = None if module is self._tracker.model() else self._tracker.current()
        observed = None if captured is None else captured.capture.source(ModuleSource).observed(module)
        return call(*args, **kwargs) if observed is None else observed.around(call, args, kwargs)

    def enter(self, module: nn.Module, arguments: Callable[[], Arguments]) -> None:
        if is_root := module is self._tracker.model():
            self._end_pass()  # A graph that raised never reported that it had left.
            self._thread.began_pass = self._tracker.enter_pass()
        if (captured := self._tracker.current()) is not None:
            if is_root and self._thread.began_pass and captured.capture.settings.eager:
                captured.step.note_problem(RAN_COMPILED)
            source = captured.capture.source(ModuleSource)
            if (observed := source.root if is_root else source.observed(module)) is not None:
                with self._tracker.captures.meter.timing():
                    call = observed.observer.enter(captured.step, *arguments(), None)
                self._thread.open.append(_OpenCall(module, observed.observer, captured.step, call))

    def leave(self, module: nn.Module, result: Callable[[], Any]) -> None:
        if (calls := self._thread.open) and calls[-1].module is module:
            _, observer, step, call = calls.pop()
            with self._tracker.captures.meter.timing():
                observer.leave(step, call, result())
        if module is self._tracker.model():
            self._end_pass()

    def _end_pass(self) -> None:
        while self._thread.open:
            _, observer, step, call = self._thread.open.pop()
            observer.abandon(step, call, "an error")
        if self._thread.began_pass:
            self._thread.began_pass = False
            self._tracker.leave_pass()
