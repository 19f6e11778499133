"""Follows one model's forward passes, and tells each thread which captured step it is in, if any."""

import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from dumpd.agent.ownership.tables import Tables
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.tags import current_request
from dumpd.agent.session.capture import CapturedStep, RankCapture
from dumpd.agent.session.captures import ActiveCaptures
from dumpd.agent.session.containment import contained
from dumpd.agent.session.eager import EagerSwitch
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.session.step_counter import QUIET_SECONDS, StepCounter
from dumpd.agent.session.step_paths import StepPaths, kind_of
from dumpd.agent.session.watched_requests import WatchedRequests
from dumpd.store.format.records import StopReason
from dumpd.store.rank_writer import RankWriter

trackers: list["Tracker"] = []
"""Every open tracker of this process. `dump`, `step` and the adapters reach them here."""


class Removable(Protocol):
    """Something that stands between the model and its callers."""

    def remove(self) -> None: ...


@dataclass(eq=False)
class ThreadState:
    """Where one thread stands with one model."""

    is_in_pass: bool = False
    is_warming_up: bool = False
    captured: CapturedStep | None = None
    """The step of its latest forward pass, if that was captured."""
    counter: int = -1
    """The number of that step, whether or not it was captured."""
    left_pass_at: float = -math.inf


class _PerThread(threading.local):
    """Holds one plain object, since each read of a thread-local costs as much as several of an attribute."""

    def __init__(self) -> None:
        self.state = ThreadState()


