"""Counts a model's steps, and tells each thread which captured step it is in, if any."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from dumpd.agent.output.meter import Meter
from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.runtime import optimizers
from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.interception import Call, Interception
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.plain_data import plain_text
from dumpd.agent.runtime.tags import current_request
from dumpd.agent.runtime.warning_log import Complaints
from dumpd.agent.session.capture import Recorder
from dumpd.agent.session.captures import QUIET_SECONDS, Captured, Recorders
from dumpd.agent.session.containment import contained
from dumpd.agent.session.eager import EagerSwitch
from dumpd.agent.session.step import Step, describe
from dumpd.agent.session.step_paths import StepPaths
from dumpd.agent.sources.training.source import BACKWARD_SECONDS
from dumpd.protocol.messages import SETTLE_SECONDS

_PLAIN_STEP = EngineStep()


class _ThreadState(threading.local):
    running = False
    is_warming_up = False
    captured: Captured | None = None
    left_at = -math.inf


class StepCounter:
    """Holds the model weakly, so that the garbage collector can free one that its owner lets go of."""

    def __init__(self, model: nn.Module | None, *, auto_step: bool, offline: bool) -> None:
        self.counter = 0
        """How many steps have begun."""
        self.on_next_step: Callable[[], None] | None = None
        self.only_engine_steps = False
        """Whether a call of the root that no adapter has announced is a warm-up."""
        self.is_tapped = False
        """Whether its modules report by themselves, and need no hooks."""
        self.eager = EagerSwitch()
        self.model = weakref.ref(model) if model is not None else lambda: None
        self._stand_ins: dict[int, weakref.ref[Interception]] = {}
        """By their ids, the models inside a wrapper."""
        self._awaits_backward = False
        self._auto_step = auto_step
        # With `record` or with manual steps, any activity begins a step. Otherwise only the root does.
        self._begins_on_activity = offline or not auto_step
        self._between_steps = True
        self._root_ran = False
        self._seen_activity = False
        self._complain = Complaints()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self.meter = Meter()
        self.paths = StepPaths()
        self._thread = _ThreadState()
        self._recorders = Recorders()
        self._running = 0
        self._last_ran = time.monotonic()

    @property
    def quiet_seconds(self) -> float:
        in_step = self._running or not (self._auto_step or self._between_steps)
        return 0.0 if in_step else time.monotonic() - self._last_ran

    @property
    def _is_at_rest(self) -> bool:
        return not self.counter or self.quiet_seconds >= QUIET_SECONDS

    @property
    def is_running_here(self) -> bool:
        return self._thread.running

    def current(self) -> Captured | None:
        """The step that this thread's activity belongs to. A thread that runs no steps joins the latest."""
        thread = self._thread
        if thread.running and self._auto_step and not thread.is_warming_up:
            captured = thread.captured
            return captured if captured is not None and captured[0].may_keep(captured[1], is_its_pass=True) else None
        return self._unless_anothers(self._joined())

    def _unless_anothers(self, captured: Captured | None) -> Captured | None:
        """With `request_id`, what runs after a request's forward pass, or beside it, may be the next user's."""
        is_its_pass = self._auto_step and self._thread.running
        return captured if captured is not None and captured[0].may_keep(captured[1], is_its_pass=is_its_pass) else None

    def _joined(self) -> Captured | None:
        thread = self._thread
        if thread.is_warming_up:
            return None
        if (
            not (thread.running or self._begins_on_activity)
            and self._recorders.active
            and (ahead := self._step_ahead())
        ):
            return ahead
        if self._auto_step and (thread.running or time.monotonic() - thread.left_at < QUIET_SECONDS):
            return thread.captured
        if self._between_steps and self._begins_on_activity:
            with self._lock:
                if self._between_steps:
                    self._begin_step()
        return self._recorders.latest

    @contained
    def _step_ahead(self) -> Captured | None:
        """What wakes an idle server, such as an encoder, comes before the root and belongs to its step."""
        with self._lock:
            if not self._recorders.active or (self.counter and self.quiet_seconds < SETTLE_SECONDS):
                return None
            return self._recorders.step_ahead(self.counter)

    def hold(self, step: Step) -> None:
        """Keeps a step open until `release`, however long the work takes."""
        with self._lock:
            step.running += 1

    @contained
    def release(self, recorder: Recorder, step: Step, *, flush: bool = False) -> None:
        with self._lock:
            step.running -= 1
            step.last_active = time.monotonic()
            if step.ended:
                recorder.close_step(step)
            if flush or step.closed:
                step.flush()

    def dump(self, name: str, value: Any, dims: str | None, tags: dict[str, Any]) -> None:
        self._seen_activity = True
        recomputed = self._recorders.recomputed() if autograd.backward_task() >= 0 else None
        if (captured := recomputed or self.current()) is not None and captured[0] in self._recorders.active:
            self.hold(captured[1])
            since = time.perf_counter()
            try:
                captured[0].observer.dump(captured[1], name, value, dims, tags)
            finally:
                self.meter.hook_seconds += time.perf_counter() - since
                self.release(*captured)
        elif (lingering := self._recorders.lingering) is not None and not self._thread.is_warming_up:
            self._note_late_dump(lingering, name, tags)

    @contained
    def _note_late_dump(self, recorder: Recorder, name: str, tags: dict[str, Any]) -> None:
        recorder.note_late_dump(plain_text(str(name)), tags)

    def end_step(self) -> None:
        if not self._begins_on_activity:
            return
        with self._lock:
            if self._between_steps and not self._auto_step:
                self._begin_step()
            self._close(self._recorders.latest)
            self._recorders.latest, self._between_steps = None, True
            self._last_ran, self._thread.left_at = time.monotonic(), -math.inf
            self._update_hooks()

    @contextlib.contextmanager
    def warm_up(self) -> Iterator[None]:
        """Nothing that this thread runs inside the block is a step."""
        thread = self._thread
        before, thread.is_warming_up = thread.is_warming_up, True
        try:
            yield
        finally:
            thread.is_warming_up = before

    def enter_step(self, described: EngineStep | None = None) -> bool:
        """As a forward pass begins. Returns whether it is the outermost one, which `leave_step` must follow."""
        thread = self._thread
        if thread.running or thread.is_warming_up:
            return False
        self._note_path()
        with self._lock:
            if self._between_steps or (self._auto_step and self._root_ran):
                self._close(thread.captured)
                self._begin_step(described)
            self._root_ran = self._seen_activity = thread.running = True
            self._running += 1
            thread.captured = self._recorders.latest
            if self._recorders.latest is not None:
                self.hold(step := self._recorders.latest[1])
                if isinstance(step.rows, RequestRows):
                    step.rows.begin_pass()
        return True

    def leave_step(self) -> None:
        thread = self._thread
        with self._lock:
            thread.running = False
            self._running -= 1
            self._last_ran = thread.left_at = time.monotonic()
            if (captured := thread.captured) is not None:
                if isinstance(rows := captured[1].rows, RequestRows):
                    rows.end_pass()
                self._note_silence(*captured)
                self.release(*captured, flush=True)
            if self.eager.is_on:
                self._awaits_backward = torch.is_grad_enabled() and getattr(self.model(), "training", False)
                self._switch_between_steps()

    def _around_root(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if autograd.backward_task() >= 0:  # A checkpoint around the root, which is no new step.
            if (again := self._recorders.recomputed()) is None or (root := again[0].root) is None:
                return call(*args, **kwargs)
            return again[0].around(root, call, args, kwargs)
        if self.only_engine_steps and not self._thread.running:
            with self.warm_up():
                return call(*args, **kwargs)
        if not self.eager.is_on:
            self.eager.root_is_visible = True
        is_outermost = self.enter_step()
        captured = self._unless_anothers(self._thread.captured) if is_outermost else self.current()
        try:
            if captured is None or (root := captured[0].root) is None:
                return call(*args, **kwargs)
            return captured[0].observe(captured[1], root, call, args, kwargs)
        finally:
            if is_outermost:
                self.leave_step()

    def stands_in_here(self, module: nn.Module) -> bool:
        """Whether a call of this module now would go past the root's `forward`, and take its place."""
        thread = self._thread
        return id(module) in self._stand_ins and not (thread.running or thread.is_warming_up or self.only_engine_steps)

    def _around_stand_in(
        self, module: Callable[[], Any], call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self.stands_in_here(inner := module()) or autograd.backward_task() >= 0:
            return call(*args, **kwargs)
        return self._around_root(functools.partial(self._as_itself, inner, call), args, kwargs)

    def _as_itself(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        captured = None if self.is_tapped else self.current()
        if captured is None or (site := captured[0].site_of(module)) is None or site is captured[0].root:
            return call(*args, **kwargs)
        return captured[0].around(site, call, args, kwargs)

    def give_up(self, error: Exception) -> None:
        with self._lock:
            self._complain(f"failed with {describe(error)}, and stops capturing. The model runs on.")
            self._recorders.fail(self.counter, f"stopped because dumpd itself failed with {describe(error)}.")

    @contained
    def _note_path(self) -> None:
        self.paths.note()

    @contained
    def _note_silence(self, recorder: Recorder, step: Step) -> None:
        recorder.note_silence(step)

    def _begin_step(self, described: EngineStep | None = None) -> None:
        self._recorders.latest = None
        self._prepare_step(described)
        self.counter += 1
        self._between_steps = self._root_ran = False

    @contained
    def _prepare_step(self, described: EngineStep | None) -> None:
        if self._recorders.lingering is not None:
            self._recorders.stop_lingering()
        if self.on_next_step is not None:
            callback, self.on_next_step = self.on_next_step, None
            callback()
        if self._recorders.active or self.eager.captures or self.eager.is_on:
            request = current_request()
            described = described or (_PLAIN_STEP if request is None else EngineStep((request,)))
            is_in_use = any(step.running for recorder in self._recorders.active for step in recorder.open_steps)
            self.eager.begin_step(self.counter, described, is_in_use=is_in_use)
            self._update_hooks()
            self._recorders.begin_step(self.counter, described, runs_eagerly=self.eager.is_on)
        elif optimizers.handles:
            optimizers.tidy()

    @contained
    def _switch_between_steps(self) -> None:
        is_backward_due = self._awaits_backward and self.quiet_seconds < BACKWARD_SECONDS
        is_in_step = self._running or not (self._auto_step or self._between_steps)
        if (self.eager.captures or self.eager.is_on) and not (
            is_in_step or (is_backward_due and self.eager.is_on and self.eager.root_is_visible)
        ):
            if self.eager.is_on:  # Before compiled code can meet them.
                self._update_hooks(runs_eagerly=False)
            self.eager.between_steps(self.counter)
            if self.eager.is_on:
                self._update_hooks()

    @contained
    def _close(self, captured: Captured | None) -> None:
        if captured is not None:
            captured[0].close_step(captured[1])

    @contained
    def _update_hooks(self, *, runs_eagerly: bool = True) -> None:
        self._recorders.retire(self.counter)
        for recorder in () if self.is_tapped else self._recorders.active:
            recorder.update_hooks(self.counter, runs_eagerly=runs_eagerly and self.eager.is_on)
