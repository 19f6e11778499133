"""Captures without a controller, for scripts, notebooks and CI."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from dumpd.agent.planning.manifest import build_manifest
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import adapters
from dumpd.agent.runtime.sites import check_model, find_sites
from dumpd.agent.runtime.tags import tags_in_use
from dumpd.agent.runtime.topology import check_parallel, identify
from dumpd.agent.sources.registry import track
from dumpd.core.environment import read_environment
from dumpd.core.errors import ConflictError, InvalidValueError
from dumpd.core.urls import is_url, shown
from dumpd.core.wording import counted
from dumpd.protocol.names import check_name
from dumpd.protocol.settings import Settings
from dumpd.protocol.validation import validated
from dumpd.store.format.records import CAPTURE_MANIFEST_FILE
from dumpd.store.rank_writer import RankWriter

logger = logging.getLogger("dumpd")

_trigger_counts: Counter[str] = Counter()
"""Counts the recordings with a trigger at each path, so that ranks that record together derive the same key."""


@contextmanager
def record(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    parallel: Mapping[str, tuple[int, int]] | None = None,
    auto_step: bool = True,
    graphs: bool = False,
    **settings: Any,
) -> Iterator[None]:
    """Capture what runs inside the block into the folder `path`. Every rank passes the same path.

    `settings` are the capture settings, such as `filter`. Unlike a live capture, this waits for the disk instead
    of dropping tensors, and has no limit unless given one. Without a model, it captures `dump` calls alone.
    """
    if is_url(os.fspath(path)):
        raise InvalidValueError(f"{shown(os.fspath(path))} is no folder. Record into one, and then `dumpd push` it.")
    chosen = validated(Settings, {"enable": True, **settings})
    environment = read_environment()
    adapters.active()
    sites = [] if model is None else find_sites(check_model(model), sees_compiled=chosen.eager)
    identity = identify(model, check_name(environment.job, "job"), check_parallel(parallel), environment.replica)
    if not (chosen.enable and chosen.selects_rank(identity.rank)):
        yield
        return
    if Path(path, CAPTURE_MANIFEST_FILE).exists():
        raise ConflictError(f"{path} holds a capture that a controller made. Choose another path.")
    name = os.fspath(path)
    if chosen.trigger:
        _trigger_counts[name] += 1
    key = f"dumpd/{name}/{_trigger_counts[name]}" if chosen.trigger else None
    plan = Plan(chosen, sites, identity, is_offline=True, shared_key=key)
    folder = RankWriter(Path(path).absolute(), build_manifest(identity, chosen, sites, plan.selected))
    tracker = track(
        model,
        auto_step=auto_step and bool(sites),
        offline=True,
        queue_bytes=environment.queue_bytes,
        graphs=graphs or environment.graphs,
    )
    capture = tracker.arm(plan, lambda: folder)
    writer, output, window = capture.writer, capture.writer.output, capture.window
    try:
        yield
    finally:
        tracker.close("closed")
        writer.join(None)
        warnings = [*plan.problems, *filter(None, [output.failure, writer.policy.firing_report])]
        if sites and not output.selected:
            warnings += plan.selector.warnings(sites, list(tags_in_use))
        if window.stop_reason in ("max_bytes", "max_seconds"):
            warnings.append(f"Stopped after {counted(window.steps, 'step')}, on reaching {window.stop_reason}.")
        if output.dropped:
            warnings.append(f"Dropped {counted(output.dropped, 'tensor')}. `dumpd show {path}` says why.")
        for warning in dict.fromkeys(warnings):
            logger.warning("dumpd: %s", warning)
