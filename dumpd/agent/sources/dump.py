"""`dump` and `step`, for the model's own code. Both do nothing unless `attach` or `record` is in effect."""

import functools
from typing import Any

from torch.compiler import is_dynamo_compiling

from dumpd.agent.session.tracker import trackers
from dumpd.agent.sources.compiled import taps as graphs
from dumpd.agent.sources.module_values import is_lazy


def dump(name: str, value: Any, /, *, dims: str | None = None, **tags: Any) -> None:
    """Capture `value` under `name`, with `tags`. A callable is called only if the filter selects it."""
    if is_dynamo_compiling():
        if graphs.on_dump:
            graphs.emit_dump(name, value() if is_lazy(value) else value, dims, tags)
        return
    if not trackers:
        return
    # With several models attached, a dump inside one's forward pass belongs to that one.
    targets = [tracker for tracker in trackers if tracker.is_running_here or not tracker.has_model]
    if not any(tracker.has_model for tracker in targets):
        targets = list(trackers)
    if len(targets) > 1 and is_lazy(value):
        value = functools.cache(value)
    for tracker in targets:
        tracker.dump(name, value, dims, tags)


def step() -> None:
    """End the current step, where `auto_step=False` leaves that to the caller."""
    if not is_dynamo_compiling():
        for tracker in list(trackers):
            tracker.end_step()
