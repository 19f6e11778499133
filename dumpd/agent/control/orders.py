"""Brings one rank in line with what the controller wants, and reports where it stands."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from dumpd.agent.output.destination import Destination, find_destination
from dumpd.agent.output.spool import SpooledCapture
from dumpd.agent.output.uploader import SpoolUploader
from dumpd.agent.planning.manifest import build_manifest
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import adapters
from dumpd.agent.runtime.sites import HOW_TO_SEE_COMPILED, Site, find_sites
from dumpd.agent.runtime.tags import tags_in_use
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.cuda_graphs.warnings import graph_warnings
from dumpd.core.environment import Environment
from dumpd.core.errors import DumpdError, InvalidValueError
from dumpd.protocol.messages import CaptureOrder, Desired, Identity, Phase, Ticket, WindowReport
from dumpd.protocol.settings import DEFAULT_MAX_BYTES, Settings
from dumpd.store.format.records import Manifest
from dumpd.store.rank_writer import RankWriter

_FINISHED_REPORTS_KEPT = 4
_QUICK_TICK_SECONDS = 0.02
_STEADY_TICK_SECONDS = 0.25
"""Each tick takes the GIL from the model, so quick ones are kept for a capture's start and end."""
_LAST_STEPS = 8
_ABANDONED = "was stopped by a fault: the controller lost touch with a rank, or lost its record of this capture."


@dataclass
class _Attempt:
    order: CaptureOrder
    seal_deadline: float
    capture: RankCapture | None = None
    spooled: SpooledCapture | None = None
    warnings: list[str] = field(default_factory=list)
    failure: str | None = None

    def is_written(self) -> bool:
        return self.capture is None or self.capture.writer.done

    def is_steady(self, counter: int) -> bool:
        window = self.capture.window if self.capture else None
        return window is not None and window.start is not None and not window.is_over(counter + _LAST_STEPS)

    @property
    def done(self) -> bool:
        return self.is_written() and (self.spooled is None or self.spooled.is_gone)


