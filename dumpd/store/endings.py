"""Says how a capture ended, and how much it has of what was asked for."""

from typing import Literal, NamedTuple

from dumpd.core.phrases import REACHED_MAX_BYTES
from dumpd.core.wording import counted
from dumpd.store.completeness import Replica

Reason = Literal[
    "steps", "closed", "triggered", "replaced", "disabled", "max_bytes", "max_seconds", "detached", "failed"
]

# If ranks give different reasons, the one that is listed last here is what stopped the others.
_WORDS: dict[Reason, str] = {
    "disabled": "it was disabled",
    "replaced": "a second command began another capture",
    "steps": "it had all its steps",
    "closed": "its block ended",
    "triggered": "its trigger fired",
    "max_bytes": f"it {REACHED_MAX_BYTES}",
    "max_seconds": "it reached max_seconds",
    "detached": "its process ended or dumpd was detached",
    "failed": "of a fault",
}


class Ending(NamedTuple):
    """Why a capture ended, how many steps it was to have, and both in words."""

    reason: Reason | None
    """None while a rank has not finished, and for a format that does not record it."""
    steps_asked: int | None
    account: str


def in_words(reason: Reason) -> str:
    return _WORDS[reason]


def ending_of(replicas: list[Replica]) -> Ending:
    """The ending of the replica that got furthest, since the others may have been given no request."""
    if not replicas or not replicas[0].format.records_window:
        return Ending(None, None, "")
    replica = max(replicas, key=lambda each: (each.fired is not None, each.steps, each.watched))
    settings = replica.ranks[0].manifest.settings
    asked = settings.get("steps")
    reasons: list[Reason] = [rank.end.disabled_as or rank.end.reason for rank in replica.ranks if rank.end is not None]
    if len(reasons) < len(replica.ranks):
        return Ending(None, asked, "")
    reason = max(reasons, key=list(_WORDS).index)
    count = replica.watched if settings.get("trigger") else replica.steps
    if reason == "steps" and asked and count < asked:  # Another rank was stopped just short of them.
        reason = max((each for each in reasons if each != "steps"), key=list(_WORDS).index, default=reason)
    steps = f"{count:,} of {counted(asked, 'step')}" if asked else counted(count, "step")
    account = f"It ended after {steps}, because {_WORDS[reason]}."
    if settings.get("trigger") and not replica.fired:
        account += " Its trigger never fired, so no step was saved."
    return Ending(reason, asked, account)
