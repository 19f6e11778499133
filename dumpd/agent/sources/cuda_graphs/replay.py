"""Runs one replay of a graph: as a step if the graph holds the root, and with the taps that are wanted now."""

import contextlib
from collections.abc import Callable, Set
from typing import Any

from dumpd.agent.runtime.warning_log import describe, logger
from dumpd.agent.session.capture import CapturedStep
from dumpd.agent.session.tracker import Tracker, trackers
from dumpd.agent.sources.cuda_graphs.notes import GraphRecord, records
from dumpd.agent.sources.cuda_graphs.source import GraphTapSource
from dumpd.agent.sources.cuda_graphs.tap import GraphTap
from dumpd.agent.staging.cuda import driver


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
        return _launch(record, launch)
    finally:
        for tracker in entered:
            tracker.leave_pass()


def untap(graph: Any, record: GraphRecord) -> None:
    """Gives the graph's owner its own graph back at once."""
    for tap in _taps_in(record):
        tap.is_closed = True
    _instantiate(graph, record, set(record.added), [])


def _replay_with_taps(
    graph: Any, record: GraphRecord | None, launch: Callable[[], Any], capturing: list[tuple[Tracker, CapturedStep]]
) -> Any:
    with contextlib.ExitStack() as stack:
        due = []
        for tracker, captured in capturing:
            if (source := captured.capture.find_source(GraphTapSource)) is not None:
                tracker.captures.hold(captured.step)
                stack.callback(tracker.captures.release, *captured)
                due.append((captured.step, source))
        before = set(record.added if record else ())
        wanted = [source.tap(step, graph, record) for step, source in due]
        # A tap stays in steps that its capture does not want, since instantiating costs more than its copies.
        taps = [tap for tap in _taps_in(record) if tap.is_valid]
        if record is not None and not _instantiate(graph, record, before, taps):
            wanted = [source.tap(step, graph, record) for step, source in due]  # Each now notes why it has none.
        for area in filter(None, [tap.area for tap in taps]):
            stack.enter_context(area.in_use())
        result = _launch(record, launch)
        for (step, source), tap in zip(due, wanted, strict=True):
            try:
                # A tap that another thread has just closed has lost its copies, and the area holds older values.
                source.deliver(step, tap if tap and (tap in taps or not tap.copies) else None)
            except Exception as error:
                step.note_failure("taking values out of a CUDA graph", error)
        return result


def _taps_in(record: GraphRecord | None) -> list[GraphTap]:
    return [tap for ref in (record.added if record else ()) if (tap := ref()) is not None]


def _instantiate(graph: Any, record: GraphRecord, before: Set[object], kept: list[GraphTap]) -> bool:
    """Leaves torch's executable with the copies of `kept` alone. It has those of `before`.

    torch destroys its executable before it makes the next. If that fails, it keeps the dead handle, and cannot retry.
    """
    added = record.added
    try:
        for ref in [ref for ref in added if ref() not in kept]:
            for node in added.pop(ref):
                driver.remove(node)
        if before != set(added):
            with driver.beside_graph_capture():
                graph.instantiate()
    except Exception as error:
        record.runs_spare, record.obstacle = True, f"instantiating it again failed with {describe(error)}"
        added.clear()
        logger.warning(
            "dumpd launches a CUDA graph in torch's place from now on, since %s. "
            "If the graph draws random numbers, they will repeat until the program captures it again.",
            record.obstacle,
        )
        return False
    if not (added or record.runs_spare):
        record.spare = None
    return True


def _launch(record: GraphRecord | None, by_torch: Callable[[], Any]) -> Any:
    return record.spare.launch() if record and record.runs_spare and record.spare else by_torch()
