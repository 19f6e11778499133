"""The worker of comparisons and scans. A fork of it runs each one, writes its records and replies with progress."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dumpd.analysis.scan.scan import scan
from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.measure.executors.choice import open_executor
from dumpd.comparator.measure.executors.gc_tuning import collect_seldom
from dumpd.comparator.measure.rounds import Progress
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Record
from dumpd.comparator.pipeline.comparison import compare
from dumpd.controller.workers import reply, request_in_a_fork
from dumpd.core.errors import DumpdError
from dumpd.report.json_lines import json_line
from dumpd.store.capture import load

_PROGRESS_SECONDS = 0.2
_ELEMENT_BUDGET = 2**24
"""How many elements are read for the report's pictures. Every comparison pays for them, and few reports are opened."""


def main() -> None:
    collect_seldom()
    task = request_in_a_fork()
    reported_at = 0.0

    def progress(fraction: float) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _PROGRESS_SECONDS:
            reported_at = time.monotonic()
            reply(progress=fraction)

    figure_collector = FigureCollector(_ELEMENT_BUDGET)
    try:
        with Path(task["output"]).open("wb") as output:
            for record in _records(task, progress, figure_collector):
                output.write(line := json_line(record))
        Path(task["figures"]).write_bytes(msgspec.json.encode(figure_collector.figures))
        reply(summary=json.loads(line))
    except BrokenPipeError:
        pass  # The controller has gone, and the work with it.
    except (DumpdError, OSError) as error:
        reply(error=str(error))


def _records(task: dict[str, Any], progress: Progress, figure_collector: FigureCollector) -> Iterator[Record]:
    target, options = load(task["target"]), Options(**task["options"])
    if task["reference"] is None and "baseline" not in task:
        yield from scan(target, progress)
        return
    if task["reference"] is None:
        baseline, noise = load(task["baseline"]), load(task["noise"]) if "noise" in task else None
        folders = [each.path for each in (baseline, target, noise) if each]
        with contextlib.closing(open_executor(task["scheduler"], folders)) as executor:
            yield from compare(
                baseline, target, options, progress, noise=noise, executor=executor, figure_collector=figure_collector
            )
        return
    from dumpd.analysis.replay.replay import replay

    sys.path.append(task["started_in"])  # For a factory in the operator's own folder.
    yield from replay(
        target,
        task["reference"],
        options,
        progress,
        sensitivity=task["sensitivity"],
        scratch=Path(task["scratch"]),
        figure_collector=figure_collector,
    )


if __name__ == "__main__":
    main()
