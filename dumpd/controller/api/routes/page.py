"""Serves the operator's page, and signs a browser in and out."""

from importlib import resources

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from dumpd.controller.api.link_cookie import LinkCookie
from dumpd.core.errors import NotFoundError
from dumpd.report import html

_TYPES = {"css": "text/css", "js": "text/javascript"}
_SHARED_WITH_THE_REPORT = ("theme.css", "dom.js")
POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"}


def page_routes(token: str | None) -> APIRouter:
    """The operator's page. Its files hold no data, so they need no token, and all else goes through the public API."""
    router, folder = APIRouter(include_in_schema=False), resources.files("dumpd.controller.api") / "page"
    files = {
        prefix + file.name: file.read_text("utf-8")
        for prefix, place in (("", folder), ("vendor/", folder / "vendor"))
        for file in place.iterdir()
        if file.name.rpartition(".")[2] in _TYPES
    }
    files |= {name: html.asset(name) for name in _SHARED_WITH_THE_REPORT}
    index = (folder / "index.html").read_text("utf-8").replace("<html ", "<html data-has-token " if token else "<html ")

    @router.get("/")
    async def page() -> HTMLResponse:
        return HTMLResponse(index, headers=POLICY)

    @router.get("/page/{name:path}")
    async def file(name: str) -> Response:
        if name not in files:
            raise NotFoundError("The page has no such file. Reload it.")
        return Response(files[name], media_type=_TYPES[name.rpartition(".")[2]])

    @router.api_route("/session", methods=["PUT", "DELETE"])
    async def session(request: Request, response: Response) -> dict[str, str]:
        if token:
            cookie, is_leaving = LinkCookie(token), request.method == "DELETE"
            # With no path, the browser takes this route's folder, which includes a proxy's prefix. Only the origin
            # shows TLS that ends at a proxy.
            response.set_cookie(
                cookie.name,
                "" if is_leaving else cookie.issue(),
                max_age=0 if is_leaving else None,
                path=None,
                secure=request.headers.get("origin", "").startswith("https:"),
                httponly=True,
            )
            return {"link": cookie.link}
        return {}

    return router
