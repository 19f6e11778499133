"""The health probes and the metrics."""

from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from dumpd.controller.api.metrics import registry_of
from dumpd.controller.controller import Controller

_UNAVAILABLE: dict[int | str, dict[str, Any]] = {503: {"description": "It is not, and `detail` says why."}}


def operation_routes(controller: Controller) -> APIRouter:
    router, registry = APIRouter(tags=["operations"]), registry_of(controller)

    @router.get("/healthz", responses=_UNAVAILABLE)
    async def health() -> dict[str, str]:
        """Whether the controller is up. A restart is the remedy if it is not."""
        if not controller.is_healthy:
            raise HTTPException(503, "A part of the controller has failed. See its log, and restart it.")
        return {"status": "ok"}

    @router.get("/readyz", responses=_UNAVAILABLE)
    async def ready() -> dict[str, str]:
        """Whether its folder is writable and has room. It does not depend on any rank."""
        if controller.housekeeping.fault:
            raise HTTPException(503, controller.housekeeping.fault)
        return await health()

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        """Prometheus metrics."""
        return PlainTextResponse(generate_latest(registry), media_type="text/plain; version=0.0.4")

    return router
