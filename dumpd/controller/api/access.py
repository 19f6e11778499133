"""Decides who may use the HTTP API, and records what they did. It stands in front of every route."""

import base64
import hmac
import ipaddress
import logging
import time
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dumpd.controller.api.link_cookie import LinkCookie
from dumpd.controller.state.logs import audit_logger
from dumpd.core.wording import shortened

logger = logging.getLogger("dumpd")

PROBES = ("/healthz", "/readyz")
"""These paths need no token. The kubelet sends none, and they reveal nothing of any capture."""

_ANSWER_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class AccessControl:
    """ASGI middleware that checks each request's origin and token, and writes the audit log."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token
        self._cookie = LinkCookie(token) if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = 500, time.monotonic()

        async def send_guarded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_ANSWER_HEADERS)
            await send(message)

        try:
            await (self._refusal(scope) or self._app)(scope, receive, send_guarded)
        finally:
            _audit(scope, status, time.monotonic() - started)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if _is_from_another_origin(scope["method"], headers):
            detail = "A page of another origin may not use this controller. Use curl. "
            return JSONResponse({"detail": detail + "A proxy in front of its own page must pass the Host header."}, 403)
        if scope["path"] in PROBES:
            return None
        if self._token is None and not _cannot_be_rebound(host := headers.get("host", "localhost")):
            detail = f"Without a token, the controller does not answer to the name {shortened(host)}. "
            return JSONResponse({"detail": detail + "Use localhost, or give it a DUMPD_TOKEN."}, 403)
        is_page = scope["method"] == "GET" and (scope["path"] == "/" or scope["path"].startswith("/page/"))
        if (
            self._token is not None
            and not is_page
            and not (self._cookie and self._cookie.admits(scope))
            and not hmac.compare_digest(_offered_token(headers), self._token.encode())
        ):
            detail = (
                f"The token is {'wrong' if 'authorization' in headers else 'missing'}. Set DUMPD_TOKEN to the "
                "controller's, or send it as `Authorization: Bearer TOKEN`."
            )
            # Offering Basic makes a browser prompt for a password, which is the token. The page has its own prompt.
            schemes = "Bearer" if "x-requested-with" in headers else 'Basic realm="dumpd", Bearer'
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": schemes})
        return None


def _is_from_another_origin(method: str, headers: Headers) -> bool:
    """Whether a browser sent this for a page of another site.

    We accept bodies of any Content-Type, so browsers would let any page send a command with no CORS preflight.
    """
    # No page can forge this header, and unlike Origin it stays true behind a proxy that rewrites Host.
    if headers.get("sec-fetch-site") == "same-origin":
        return False
    if (origin := headers.get("origin")) is not None and origin.partition("://")[2] != headers.get("host"):
        return True
    # Scripts and images are fetched with no Origin. A link may be followed, since its page cannot read the answer.
    is_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link


def _cannot_be_rebound(host: str) -> bool:
    """Whether `host` is safe from DNS rebinding, by which a site's own name comes to resolve to loopback."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _offered_token(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    try:
        offered = credentials.strip().encode("ascii")
        return {"bearer": lambda: offered, "basic": lambda: base64.b64decode(offered).partition(b":")[2]}[
            scheme.lower()
        ]()
    except (ValueError, KeyError):
        return b""


def _audit(scope: Scope, status: int, seconds: float) -> None:
    """Logs commands, downloads and refusals. It never logs a header, a query, or a body that failed validation."""
    method, path, is_anonymous = scope["method"], scope["path"], status in (401, 403) or scope["path"] in PROBES
    is_routine = path == "/session" or (method in ("GET", "HEAD") and not path.endswith("/archive"))
    if is_routine and status not in (401, 403):
        return
    client = scope["client"][0] if scope.get("client") else None
    # A path that is cut short could keep the start of a token, so a long one is left out whole.
    fields: dict[str, Any] = {
        "client": client,
        "method": method[:16],
        "path": path if len(path) < 400 else "(too long)",
    }
    fields |= {"status": status, "seconds": round(seconds, 3), "body": scope.get("state", {}).get("body")}
    # Requests without the token go to the ordinary log, or a flood of them could rotate commands out of the audit log.
    (logger if is_anonymous else audit_logger).info(
        "%s %s from %s: %s", fields["method"], fields["path"], client, status, extra=fields
    )
