"""What a capture with `grads` or `params` does after a step's forward pass, and how long it waits for that."""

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
from dumpd.agent.session.late_activity import Latecomers
from dumpd.agent.session.passes import Occasion
from dumpd.agent.session.step import Step, describe
from dumpd.agent.sources.training.gradients import Backward, Input, follow_own_shares
from dumpd.agent.sources.training.weights import Weights
from dumpd.store.format.records import Entry

BACKWARD_SECONDS = 60.0
"""The longest that a backward pass is taken to follow its forward pass."""
_FIRST_OPTIMIZER_SECONDS = 3.0
"""How long an optimizer is waited for, where none has been seen to step."""

Held = Callable[[Step, Callable[[], None]], None]
"""Runs an action with the step held open, unless it has closed."""


@dataclass
class _Progress:
    backward: Backward
    weights: Weights | None
    has_gradients: bool = False


@dataclass
class WatchedCall:
    inputs: list[Input]
    first_node: int
    calls_before: int


class Training:
    def __init__(self, plan: Plan, selects: Callable[[Entry, Step], bool], held: Held, latecomers: Latecomers) -> None:
        self.is_stopped = False
        self.saw_backward = self.has_trained = False
        self.weighted = plan.weighted
        self._wants_grads = plan.settings.grads
        # A weight's gradient holds every request of the batch.
        self._follows_weights = plan.settings.params and plan.settings.request_id is None
        self._selects = selects
        self._held = held
        self._latecomers = latecomers
        self._given_up: weakref.WeakSet[Step] = weakref.WeakSet()
        """Those whose backward pass was waited for in vain."""
        self._steps: dict[Step, _Progress] = {}
        self._saw_optimizer = False
        self._calls = 0

    def begin(self, step: Step) -> None:
        def store(entry: Entry, gradient: Tensor) -> None:
            entry.order = next(step.order)
            step.add(entry, gradient)

        backward = Backward(functools.partial(self._guard, step), store, functools.partial(self._after_backward, step))
        self._steps[step] = _Progress(backward, Weights(step, self.weighted, self._selects) if self.weighted else None)

    def read_weights(self, step: Step) -> None:
        if (progress := self._steps.get(step)) and progress.weights:
            # A buffer may hold something of another request.
            read = functools.partial(progress.weights.read_values, with_buffers=self._follows_weights)
            _noting_failure(step, "the weights", read)
            step.gradients = "unsynced" if autograd.is_ddp_accumulating() else None
            if self._follows_weights and torch.is_grad_enabled():
                optimizers.listen(self._on_optimizer)

    def read_final_weights(self, step: Step) -> None:
        weights = Weights(step, self.weighted, self._selects)
        _noting_failure(step, "the weights", functools.partial(weights.read_values, with_buffers=True, may_block=False))

    def enter(self, step: Step, site: Site, call: Occasion, values: Iterable[tuple[Any, Any]]) -> WatchedCall | None:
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
            step.note_problem(f"awaiting the gradient of {site.prefix}input failed with {describe(error)}.")
        return WatchedCall(inputs, autograd.next_node_number(), self._calls)

    def leave(
        self, step: Step, site: Site, call: Occasion, begun: WatchedCall | None, result: Any, *, is_outermost: bool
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
            step.note_problem(f"awaiting the gradient of {site.prefix}output failed with {describe(error)}.")

    def wants_gradient_of(self, step: Step, dumped: Entry) -> bool:
        return self._wants_grads and torch.is_grad_enabled() and self._selects(_gradient_of(dumped), step)

    def watch_dump(self, step: Step, dumped: Entry, call: Occasion, value: Any) -> None:
        if self._wants_grads and _has_gradient(value) and (progress := self._steps.get(step)):
            entry = _gradient_of(dumped)
            if self._is_wanted(step, progress, entry, call):
                progress.backward.watch(value, entry, is_result=not call.recompute, is_recompute=call.recompute > 0)

    def awaits(self, step: Step) -> bool:
        return (progress := self._steps.get(step)) is not None and progress.backward.is_awaited

    def is_waiting(self, step: Step) -> bool:
        """An optimizer's work belongs to the latest step, so an earlier one waits only for its backward pass."""
        if self.is_stopped or (progress := self._steps.get(step)) is None:
            return False
        idle = time.monotonic() - step.last_active
        if not step.ended and progress.has_gradients and step.gradients != "applied":
            return idle < (BACKWARD_SECONDS if self._saw_optimizer else _FIRST_OPTIMIZER_SECONDS)
        return progress.backward.is_awaited and idle < BACKWARD_SECONDS

    def close(self, step: Step) -> None:
        if (progress := self._steps.pop(step, None)) is not None:
            if progress.backward.is_awaited and not self.is_stopped:
                self._given_up.add(step)
            progress.backward.close()
            self.saw_backward |= progress.backward.has_begun
            if progress.weights and progress.has_gradients:
                _noting_failure(step, "the weights' gradients", progress.weights.at_end)
                if step.gradients != "applied" and not (self._steps or self.is_stopped):
                    self._latecomers.expect_optimizer(progress.weights.ids())
                if optimizers.stepped_in_a_graph():
                    _noting_failure(step, "the optimizer's state", progress.weights.miss_state)

    def finish(self) -> None:
        self.is_stopped, self.weighted = True, []
        optimizers.stop_listening(self._on_optimizer)
        while self._steps:
            self._steps.popitem()[1].backward.close()

    def _differentiable(
        self, site: Site, kind: str, call: Occasion, values: Iterable[tuple[Any, Any]]
    ) -> Iterator[tuple[Tensor, Entry]]:
        info = site.info
        place = info.path, info.module_class, info.layer_id, call.parent, call.index, call.tags
        for key, value in values:
            stem = site.prefix + kind if key is None else f"{site.prefix}{kind}.{key}"
            keyword = site.parameters[key] if type(key) is int and key < len(site.parameters) else None
            for name, leaf in flatten(stem, value):
                if _has_gradient(leaf):
                    other_name = keyword and f"{site.prefix}input.{keyword}{name[len(stem) :]}.grad"
                    yield leaf, Entry(f"{name}.grad", "grad", 0, *place, other_name, of=kind)

    def _is_wanted(self, step: Step, progress: _Progress, entry: Entry, call: Occasion) -> bool:
        series = (entry.name, entry.call, entry.layer_id, repr(entry.tags))
        if call.recompute and series in progress.backward.watched:
            return False
        if not call.recompute:
            progress.backward.watched.add(series)
        return self._selects(entry, step)

    def _guard(self, step: Step, action: Callable[[], None]) -> None:
        if is_dynamo_compiling():
            return
        if step in self._given_up:
            self._latecomers.note("a backward pass")
        elif not (self.is_stopped or step.closed):
            # Between the graphs of a compiled optimizer, Dynamo would go on to compile the capture's own code.
            held = torch.compiler.disable(self._held) if torch_private.is_in_compiled_region() else self._held
            held(step, functools.partial(_noting_failure, step, "a gradient", action))

    def _after_backward(self, step: Step) -> None:
        # Two forward passes may share a backward pass. The weights' gradients then belong to the later one.
        if self._follows_weights and (steps := list(self._steps.items())):
            latest, progress = steps[-1]
            if progress.weights and (latest is step or not progress.backward.is_awaited):
                progress.has_gradients = self.has_trained = True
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
    """A view that was made with autograd off claims to have one, and never gets it."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return False
    return value.grad_fn is not None or (base := autograd.base_of(value)) is None or not base.requires_grad


def _noting_failure(step: Step, what: str, action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        step.note_problem(f"capturing {what} failed with {describe(error)}.")
