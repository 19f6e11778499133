"""Finds the steps of a model that Dynamo has traced into a compiled function, so that no `forward` is ever called."""

import contextlib
import enum
import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_functions as dynamo
from dumpd.agent.runtime.interception import Around, Call, CallInterception
from dumpd.agent.runtime.tags import current_request
from dumpd.agent.runtime.torch_private_autograd import backward_task
from dumpd.agent.runtime.torch_private_frames import CAN_STEP_OUT
from dumpd.agent.runtime.torch_private_functions import WrappedCall
from dumpd.agent.session.containment import contained
from dumpd.agent.session.eager import hold_eager
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.traced_pass import TracedPass, rehearsed
from dumpd.agent.sources.compiled.wrappers import CompiledWrappers


class _Use(enum.Enum):
    """What a compiled function has been seen to do with the model."""

    NONE = enum.auto()
    CALLS = enum.auto()
    """It calls the root from between its graphs."""
    TRACES = enum.auto()
    """Its graphs have the model's code, and their guards fail if they meet an interception."""


class _FunctionCall:
    """A thread's outermost call of a compiled function."""

    def __init__(self, function: object, wrapped: WrappedCall, left_pass_at: float) -> None:
        self.function, self.wrapped, self.left_pass_at = function, wrapped, left_pass_at
        self.undo = contextlib.ExitStack()
        self.is_hidden = self.is_eager = False
        self.traced: TracedPass | None = None
        self.forward: FrameType | None = None
        """The frame of the root's `forward`, if that was compiled in pieces and called past any interception."""


class _PerThread(threading.local):
    call: _FunctionCall | None = None


