"""Runs the ordinary sources while a graph is captured, and notes where their values lie in place of copying them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

from msgspec.structs import replace
from torch import Tensor, nn

from dumpd.agent.output.writer import Writer
from dumpd.agent.ownership.evidence import Evidence
from dumpd.agent.ownership.graph_probe import GraphProbe
from dumpd.agent.ownership.tables import Tables
from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.flatten import Lost
from dumpd.agent.runtime.interception import Call
from dumpd.agent.runtime.meshes import placements_of
from dumpd.agent.runtime.sites import Site, find_sites
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.runtime.torch_private_dispatch import has_plain_storage, local_part, storage_address
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.capture import CapturedStep, RankCapture
from dumpd.agent.session.late_activity import LateActivity
from dumpd.agent.session.step import Step
from dumpd.agent.session.tracker import Tracker, trackers
from dumpd.agent.sources.compiled.inductor import InductorSource
from dumpd.agent.sources.cuda_graphs.notes import Computed, GraphNotes, Note
from dumpd.agent.sources.dump import DumpSource
from dumpd.agent.sources.modules.source import ModuleSource
from dumpd.agent.sources.modules.values import OpenCalls
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.buffer import StagingOptions
from dumpd.agent.staging.cuda.places import place_of
from dumpd.agent.staging.snapshot import UncapturableError, dtype_name
from dumpd.protocol.messages import Identity
from dumpd.protocol.settings import Settings
from dumpd.store.format.records import Entry

_ANY_RANK = Identity(job="graphs", replica="", rank=0, size=1, parallel={}, host="", pid=0)


class _NotingStep(Step):
    """Notes into the graph that is being captured. Between a pass's graphs it notes nothing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(0, StagingOptions(Budget(0), False, False, None), lambda batch: None)
        self.probe: GraphProbe | None = None
        self._notes: GraphNotes | None = None
        self._calls_before: dict[object, int] = {}
        self._outer_tags: dict[str, Any] = {}
        self._last_series: object = None
        self._weights = {storage_address(weight) for weight in nn.Module.parameters(model)}

    @property
    def is_in_graph(self) -> bool:
        return self._notes is not None

    def begin_graph(self, notes: GraphNotes) -> None:
        self._notes, self._calls_before, self._outer_tags = notes, dict(self.calls), current_tags() or {}

    def end_graph(self) -> None:
        if (notes := self._notes) is not None:
            if self.probe is not None:
                notes.token_count, notes.ordered_memory = self.probe.token_count, self.probe.ordered_memory()
            self._notes, before = None, self._calls_before
            notes.calls = {key: n - before.get(key, 0) for key, n in self.calls.items() if n != before.get(key, 0)}
            notes.ran_inductor = self.ran_inductor
            notes.was_followed |= self.ran_inductor

    def end_probe(self) -> None:
        if (probe := self.probe) is not None:
            self.rows = self.probe = None
            probe.end_pass()
            if self._notes is not None:
                self._notes.token_count = probe.token_count

    def note_followed(self) -> None:
        if self._notes is not None:
            self._notes.was_followed = True

    def add(self, entry: Entry, value: Any, may_block: bool = True) -> None:
        self._note(entry, functools.partial(self._describe, entry, value))

    def add_computed(self, entry: Entry, compute: Callable[[], Tensor]) -> None:
        """Computing it now would add kernels to the engine's graph for good."""
        self._note(entry, functools.partial(self._describe_computed, entry, compute))

    def add_token_metadata(self) -> None:
        """Each replay has its own."""

    def count_call(self, series: object) -> int:
        self._last_series = series
        return super().count_call(series)

    def note_problem(self, problem: str) -> None:
        if self._notes is not None and problem not in self._notes.problems:
            self._notes.problems.append(problem)

    def note_failure(self, action: str, error: Exception) -> None:
        self.note_problem(f"{action} failed with {describe(error)}, as a CUDA graph was captured.")

    def _note(self, entry: Entry, describe_value: Callable[[], tuple[Any, Evidence]]) -> None:
        if (notes := self._notes) is None:
            return
        try:
            with torch_private.unobserved():
                value, evidence = describe_value()
        except Exception as error:
            reason = str(error) if isinstance(error, UncapturableError) else f"noting it failed with {describe(error)}"
            value, evidence = Lost(reason), Evidence()
        series = self._last_series if entry.kind == "manual" else entry.module
        tags = {tag: each for tag, each in (entry.tags or {}).items() if self._outer_tags.get(tag, self) != each}
        entry = replace(entry, call=entry.call - self._calls_before.get(series, 0), tags=tags or None)
        if (autocast := torch_private.autocast_dtype()) is not None:
            entry.autocast = dtype_name(autocast)
        notes.values.append(Note(entry, series, value, evidence))

    def _describe(self, entry: Entry, value: Any) -> tuple[Any, Evidence]:
        if not isinstance(value, Tensor):
            if hasattr(value, "shape"):
                raise UncapturableError("it is an array that a replay of the CUDA graph does not compute")
            return value, Evidence()
        if torch_private.is_dtensor(value):
            entry.placements = placements_of(value)
        if not has_plain_storage(tensor := local_part(value)):
            raise UncapturableError(f"a {type(tensor).__name__} cannot be copied out of a CUDA graph")
        evidence = Evidence(may_be_a_cache=entry.kind == "manual")
        return place_of(tensor), evidence if self.probe is None else self.probe.evidence_of(entry, tensor)

    def _describe_computed(self, entry: Entry, compute: Any) -> tuple[Any, Evidence]:
        """Its rows are those of its one argument that is no weight."""
        arguments, evidence = list(compute.args), Evidence()
        for at, given in enumerate(arguments):
            if isinstance(given, Tensor) and storage_address(given) not in self._weights:
                arguments[at], found = self._describe(entry, given)
                evidence = found if at == 0 else Evidence(may_be_a_cache=found.may_be_a_cache)
        return Computed(compute.func, tuple(arguments)), evidence