class Tracker:
    """Joins a model's step counter to its captures. The sources and the adapters tell it of each forward pass.

    It holds the model weakly, so that the garbage collector can free a model that its owner lets go of.
    """

    def __init__(
        self,
        model: nn.Module | None,
        make_sources: "Callable[[Tracker, Plan, RankCapture], Sequence[Source]]",
        *,
        auto_step: bool,
        offline: bool,
        queue_bytes: int,
    ) -> None:
        self.model = weakref.ref(model) if model is not None else lambda: None
        self.has_model = model is not None
        self.steps = StepCounter(auto_step=auto_step)
        self.eager = EagerSwitch()
        self.captures = ActiveCaptures(self.steps, self.eager, queue_bytes)
        self.paths = StepPaths()
        self.watched_requests = WatchedRequests()
        self.tables = Tables(self.model)
        self.only_engine_steps = False
        """Whether a call of the root that no adapter has announced is a warm-up."""
        self.is_tapped = False
        """Whether the model was attached with `compiled=True`, so that its modules need no hooks."""
        self.is_called_compiled = False
        """Whether the root's last call ran its `forward` compiled."""
        self.compiled_function_hides: str | None = None
        """What cannot be captured of the root's values, if a compiled function with the model inside ran last."""
        self.inner_models: set[int] = set()
        """The ids of the models inside a wrapper that may run in the root's place."""
        self.on_next_step: Callable[[], None] | None = None
        self.on_late_activity: Callable[[], None] = lambda: None
        """Is called on a serving thread, when there is more to report of a capture that has ended."""
        self._make_sources = make_sources
        self._auto_step = auto_step
        # With `record` or with manual steps, any activity begins a step. Otherwise only the root does.
        self._begins_on_activity = offline or not auto_step
        self._ended_before = 0
        """`dumpd.step` has ended every step before this one."""
        self._threads = _PerThread()
        self._interceptions: list[weakref.ref[Removable]] = []
        trackers.append(self)

    @property
    def thread(self) -> ThreadState:
        return self._threads.state

    @property
    def may_be_inside_a_graph(self) -> bool:
        """A root that has never been seen to run may be called from compiled code, which hooks would invalidate."""
        is_seen = self.eager.root_is_visible or self.is_called_compiled or self.only_engine_steps or self.is_tapped
        return not is_seen and torch_private.has_compiled_anything()

    def remove_on_close(self, interception: Removable) -> None:
        """Holds it weakly, since it holds its module."""
        self._interceptions.append(weakref.ref(interception))

    def arm(self, plan: Plan, open_folder: Callable[[], RankWriter]) -> RankCapture:
        make_sources, may_hook_now = functools.partial(self._make_sources, self), not self.may_be_inside_a_graph
        return self.captures.arm(
            plan, open_folder, make_sources, self.on_late_activity, self.tables, may_hook_now=may_hook_now
        )

    def close(self, reason: StopReason) -> None:
        """Ends every capture, and leaves the model as it was."""
        with self.captures.lock:
            self.captures.close(reason)
            while self._interceptions:
                if (interception := self._interceptions.pop()()) is not None:
                    interception.remove()
        with contextlib.suppress(ValueError):
            trackers.remove(self)

    def current(self) -> CapturedStep | None:
        """Gives the step that this thread's activity belongs to. A thread that runs no steps joins the latest."""
        thread = self._threads.state
        if thread.is_in_pass and self._auto_step and not thread.is_warming_up:
            captured = thread.captured
        else:
            captured = self._step_to_join(thread)
        return captured if captured is None or captured.capture.request is None else self.unless_anothers(captured)

    def unless_anothers(self, captured: CapturedStep | None) -> CapturedStep | None:
        """With `request_id`, what runs after a request's forward pass, or beside it, may be the next user's."""
        if captured is None:
            return None
        is_its_pass = self._auto_step and self.thread.is_in_pass
        return captured if captured.capture.may_keep(captured.step, is_its_pass=is_its_pass) else None

    def late_step(self, capture: RankCapture) -> Step | None:
        """Gives the step of a finished capture that this thread's activity would have belonged to."""
        thread = self._threads.state
        if thread.is_in_pass or thread.is_warming_up:
            return None
        if capture.request_step is not None and capture.request == current_request():
            return capture.request_step
        step = capture.steps_by_thread.get(thread)
        if step is None and capture.window.end == self.steps.count and not self._keeps_to_its_step(thread, capture):
            step = capture.last_step
        return step if step is not None and capture.may_keep(step, is_its_pass=False) else None

    def runs_as_root(self, module: nn.Module) -> bool:
        """Whether a call of this module now would go past the root's `forward`, and take its place."""
        thread = self._threads.state
        return not (thread.is_in_pass or thread.is_warming_up or self.only_engine_steps) and (
            id(module) in self.inner_models
        )

    @contextlib.contextmanager
    def warm_up(self) -> Iterator[None]:
        """Nothing that this thread runs inside the block is a step."""
        thread = self.thread
        before, thread.is_warming_up = thread.is_warming_up, True
        try:
            yield
        finally:
            thread.is_warming_up = before

    def enter_pass(self, described: EngineStep | None = None) -> bool:
        """Begins a forward pass. Returns whether it is the outermost one, which `leave_pass` must follow."""
        thread, captures = self._threads.state, self.captures
        if thread.is_in_pass or thread.is_warming_up:
            return False
        self._note_path()
        with captures.lock:
            if thread.captured is not None:
                thread.captured.capture.steps_by_thread.pop(thread, None)
            if self.steps.next_pass_begins_a_step:
                if thread.captured is not None:
                    captures.close_step(thread.captured)
                self._begin_step(described)
            self.steps.begin_pass()
            thread.is_in_pass, thread.captured, thread.counter = True, captures.latest, self.steps.count - 1
            if thread.captured is not None:
                captures.hold(step := thread.captured.step)
                thread.captured.capture.steps_by_thread[thread] = step
                if step.rows is not None:
                    step.rows.begin_pass()
        return True

    def leave_pass(self) -> None:
        thread, captures = self._threads.state, self.captures
        with captures.lock:
            thread.is_in_pass, thread.left_pass_at = False, time.monotonic()
            self.steps.end_pass(thread.left_pass_at)
            if (captured := thread.captured) is not None:
                captures.note_tokens(captured)
                if (rows := captured.step.rows) is not None:
                    rows.end_pass()
                if not captured.step.is_kept_open:
                    captures.end_forward(captured)
                captures.release(*captured, flush=True)
            if self.eager.is_on:
                self.eager.awaits_backward = torch.is_grad_enabled() and getattr(self.model(), "training", False)
                captures.switch_eager_between_steps()

    @contextlib.contextmanager
    def keep_step_open(self) -> Iterator[None]:
        """Keeps this thread's step open, with its hooks, after its pass has been left. Any thread may end the block."""
        captures, captured = self.captures, self.thread.captured
        with captures.lock:
            self.steps.begin_pass()
            if captured is not None:
                captures.hold(captured.step)
                captured.step.is_kept_open = True
        try:
            yield
        finally:
            with captures.lock:
                self.steps.end_pass(time.monotonic())
                if captured is not None:
                    captures.end_forward(captured)
                    captures.release(*captured, flush=True)
                captures.switch_eager_between_steps()

    def end_step(self) -> None:
        """Does the work of `dumpd.step`."""
        if not self._begins_on_activity:
            return
        captures = self.captures
        with captures.lock:
            if self.steps.is_between_steps and not self._auto_step:
                self._begin_step()
            if captures.latest is not None:
                captures.close_step(captures.latest)
            self.steps.end_step()
            captures.latest, self._ended_before = None, self.steps.count
            captures.update_hooks()

    def give_up(self, error: Exception) -> None:
        self.captures.give_up(error)

    def forget_parent_process(self) -> None:
        """Starts afresh in a forked child, which has only the forking thread, and none of the writers."""
        self.captures.abandon_after_fork()
        self.captures = ActiveCaptures(self.steps, self.eager, self.captures.budget.limit)
        self.paths = StepPaths()
        self.thread.captured = None
        self.steps.restart_after_fork(running_passes=int(self.thread.is_in_pass))

    def _step_to_join(self, thread: ThreadState) -> CapturedStep | None:
        """Finds the step for activity outside a forward pass, or for any activity where steps are manual."""
        captures = self.captures
        if thread.is_warming_up:
            return None
        capture = next(reversed(captures.active), None)
        is_outside = capture is not None and not (thread.is_in_pass or self._begins_on_activity)
        if is_outside and (found := captures.step_of_request() or self._step_ahead(thread)):
            return found
        if self._auto_step and (thread.is_in_pass or (capture and self._keeps_to_its_step(thread, capture))):
            return thread.captured
        if self.steps.is_between_steps and self._begins_on_activity:
            with captures.lock:
                if self.steps.is_between_steps:
                    self._begin_step()
        return captures.latest

    def _step_ahead(self, thread: ThreadState) -> CapturedStep | None:
        """While its own step is still being captured, a thread's activity is the rest of that."""
        is_occupied = thread.captured is not None and thread.captured.capture in self.captures.active[-1:]
        return None if is_occupied else self.captures.step_ahead()

    def _keeps_to_its_step(self, thread: ThreadState, capture: RankCapture) -> bool:
        """Whether a thread's activity belongs to its own latest pass, and not to a later one of another thread.

        It does not if the thread only warmed the model up, before the capture, and threads of another kind serve.
        """
        if thread.counter < self._ended_before:
            return False
        if thread.counter >= capture.window.first or time.monotonic() - thread.left_pass_at < QUIET_SECONDS:
            return True
        return next(reversed(self.paths.by_kind), None) == kind_of(threading.current_thread())

    def _begin_step(self, described: EngineStep | None = None) -> None:
        if not self.steps.count:
            self.tables.note_start()
        if self.on_next_step is not None:
            self._call_on_next_step()
        if self.watched_requests.deadlines:
            self._note_watched_requests(described)
        self.captures.begin_step(described)
        self.steps.begin_step()

    @contained
    def _note_watched_requests(self, described: EngineStep | None) -> None:
        self.watched_requests.note(described)

    @contained
    def _call_on_next_step(self) -> None:
        callback, self.on_next_step = self.on_next_step, None
        if callback is not None:
            callback()

    @contained
    def _note_path(self) -> None:
        self.paths.note()


def trackers_of(model: nn.Module | None) -> list[Tracker]:
    return [tracker for tracker in trackers if tracker.has_model and tracker.model() is model]


def _after_fork() -> None:
    for tracker in trackers:
        tracker.forget_parent_process()


os.register_at_fork(after_in_child=_after_fork)
