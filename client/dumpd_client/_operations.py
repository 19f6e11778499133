"""What each method does, written once: a generator that yields requests and is sent their JSON answers."""

import io
import math
import time
import uuid
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any, TypeVar
from urllib.parse import quote

from dumpd_client._errors import ConflictError, InvalidRequestError, NotFoundError, TimedOutError
from dumpd_client._inspection import Collectives, Diagnosis, Preview, Sightings, Stacks
from dumpd_client._models import (
    CaptureInfo,
    CaptureList,
    ComparisonPage,
    PendingComparison,
    RecordPage,
    State,
    Summary,
    TensorPage,
)

Result = TypeVar("Result")

VERDICT_SECONDS = 3600.0
_POLL_SECONDS = 30.0
_ARCHIVE_SECONDS = 120.0


@dataclass(frozen=True)
class Request:
    """One HTTP request that an operation wants sent."""

    method: str
    path: str
    body: dict[str, Any] | None = None
    query: dict[str, Any] = field(default_factory=dict)
    wait: float = 0.0
    """How long the controller was asked to hold its answer, which the timeout must allow for."""
    key: str | None = None
    """The Idempotency-Key, which makes the request safe to send again."""
    source: IO[bytes] | None = None
    """Sent as the body, from where it stands to its end."""
    sink: IO[bytes] | None = None
    """Takes a successful answer, in place of reading it as JSON."""


@dataclass(frozen=True)
class ServerRequest:
    """A request to a model server, which gets none of the controller's credentials. Its answer is a status and text."""

    method: str
    url: str
    body: dict[str, Any] | None
    headers: dict[str, str] = field(repr=False)
    timeout: float


@dataclass(frozen=True)
class Pause:
    """A wait that an operation wants."""

    seconds: float


Action = Request | ServerRequest | Pause
Operation = Generator[Action, Any, Result]
"""An error or an interrupt is raised inside it, so that it can still send requests to clean up."""


def health() -> Operation[bool]:
    """True if the controller is up. Raises `UnreachableError` if it is not."""
    return bool((yield Request("GET", "/healthz"))["status"] == "ok")


def ready() -> Operation[bool]:
    """True if the controller's folder can take a capture. Raises `ControllerError`, which says why, if it cannot."""
    return bool((yield Request("GET", "/readyz"))["status"] == "ok")


def metrics() -> Operation[str]:
    """The metrics, in Prometheus's text format."""
    yield Request("GET", "/metrics", sink=(text := io.BytesIO()))
    return text.getvalue().decode(errors="replace")


def state() -> Operation[State]:
    """Every job, with its settings and ranks."""
    return State.model_validate((yield Request("GET", "/state")))


def configure(*, job: str | None = None, **settings: Any) -> Operation[State]:
    """Change capture settings. A key left out keeps its value."""
    return (yield from _command("/configure", job, settings))


def enable(*, job: str | None = None, **settings: Any) -> Operation[State]:
    """Start capturing, with any capture settings such as `filter`."""
    return (yield from _command("/configure", job, {**settings, "enable": True}))


def disable(*, job: str | None = None) -> Operation[State]:
    """Stop capturing, and keep the settings."""
    return (yield from _command("/configure", job, {"enable": False}))


def step(count: int = 1, *, job: str | None = None, **settings: Any) -> Operation[State]:
    """Capture the next `count` steps, then stop. It returns once they are armed, and never pauses the model.

    `settings` hold for this capture alone. Calls that pass the same `idempotency_key` start one capture.
    """
    return (yield from _command("/step", job, {**settings, "count": count}))


def reset(*, job: str | None = None) -> Operation[State]:
    """End the capture and restore the default settings. It deletes nothing."""
    return (yield from _command("/reset", job, {}))


def remove_job(job: str) -> Operation[None]:
    """Take a job whose ranks have all gone off the list, with its settings. Its captures stay."""
    yield Request("DELETE", f"/jobs/{_segment(job)}")


def captures(*, job: str | None = None, search: str | None = None) -> Operation[list[CaptureInfo]]:
    """Every capture, oldest first. `search` keeps those with all its words in their id, status, filter or mode."""
    query = {"job": job, "search": search}
    return CaptureList.model_validate((yield Request("GET", "/captures", query=query))).captures


def get_capture(capture: str, *, wait: float = 0.0) -> Operation[CaptureInfo]:
    """One capture, by `job/name`, or `job` for its newest. `wait` holds the answer until it has ended."""
    path = yield from _capture_path(capture)
    return CaptureInfo.model_validate((yield Request("GET", path, query={"wait": wait}, wait=wait)))


def delete_capture(capture: str) -> Operation[None]:
    """Delete a capture's files. It takes `job/name` only."""
    yield Request("DELETE", _named_path(capture))


def pin(capture: str) -> Operation[CaptureInfo]:
    """Keep a capture from the quota, the retention time and `delete_capture`."""
    return CaptureInfo.model_validate((yield Request("PUT", f"{(yield from _capture_path(capture))}/pin")))


