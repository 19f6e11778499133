"""Serves the operator's page."""

from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from dumpd.core.errors import NotFoundError
from dumpd.report import html

_TYPES = {"css": "text/css", "js": "text/javascript"}
_SHARED_WITH_THE_REPORT = ("theme.css", "dom.js")


def page_routes(*, has_token: bool) -> APIRouter:
    """The operator's page. Its files hold no data, so they need no token, and all else goes through the public API."""
    router = APIRouter(include_in_schema=False)
    files = {
        file.name: file.read_text("utf-8") for file in (resources.files("dumpd.controller.api") / "page").iterdir()
    }
    files |= {name: html.asset(name) for name in _SHARED_WITH_THE_REPORT}
    index = files.pop("index.html").replace("<html ", "<html data-has-token " if has_token else "<html ")
    # A report that the page opens from memory inherits this policy.
    policy = (
        f"default-src 'self'; img-src data:; style-src 'self' 'unsafe-inline'; script-src 'self' '{html.script_hash()}'"
    )

    @router.get("/")
    async def page() -> HTMLResponse:
        return HTMLResponse(index, headers={"Content-Security-Policy": policy})

    @router.get("/page/{name}")
    async def file(name: str) -> Response:
        if name not in files:
            raise NotFoundError("The page has no such file. Reload it.")
        return Response(files[name], media_type=_TYPES[name.rpartition(".")[2]])

    return router
