"""Finds the job behind a server, and captures one request there without disturbing anyone."""

import contextlib
import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dumpd_client import _operations as operations
from dumpd_client._errors import ConflictError, DumpClientError, NotFoundError, TimedOutError
from dumpd_client._inspection import MatchedModule
from dumpd_client._models import CaptureInfo, JobState
from dumpd_client._operations import Operation, Pause
from dumpd_client._probe.servers import ANSWER_SECONDS, Answer, Prompt, Server

_DEFAULT_MAX_BYTES = 2**30
_ATTEMPTS_TO_FIND = 3
_ATTACH_SECONDS = 1.0
_EAGER_SWITCH_SECONDS = 1.5
"""Busy ranks agree to leave their compiled code at a step that lies about a second ahead."""
_FILES_SECONDS = 600.0
_PAGE = 1000
_TOKEN_METADATA = r'match("(input[.])?(0|input_ids|token_ids|positions|position_ids|cache_position)$", name)'


@dataclass(eq=False)
class Deployment:
    """A server, and the job that serves its requests."""

    server: Server
    job: JobState
    replicas: set[str]
    modules: list[MatchedModule]
    is_compiled: bool = False
    """Whether a capture has shown that it runs compiled code or graphs."""


@dataclass
class Recording:
    """One request's capture on one deployment, with the server's answer."""

    deployment: Deployment
    capture: CaptureInfo
    answer: Answer
    is_eager: bool
    prompt_tokens: int = 0
    lacks_prefix: bool = False

    @property
    def overflowed(self) -> bool:
        return self.capture.overflowed

    @property
    def ran_nothing(self) -> bool:
        """Whether the request needs none of the selected modules, as a text needs no image encoder."""
        return self.capture.ran_nothing

    @property
    def wants_eager(self) -> bool:
        """Whether compiled code or a graph has kept the capture from seeing some modules."""
        return not self.is_eager and self.capture.wants_eager