def unpin(capture: str) -> Operation[CaptureInfo]:
    """Let a capture be deleted again."""
    return CaptureInfo.model_validate((yield Request("DELETE", f"{(yield from _capture_path(capture))}/pin")))


def download_archive(capture: str, file: IO[bytes]) -> Operation[None]:
    """Write a capture to `file` as a tar archive. It waits for the files of one that has just ended."""
    path = yield from _capture_path(capture)
    yield Request("GET", f"{path}/archive", query={"wait": _ARCHIVE_SECONDS}, wait=_ARCHIVE_SECONDS, sink=file)


def upload_archive(capture: str, file: IO[bytes]) -> Operation[CaptureInfo]:
    """Store the tar archive in `file` as the new capture `job/name`."""
    request = Request("PUT", f"{_named_path(capture)}/archive", wait=_ARCHIVE_SECONDS, source=file)
    return CaptureInfo.model_validate((yield request))


def tensors(
    capture: str, *, filter: str | None = None, offset: int = 0, limit: int = 100, max_steps: int | None = None
) -> Operation[TensorPage]:
    """A page of a capture's tensors with their statistics. `filter` is in the capture filter's language.

    `max_steps` looks at only so many steps, evenly spread, which keeps a long capture quick.
    """
    path = yield from _capture_path(capture)
    query = {"filter": filter, "offset": offset, "limit": limit, "max_steps": max_steps}
    return TensorPage.model_validate((yield Request("GET", f"{path}/tensors", query=query)))


def compare(
    baseline: str | None = None, target: str | None = None, *, timeout: float | None = VERDICT_SECONDS, **options: Any
) -> Operation[Summary]:
    """Compare two captures, and wait up to `timeout` seconds for the verdict.

    `options` are `dumpd compare`'s. With `reference=` in place of a baseline, the target is replayed on that model.
    """
    body = {**options, "baseline": baseline, "target": target}
    return (yield from _verdict(Request("POST", "/compare", body), timeout))


def scan(capture: str, *, timeout: float | None = VERDICT_SECONDS) -> Operation[Summary]:
    """Find the module and rank where NaN or Inf arose. The summary's `id` serves as a comparison's does."""
    return (yield from _verdict(Request("POST", "/scan", {"capture": capture}), timeout))


def _verdict(request: Request, timeout: float | None) -> Operation[Summary]:
    began = time.monotonic()
    body = {"wait": _next_wait(began, timeout), **(request.body or {})}
    answer = _comparison((yield replace(request, body=body, wait=_POLL_SECONDS, key=uuid.uuid4().hex)))
    return answer if isinstance(answer, Summary) else (yield from await_verdict(answer.id, began, timeout))


def await_verdict(comparison: str, began: float, timeout: float | None) -> Operation[Summary]:
    """The timeout counts from `began`, by the monotonic clock."""
    while isinstance(
        answer := (yield from get_comparison(comparison, wait=_next_wait(began, timeout))), PendingComparison
    ):
        if not _next_wait(began, timeout):
            raise TimedOutError(
                f"Comparison {answer.id} is {answer.progress:.0%} done after {timeout} s, and goes on. "
                f"Ask again with get_comparison({answer.id!r}), or cancel it with delete_comparison."
            )
    return answer


def _next_wait(began: float, timeout: float | None) -> float:
    return _POLL_SECONDS if timeout is None else max(0.0, min(_POLL_SECONDS, began + timeout - time.monotonic()))


def comparisons(*, search: str | None = None, offset: int = 0, limit: int = 100) -> Operation[ComparisonPage]:
    """A page of the comparisons, replays and scans that the controller keeps, newest first.

    `search` keeps those with all its words in their id, kind, captures, status or cause.
    """
    query = {"search": search, "offset": offset, "limit": limit}
    return ComparisonPage.model_validate((yield Request("GET", "/compare", query=query)))


def get_comparison(comparison: str, *, wait: float = 0.0) -> Operation[Summary | PendingComparison]:
    """A comparison's summary, or its progress while it runs."""
    return _comparison((yield Request("GET", f"/compare/{_segment(comparison)}", query={"wait": wait}, wait=wait)))


def records(comparison: str, *, status: str | None = None, offset: int = 0, limit: int = 100) -> Operation[RecordPage]:
    """A page of a comparison's records, in execution order."""
    query = {"status": status, "offset": offset, "limit": limit}
    return RecordPage.model_validate((yield Request("GET", f"/compare/{_segment(comparison)}/records", query=query)))


def report(comparison: str) -> Operation[str]:
    """A comparison's report with its pictures, as the text of one HTML file."""
    text = io.BytesIO()
    yield Request("GET", f"/compare/{_segment(comparison)}/report.html", wait=_POLL_SECONDS, sink=text)
    return text.getvalue().decode()


def delete_comparison(comparison: str) -> Operation[None]:
    """Cancel a comparison, or remove its result."""
    yield Request("DELETE", f"/compare/{_segment(comparison)}")


