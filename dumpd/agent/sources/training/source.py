"""Follows a step beyond its forward pass, for a capture with `grads` or `params`."""

import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import optimizers, torch_private
from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.sites import Site
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.captures import BACKWARD_SECONDS, ActiveCaptures
from dumpd.agent.session.passes import CallContext
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.sources.training.gradients import BackwardPass, Input, follow_own_shares
from dumpd.agent.sources.training.weights import WeightReader
from dumpd.store.format.records import End, Entry

_FIRST_OPTIMIZER_SECONDS = 3.0
"""How long an optimizer is waited for, where none has been seen to step."""


@dataclass
class _Progress:
    backward: BackwardPass
    weights: WeightReader | None
    has_gradients: bool = False


@dataclass
class FollowedCall:
    """A module's call whose inputs' gradients are awaited."""

    inputs: list[Input]
    first_node: int
    calls_before: int


class TrainingSource(Source):
    """Follows each step through its backward pass and its optimizer, and keeps it open until those have run."""

    def __init__(self, plan: Plan, capture: RankCapture, captures: ActiveCaptures) -> None:
        self.is_stopped = False
        self._saw_backward = self._has_trained = False
        self._weighted = plan.weighted
        self._wants_grads = plan.settings.grads
        # A weight's gradient is a sum over every request of the batch, so `request_id` must not keep it.
        self._follows_weights = plan.settings.params and plan.settings.request_id is None
        self._capture = capture
        self._captures = captures
        self._selects = capture.selects
        self._timed_out: weakref.WeakSet[Step] = weakref.WeakSet()
        """The steps that were closed while their backward pass was still awaited."""
        self._steps: dict[Step, _Progress] = {}
        self._saw_optimizer = False
        self._calls = 0

    def begin_step(self, step: Step) -> None:
        def store(entry: Entry, gradient: Tensor) -> None:
            entry.order = next(step.order)
            step.add(entry, gradient)

        backward = BackwardPass(
            functools.partial(self._guard, step), store, functools.partial(self._after_backward, step)
        )
        self._steps[step] = _Progress(
            backward, WeightReader(step, self._weighted, self._selects) if self._weighted else None
        )

    def read_weights(self, step: Step) -> None:
        if (progress := self._steps.get(step)) and progress.weights:
            # A buffer may hold something of another request.
            read = functools.partial(progress.weights.read_values, with_buffers=self._follows_weights)
            _noting_failure(step, "the weights", read)
            step.gradients = "unsynced" if autograd.is_ddp_accumulating() else None
            if self._follows_weights and torch.is_grad_enabled():
                optimizers.listen(self._on_optimizer)

    def enter(
        self, step: Step, site: Site, call: CallContext, values: Iterable[tuple[Any, Any]]
    ) -> FollowedCall | None:
        if not self._wants_grads or (progress := self._steps.get(step)) is None:
            return None
        self._calls += 1
        inputs: list[Input] = []
        try:
            for tensor, entry in self._differentiable(site, "input", call, values):
                if self._is_wanted(step, progress, entry, call):
                    watch = progress.backward.watch(tensor, entry, is_result=False, is_recompute=call.recompute > 0)
                    inputs.append((watch, tensor.grad_fn or tensor))
        except Exception as error:
            step.note_failure(f"awaiting the gradient of {site.prefix}input", error)
        return FollowedCall(inputs, autograd.next_node_number(), self._calls)

    def leave(
        self, step: Step, site: Site, call: CallContext, begun: FollowedCall | None, result: Any, *, is_outermost: bool
    ) -> None:
        is_result = is_outermost and not call.recompute
        if not (begun or (is_result and self._follows_weights)) or (progress := self._steps.get(step)) is None:
            return
        try:
            outputs = list(self._differentiable(site, "output", call, ((None, result),)))
            for tensor, entry in outputs:
                wanted = entry if begun and self._is_wanted(step, progress, entry, call) else None
                if wanted or is_result:
                    progress.backward.watch(tensor, wanted, is_result=is_result, is_recompute=call.recompute > 0)
            if begun and begun.inputs and begun.calls_before == self._calls:
                follow_own_shares(begun.inputs, [tensor for tensor, _ in outputs], begun.first_node)
        except Exception as error:
            step.note_failure(f"awaiting the gradient of {site.prefix}output", error)

    def wants_gradient_of(self, step: Step, dumped: Entry) -> bool:
        return self._wants_grads and torch.is_grad_enabled() and self._selects(_gradient_of(dumped), step)

    def follow_dump(self, step: Step, dumped: Entry, call: CallContext, value: Any) -> None:
        if self._wants_grads and _has_gradient(value) and (progress := self._steps.get(step)):
            entry = _gradient_of(dumped)
            if self._is_wanted(step, progress, entry, call):
                progress.backward.watch(value, entry, is_result=not call.recompute, is_recompute=call.recompute > 0)

    @property
    def expects_more(self) -> bool:
        return any(step.first_pass for step in list(self._capture.open_steps))

    def is_waiting(self, step: Step) -> bool:
        """An optimizer's work belongs to the latest step, so an earlier one waits only for its backward pass."""
        if self.is_stopped or (progress := self._steps.get(step)) is None:
            return False
        idle = time.monotonic() - step.last_active
        if not step.ended and progress.has_gradients and step.gradients != "applied":
            return idle < (BACKWARD_SECONDS if self._saw_optimizer else _FIRST_OPTIMIZER_SECONDS)
        return progress.backward.is_awaited and idle < BACKWARD_SECONDS

    def close_step(self, step: Step) -> None:
        if (progress := self._steps.pop(step, None)) is not None:
            if progress.backward.is_awaited and not self.is_stopped:
                self._timed_out.add(step)
            progress.backward.close()
            self._saw_backward |= progress.backward.has_begun
            if progress.weights and progress.has_gradients:
                _noting_failure(step, "the weights' gradients", progress.weights.at_end)
                if step.gradients != "applied" and not (self._steps or self.is_stopped):
                    self._capture.late_activity.expect_optimizer(progress.weights.ids())
                if optimizers.stepped_in_a_graph():
                    _noting_failure(step, "the optimizer's state", progress.weights.miss_state)

    def stop(self) -> Step | None:
        if self.is_stopped:
            return None
        self.is_stopped = True
        trained = (step for step in self._capture.open_steps if step.first_pass)
        return next((step for step in trained if step.holds or self._awaits_backward(step)), None)

    def finish(self, end: End, counter: int) -> None:
        capture = self._capture
        # A step's update shows in the next step's weights, and the last step has no next.
        end.final_weights = self._has_trained and not capture.settings.trigger and end.steps > 0
        if end.final_weights and capture.window.end == counter and not capture.open_steps:
            weights = WeightReader(step := capture.new_step(counter), self._weighted, self._selects)
            read = functools.partial(weights.read_values, with_buffers=True, may_block=False)
            _noting_failure(step, "the weights", read)
            step.close()
        if end.steps and capture.has_captured and self._wants_grads and not self._saw_backward:
            end.problems.append(
                '"grads" was on, and no backward pass went through what was captured. Run one while capture is on.'
            )

    def close(self) -> None:
        self.is_stopped, self._weighted = True, []
        optimizers.stop_listening(self._on_optimizer)
        while self._steps:
            self._steps.popitem()[1].backward.close()

    def _awaits_backward(self, step: Step) -> bool:
        return (progress := self._steps.get(step)) is not None and progress.backward.is_awaited

    def _differentiable(
        self, site: Site, kind: str, call: CallContext, values: Iterable[tuple[Any, Any]]
    ) -> Iterator[tuple[Tensor, Entry]]:
        info = site.info
        place = info.path, info.module_class, info.layer_id, call.parent, call.index, call.tags
        for key, value in values:
            stem, alias = site.names_of(key)
            for name, leaf in flatten(stem, value):
                if _has_gradient(leaf):
                    other_name = alias and f"{alias}{name[len(stem) :]}.grad"
                    yield leaf, Entry(f"{name}.grad", "grad", 0, *place, other_name, of=kind)

    def _is_wanted(self, step: Step, progress: _Progress, entry: Entry, call: CallContext) -> bool:
        series = (entry.name, entry.call, entry.layer_id, repr(entry.tags))
        if call.recompute and series in progress.backward.watched:
            return False
        if not call.recompute:
            progress.backward.watched.add(series)
        return self._selects(entry, step)

    def _guard(self, step: Step, action: Callable[[], None]) -> None:
        if is_dynamo_compiling():
            return
        if step in self._timed_out:
            self._capture.late_activity.note("a backward pass")
        elif not (self.is_stopped or step.closed):
            # Between the graphs of a compiled optimizer, Dynamo would go on to compile the capture's own code.
            held = torch.compiler.disable(self._run_held) if torch_private.is_in_compiled_region() else self._run_held
            held(step, action)

    def _run_held(self, step: Step, action: Callable[[], None]) -> None:
        def unless_closed() -> None:
            if not step.closed:  # Another thread may have closed it just before it was held.
                _noting_failure(step, "a gradient", action)

        self._captures.run_held(self._capture, step, unless_closed)

    def _after_backward(self, step: Step) -> None:
        # Two forward passes may share a backward pass. The weights' gradients then belong to the later one.
        if self._follows_weights and (steps := list(self._steps.items())):
            latest, progress = steps[-1]
            if progress.weights and (latest is step or not progress.backward.is_awaited):
                progress.has_gradients = self._has_trained = True
                progress.weights.after_backward()
        step.flush()

    def _on_optimizer(self, optimizer: Optimizer, has_stepped: bool) -> None:
        for step, progress in list(self._steps.items())[-1:]:
            if (weights := progress.weights) is not None:
                read = weights.after_optimizer if has_stepped else weights.before_optimizer
                self._guard(step, functools.partial(read, optimizer))
                self._saw_optimizer |= step.gradients == "applied"


def _gradient_of(dumped: Entry) -> Entry:
    place = dumped.layer_id, dumped.parent, dumped.call, dumped.tags
    return Entry(f"{dumped.name}.grad", "grad", 0, None, None, *place, dims=dumped.dims, of="manual")


def _has_gradient(value: Any) -> bool:
    """Whether a gradient will come. A view that was made with autograd off claims to need one, and never gets it."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return False
    return value.grad_fn is not None or (base := autograd.base_of(value)) is None or not base.requires_grad


def _noting_failure(step: Step, what: str, action: Callable[[], None]) -> None:
    try:
        with torch_private.without_overrides():
            action()
    except Exception as error:
        step.note_failure(f"capturing {what}", error)