class Recorder:
    """Makes a probe's captures, and remembers all that it has to undo."""

    def __init__(self, max_bytes: int | None, progress: Callable[[str], None]) -> None:
        self._max_bytes = max_bytes
        self._progress = progress
        self._name = f"probe-{uuid.uuid4().hex[:8]}"
        self._numbers = itertools.count(1)
        self._captures: list[str] = []
        self._watched: str | None = None
        self._unanswered: dict[str, Any] | None = None
        """The command that starts a capture, until the controller has answered it."""
        self._running: str | None = None

    def find(self, server: Server, prompt: str) -> Operation[Deployment]:
        """A server that loads its model for the first request attaches too late for that one, so it gets several."""
        for attempt in range(_ATTEMPTS_TO_FIND):
            yield Pause(attempt * _ATTACH_SECONDS)
            self._watched = request_id = self.new_request_id()
            yield from operations.watch_for_request(request_id)
            yield from server.complete(prompt, 1, request_id)
            seen, self._watched = (yield from operations.end_watch_for_request(request_id)), None
            if seen.replicas:
                break
        jobs = {job.job: job for job in (yield from operations.state()).jobs if any(rank.alive for rank in job.ranks)}
        names = sorted({each.job for each in seen.replicas} & jobs.keys())
        if len(names) > 1:
            raise ConflictError(
                409, f"The jobs {', '.join(names)} all served the {server.role}'s request. Give them one job name."
            )
        if not names:
            raise NotFoundError(
                404,
                f"The {server.role} at {server.url} answers, but no job of this controller served the request. Its "
                f"live jobs are: {', '.join(jobs) or 'none'}. Start the server under `dumpd run`. One of your own must "
                "call its model inside dumpd.context(request_id=...), with the X-Request-Id header. "
                + " ".join(seen.warnings[:2]),
            )
        if (job := jobs[names[0]]).enabled:
            raise ConflictError(
                409,
                f"The {server.role}'s job is busy with the capture {job.capture}, which is left running. "
                f"Probe again when that has ended, or end it with `dumpd disable --job {job.job}`.",
            )
        self._progress(f"The {server.role} is the job {job.job}.")
        return Deployment(server, job, {each.replica for each in seen.replicas}, (yield from _modules_of(job.job)))

    def new_request_id(self) -> str:
        return f"{self._name}-{uuid.uuid4().hex[:12]}x"  # vLLM's own suffixes are all digits, or all hexadecimal.

    def record(
        self, deployment: Deployment, prompt: Prompt, count: int, *, eager: bool, **settings: Any
    ) -> Operation[Recording]:
        job, name, request_id = deployment.job, f"{self._name}-{next(self._numbers)}", self.new_request_id()
        # None puts aside each of the job's lasting settings, such as a filter, for this capture alone.
        self._unanswered = {
            **dict.fromkeys(job.settings.keys() - {"enable"}),
            **settings,
            "job": job.job,
            "name": name,
            "request_id": request_id,
            "eager": eager,
            "max_bytes": self._max_bytes or job.settings.get("max_bytes") or _DEFAULT_MAX_BYTES,
            "max_seconds": 2 * ANSWER_SECONDS,
            "once": True,
            "if_running": "",
            "idempotency_key": request_id,
        }
        self._captures.append(capture := f"{job.job}/{name}")
        self._running = capture
        try:
            yield from operations.enable(**self._unanswered)
        except ConflictError:
            self._unanswered = None
            raise
        self._unanswered = None
        yield Pause(_EAGER_SWITCH_SECONDS * (eager and len(job.ranks) > 1))
        answer = yield from deployment.server.complete(prompt, count, request_id)
        was_running = yield from self._stop()
        recording = Recording(
            deployment, (yield from operations.get_capture(capture, wait=_FILES_SECONDS)), answer, eager
        )
        if recording.capture.status == "recording":
            raise TimedOutError(f"{capture} is not written after {_FILES_SECONDS:.0f} s. See `dumpd status`.")
        if not (was_running or recording.overflowed) and recording.capture.stop_reason in ("replaced", "disabled"):
            raise ConflictError(409, f"Someone else's command has ended {capture}. Probe again when the job is free.")
        yield from _count_tokens(recording)
        return recording

    def discard(self, captures: list[str]) -> Operation[None]:
        """One that somebody has pinned or is reading stays."""
        for capture in captures:
            with contextlib.suppress(ConflictError, NotFoundError):
                yield from operations.delete_capture(capture)
            self._captures.remove(capture)

    def undo(self, kept: Sequence[str] = ()) -> Operation[None]:
        """Raises nothing of its own. If the controller is lost, each agent ends the capture at its time limit."""
        if self._unanswered is not None:
            # The command may still be on its way. Once its repeat is answered, the stop cannot overtake it.
            with contextlib.suppress(DumpClientError):
                yield from operations.enable(**self._unanswered)
        with contextlib.suppress(DumpClientError):
            yield from self._stop()
            if self._watched is not None:
                yield from operations.end_watch_for_request(self._watched)
            yield from self.discard([capture for capture in self._captures if capture not in kept])

    def _stop(self) -> Operation[bool]:
        """Returns whether the probe's capture was still running. Any other is left alone."""
        if (capture := self._running) is None:
            return False
        try:
            yield from operations.configure(job=capture.partition("/")[0], enable=False, if_running=capture)
        except ConflictError:
            self._running = None
            return False
        self._running = None
        return True


def _modules_of(job: str) -> Operation[list[MatchedModule]]:
    modules: list[MatchedModule] = []
    while True:
        page = (yield from operations.preview(job=job, offset=len(modules), limit=_PAGE)).jobs[0]
        modules += page.modules
        if len(modules) >= page.total or not page.modules:
            return modules


def _count_tokens(recording: Recording) -> Operation[None]:
    """Works out whether the model ran the whole prompt, or took its beginning from a cache."""
    page = yield from operations.tensors(recording.capture.id, filter=_TOKEN_METADATA, limit=_PAGE)
    found = [each for each in page.tensors if each.dtype.startswith("int")]
    starts = [each.min for each in found if "position" in each.name and not each.step and each.min is not None]
    counts = {each.step: math.prod(each.shape) for each in reversed(found) if "position" not in each.name}
    answer = recording.answer
    recording.prompt_tokens = answer.prompt_tokens or counts.get(0, 0)
    if starts:
        recording.lacks_prefix = min(starts) > 0
    elif counts and answer.prompt_tokens and page.total <= _PAGE and not recording.overflowed:
        recording.lacks_prefix = sum(counts.values()) < answer.prompt_tokens + (answer.new_tokens or 1) - 1