def preview(filter: str = "", *, job: str | None = None, offset: int = 0, limit: int = 1000) -> Operation[Preview]:
    """The modules that a filter matches, and the warnings that arming would give. It changes nothing."""
    query = {"filter": filter, "job": job, "offset": offset, "limit": limit}
    return Preview.model_validate((yield Request("GET", "/preview", query=query)))


def collectives(*, job: str | None = None, limit: int = 20) -> Operation[Collectives]:
    """Each rank's process groups, with their unfinished collectives and the last `limit` finished ones."""
    return Collectives.model_validate((yield Request("GET", "/collectives", query={"job": job, "limit": limit})))


def stacks(*, job: str | None = None) -> Operation[Stacks]:
    """The Python stack of every thread of every rank."""
    return Stacks.model_validate((yield Request("GET", "/stacks", query={"job": job})))


def diagnose(
    *, job: str | None = None, stuck_after: float | None = None, late_after: float | Mapping[str, float] | None = None
) -> Operation[Diagnosis]:
    """One verdict for each job: whether its ranks hang or lag, and which are to blame.

    A wait counts as a hang after `stuck_after` seconds. A rank is late for a collective after `late_after` seconds,
    which may be given by process group: `{"tp": 0.02, "*": 0.5}`.
    """
    by_group = [f"{group}={value}" for group, value in late_after.items()] if isinstance(late_after, Mapping) else None
    query = {"job": job, "stuck_after": stuck_after, "late_after": late_after if by_group is None else by_group}
    # The controller watches a wait until it ends or counts as a hang, and then those that began meanwhile.
    held = 2 * stuck_after if isinstance(stuck_after, int | float) and 0 < stuck_after < math.inf else 0
    return Diagnosis.model_validate((yield Request("GET", "/diagnose", query=query, wait=held)))


def watch_for_request(request_id: str) -> Operation[Sightings]:
    """Has every rank watch for a request."""
    return Sightings.model_validate((yield Request("PUT", f"/requests/{_segment(request_id)}")))


def end_watch_for_request(request_id: str) -> Operation[Sightings]:
    """Says which replicas have served it."""
    return Sightings.model_validate((yield Request("DELETE", f"/requests/{_segment(request_id)}")))


def begin_capture(job: str | None, settings: dict[str, Any]) -> Operation[CaptureInfo]:
    """Starts a capture of one job, for the clients' `capture` block."""
    jobs = [each for each in (yield from state()).jobs if job in (None, each.job)]
    live = [each for each in jobs if any(rank.alive for rank in each.ranks)]
    if len(live) > 1:
        raise InvalidRequestError(400, f"capture() takes one job. Pass job=, one of {[each.job for each in live]}.")
    if live and live[0].enabled and not live[0].settings.get("steps"):
        raise ConflictError(409, f"{live[0].capture} is already being captured. Disable it first.")
    chosen = live[0].job if live else job
    started = (yield from enable(job=chosen, **settings, once=True)).jobs
    return CaptureInfo(
        id=next(each.capture or "" for each in started if chosen in (None, each.job)), status="recording"
    )


def end_capture(capture: CaptureInfo, wait: float) -> Operation[None]:
    """Stops it unless it has stopped, waits for its files, and brings `capture` up to date."""
    for job in (yield from state()).jobs:
        if job.capture == capture.id and job.enabled:
            yield from disable(job=job.job)
    ended = yield from get_capture(capture.id, wait=wait)
    for name, value in ended:
        setattr(capture, name, value)
    if wait and ended.status == "recording":
        raise TimedOutError(f"{capture.id} is still being written after {wait} s. Wait with get_capture(wait=...).")


def _command(path: str, job: str | None, body: dict[str, Any]) -> Operation[State]:
    plain = {key: list(value) if isinstance(value, set | range) else value for key, value in body.items()}
    key = plain.pop("idempotency_key", None) or uuid.uuid4().hex
    request = Request("POST", path, plain if job is None else {**plain, "job": job}, key=quote(str(key)))
    return State.model_validate((yield request))


def _capture_path(capture: str) -> Operation[str]:
    if "/" not in capture:
        known = yield from captures(job=capture)
        if not known:
            raise NotFoundError(404, f"The job {capture!r} has no capture yet. Start one with enable() or step().")
        capture = known[-1].id
    return _named_path(capture)


def _named_path(capture: str) -> str:
    job, slash, name = capture.partition("/")
    if not slash:
        raise InvalidRequestError(400, f"Name the capture in full, as in {capture}/c1.")
    if "/" in name:  # It may be a URL with a token in it, so it is not repeated.
        raise InvalidRequestError(400, "A capture's id has one slash, as in canary/c1. Give that, and the URL apart.")
    return f"/captures/{_segment(job)}/{_segment(name)}"


def _segment(text: str) -> str:
    """Escaped so that it stays one segment of the path, even if it is empty or `..`."""
    return quote(text, safe="", errors="backslashreplace").replace(".", "%2E") or "%20"


def _comparison(answer: Any) -> Summary | PendingComparison:
    return (Summary if answer["type"] == "summary" else PendingComparison).model_validate(answer)
