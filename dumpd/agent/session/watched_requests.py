"""Notes whether the model serves a request that the controller has asked about, with no capture."""

import time

from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.tags import current_request

_WATCH_SECONDS = 900.0
_MOST_WATCHED = 16


class WatchedRequests:
    """The ids that the controller has asked about, and which of them a step has held. It keeps no other id."""

    def __init__(self) -> None:
        self.deadlines: dict[str, float] = {}
        """When each watch ends. It is replaced and never changed, so that a serving thread needs no lock."""
        self._seen: set[str] = set()

    def has_seen(self, request: str, *, keeps_watching: bool) -> bool:
        """Whether a step has held the request since the first such question."""
        was_seen = request in self._seen
        others = {name: end for name, end in list(self.deadlines.items())[-_MOST_WATCHED:] if name != request}
        self.deadlines = others | ({request: time.monotonic() + _WATCH_SECONDS} if keeps_watching else {})
        self._seen.intersection_update(self.deadlines)
        return was_seen

    def note(self, described: EngineStep | None) -> None:
        watched = self.deadlines
        for request in watched:
            if described.holds(request) if described else request == current_request():
                self._seen.add(request)
        if max(watched.values(), default=0.0) < time.monotonic() and self.deadlines is watched:
            self.deadlines = {}
