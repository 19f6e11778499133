"""Captures what can be named in code that Inductor compiled, and leaves that code as it is."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_compiler as compiler
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.engine_modules import OpaqueOperator
from dumpd.agent.runtime.interception import Call, Interception
from dumpd.agent.runtime.sites import Site, opaque_operators
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.runtime.torch_private_autograd import backward_task
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.linear_calls import Value
from dumpd.agent.sources.compiled.linears import Linear, linears_among
from dumpd.agent.sources.compiled.origins.graph import ProductOrigins
from dumpd.agent.sources.compiled.owners import Owners
from dumpd.agent.sources.compiled.products import Products
from dumpd.agent.sources.modules.values import OpenCalls
from dumpd.store.format.records import PRESUMED_SUFFIXES, Entry

_UNSEEN_PASS = (
    "a compiled function ran the model's modules again after it, and was not seen to call the model. Compile the model "
    "itself, or attach with compiled=True before compiling."
)
_TURN = "turn at a shared weight"


class CompiledValues:
    """Adds the calls of modules that compiled code has made to one step."""

    def __init__(self, capture: RankCapture, step: Step, open_calls: OpenCalls, wanted: set[Site]) -> None:
        self._capture, self._step, self._open_calls, self._wanted = capture, step, open_calls, wanted

    def begin_call(self, site: Site) -> None:
        if not self._is_wanted(site):
            return
        step, path, callers = self._step, site.info.path, self._open_calls.paths
        if site.is_compiled:
            pass
        elif callers:  # A compiled method or function, of which the module tree shows nothing.
            step.compiled_within.add(callers[-1])
        elif step.calls[path] > step.count_call((path, "outside the root")):
            step.note_problem(_UNSEEN_PASS)
            self._wanted = set()
            return
        step.count_call(path)

    def add(self, site: Site, key: int | str | None, value: Value, *, is_first_member: bool = False) -> None:
        """Adds an argument of the module's latest call by its position or keyword, or its result for None."""
        if self._is_wanted(site):
            (name, alias), call = site.names_of(key), self._step.calls[site.info.path] - 1
            self._add(site, "output" if key is None else "input", name + ".0" * is_first_member, alias, call, value)

    def take_turn(self, holders: Sequence[Linear]) -> Linear:
        """Prefers those inside the call that is open, since the others may run eagerly or in graphs of their own."""
        step, around = self._step, "".join(f"{path}." for path in self._open_calls.paths[-1:] if path)
        inside = [each for each in holders if each.site.prefix.startswith(around)] or holders
        chosen = min(inside, key=lambda each: step.calls[each.site.info.path, _TURN])
        step.count_call((chosen.site.info.path, _TURN))
        return chosen

    def enter(self, linear: Linear, given: Tensor | None) -> None:
        if not linear.does_more:
            self.begin_call(linear.site)
        if given is None:
            pass
        elif linear.product.shows_input:
            self.add(linear.site, 0, given)
        else:
            self._add_presumed(linear, "input", given)

    def leave(self, linear: Linear, result: Value) -> None:
        if linear.product.shows_output:
            self.add(linear.site, None, result, is_first_member=linear.product.returns_tuple)
        else:
            self._add_presumed(linear, "output", result)

    def fail(self, error: Exception) -> None:
        self._step.note_failure("following compiled code", error)

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        try:
            with torch_private.unobserved():
                yield
        except Exception as error:
            self.fail(error)

    def _add_presumed(self, linear: Linear, kind: str, value: Value) -> None:
        # Rows may reach experts in the order of the routing. Only an engine's adapter knows that they do not.
        if isinstance(self._step.rows, RequestRows) and linear.is_of_experts and not linear.product.holder:
            return
        if self._is_wanted(site := linear.site):
            path, suffix = site.info.path, PRESUMED_SUFFIXES[kind]
            call = self._step.count_call((path, suffix))
            self._add(site, kind, path + suffix, None, call, value, is_guessed=linear.is_guessed)

    def _add(
        self, site: Site, kind: str, name: str, alias: str | None, call: int, value: Value, *, is_guessed: bool = False
    ) -> None:
        step, info = self._step, site.info
        place = info.path, info.module_class, info.layer_id, info.parent, call, current_tags()
        entry = Entry(name, kind, next(step.order), *place, alias, guessed=is_guessed)
        decision = self._capture.selector.decide(site, kind, name)
        if self._capture.selects(entry, step) if decision is None else decision:
            if isinstance(value, Tensor):
                step.add(entry, value)
            else:
                step.add_computed(entry, value)

    def _is_wanted(self, site: Site) -> bool:
        """A module that was compiled by itself is seen by its hook."""
        return site in self._wanted and site.info.path not in self._open_calls.paths


