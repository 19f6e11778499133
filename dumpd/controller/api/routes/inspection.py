"""The routes that ask live ranks about their modules, collectives and stacks."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query
from fastapi.concurrency import run_in_threadpool

from dumpd.analysis.hangs.diagnosis import LATE_AFTER_SECONDS, STUCK_AFTER_SECONDS, Limits
from dumpd.controller.api.parameters import Limit, Offset
from dumpd.controller.controller import Controller
from dumpd.controller.ranks.diagnosing import watch
from dumpd.controller.ranks.inspection import Inspection
from dumpd.protocol.filters import Filter
from dumpd.protocol.late_after import read_thresholds
from dumpd_client import Collectives, Diagnosis, Preview, Stacks
from dumpd_client._inspection import Sightings

JobName = Annotated[str | None, Query(description="One job. Without it, every job that has not shut down.")]
RequestId = Annotated[str, Path(max_length=256, description="The id that a model server is given for a request.")]
Past = Annotated[int, Query(ge=0, le=10_000, description="How many finished collectives to give for each group.")]
StuckAfter = Annotated[float, Query(gt=0, le=600, description="The seconds after which a wait counts as a hang.")]
LateAfter = Annotated[
    list[str],
    Query(
        default_factory=list,
        description=f"The seconds after which a rank is late for a collective ({LATE_AFTER_SECONDS}). "
        "`GROUP=SECONDS` sets them for the process groups of that name or description.",
    ),
]


def inspection_routes(controller: Controller) -> APIRouter:
    router, inspection = APIRouter(tags=["inspection"]), Inspection(controller.hub, controller.jobs)

    @router.get("/preview")
    async def preview(filter: str = "", job: JobName = None, offset: Offset = 0, limit: Limit = 1000) -> Preview:
        """The modules that a filter matches, and the warnings that arming would give. It changes nothing."""
        text = (await run_in_threadpool(Filter, filter)).text
        asked = (inspection.preview(each, text, offset, limit) for each in inspection.jobs(job))
        return Preview(jobs=await asyncio.gather(*asked))

    @router.put("/requests/{id}")
    async def watch_for_request(id: RequestId) -> Sightings:
        """Have every rank watch for a request, and say which replicas have served it since. It captures nothing."""
        return await inspection.sightings(id, keeps_watching=True)

    @router.delete("/requests/{id}")
    async def end_watch_for_request(id: RequestId) -> Sightings:
        """End the watch, and say which replicas have served the request."""
        return await inspection.sightings(id, keeps_watching=False)

    @router.get("/collectives")
    async def collectives(job: JobName = None, limit: Past = 20) -> Collectives:
        """Each rank's process groups, with their past, current and pending collectives."""
        asked = (inspection.collectives(each, limit) for each in inspection.jobs(job))
        return Collectives(jobs=await asyncio.gather(*asked))

    @router.get("/stacks")
    async def stacks(job: JobName = None) -> Stacks:
        """The Python stack of every thread of every rank."""
        return Stacks(jobs=await asyncio.gather(*map(inspection.stacks, inspection.jobs(job))))

    @router.get("/diagnose")
    async def diagnose(
        late_after: LateAfter, job: JobName = None, stuck_after: StuckAfter = STUCK_AFTER_SECONDS
    ) -> Diagnosis:
        """One verdict for each job, with the ranks to blame and the evidence. It watches a wait until it can judge."""
        limits = Limits(stuck_after, read_thresholds(late_after))
        watches = (
            watch(controller.hub, inspection, each, limits, lambda: controller.is_closing)
            for each in inspection.jobs(job)
        )
        verdicts = await asyncio.gather(*watches)
        return Diagnosis(jobs=[verdict for verdict in verdicts if verdict is not None])

    return router
