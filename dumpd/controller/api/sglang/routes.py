"""The routes under /dumper, which scripts written for SGLang's dumper call."""

from fastapi import APIRouter, Request

from dumpd.controller.api.bodies import JobBody, documented, read_body
from dumpd.controller.api.parameters import RetryKey
from dumpd.controller.api.sglang.body import DumperBody
from dumpd.controller.api.sglang.control import Item, SglangControl
from dumpd.controller.controller import Controller
from dumpd.controller.state.retries import Retry
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import listing, shortened, suggestion

_METHODS = ("configure", "reset", "get_state")


def sglang_routes(controller: Controller) -> APIRouter:
    router, control = APIRouter(prefix="/dumper", tags=["sglang"]), SglangControl(controller)

    @router.post("/configure", openapi_extra=documented(DumperBody, {"enable": True, "filter": "layer_id=[0-3]"}))
    async def dumper_configure(request: Request, key: RetryKey = None) -> list[Item]:
        """/configure with SGLang's keys. Each rank's item says where the capture lands."""
        body = await read_body(request, DumperBody)
        return await control.configure(body, Retry.of(key, body))

    @router.post("/reset", openapi_extra=documented(JobBody, {}))
    async def dumper_reset(request: Request, key: RetryKey = None) -> list[Item]:
        """/reset, with an empty item for each rank."""
        body = await read_body(request, JobBody)
        return await control.reset(body.job, Retry.of(key, body))

    @router.post("/get_state", openapi_extra=documented(JobBody, {}))
    async def dumper_get_state(request: Request) -> list[Item]:
        """Each rank's `config`, and the tensors (`dump_index`) and steps (`step`) of its latest capture."""
        return await control.get_state((await read_body(request, JobBody)).job)

    @router.post("/{method:path}", include_in_schema=False)
    async def unknown(method: str) -> None:
        raise InvalidValueError(
            f"There is no method {shortened(method)}.{suggestion(method, _METHODS)} "
            f"The methods are: {listing(_METHODS)}."
        )

    return router
