"""One forward pass inside a compiled function. Of the root's values it has those that the function passes through."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from dumpd.agent.runtime.flatten import Lost, flatten
from dumpd.agent.runtime.torch_private_functions import WrappedCall
from dumpd.agent.session.capture import RAN_COMPILED
from dumpd.agent.session.step import Step
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.rehearsal import HIDDEN, RootCall, rehearse
from dumpd.agent.sources.modules.observers import CallObserver, HiddenObserver, RootObserver
from dumpd.agent.sources.modules.source import ModuleSource
from dumpd.agent.sources.training.source import TrainingSource
from dumpd.core.phrases import EAGER

_NO_GRADIENTS = f"a compiled function ran the model, and shows no gradients or operators. Set {EAGER}."
_CALLED_AGAIN = "a compiled function ran the model more than once, so the root's input may be another call's."


class TracedPass:
    """No Python frame spans the root's call, so this keeps what one would."""

    def __init__(self, tracker: Tracker, roots: Sequence[nn.Module]) -> None:
        self._tracker, self._roots = tracker, roots
        self._began = False
        self._root_call = RootCall()
        self._observed: tuple[CallObserver, Step, Any] | None = None

    def begin(self, function: WrappedCall | None) -> None:
        """`function` is None if it has run the model before in this call."""
        tracker = self._tracker
        self._began = tracker.enter_pass()
        if (captured := tracker.unless_anothers(tracker.thread.captured)) is None:
            return
        capture, step, settings = *captured, captured.capture.settings
        if (root := capture.source(ModuleSource).root) is None:
            return
        if settings.eager:
            step.note_problem(RAN_COMPILED)
        elif settings.grads or settings.ops or (settings.params and step.first_pass):
            step.note_problem(_NO_GRADIENTS)
        observer = HiddenObserver(RootObserver(root.values, root.values.site, capture.find_source(TrainingSource)))
        with tracker.captures.meter.timing():
            self._root_call = call = rehearsed(function, self._roots)
            self._observed = observer, step, observer.enter(step, call.args, call.kwargs, None)

    def end(self, function: WrappedCall | None) -> None:
        """`function` is None if it goes on to run the model again."""
        try:
            if self._observed is not None:
                observer, step, call = self._observed
                if function is None and self._root_call.is_known:
                    step.note_problem(_CALLED_AGAIN)
                with self._tracker.captures.meter.timing():
                    result = HIDDEN if function is None else function.result(HIDDEN)
                    observer.leave(step, call, self._root_call.result_within(result))
        finally:
            if self._began:
                self._tracker.leave_pass()

    def what_is_hidden(self, function: WrappedCall | None) -> str | None:
        call = rehearsed(function, self._roots)
        hides_input = any(type(leaf) is Lost for _, leaf in flatten("", (call.args, call.kwargs)))
        return " and ".join(["input"] * hides_input + ["output"] * (not call.places)) or None


def rehearsed(call: WrappedCall | None, roots: Sequence[nn.Module]) -> RootCall:
    return RootCall() if call is None else rehearse(call.function, call.args, call.kwargs, roots)