class _Running(threading.local):
    products: Products | None = None
    """Those of the graph that this thread is running."""


class InductorSource(Source):
    """Watches the graphs that run in the capture's steps."""

    def __init__(self, plan: Plan, capture: RankCapture, tracker: Tracker, open_calls: OpenCalls) -> None:
        self._sites, self._wanted = plan.sites, {*plan.hooked, *plan.in_compiled_code}
        self._capture, self._tracker, self._open_calls = capture, tracker, open_calls
        sites = {id(site.module): site for site in plan.in_compiled_code}
        self._operators = [(sites[id(it)], each) for it, each in opaque_operators(s.module for s in sites.values())]
        self._hooks: list[Interception] = []
        self._running = _Running()

    def values_of(self, step: Step) -> CompiledValues:
        return CompiledValues(self._capture, step, self._open_calls, self._wanted)

    def install(self) -> None:
        compiler.GRAPH_RUNS.add(self._around_graph)
        compiler.KERNEL_RUNS.add(self._around_kernel)
        for site, each in () if self._hooks else self._operators:
            around = functools.partial(self._around_operator, site, each)
            self._hooks.append(Interception(each.owner, each.method, getattr(each.owner, each.method), around))

    def remove(self) -> None:
        compiler.GRAPH_RUNS.discard(self._around_graph)
        compiler.KERNEL_RUNS.discard(self._around_kernel)
        while self._hooks:
            self._hooks.pop().remove()

    def close(self) -> None:
        self.remove()
        self._sites, self._wanted, self._operators = [], set(), []
        vars(self).pop("_owners", None)

    @functools.cached_property
    def _owners(self) -> Owners:
        """Unselected modules count too, since one may share its weight with a selected one."""
        return Owners(linears_among(self._sites))

    def _around_graph(self, run: Call, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A CUDA graph would keep dumpd's copies, and repeat them for ever.
        is_open = backward_task() < 0 and not compiler.makes_cuda_graphs(graph)
        captured = self._tracker.current() if is_open else None
        if captured is None or captured.capture is not self._capture:
            return run(graph, *args, **kwargs)
        step, captures = captured.step, self._tracker.captures
        with contextlib.ExitStack() as stack:
            captures.hold(step)
            stack.callback(captures.release, self._capture, step)
            outputs: list[Any] = []
            try:
                if isinstance(step.rows, RequestRows):
                    stack.enter_context(step.rows.in_a_graph(args[0], compiler.listing_of(graph), outputs))
                self._owners.begin_graph(step.counter)
                with torch_private.unobserved():
                    origins = ProductOrigins(graph or compiler.calling_graph(), args[0])
                dispatch.push_mode(mode := Products(self._owners, self.values_of(step), origins))
                stack.callback(dispatch.remove_mode, mode)
                stack.callback(setattr, self._running, "products", self._running.products)
                self._running.products = mode
                step.ran_inductor = True
            except Exception as error:
                step.note_failure("following compiled code", error)
            outputs.append(result := run(graph, *args, **kwargs))
            return result

    def _around_kernel(self, run: Call, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run(kernel, *args, **kwargs)
        if (products := self._running.products) is not None:
            products.note_kernel(kernel, args)
        return result

    def _around_operator(
        self, site: Site, operator: OpaqueOperator, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """It is reached from inside a graph, or from between the graphs of a model that was compiled in pieces."""
        if (captured := self._tracker.current()) is None or captured.capture is not self._capture:
            return call(*args, **kwargs)
        values = self.values_of(captured.step)
        with values.contained():
            values.begin_call(site)
            for place, given in operator.inputs(*args, **kwargs).items():
                values.add(site, place, given)
        result = call(*args, **kwargs)
        with values.contained():
            if (output := operator.output(result, *args, **kwargs)) is None:
                pass
            elif not operator.is_summed:
                values.add(site, None, output)
            elif (products := self._running.products) is not None:
                products.sums.expect(output, functools.partial(values.add, site, None), may_move=True)
        return result
