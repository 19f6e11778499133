"""The FastAPI application: its routes, and how errors become answers."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from dumpd.controller.api.access import AccessControl
from dumpd.controller.api.routes.archives import archive_routes
from dumpd.controller.api.routes.captures import capture_routes
from dumpd.controller.api.routes.compare import compare_routes
from dumpd.controller.api.routes.control import control_routes
from dumpd.controller.api.routes.docs import docs_routes
from dumpd.controller.api.routes.inspection import inspection_routes
from dumpd.controller.api.routes.operations import operation_routes
from dumpd.controller.api.routes.page import page_routes
from dumpd.controller.api.sglang.routes import sglang_routes
from dumpd.controller.controller import Controller
from dumpd.core import errors
from dumpd.core.wording import shortened
from dumpd_client import __version__

_STATUSES: dict[type[Exception], int] = {
    errors.TooLargeError: 413,
    errors.InvalidValueError: 400,
    errors.NotFoundError: 404,
    errors.StalledDiskError: 503,
    errors.SilentRanksError: 504,
    errors.DumpdError: 409,
}


def create_app(controller: Controller, token: str | None) -> ASGIApp:
    app = FastAPI(
        title="dumpd",
        version=__version__,
        description='Capture tensors from a live model and compare them. Errors are `{"detail": text}`. '
        "A controller that has a token needs it as `Authorization: Bearer TOKEN`.",
        docs_url=None,  # FastAPI's own pages load their scripts from a CDN.
        redoc_url=None,
    )
    for routes in (
        control_routes,
        capture_routes,
        archive_routes,
        compare_routes,
        inspection_routes,
        operation_routes,
        sglang_routes,
    ):
        app.include_router(routes(controller))
    app.include_router(page_routes(token))
    app.include_router(docs_routes(app.openapi))
    app.add_exception_handler(errors.DumpdError, _explain_error)
    app.add_exception_handler(RequestValidationError, _explain_parameter)
    app.add_exception_handler(OSError, _explain_disk)
    app.add_exception_handler(ClientDisconnect, _note_departure)
    return AccessControl(app, token)


async def _explain_error(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error).encode(errors="backslashreplace").decode()}, status)


async def _explain_parameter(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, RequestValidationError)
    fault = error.errors()[0]
    return JSONResponse({"detail": f"{fault['loc'][-1]!r} cannot be {shortened(fault['input'])}. {fault['msg']}."}, 422)


async def _explain_disk(request: Request, error: Exception) -> JSONResponse:
    return await _explain_error(request, errors.DumpdError(f"{error}. Check the controller's folder and its disk."))


async def _note_departure(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "The body was cut off. Send it again."}, 400)
