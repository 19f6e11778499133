"""How a replica's ranks agree on what set a trigger off: through the process group's store, with no collective.

A rank votes once: when it fires, when it has examined every step up to one at which another fired, or when its
watch ends. The earliest firing wins. It needs no controller, so it also works in `record` and as a process exits.
"""

import time
from typing import Any

import msgspec

from dumpd.store.format.records import Firing

_POLL_SECONDS = 0.05


class Ballot:
    def __init__(self, store: Any, key: str, voters: int) -> None:
        """A rank that watches alone needs no store."""
        self.earliest: Firing | None = None
        self.voted_at: float | None = None
        self.is_counted = False
        """Whether all have voted, or no more can be learned."""
        self.is_shared = store is not None
        self._store = store
        self._key = key
        self._voters = voters
        self._polled_at = 0.0

    def vote(self, own: Firing | None) -> None:
        if self.voted_at is None:
            self.voted_at = time.monotonic()
            self._learn(own)
            self._exchange(is_voting=True)

    def poll(self) -> None:
        if not self.is_counted and time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._exchange(is_voting=False)

    def _exchange(self, *, is_voting: bool) -> None:
        self._polled_at = time.monotonic()
        try:
            if self._store is not None:
                self._offer_earliest(is_voting)
                # Counted first: whatever a rank offered before it voted is then there to be read.
                votes = 0 if self.voted_at is None else self._store.add(f"{self._key}/votes", int(is_voting))
                if self._store.check([f"{self._key}/earliest"]):
                    self._learn(msgspec.json.decode(self._store.get(f"{self._key}/earliest"), type=Firing))
                self.is_counted = votes >= self._voters
        except Exception:  # The store has gone, and with it the other ranks.
            self._store = None
        if self._store is None:
            self.is_counted = self.voted_at is not None

    def _offer_earliest(self, is_voting: bool) -> None:
        held = b""
        while is_voting and self.earliest is not None and held != (offer := msgspec.json.encode(self.earliest)):
            held = self._store.compare_set(f"{self._key}/earliest", held, offer)
            self._learn(msgspec.json.decode(held, type=Firing))

    def _learn(self, firing: Firing | None) -> None:
        known = (each for each in (self.earliest, firing) if each is not None)
        self.earliest = min(known, key=lambda each: each.precedence, default=None)
