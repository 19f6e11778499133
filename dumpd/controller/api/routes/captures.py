"""The routes that list, describe, pin and delete captures."""

import asyncio
from pathlib import Path

from fastapi import APIRouter

from dumpd.controller.api.parameters import Limit, MaxSteps, Offset, Search, Wait, is_found
from dumpd.controller.controller import Controller
from dumpd.core.errors import ConflictError
from dumpd_client import CaptureInfo, TensorPage
from dumpd_client._models import CaptureList


def capture_routes(controller: Controller) -> APIRouter:
    router, catalog, jobs = APIRouter(prefix="/captures", tags=["captures"]), controller.catalog, controller.jobs

    async def described(folders: list[Path], wait: float) -> list[CaptureInfo]:
        ids = [catalog.id_of(folder) for folder in folders]
        await controller.wait(lambda: not any(map(jobs.is_recording, ids)), wait)
        # We note which are recording before we read the files, or one that ends meanwhile would seem incomplete.
        known = [(folder, id_, jobs.is_recording(id_)) for folder, id_ in zip(folders, ids, strict=True)]
        return await asyncio.to_thread(lambda: [controller.reading.describe(*each) for each in known])

    @router.get("")
    async def list_captures(
        job: str | None = None,
        search: Search = "",
        newest_first: bool = False,
        offset: Offset = 0,
        limit: Limit | None = None,
        wait: Wait = 0,
    ) -> CaptureList:
        """Every capture, or one job's, oldest first. `search` looks in the id, the status, the filter and the mode."""
        folders = (await asyncio.to_thread(catalog.folders, job))[:: -1 if newest_first else 1]
        page = slice(offset, limit and offset + limit)
        if not search:  # Describing a capture reads its journals, so we describe only the page.
            return CaptureList(total=len(folders), captures=await described(folders[page], wait))
        found = [each for each in await described(folders, wait) if _fits(each, search)]
        return CaptureList(total=len(found), captures=found[page])

    @router.get("/{job}/{name}")
    async def get_capture(job: str, name: str, wait: Wait = 0) -> CaptureInfo:
        """One capture: its size, and all that it lacks."""
        return (await described([await asyncio.to_thread(catalog.resolve, f"{job}/{name}")], wait))[0]

    @router.delete("/{job}/{name}")
    async def delete_capture(job: str, name: str) -> dict[str, str]:
        """Delete a capture's files, unless it is running, pinned or being read."""
        capture = f"{job}/{name}"
        folder = await asyncio.to_thread(catalog.resolve, capture)
        await controller.until_written(capture, controller.hub.roster.rank_timeout)
        # A capture that only waits for its files may be deleted, since a full disk can be what holds them up.
        if jobs.is_recording(capture) and not jobs.is_finishing(capture):
            raise ConflictError(f"{capture} is still recording. Disable it first.")
        await asyncio.to_thread(catalog.delete, folder)
        controller.housekeeping.forget(capture)
        if jobs.is_latest(capture):
            left = await asyncio.to_thread(catalog.folders, job)
            jobs.note_deleted(capture, catalog.id_of(left[-1]) if left else None)
        return {"deleted": capture}

    @router.put("/{job}/{name}/pin")
    async def pin(job: str, name: str) -> CaptureInfo:
        """Keep a capture from the quota, the retention time and DELETE."""
        await asyncio.to_thread(catalog.set_pin, f"{job}/{name}", True)
        return await get_capture(job, name)

    @router.delete("/{job}/{name}/pin")
    async def unpin(job: str, name: str) -> CaptureInfo:
        """Let it be deleted again."""
        await asyncio.to_thread(catalog.set_pin, f"{job}/{name}", False)
        return await get_capture(job, name)

    @router.get("/{job}/{name}/tensors")
    def tensors(
        job: str, name: str, filter: str = "", offset: Offset = 0, limit: Limit = 100, max_steps: MaxSteps = None
    ) -> TensorPage:
        """Names, shapes, dtypes and statistics. `filter` is in the capture filter's language."""
        with catalog.borrow(f"{job}/{name}") as folder:
            return controller.reading.tensors(folder, filter, offset, limit, max_steps)

    return router


def _fits(capture: CaptureInfo, search: str) -> bool:
    marks = {"pinned": capture.pinned, "trigger": capture.settings.get("trigger"), "fired": capture.fired}
    mode = "statistics stats" if capture.settings.get("mode") == "stats" else "tensors"
    return is_found(search, capture.id, capture.status, capture.filter, mode, *filter(marks.get, marks))