class Orders:
    """Arms, seals and halts captures as the controller orders. Only the control thread changes it."""

    def __init__(self, tracker: Tracker, environment: Environment, uploader: SpoolUploader) -> None:
        self._tracker = tracker
        self._environment = environment
        self._uploader = uploader
        self._attempts: dict[str, _Attempt] = {}

    def apply(self, desired: Desired, model: nn.Module, identity: Identity) -> None:
        order = desired.order
        for token, attempt in self._attempts.items():
            if attempt.capture and not attempt.is_written() and (order is None or order.token != token):
                if not attempt.capture.window.was_halted:
                    replaced: Literal["replaced"] | None = None if order is None else "replaced"
                    attempt.capture.disabled_as = replaced if token in desired.called_off else "failed"
                self._tracker.captures.halt(
                    attempt.capture, "disabled", None, None if token in desired.called_off else _ABANDONED
                )
        if order is None:
            return
        known = self._attempts.get(order.token)
        if known is None and order.start is None:
            finished = [token for token, attempt in self._attempts.items() if attempt.done]
            for token in finished[:-_FINISHED_REPORTS_KEPT]:
                del self._attempts[token]
            self._attempts[order.token] = self._arm(order, model, identity)
        elif known is not None and known.capture and order.start is not None:
            self._tracker.captures.seal(known.capture, order.start)

    def tick(self) -> None:
        for attempt in self._attempts.values():
            capture = attempt.capture
            if capture and capture.window.start is None and time.monotonic() > attempt.seal_deadline:
                self._tracker.captures.halt(capture, "failed")
                attempt.failure = "it was not sealed in time, and gave up."
        self._tracker.captures.tick()

    @property
    def seconds_until_tick(self) -> float:
        unwritten = [each for each in self._attempts.values() if not each.is_written()]
        if self._tracker.eager.captures or not all(each.is_steady(self._tracker.steps.count) for each in unwritten):
            return _QUICK_TICK_SECONDS
        return _STEADY_TICK_SECONDS if unwritten else math.inf

    def wait_for_files(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for attempt in self._attempts.values():
            if attempt.capture:
                attempt.capture.writer.join(max(0.0, deadline - time.monotonic()))
        self._uploader.stop(max(0.0, deadline - time.monotonic()))

    def reports(self) -> list[WindowReport]:
        return [self._report(attempt) for attempt in self._attempts.values()]

    def _report(self, attempt: _Attempt) -> WindowReport:
        report = functools.partial(WindowReport, token=attempt.order.token, name=attempt.order.name)
        if attempt.capture is None:
            return report(phase="done", first=0, stop_reason="failed", failure=attempt.failure)
        window, writer = attempt.capture.window, attempt.capture.writer
        phase: Phase = "armed" if window.start is None else "recording"
        # The controller withdraws the order of a rank that reports "flushing", which would stop its gradients.
        if attempt.done or (window.is_over(self._tracker.steps.count) and not attempt.capture.is_still_capturing):
            phase = "done" if attempt.done else "flushing"
        return report(
            phase=phase,
            first=window.first,
            stop_reason=window.stop_reason if phase in ("flushing", "done") else None,
            dropped=writer.output.dropped if phase == "done" else 0,
            warnings=attempt.warnings,
            fired=writer.policy.firing_report,
            late=attempt.capture.late_problem,
            failure=attempt.failure or writer.output.failure,
        )

    def _arm(self, order: CaptureOrder, model: nn.Module, identity: Identity) -> _Attempt:
        attempt = _Attempt(order, seal_deadline=time.monotonic() + order.seal_within)
        try:
            plan, sites, attempt.warnings = self.plan(order.read_settings(), model, identity, order.token)
            destination = find_destination(order, self._environment, timeout=order.seal_within / 4)
            manifest = build_manifest(identity, plan.settings, sites, plan.selected)
            attempt.capture = self._tracker.arm(plan, lambda: self._open(attempt, destination, manifest))
        except Exception as error:
            attempt.failure = str(error) if isinstance(error, DumpdError) else f"arming failed with {describe(error)}."
        return attempt

    def plan(
        self, settings: Settings, model: nn.Module, identity: Identity, token: str
    ) -> tuple[Plan, list[Site], list[str]]:
        """Works out a capture's plan, sites and warnings. It changes nothing, so a preview uses it too."""
        sites = find_sites(model, sees_compiled=settings.eager or self._tracker.is_tapped)
        for wanted in ("grads", "ops"):
            if self._tracker.is_tapped and getattr(settings, wanted) and not settings.eager:
                raise InvalidValueError(
                    f'"{wanted}" cannot see into a compiled graph, and the model is attached with compiled=True. '
                    f'Set "eager": true as well, or "{wanted}" to false.'
                )
        key = f"dumpd/{token}/{identity.replica}"
        settings, floor = self._capped(settings), self._environment.min_free_bytes
        plan = Plan(settings, sites, identity, is_offline=False, min_free_bytes=floor, shared_key=key)
        return plan, sites, [*plan.selector.warnings(sites, list(tags_in_use)), *self._reasons_to_be_empty(plan, model)]

    def _reasons_to_be_empty(self, plan: Plan, model: nn.Module) -> Iterator[str]:
        """Warns of what may leave this capture empty."""
        tracker, is_eager = self._tracker, plan.settings.eager
        if tracker.may_be_inside_a_graph and not (plan.problems or is_eager):
            yield f"The model has not been seen to run, and may be called from compiled code. {HOW_TO_SEE_COMPILED}."
        if (hidden := tracker.compiled_function_hides) and plan.root in plan.selected and not is_eager:
            yield f"A compiled function calls the model, and hides the root's {hidden}. {HOW_TO_SEE_COMPILED}."
        if tracker.is_called_compiled and (plan.settings.grads or plan.settings.ops) and not is_eager:
            yield 'The model runs compiled, which shows no "grads" or "ops". Set "eager": true.'
        if not (plan.settings.eager and model in adapters.run_in_graphs):
            yield from graph_warnings(plan, model, self._tracker.captures.budget)
        knows_requests = "request_id" in tags_in_use or adapters.ask(lambda engine: engine.names_requests or None)
        if plan.settings.request_id is not None and not knows_requests:
            yield (
                "Nothing here has named a request yet, so request_id may match no step. Serve with an engine that "
                "dumpd has an adapter for, or wrap each request in dumpd.context(request_id=...)."
            )

    def _capped(self, settings: Settings) -> Settings:
        """Lowers `max_bytes` to DUMPD_MAX_BYTES, so that no command can ask for more than this rank's volume allows."""
        if (ceiling := self._environment.max_bytes) is None:
            return settings
        return settings.model_copy(update={"max_bytes": min(int(ceiling), settings.max_bytes or DEFAULT_MAX_BYTES)})

    def _open(self, attempt: _Attempt, destination: Destination, manifest: Manifest) -> RankWriter:
        """Creates the rank's folder. The writer's thread calls it."""
        folder, order = destination.folder, attempt.order
        if destination.is_spool:
            place = {"job": manifest.job, "replica": manifest.replica, "rank": manifest.rank}
            ticket = Ticket.model_validate({**place, "name": order.name, "token": order.token})
            attempt.spooled = SpooledCapture.create(folder, ticket, attempt.is_written)
            self._uploader.take(attempt.spooled)
            folder = attempt.spooled.lease.folder
        return RankWriter(folder, manifest, makes_capture=False)