class CompiledFunctions:
    """A pass begins with a graph that has the root's code and takes its weights, and ends with the function's call."""

    def __init__(
        self, tracker: Tracker, wrappers: CompiledWrappers, roots: Sequence[nn.Module], around_root: Around
    ) -> None:
        """`roots` are the model and those inside it that may run in its place."""
        self._tracker, self._wrappers, self._around_root = tracker, wrappers, around_root
        self._roots = list(map(weakref.ref, roots))
        self._classes = {type(torch_private.unwrapped(each)) for each in roots}
        self._forwards = {id(dynamo.forward_code(each)) for each in self._classes}
        self._traces = dynamo.ForwardTraces(self._classes)
        self._uses: weakref.WeakKeyDictionary[object, _Use] = weakref.WeakKeyDictionary()
        self._hides: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()
        self._has_root: weakref.WeakKeyDictionary[object, bool | None] = weakref.WeakKeyDictionary()
        """For each graph. It is None for the other functions that Dynamo leaves alone."""
        self._thread = _PerThread()
        self._follows_graphs = False
        if CAN_STEP_OUT:
            dynamo.FUNCTION_ENTRIES.add(self._on_function)

    @property
    def is_in_one(self) -> bool:
        return self._thread.call is not None

    def remove(self) -> None:
        self._follows_graphs = True  # A call that is being entered must not patch torch again.
        dynamo.FUNCTION_ENTRIES.discard(self._on_function)
        dynamo.GRAPH_ENTRIES.discard(self._on_graph)
        dynamo.COMPILATIONS.discard(self._around_compilation)

    def give_up(self, error: Exception) -> None:
        self._tracker.give_up(error)

    def _on_function(self, function: object, hooks: list[Any], frame: FrameType) -> list[Any]:
        tracker = self._tracker
        if tracker.only_engine_steps or tracker.thread.is_in_pass or tracker.thread.is_warming_up or self.is_in_one:
            return hooks
        if not WrappedCall.is_held_by(frame) or backward_task() >= 0 or torch_private.is_dynamo_at_work():
            return hooks
        self._thread.call = call = _FunctionCall(function, WrappedCall(frame), tracker.thread.left_pass_at)
        self._enter(call)
        return [lambda: self._leave, *hooks]

    @contained
    def _enter(self, call: _FunctionCall) -> None:
        tracker, use = self._tracker, self._uses.get(call.function)
        if not (self._follows_graphs or tracker.is_tapped):
            self._follows_graphs = True
            dynamo.GRAPH_ENTRIES.add(self._on_graph)
            dynamo.COMPILATIONS.add(self._around_compilation)
        if use is not _Use.NONE and self._is_next_step_eager():  # It will be too late once the root is reached.
            call.is_eager = True
            call.undo.callback(hold_eager, call, on=False)
            hold_eager(call, on=True)
        elif not tracker.is_tapped and (use is _Use.TRACES or (use is None and self._may_trace(call))):
            self._hide_until_left(call)

    @contained
    def _leave(self) -> None:
        call, self._thread.call = self._thread.call, None
        assert call is not None
        with call.undo:
            if call.traced is not None:
                call.traced.end(call.wrapped)
        if not self._has_run_the_model(call):
            self._uses.setdefault(call.function, _Use.NONE)
        elif not call.is_eager and self._uses.get(call.function) is not _Use.TRACES:
            self._uses[call.function] = _Use.CALLS

    def _is_next_step_eager(self) -> bool:
        eager, steps = self._tracker.eager, self._tracker.steps
        if not steps.next_pass_begins_a_step:
            return eager.is_on
        return any(each.would_take(steps.count, current_request()) for each in list(eager.captures))

    def _may_trace(self, call: _FunctionCall) -> bool:
        """For a function that is new to dumpd. It may have been compiled before, and its frames are not known."""
        if any(torch_private.is_its_call(root, call.wrapped.function) for root in self._live_roots()):
            return False
        return self._traces.are_anywhere()

    def _around_compilation(self, run: Call, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (call := self._thread.call) is None or call.is_hidden or self._tracker.thread.is_in_pass:
            return run(compiler, *args, **kwargs)
        with contextlib.ExitStack() as undo:
            self._hide(undo)
            compiled = run(compiler, *args, **kwargs)
        self._stay_hidden_if_needed(call, compiled, args[0])
        return compiled

    @contained
    def _stay_hidden_if_needed(self, call: _FunctionCall, compiled: object, frame: object) -> None:
        """Otherwise the frame would be compiled again at each call."""
        if dynamo.is_invalid_already(compiled, frame):
            self._uses[call.function] = _Use.TRACES
            self._hide_until_left(call)

    def _hide_until_left(self, call: _FunctionCall) -> None:
        if not call.is_hidden:
            call.is_hidden = True
            self._hide(call.undo)

    @contained
    def _hide(self, undo: contextlib.ExitStack) -> None:
        """Leaves the model as Dynamo would find it without dumpd."""
        tracker = self._tracker
        undo.enter_context(self._wrappers.lifted())
        if (model := tracker.model()) is not None and torch_private.is_call_skipped_by_dynamo(model):
            undo.callback(CallInterception(model, self._around_hidden_root).remove)
        is_in_use = any(step.holds for capture in list(tracker.captures.active) for step in list(capture.open_steps))
        if not (tracker.is_called_compiled or is_in_use):
            undo.callback(self._restore_hooks, tracker.thread.left_pass_at)
            self._wrappers.note_call(is_compiled=True)

    def _restore_hooks(self, left_pass_at: float) -> None:
        if self._tracker.thread.left_pass_at == left_pass_at and not self._tracker.steps.running_passes:
            self._wrappers.note_call(is_compiled=False)

    def _around_hidden_root(self, run: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another thread may call the model meanwhile, and so may the function, from between its graphs."""
        if (call := self._thread.call) is not None and backward_task() < 0:
            self._end_traced_pass(call)
        return run(*args, **kwargs) if self._tracker.thread.is_in_pass else self._around_root(run, args, kwargs)

    def _on_graph(self, graph: object, callback: object, frame: FrameType) -> object:
        call = self._thread.call
        if call is not None and (call.traced or not self._tracker.thread.is_in_pass) and WrappedCall.is_held_by(frame):
            self._before_graph(call, graph, WrappedCall(frame))
        return callback

    @contained
    def _before_graph(self, call: _FunctionCall, graph: object, wrapped: WrappedCall) -> None:
        if graph not in self._has_root:
            self._has_root[graph] = self._study(call, wrapped)
        if (has_root := self._has_root[graph]) is None or backward_task() >= 0:
            return
        if has_root:
            self._uses[call.function] = _Use.TRACES
            self._hide_until_left(call)
        forward = self._running_forward(call, wrapped.frame)
        is_new_pass = has_root if forward is None else forward is not call.forward
        if is_new_pass and self._takes_our_weights(wrapped.args):
            is_first = not self._has_run_the_model(call)
            self._end_traced_pass(call)
            self._wrappers.note_call(is_compiled=True)
            call.forward, call.traced = forward, TracedPass(self._tracker, self._live_roots())
            call.traced.begin(call.wrapped if is_first else None)
            if call.function not in self._hides or not is_first:
                self._hides[call.function] = call.traced.what_is_hidden(call.wrapped if is_first else None)
            self._tracker.compiled_function_hides = self._hides[call.function]

    def _study(self, call: _FunctionCall, graph: WrappedCall) -> bool | None:
        """Whether a new graph has the root's code. If another branch has, its guards must not meet dumpd either."""
        if (code := dynamo.code_of_graph(graph)) is None:
            return None
        if self._traces.are_in_a_version_of(code):
            self._uses[call.function] = _Use.TRACES
        guards = dynamo.guards_of(code)
        return self._traces.are_in(guards) or self._runs_unguarded(call, guards, graph)

    @contained
    def _end_traced_pass(self, call: _FunctionCall) -> None:
        traced, call.traced = call.traced, None
        if traced is not None:
            traced.end(None)

    def _running_forward(self, call: _FunctionCall, frame: FrameType) -> FrameType | None:
        """The outermost, since the root's class may be that of its parts too."""
        found, caller = None, frame.f_back
        while caller is not None and caller is not call.wrapped.frame:
            if id(dynamo.original_code(caller.f_code)) in self._forwards:
                found = caller
            caller = caller.f_back
        return found

    def _runs_unguarded(self, call: _FunctionCall, guards: list[str], graph: WrappedCall) -> bool:
        """A program may have Dynamo leave out its guards on modules. Only the function's own code can tell then."""
        if self._has_run_the_model(call) or any(dynamo.instances_in(guards, each) for each in self._classes):
            return False
        return self._takes_our_weights(graph.args) and rehearsed(call.wrapped, self._live_roots()).is_known

    def _has_run_the_model(self, call: _FunctionCall) -> bool:
        return call.traced is not None or self._tracker.thread.left_pass_at != call.left_pass_at

    def _takes_our_weights(self, inputs: tuple[Any, ...]) -> bool:
        """Another model of the same class runs the same code."""
        if (model := self._tracker.model()) is None:
            return False
        if dynamo.freezes_weights() or next(nn.Module.named_parameters(model), None) is None:
            return True
        weights = (each for _, each in nn.Module.named_parameters(model))
        if nn.Parameter in map(type, inputs):
            return not set(map(id, inputs)).isdisjoint(map(id, weights))
        # `functional_call` puts plain tensors in their place.
        given, shapes = set(map(id, inputs)), {each.shape for each in inputs if type(each) is Tensor}
        own = list(weights)
        return not given.isdisjoint(map(id, own)) or shapes >= {each.shape for each in own}

    def _live_roots(self) -> list[nn.Module]:
        return [root for reference in self._roots if (root := reference()) is not None]
