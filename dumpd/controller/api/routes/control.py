"""The routes that start and stop captures, and show the jobs."""

from fastapi import APIRouter, Request

from dumpd.controller.api.bodies import ConfigureBody, JobBody, StepBody, documented, read_body
from dumpd.controller.api.parameters import RetryKey
from dumpd.controller.controller import Controller
from dumpd.controller.state.retries import Retry
from dumpd_client import State


def control_routes(controller: Controller) -> APIRouter:
    router, commands = APIRouter(tags=["control"]), controller.commands

    @router.post("/configure", openapi_extra=documented(ConfigureBody, {"enable": True, "filter": "layer_id < 2"}))
    async def configure(request: Request, key: RetryKey = None) -> State:
        """Change settings, and answer once every rank has acknowledged. A key left out keeps its value."""
        body = await read_body(request, ConfigureBody)
        retry = Retry.of(key, body)
        return await commands.configure(body.job, body.changes(), retry, once=body.once, if_running=body.if_running)

    @router.post("/step", openapi_extra=documented(StepBody, {"count": 3}))
    async def step(request: Request, key: RetryKey = None) -> State:
        """Capture the next `count` steps, then stop. Its settings hold for this capture alone."""
        body = await read_body(request, StepBody)
        retry = Retry.of(key, body)
        return await commands.configure(body.job, body.changes(), retry, once=True, if_running=body.if_running)

    @router.post("/reset", openapi_extra=documented(JobBody, {}))
    async def reset(request: Request, key: RetryKey = None) -> State:
        """End the capture and restore the default settings. It deletes nothing."""
        body = await read_body(request, JobBody)
        return await commands.reset(body.job, Retry.of(key, body))

    @router.delete("/jobs/{job}")
    async def remove_job(job: str) -> dict[str, str]:
        """Take a job whose ranks have all gone off the list, with its settings. Its captures stay."""
        await commands.remove(job)
        return {"removed": job}

    @router.get("/state")
    async def state(job: str | None = None) -> State:
        """Every job, with its settings and ranks. With `job`, it lists only that one, or none if it is unknown."""
        return commands.state(job)

    return router
