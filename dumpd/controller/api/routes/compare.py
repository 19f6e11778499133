"""The routes that start comparisons and scans, and give their results."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from dumpd.comparator.model.records import Status
from dumpd.controller.api.bodies import documented, read_body
from dumpd.controller.api.parameters import Limit, Offset, RetryKey, Search, Wait, is_found
from dumpd.controller.comparisons.bodies import CompareBody, ScanBody
from dumpd.controller.controller import Controller
from dumpd.controller.state.retries import Retry
from dumpd_client import ComparisonInfo, ComparisonPage, PendingComparison, RecordPage, Summary

_STILL_RUNNING: dict[int | str, dict[str, Any]] = {
    202: {"model": PendingComparison, "description": "Still running. Ask again at the Location header."}
}


def compare_routes(controller: Controller) -> APIRouter:
    router, comparisons = APIRouter(tags=["compare"]), controller.comparisons
    example = {"baseline": "stable", "target": "canary/c1"}

    @router.post("/compare", responses=_STILL_RUNNING, openapi_extra=documented(CompareBody, example))
    async def compare(request: Request, response: Response, key: RetryKey = None) -> Summary | PendingComparison:
        """Find where the target departs from the baseline, or from a reference model."""
        body = await read_body(request, CompareBody)
        started = await comparisons.start(body, Retry.of(key, body))
        return await get_comparison(started, response, body.wait)

    @router.post("/scan", responses=_STILL_RUNNING, openapi_extra=documented(ScanBody, {"capture": "canary/c1"}))
    async def scan(request: Request, response: Response, key: RetryKey = None) -> Summary | PendingComparison:
        """Find the module and rank where NaN or Inf arose. The result is kept under /compare, as a comparison's is."""
        body = await read_body(request, ScanBody)
        started = await comparisons.start(body.as_comparison(), Retry.of(key, body))
        return await get_comparison(started, response, body.wait)

    @router.get("/compare")
    async def list_comparisons(search: Search = "", offset: Offset = 0, limit: Limit = 100) -> ComparisonPage:
        """Comparisons, replays and scans, newest first. `search` looks in the id, kind, captures, status and cause."""
        found = [each for each in comparisons.listed() if _fits(each, search)]
        return ComparisonPage(total=len(found), offset=offset, comparisons=found[offset : offset + limit])

    @router.get("/compare/{id}", responses=_STILL_RUNNING)
    async def get_comparison(id: str, response: Response, wait: Wait = 0) -> Summary | PendingComparison:
        """The summary, or the progress so far."""
        result = await comparisons.result(id, wait)
        if isinstance(result, PendingComparison):
            response.status_code, response.headers["Location"] = 202, f"/compare/{id}"
        return result

    @router.get("/compare/{id}/records")
    async def records(id: str, status: Status | None = None, offset: Offset = 0, limit: Limit = 100) -> RecordPage:
        """The records of `dumpd compare --output-format json`, a page at a time."""
        return await comparisons.records(id, status, offset, limit)

    @router.get("/compare/{id}/report.html", response_class=HTMLResponse)
    async def report(id: str) -> HTMLResponse:
        """The report with its pictures, as one file that works offline."""
        return HTMLResponse(await comparisons.report(id))

    @router.delete("/compare/{id}")
    async def delete_comparison(id: str) -> dict[str, str]:
        """Cancel a comparison, or remove its result."""
        await comparisons.delete(id)
        return {"deleted": id}

    return router


def _fits(info: ComparisonInfo, search: str) -> bool:
    cause = (info.cause.module, info.cause.name, info.cause.kind) if info.cause else ()
    return is_found(search, info.id, info.kind, info.baseline, info.target, info.status, *cause)