class _NotingTracker(Tracker):
    """Gives the sources the noting step on one thread. It has no model, so that no adapter tells it of steps."""

    def __init__(self) -> None:
        super().__init__(None, lambda *_: (), auto_step=True, offline=False, queue_bytes=0)
        self.captured: CapturedStep | None = None
        self._owner = threading.current_thread()

    def current(self) -> CapturedStep | None:
        return self.captured if threading.current_thread() is self._owner else None


class Noting:
    """One thread's capture of all of a model's values, for as long as that thread captures graphs."""

    def __init__(self, model: nn.Module, tables: Tables, bookkeeping: Collection[str] | None) -> None:
        """`bookkeeping` is None unless an engine packs requests into steps, whose rows must then be followed."""
        self._tables, self._bookkeeping = tables, bookkeeping
        settings = Settings(enable=True, fingerprints=False, request_id=None if bookkeeping is None else "any")
        plan = Plan(settings, find_sites(model), _ANY_RANK, is_offline=False)
        self._vocabulary, self._sites = plan.vocabulary, {id(site.module): site for site in plan.sites}
        self.step = _NotingStep(model)
        self._tracker, open_calls = _NotingTracker(), OpenCalls()
        self._hook_users = 0
        self.is_in_pass = False
        try:
            self._capture = RankCapture(
                plan,
                Window(0, None, is_selective=False),
                Budget(0),
                lambda capture: cast(Writer, None),  # Nothing is staged, so nothing is written.
                lambda plan, capture: [
                    ModuleSource(plan, capture, self._tracker, open_calls, None, None),
                    DumpSource(capture, open_calls, None, None),
                    InductorSource(plan, capture, self._tracker, open_calls),
                ],
                LateActivity(lambda: None),
                None,
                tables,
            )
            self._capture.source(InductorSource).install()
        except BaseException:
            trackers.remove(self._tracker)
            raise
        self._tracker.captures.active.append(self._capture)
        self._tracker.captured = CapturedStep(self._capture, self.step)

    @property
    def has_hooks(self) -> bool:
        return self._hook_users > 0

    def end_graph(self) -> None:
        try:
            self.step.end_graph()
        finally:
            if not self.is_in_pass:
                self.step.end_probe()

    def close(self) -> None:
        self._tracker.captured = None
        trackers.remove(self._tracker)
        self._capture.let_go_of_model()

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        modules = self._capture.source(ModuleSource)
        modules.install()
        self._hook_users += 1
        try:
            yield
        finally:
            self._hook_users -= 1
            if not self._hook_users:
                modules.remove()

    @contextlib.contextmanager
    def in_pass(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, lingers: bool
    ) -> Iterator[None]:
        """Wraps a call of the root, or of a body that the engine captures in the root's place.

        With `lingers`, rows are followed to the graph's end, since engines copy the result to a buffer of their own.
        """
        step, probe = self.step, GraphProbe(self._bookkeeping or (), self._vocabulary, self._tables)
        step.end_probe()
        step.rows, step.probe, self.is_in_pass = probe, probe, True
        try:
            if self._bookkeeping is not None:
                probe.begin_pass()
            with torch_private.without_overrides():
                probe.read_packing(_by_name(self._sites.get(id(module)), args) | kwargs)
            yield
        finally:
            self.is_in_pass = False
            if not (lingers and step.is_in_graph):
                step.end_probe()

    def observe_root(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        root = self._capture.source(ModuleSource).root
        assert root is not None
        return root.observe(self.step, call, args, kwargs)


def _by_name(site: Site | None, args: tuple[Any, ...]) -> dict[str, Any]:
    return {(site and site.keyword_of(at)) or str(at): value for at, value in enumerate(args)}
