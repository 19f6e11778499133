"""An observer that also follows each call into its operators and its backward pass. A plain capture has none."""

import threading
from typing import Any

from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime.sites import Site
from dumpd.agent.session.late_activity import Latecomers
from dumpd.agent.session.passes import Occasion
from dumpd.agent.session.step import Step
from dumpd.agent.sources.module_values import Observer, OpenCall
from dumpd.agent.sources.operators import Operators
from dumpd.agent.sources.training.source import Held, Training, WatchedCall
from dumpd.store.format.records import Entry


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[WatchedCall | None, bool]] = []
        """What is awaited of each call's inputs, and whether its operators are being captured."""


class DeepObserver(Observer):
    def __init__(self, plan: Plan, window: Window, held: Held, latecomers: Latecomers) -> None:
        super().__init__(plan, window)
        self.training = Training(plan, self.selects, held, latecomers)
        self.operators = Operators(plan, self.selects)
        self._open = _OpenCalls()

    def enter(
        self, step: Step, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: Occasion | None = None
    ) -> OpenCall:
        was_paused = self.operators.pause()
        begun = super().enter(step, site, args, kwargs, repeated)
        watched = self.training.enter(step, site, begun[1], (*enumerate(args), *kwargs.items()))
        self.operators.resume(was_paused)
        self._open.stack.append((watched, repeated is None and self.operators.enter(step, site)))
        return begun

    def leave(self, step: Step, call: OpenCall, result: Any) -> None:
        watched = self._close_call()
        was_paused = self.operators.pause()
        super().leave(step, call, result)
        self.training.leave(step, *call, watched, result, is_outermost=not self.is_inside_a_call)
        self.operators.resume(was_paused)

    def abandon(self, step: Step, call: OpenCall, error_name: str) -> None:
        self._close_call()
        super().abandon(step, call, error_name)

    def dump(self, step: Step, name: str, value: Any, dims: str | None, own_tags: dict[str, Any]) -> None:
        was_paused = self.operators.pause()
        try:
            super().dump(step, name, value, dims, own_tags)
        finally:
            self.operators.resume(was_paused)

    def _follows(self, step: Step, dumped: Entry) -> bool:
        return self.training.wants_gradient_of(step, dumped)

    def _add_dumped(self, step: Step, entry: Entry, call: Occasion, leaf: Any) -> None:
        super()._add_dumped(step, entry, call, leaf)
        self.training.watch_dump(step, entry, call, leaf)

    def _close_call(self) -> WatchedCall | None:
        watched, has_operators = self._open.stack.pop()
        if has_operators:
            self.operators.leave()
        return watched
