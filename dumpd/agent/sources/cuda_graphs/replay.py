"""Runs one replay of a graph: as a step if the graph holds the root, and with the taps that are wanted now."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from dumpd.agent.session.capture import CapturedStep
from dumpd.agent.session.tracker import Tracker, trackers
from dumpd.agent.sources.cuda_graphs.notes import GraphRecord, records
from dumpd.agent.sources.cuda_graphs.source import GraphTapSource
from dumpd.agent.sources.cuda_graphs.tap import Tap
from dumpd.agent.staging.cuda import splice


def replay(graph: Any, launch: Callable[[], Any]) -> Any:
    record, entered = records.get(graph), []
    for tracker in trackers if record is not None else ():
        notes = record.notes.get(model) if record and (model := tracker.model()) is not None else None
        if notes is not None and notes.holds_root and not tracker.only_engine_steps and tracker.enter_pass():
            entered.append(tracker)
    try:
        capturing = [(it, step) for it in trackers if it.captures.active and it.has_model and (step := it.current())]
        if capturing or (record is not None and record.added):
            return _replay_with_taps(graph, record, launch, capturing)
        return launch()
    finally:
        for tracker in entered:
            tracker.leave_pass()


def untap(graph: Any, record: GraphRecord) -> None:
    """Gives the graph's owner its own graph back at once."""
    if record.added:
        for nodes in record.added.values():
            splice.remove_copies(nodes)
        for tap in filter(None, [ref() for ref in record.added]):
            tap.is_closed = True
        record.added.clear()
        graph.instantiate()


def _replay_with_taps(
    graph: Any, record: GraphRecord | None, launch: Callable[[], Any], capturing: list[tuple[Tracker, CapturedStep]]
) -> Any:
    added: dict[weakref.ref[Any], list[int]] = {} if record is None else record.added
    with contextlib.ExitStack() as stack:
        due: list[tuple[CapturedStep, GraphTapSource, Tap | None]] = []
        before = set(added)
        for tracker, captured in capturing:
            if (source := captured.capture.find_source(GraphTapSource)) is not None:
                tracker.captures.hold(captured.step)
                stack.callback(tracker.captures.release, *captured)
                due.append((captured, source, source.tap(captured.step, graph, record)))
        # A tap stays in steps that its capture does not want, since instantiating costs more than its copies.
        taps = [tap for ref in added if (tap := ref()) is not None and tap.is_valid]
        for ref in [ref for ref in added if ref() not in taps]:
            splice.remove_copies(added.pop(ref))
        if before != set(added):
            graph.instantiate()
        for area in filter(None, [tap.area for tap in taps]):
            stack.enter_context(area.in_use())
        result = launch()
        for captured, source, tap in due:
            try:
                source.deliver(captured.step, tap)
            except Exception as error:
                captured.step.note_failure("taking values out of a CUDA graph", error)
        return result
