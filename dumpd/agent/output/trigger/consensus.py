"""Lets a replica's ranks agree on what set a trigger off.

Each rank votes once: when it fires, when it has examined every step up to one at which another rank fired, or when its
capture ends. The earliest firing wins. No controller is needed, so this also works in `record` and as a process exits.
"""

import time

import msgspec

from dumpd.agent.runtime.agreement import Agreement
from dumpd.store.format.records import Firing

_POLL_SECONDS = 0.05
_decode = msgspec.json.Decoder(Firing).decode


class TriggerConsensus:
    """One rank's view of the vote."""

    def __init__(self, agreement: Agreement | None, voters: int) -> None:
        """A rank that watches alone needs no agreement."""
        self.earliest: Firing | None = None
        """The earliest firing that this rank knows of."""
        self.has_voted = False
        self.is_final = False
        """Whether all ranks have voted, or no more can be learned."""
        self._agreement = agreement
        self._voters = voters
        self._polled_at = 0.0

    def vote(self, own: Firing | None) -> None:
        if not self.has_voted:
            self.has_voted = True
            self._learn(own)
            self._exchange(is_voting=True)

    def poll(self) -> None:
        if not self.is_final and time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._exchange(is_voting=False)

    def _exchange(self, *, is_voting: bool) -> None:
        self._polled_at = time.monotonic()
        try:
            if (agreement := self._agreement) is not None:
                if is_voting and (own := self.earliest) is not None:
                    agreement.propose(msgspec.json.encode(own), lambda held: own.precedence < _decode(held).precedence)
                # A rank proposes before it votes. So reading after counting sees the proposal of every counted rank.
                votes = agreement.count_votes(int(is_voting)) if self.has_voted else 0
                if (standing := agreement.read()) is not None:
                    self._learn(_decode(standing))
                self.is_final = votes >= self._voters
        except Exception:  # The store has gone, and with it the other ranks.
            self._agreement = None
        if self._agreement is None:
            self.is_final = self.has_voted

    def _learn(self, firing: Firing | None) -> None:
        known = (each for each in (firing, self.earliest) if each is not None)
        self.earliest = min(known, key=lambda each: each.precedence, default=None)
