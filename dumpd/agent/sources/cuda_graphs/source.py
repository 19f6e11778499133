"""Taps the graphs that a capture's steps replay, and says of any other why it cannot."""

import contextlib
import weakref
from typing import Any

import torch

from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime.flatten import Lost, Opaque
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.sources.cuda_graphs.notes import GraphNotes, GraphRecord, Note, first_place, records
from dumpd.agent.sources.cuda_graphs.selection import UNSEEN, Selection
from dumpd.agent.sources.cuda_graphs.tap import GraphTap
from dumpd.agent.sources.modules.source import ModuleSource
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda import driver, gate, splice
from dumpd.agent.staging.cuda.landing import LandingArea
from dumpd.agent.staging.cuda.memory import device_memory_of
from dumpd.agent.staging.cuda.places import Pools
from dumpd.agent.staging.snapshot import UncapturableError

_ELSEWHERE = "it was made on a stream that was capturing another CUDA graph"
_OF_THE_CAPTURE = "it dates from the CUDA graph's capture, and may be another request's"


class GraphTapSource(Source):
    """Taps a graph as a captured step first replays it, since an engine has hundreds and a capture meets few."""

    def __init__(self, plan: Plan, capture: RankCapture, model: torch.nn.Module, budget: Budget) -> None:
        self._capture, self._budget, self._model = capture, budget, weakref.ref(model)
        self._selection: Selection | None = Selection(plan)
        self._vocabulary = plan.vocabulary
        self._taps: weakref.WeakKeyDictionary[GraphRecord, GraphTap | str] = weakref.WeakKeyDictionary()
        self._may_vary: weakref.WeakSet[GraphTap] = weakref.WeakSet()
        self._areas: dict[torch.device, LandingArea] = {}
        self._pools: tuple[weakref.WeakSet[GraphRecord], Pools] | None = None
        # The area is taken now, before eager steps can break the ring up.
        noted = (notes.values for record in list(records.values()) if (notes := record.notes.get(model)))
        if not plan.settings.eager and (place := first_place([note for values in noted for note in values[:8]])):
            with contextlib.suppress(gate.GraphCaptureError):
                self._area_on(place.device)

    def close(self) -> None:
        """Each graph loses its copies as it is next replayed, so that only the serving thread ever edits one."""
        self._selection, taps, self._taps, self._areas = None, self._taps, weakref.WeakKeyDictionary(), {}
        for tap in list(taps.values()):
            if isinstance(tap, GraphTap):
                tap.is_closed = True

    def tap(self, step: Step, graph: Any, record: GraphRecord | None) -> GraphTap | None:
        """Gives the graph's tap, and adds its copies if they are missing. The caller then instantiates the graph."""
        selection, model = self._selection, self._model()
        if selection is None or model is None:
            return None
        notes = None if record is None else record.notes.get(model)
        found = selection.obstacle(record, notes) or (record and self._taps.get(record))
        if record is not None and notes is not None and not (isinstance(found, str) or (found and found.is_valid)):
            try:
                found = self._new_tap(graph, record, notes, selection)
            except Exception as error:
                found = str(error) if isinstance(error, UncapturableError) else f"that failed with {describe(error)}"
            self._taps[record] = found
        if isinstance(found, GraphTap):
            return found
        step.replayed_a_graph = True
        if found != UNSEEN:  # That one may be a sampler's, and the modules that stay silent are reported anyway.
            step.note_problem(f"a CUDA graph could not be tapped: {found}.")
        return None

    def deliver(self, step: Step, tap: GraphTap | None) -> None:
        """Follows each replay in a captured step."""
        rows = step.rows
        if tap is not None and tap.notes.holds_root and not step.calls[""]:
            step.read_packing({})
        if isinstance(rows, RequestRows):
            rows.note_replay(tap.notes.ordered_memory if tap else ())
        if tap is None:
            return
        notes, capture = tap.notes, self._capture
        selects = (lambda entry: entry.selected and capture.selects(entry, step)) if tap in self._may_vary else None
        # The engine describes a step's first pass alone.
        tap.deliver(step, selects, trusts_rows=step.calls[""] + notes.calls.get("", 0) <= 1)
        if notes.holds_root and not step.calls[""]:
            step.add_token_metadata()
        step.add_calls(notes.calls)
        step.ran_inductor |= notes.ran_inductor
        for problem in notes.problems:
            step.note_problem(problem)

    def _new_tap(self, graph: Any, record: GraphRecord, notes: GraphNotes, selection: Selection) -> GraphTap:
        wanted = selection.wanted(notes)
        place = first_place(wanted)
        wanted = [self._checked(note, place and graph.raw_cuda_graph()) for note in wanted]
        area = place and self._area_on(place.device)
        tap = GraphTap(notes, wanted, area, lambda each: self._pools_with(record).holds(graph, each))
        if tap.copies and area is not None:
            _add_copies(graph.raw_cuda_graph(), record, tap, area.ring.device)
        if any(selection.decide(note) is None for note in wanted):
            self._may_vary.add(tap)
        self._capture.source(ModuleSource).note_called(notes.calls)
        return tap

    def _checked(self, note: Note, raw_graph: int | None) -> Note:
        if any(place.graph != raw_graph for place in note.places):
            return note._replace(value=Lost(_ELSEWHERE))
        value = note.value
        is_plain_data = not (note.places or value is None or isinstance(value, bool | Opaque | Lost))
        if is_plain_data and self._capture.request and (isinstance(value, list) or value not in self._vocabulary):
            return note._replace(value=Lost(_OF_THE_CAPTURE))
        return note

    def _area_on(self, device: torch.device) -> LandingArea:
        if device not in self._areas:
            if (memory := device_memory_of(self._budget)) is None:
                raise UncapturableError("the capture had ended")
            self._areas[device] = LandingArea(memory.ring_of(device))
        return self._areas[device]

    def _pools_with(self, record: GraphRecord) -> Pools:
        """Listing torch's memory takes a while, so it is done again only for a graph that is newer than the list."""
        if self._pools is None or record not in self._pools[0]:
            self._pools = weakref.WeakSet(records.values()), Pools()
        return self._pools[1]


def _add_copies(graph: int, record: GraphRecord, tap: GraphTap, device: torch.device) -> None:
    """If it raises, the tap is closed, so its nodes are removed before the replay."""
    tap.is_closed = True
    with torch.cuda.device(device), driver.beside_graph_capture():
        torch.cuda.current_stream(device).query()  # The driver needs the context, which torch sets only as it is used.
        record.spare = record.spare or splice.Executable(graph, device)
        splice.add_copies(graph, tap.copies, record.added.setdefault(weakref.ref(tap), []))
    tap.is_closed = False
