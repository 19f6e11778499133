"""`dump` and `step`, for the model's own code. Both do nothing unless `attach` or `record` is in effect."""

import functools
from typing import Any

import msgspec
import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from dumpd.agent.planning.selection import role_of
from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.flatten import Lost, flatten_dumped
from dumpd.agent.runtime.plain_data import plain_tags, plain_text
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.runtime.torch_private import without_overrides
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.passes import CallContext
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.session.tracker import Tracker, trackers
from dumpd.agent.sources.compiled import taps
from dumpd.agent.sources.modules.values import OpenCalls
from dumpd.agent.sources.operators.source import OperatorSource, paused
from dumpd.agent.sources.training.source import TrainingSource
from dumpd.store.format.records import Entry


def dump(name: str, value: Any, /, *, dims: str | None = None, **tags: Any) -> None:
    """Capture `value` under `name`, with `tags`. A callable is called only if the filter selects it."""
    if is_dynamo_compiling():
        if taps.dump_receivers:
            taps.emit_dump(name, value() if _is_lazy(value) else value, dims, tags)
        return
    if not trackers:
        return
    # With several models attached, a dump inside one's forward pass belongs to that one.
    targets = [tracker for tracker in trackers if tracker.thread.is_in_pass or not tracker.has_model]
    if not any(tracker.has_model for tracker in targets):
        targets = list(trackers)
    if len(targets) > 1 and _is_lazy(value):
        value = functools.cache(value)
    for tracker in targets:
        _dump_to(tracker, name, value, dims, tags)


def step() -> None:
    """End the current step, where `auto_step=False` leaves that to the caller."""
    if not is_dynamo_compiling():
        for tracker in list(trackers):
            tracker.end_step()


def _dump_to(tracker: Tracker, name: str, value: Any, dims: str | None, tags: dict[str, Any]) -> None:
    captures, tracker.steps.has_seen_activity = tracker.captures, True
    recomputed = captures.recomputed() if autograd.backward_task() >= 0 else None
    if (captured := recomputed or tracker.current()) is not None and captured.capture in captures.active:
        add = functools.partial(captured.capture.source(DumpSource).add, captured.step, name, value, dims, tags)
        captures.run_held(*captured, add)
    elif (lingering := captures.lingering) is not None and (late := tracker.late_step(lingering)) is not None:
        try:
            lingering.source(DumpSource).note_late(late, plain_text(str(name)), tags)
        except Exception as error:
            tracker.give_up(error)


def _is_lazy(value: object) -> bool:
    return callable(value) and not isinstance(value, nn.Module | type)


class DumpSource(Source):
    """Turns the `dump` calls of one capture into entries."""

    def __init__(
        self,
        capture: RankCapture,
        open_calls: OpenCalls,
        training: TrainingSource | None,
        operators: OperatorSource | None,
    ) -> None:
        self._capture = capture
        self._open_calls = open_calls
        self._training = training
        self._operators = operators

    def add(self, step: Step, name: str, value: Any, dims: str | None, tags: dict[str, Any]) -> None:
        try:
            with paused(self._operators):
                self._add(step, plain_text(str(name)), value, dims, tags)
        except Exception as error:
            step.note_failure("dumpd.dump", error)

    def note_late(self, step: Step, name: str, tags: dict[str, Any]) -> None:
        """Reports a dump that came after the capture had ended, if its step would have kept it."""
        capture = self._capture
        tags = {**(current_tags() or {}), **plain_tags(tags)}
        layer_id = tags.get("layer_id") if type(tags.get("layer_id")) is int else None
        entry = Entry(name, "manual", 0, None, None, layer_id, None, 0, tags)
        if name not in capture.seen_before_root and capture.selects(entry, step):
            capture.late_activity.note("a dump" if capture.request else f"the dump {name[:200]!r}")

    def _add(self, step: Step, name: str, value: Any, dims: str | None, own_tags: dict[str, Any]) -> None:
        call, training = self._context_of(step, name, plain_tags(own_tags)), self._training
        tags = dict(call.tags or {})
        layer_id = tags.pop("layer_id") if type(tags.get("layer_id")) is int else None
        whole = Entry(name, "manual", 0, None, None, layer_id, call.parent, call.index, tags or None)
        whole.recompute, whole.dims = call.recompute, None if dims is None else plain_text(str(dims))
        whole.selected = self._capture.selects(whole, step)
        if not (whole.selected or role_of(name, []) or (training and training.wants_gradient_of(step, whole))):
            return
        try:
            value = value() if _is_lazy(value) else value
            with without_overrides():
                leaves = flatten_dumped(name, value)
        except Exception as error:
            leaves = [(name, Lost(f"computing it raised {describe(error)}"))]
        with without_overrides():
            self._add_leaves(step, whole, call, leaves)

    def _add_leaves(self, step: Step, whole: Entry, call: CallContext, leaves: list[tuple[str, Any]]) -> None:
        for leaf_name, leaf in leaves:
            role = None if call.recompute else role_of(leaf_name, leaf)
            entry = msgspec.structs.replace(whole, name=leaf_name, role=role)
            if entry.selected or entry.role:
                entry.order = next(step.order)
                step.add(entry, leaf)
            if self._training is not None:
                self._training.follow_dump(step, entry, call, leaf)

    def _context_of(self, step: Step, name: str, own: dict[str, Any]) -> CallContext:
        callers, first_pass, is_in_backward = self._open_calls.paths, step.first_pass, autograd.backward_task() >= 0
        # A custom backward function may dump too. Unlike a recompute, it runs with autograd off.
        is_recompute = is_in_backward and (callers or torch.is_grad_enabled())
        if first_pass and is_recompute and (call := first_pass.repeat((name, repr(own)))):
            return call
        tags = {**(current_tags() or {}), **own}
        index = step.count_call((name, msgspec.json.encode(tags, order="sorted")))
        call = CallContext(callers[-1] if callers else None, index, tags)
        if first_pass and not is_in_backward:
            first_pass.note((name, repr(own)), call)
        return call
