"""The clients' `probe`, in which the controller compares."""

import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Any

from dumpd_client import _operations as operations
from dumpd_client._errors import DumpClientError, TimedOutError
from dumpd_client._models import Summary
from dumpd_client._operations import Operation, Request
from dumpd_client._probe.walk import DEFAULT_MAX_TOKENS, DEFAULT_PROMPT, Walk


def probe(
    target: str,
    *,
    baseline: str | None = None,
    reference: str | None = None,
    model: str | None = None,
    prompt: str = DEFAULT_PROMPT,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    max_bytes: int | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Operation[Summary]:
    """Find the module, rank, token and line at which the server at the URL `target` goes wrong.

    `baseline` is a good server's URL, and `reference` a name from `dumpd serve --reference`. `options` are `compare`'s.
    `progress` is called with a sentence at each stage.
    """
    judge = ControllerJudge(reference, **options)
    walk = Walk(target, baseline, judge, has_reference=reference is not None, max_bytes=max_bytes, progress=progress)
    return (yield from walk.run(model, prompt, max_tokens)).summary


class ControllerJudge:
    """Has the controller compare, and remembers each comparison that it has asked for."""

    def __init__(
        self, reference: str | None, timeout: float | None = operations.VERDICT_SECONDS, **options: Any
    ) -> None:
        self._options, self._timeout = {**options, "reference": reference}, timeout
        self._started: list[str] = []
        self._unanswered: Request | None = None

    def compare(self, baseline: str | None, target: str, more: dict[str, Any]) -> Operation[Summary]:
        # The controller answers at once, so that the comparison can be cancelled by its id.
        body = {**self._options, **more, "baseline": baseline, "target": target, "wait": 0}
        yield from self._start(Request("POST", "/compare", body, key=uuid.uuid4().hex))
        try:
            return (yield from operations.await_verdict(self._started[-1], time.monotonic(), self._timeout))
        except TimedOutError as error:
            raise TimedOutError(
                f"The comparison of {target} took too long, and is cancelled. Raise `timeout`."
            ) from error

    def keep_only(self, kept: str | None) -> Operation[None]:
        if self._unanswered is not None:  # It may have started, and its repeat gives the id.
            with contextlib.suppress(DumpClientError):
                yield from self._start(self._unanswered)
        for comparison in [each for each in self._started if each != kept]:
            with contextlib.suppress(DumpClientError):
                yield from operations.delete_comparison(comparison)
            self._started.remove(comparison)

    def _start(self, request: Request) -> Operation[None]:
        self._unanswered = request
        self._started.append((yield request)["id"])
        self._unanswered = None
