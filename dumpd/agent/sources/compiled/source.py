"""Turns what taps report into steps and observed calls, where no Python frame spans a module's call."""

import threading
from typing import Any

from torch import nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.interception import Call
from dumpd.agent.runtime.sites import find_sites
from dumpd.agent.session.captures import Captured
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.taps import Tap
from dumpd.agent.sources.module_values import OpenCall


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[nn.Module, Captured, OpenCall]] = []
        self.began_step = False


class GraphCalls:
    def __init__(self, model: nn.Module, tracker: Tracker) -> None:
        self._tracker = tracker
        self._root = model
        self._calls = _Calls()
        # A compiled root's own forward is the way into the graph, and the tracker sees it.
        modules = [site.module for site in find_sites(model, sees_compiled=True) if not site.obstacle]
        self._taps = [Tap(each, self) for each in modules if each is not model or not torch_private.is_compiled(each)]

    def remove(self) -> None:
        for tap in self._taps:
            tap.remove()

    def around(self, module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        captured = None if module is self._root else self._tracker.current()
        if captured is None or (site := captured[0].site_of(module)) is None:
            return call(*args, **kwargs)
        return captured[0].around(site, call, args, kwargs)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is self._root:
            self._end_step()  # A graph that raised never left.
            self._calls.began_step = self._tracker.enter_step()
        if (captured := self._tracker.current()) is not None and (site := captured[0].site_of(module)) is not None:
            self._calls.open.append((module, captured, captured[0].enter(captured[1], site, args, kwargs)))

    def leave(self, module: nn.Module, result: Any) -> None:
        if self._calls.open and self._calls.open[-1][0] is module:
            _, (recorder, step), call = self._calls.open.pop()
            recorder.observer.leave(step, call, result)
        if module is self._root:
            self._end_step()

    def _end_step(self) -> None:
        while self._calls.open:
            _, (recorder, step), call = self._calls.open.pop()
            recorder.observer.abandon(step, call, "an error")
        if self._calls.began_step:
            self._calls.began_step = False
            self._tracker.leave_step()
