"""Decides when a model's code is being captured into a CUDA graph, and has it noted for that long."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import nn

from dumpd.agent.ownership.tables import Tables
from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime.interception import Call, ForwardInterception
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.tracker import trackers_of
from dumpd.agent.sources.cuda_graphs.notes import GraphNotes
from dumpd.agent.sources.cuda_graphs.noting import Noting


class _PerThread(threading.local):
    noting: Noting | None = None
    users = 0
    is_starting_up = expects_pieces = False


class GraphWatch:
    """One model's. It holds the model weakly, and touches it only while graphs are captured."""

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        self.is_engines = False
        """Whether an engine's adapter has asked for it, so that it outlasts an agent."""
        self._tables = Tables(self.model)
        self._thread = _PerThread()

    @property
    def is_noting(self) -> bool:
        return self._thread.noting is not None

    @contextlib.contextmanager
    def in_graph(self, notes: GraphNotes) -> Iterator[None]:
        """Wraps a graph's capture. Nothing is computed in it, so it is no step."""
        with contextlib.ExitStack() as stack:
            for tracker in trackers_of(self.model()):
                stack.enter_context(tracker.warm_up())
            noting = stack.enter_context(self._noting())
            # Compiled code is compiled again if it meets a hook. So if there is any, hooks wait for the root's call.
            if not (noting.has_hooks or torch_private.has_compiled_anything()):
                stack.enter_context(noting.hooks())
            notes.was_followed = noting.has_hooks
            noting.step.begin_graph(notes)
            stack.callback(noting.end_graph)
            yield

    @contextlib.contextmanager
    def at_start_up(self, bodies: Sequence[nn.Module], *, in_pieces: bool, may_hook: bool) -> Iterator[None]:
        """Wraps the time in which an engine warms up and captures its graphs.

        It calls the `forward` of `bodies` in the root's place. With `in_pieces`, graphs begin inside the root's call.
        """
        with contextlib.ExitStack() as stack:
            noting, model = stack.enter_context(self._noting()), self.model()
            assert model is not None
            if may_hook:  # The warm-ups meet the same hooks, so that nothing is compiled again inside a graph.
                stack.enter_context(noting.hooks())
            for module in (model, *bodies):
                stack.callback(ForwardInterception(module, functools.partial(self.around, module, may_hook)).remove)
            stack.callback(vars(self._thread).update, is_starting_up=False, expects_pieces=False)
            self._thread.is_starting_up, self._thread.expects_pieces = True, in_pieces
            yield

    def around(
        self, module: nn.Module, may_hook: bool, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs a call of the root or of a body, and follows it if it is being captured."""
        thread, noting = self._thread, self._thread.noting
        if noting is None or noting.is_in_pass or not (noting.step.is_in_graph or thread.expects_pieces):
            return call(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._noting())  # The pass may go on in the next graph.
                if may_hook:
                    stack.enter_context(noting.hooks())
                    noting.step.note_followed()
                stack.enter_context(noting.in_pass(module, args, kwargs, lingers=thread.is_starting_up))
            except Exception as error:
                noting.step.note_problem(f"following a pass into a CUDA graph failed with {describe(error)}.")
            return noting.observe_root(call, args, kwargs) if module is self.model() else call(*args, **kwargs)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[Noting]:
        thread = self._thread
        if (noting := thread.noting) is None:
            model = self.model()
            assert model is not None
            noting = thread.noting = Noting(model, self._untouched_tables(model), _bookkeeping())
        thread.users += 1
        try:
            yield noting
        finally:
            thread.users -= 1
            if not thread.users:
                thread.noting = None
                noting.close()

    def _untouched_tables(self, model: nn.Module) -> Tables:
        """They must date from before the first request."""
        if serving := [tracker for tracker in trackers_of(model) if tracker.steps.count]:
            return serving[0].tables
        self._tables.note_start()
        return self._tables


def _bookkeeping() -> Collection[str] | None:
    return adapters.ask(lambda engine: engine.bookkeeping if engine.names_requests else None)


watches: weakref.WeakKeyDictionary[nn.Module, GraphWatch] = weakref.WeakKeyDictionary()


def through_watch(model: nn.Module | None, call: Call, *, may_hook: bool) -> Callable[..., Any]:
    """Gives what the root's caller should run in the place of `call`."""
    if model is None or (watch := watches.get(model)) is None or not watch.is_noting:
        return call
    return lambda *args, **kwargs: watch.around(model, may_hook, call, args, kwargs)
