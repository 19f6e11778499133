"""Implements `params`, which keeps one step's weights, their gradients and the optimizer's state.

A gradient is read when the backward pass ends, since it may be cleared at any time after. It is read again when an
optimizer is about to use it, or else when the step ends, since it may have been reduced or clipped by then.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from dumpd.agent.runtime import torch_private_autograd as autograd
from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.module_state import tensors_of
from dumpd.agent.runtime.sites import Site
from dumpd.agent.session.step import Step
from dumpd.agent.staging.devices import needs_the_models_thread
from dumpd.core.phrases import EAGER
from dumpd.store.format.records import Entry

_Weight = tuple[Site, str, Tensor]


class WeightReader:
    """Reads the weights, gradients and optimizer state of one step."""

    def __init__(self, step: Step, sites: list[Site], selects: Callable[[Entry, Step], bool]) -> None:
        self._step = step
        self._sites = sites
        self._selects = selects
        self._read: set[str] = set()
        self._applied: set[str] = set()
        self._thread = threading.current_thread()

    def read_values(self, *, with_buffers: bool, may_block: bool = True) -> None:
        for site in self._sites:
            for name, weight in site.own_weights():
                self._add(_entry(site, name, "param"), weight, may_block)
            for held in tensors_of(site.module) if with_buffers else ():
                if held.is_buffer and not held.may_be_a_cache:
                    self._add(replace(_entry(site, held.key, "param"), of="buffer"), held.tensor, may_block)

    def ids(self) -> set[int]:
        """Gives the ids by which an optimizer knows the weights. With mixed precision, those are of its own copies."""
        return {id(getattr(weight, "main_param", weight)) for _, _, weight in _weights_of(self._sites)}

    def after_backward(self) -> None:
        self._read_gradients(self._last_first(), "step")

    def before_optimizer(self, optimizer: Optimizer) -> None:
        # GradScaler leaves it to a fused optimizer to unscale the gradients, which that does in place.
        if getattr(optimizer, "grad_scale", None) is None:
            self._read_applied(self._stepped_by(optimizer))

    def after_optimizer(self, optimizer: Optimizer) -> None:
        # An optimizer that is given a closure runs the passes itself, so its gradients can only be read now.
        self._read_applied(weights := self._stepped_by(optimizer))
        for site, name, weight in weights:
            state = optimizer.state.get(weight) or optimizer.state.get(getattr(weight, "main_param", weight))
            for key, value in flatten(f"{name}.optimizer", state) if state else ():
                entry = _entry(site, key, "optimizer")
                entry.call = self._step.count_call(("optimizer", entry.name))
                self._add(entry, value)

    def miss_state(self) -> None:
        entries = (_entry(site, f"{name}.optimizer.exp_avg", "optimizer") for site, name, _ in _weights_of(self._sites))
        if any(self._selects(entry, self._step) for entry in entries):
            self._step.note_problem(
                f'the optimizer ran compiled, which hides its state. Set {EAGER}, or filter `kind != "optimizer"`.'
            )

    def at_end(self) -> None:
        """Reads the gradients that no optimizer took. It must not wait, since the captures' lock is held."""
        is_own_thread = threading.current_thread() is self._thread
        weights = [each for each in self._last_first() if is_own_thread or not needs_the_models_thread(each[2])]
        self._read_gradients(weights, "step", may_block=False)

    def _read_applied(self, weights: list[_Weight]) -> None:
        self._read_gradients(weights, "optimizer")
        self._applied.update(site.prefix + name for site, name, _ in weights)
        self._step.gradients = "applied" if weights else self._step.gradients

    def _read_gradients(
        self, weights: list[_Weight], reader: Literal["optimizer", "step"], *, may_block: bool = True
    ) -> None:
        for site, name, weight in weights:
            gradient = main if isinstance(main := getattr(weight, "main_grad", None), Tensor) else weight.grad
            if gradient is not None and weight.requires_grad and site.prefix + name not in self._applied:
                entry = _entry(site, f"{name}.grad", "grad")
                entry.replaces = reader if entry.name in self._read else None
                self._read.add(entry.name)
                self._add(entry, gradient, may_block)

    def _stepped_by(self, optimizer: Optimizer) -> list[_Weight]:
        """Finds the weights that an optimizer updates.

        One that holds none of them may hold copies, as in mixed precision.
        """
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        weights = self._last_first()
        own = [each for each in weights if {id(each[2]), id(getattr(each[2], "main_param", None))} & held]
        is_elsewhere = own or autograd.backward_task() >= 0
        return own if is_elsewhere else [each for each in weights if hasattr(each[2], "main_grad")]

    def _last_first(self) -> list[_Weight]:
        """Lists the weights in the order of the backward pass. They are looked up each time, since FSDP swaps them."""
        began = {path: place for place, path in enumerate(list(self._step.calls))}
        sites = sorted(self._sites, key=lambda site: began.get(site.info.path, -1))
        return list(_weights_of(sites))[::-1]

    def _add(self, entry: Entry, value: object, may_block: bool = True) -> None:
        if self._selects(entry, self._step):
            entry.order = next(self._step.order)
            self._step.add(entry, value, may_block=may_block)


def _weights_of(sites: list[Site]) -> Iterator[_Weight]:
    return ((site, name, weight) for site in sites for name, weight in site.own_weights())


def _entry(site: Site, name: str, kind: str) -> Entry:
    info = site.info
    of = None if kind == "param" else "param"
    return Entry(site.prefix + name, kind, 0, info.path, info.module_class, info.layer_id, info.parent, of=of)
