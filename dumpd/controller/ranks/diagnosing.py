"""Watches a job's ranks until it can say why they wait, and words the result for /diagnose."""

import dataclasses
import math
import time
from collections.abc import Callable

from fastapi.concurrency import run_in_threadpool

from dumpd.analysis.hangs.diagnosis import Diagnosis, Limits, Witness, diagnose
from dumpd.controller.ranks.hub import Hub
from dumpd.controller.ranks.inspection import NOT_CONNECTED, Inspection, missing_ranks
from dumpd.controller.ranks.questions import Reply
from dumpd.core.errors import DumpdError
from dumpd.core.wording import counted, listing, shortened, suggestion
from dumpd.protocol.late_after import EVERY_GROUP
from dumpd.protocol.messages import HEARTBEAT_SECONDS
from dumpd.protocol.topics import LOOK, ActivityQuery, RankActivity
from dumpd_client._inspection import Finding, JobDiagnosis

_SECOND_LOOK_SECONDS = 0.3
_LOOKS_UNTIL_STUCK = 5
_CONNECTING_SECONDS = 3 * HEARTBEAT_SECONDS
_ENTRIES_IN_ALL, _FEWEST_ENTRIES = 50_000, 100
"""The ranks share this many flight recorder entries, so that a large job's answers fit in the controller's memory."""


async def watch(
    hub: Hub, inspection: Inspection, job: str, limits: Limits, is_closing: Callable[[], bool]
) -> JobDiagnosis | None:
    """Asks the ranks again and again, until it can judge. Returns None if the job has shut down meanwhile."""

    def is_whole() -> bool:
        return not missing_ranks(inspection.ranks(job))

    # After a start of either side, ranks connect one by one.
    await hub.until(is_whole, min(_CONNECTING_SECONDS, hub.roster.rank_timeout))
    ranks = inspection.ranks(job)
    depth = ActivityQuery(limit=max(_FEWEST_ENTRIES, _ENTRIES_IN_ALL // max(1, len(ranks))))
    absent = [Witness(*place, fault=NOT_CONNECTED, is_silent=True) for place in missing_ranks(ranks)]
    rounds: list[list[Witness]] = []
    deadline = math.inf
    while True:
        replies = await hub.ask(ranks, LOOK, depth)
        staying = {rank.identity.replica for rank in inspection.ranks(job)}
        if not (witnesses := [each for each in (*map(_witness, replies), *absent) if each.replica in staying]):
            return None
        rounds.append(witnesses)
        diagnosis = await run_in_threadpool(diagnose, rounds, limits)
        deadline = min(deadline, time.monotonic() + 2 * limits.stuck_after + _SECOND_LOOK_SECONDS)
        if diagnosis.is_settled or (len(rounds) > 2 and time.monotonic() > deadline):
            return _worded(job, diagnosis, witnesses, limits)
        # We do not ask a silent rank again, or each round would wait for it.
        absent += (_witness(reply) for reply in replies if reply.is_silent)
        ranks = [reply.rank for reply in replies if not reply.is_silent]
        pause = max(_SECOND_LOOK_SECONDS, limits.stuck_after / _LOOKS_UNTIL_STUCK * (len(rounds) > 1))
        if await hub.until(is_closing, pause):
            raise DumpdError("The controller is shutting down. Ask again once it is back.")


def _witness(reply: Reply[RankActivity]) -> Witness:
    who = reply.rank.identity
    return Witness(
        who.replica, who.rank, who.size, who.host, reply.result, reply.fault, reply.is_silent, reply.clock_ahead
    )


def _worded(job: str, diagnosis: Diagnosis, witnesses: list[Witness], limits: Limits) -> JobDiagnosis:
    groups = [group for each in witnesses if each.look for group in each.look.groups]
    known = sorted({label for group in groups for label in (group.name, group.description)} - {"", "undefined"})
    notes = diagnosis.notes + [
        f"'late_after' names no group of this job with {shortened(label)}.{suggestion(label, known)} "
        f"The groups are: {listing(known) or 'none'}."
        for label in limits.late_after
        if label not in (*known, EVERY_GROUP)
    ]
    findings = [Finding(**dataclasses.asdict(each)) for each in diagnosis.findings]
    if not findings:
        evidence = (
            f"{counted(len(witnesses), 'rank')} answered. Each makes progress or waits for a request, "
            "and none is stuck in a collective, or late again and again."
        )
        return JobDiagnosis(
            job=job, verdict="healthy", replica=None, ranks=[], evidence=evidence, findings=[], notes=notes
        )
    first = findings[0]
    alike = [each for each in findings if (each.verdict, each.replica) == (first.verdict, first.replica)]
    return JobDiagnosis(
        job=job,
        verdict=first.verdict,
        replica=first.replica,
        ranks=sorted({rank for each in alike for rank in each.ranks}),
        evidence=" ".join(each.evidence for each in alike[:4]),
        findings=findings,
        notes=notes,
    )
