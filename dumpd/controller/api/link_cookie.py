"""Lets a browser that has signed in follow links to reports and downloads, since a link cannot carry the token."""

import hmac
import re
import time

from starlette.requests import HTTPConnection
from starlette.types import Scope

LIFETIME_SECONDS = 3600

_LINKS = re.compile(r"/compare/\w+(/report\.html)?|/captures/[^/]+/[^/]+/archive")
_WITHOUT_DATA = ("/docs", "/openapi.json")


class LinkCookie:
    """Makes and checks the cookie. It is signed with the token, so it outlasts a restart and ends with the token.

    A browser sends a cookie to every port of a host. So this one is not the token, expires, and allows no command.
    It opens data only together with `link`, which the page puts into its links and no other port receives.
    """

    def __init__(self, token: str) -> None:
        self._key = token.encode()
        self.name = f"dumpd-{self._signature('name')[:8]}"
        """Controllers that share a host and have different tokens must not overwrite each other's."""
        self.link = self._signature("link")[:32]

    def issue(self) -> str:
        expiry = str(int(time.time()) + LIFETIME_SECONDS)
        return f"{expiry}.{self._signature(expiry)}"

    def admits(self, scope: Scope) -> bool:
        request = HTTPConnection(scope)
        has_link = hmac.compare_digest(request.query_params.get("link", "").encode(), self.link.encode())
        is_open = scope["path"] in _WITHOUT_DATA or (has_link and _LINKS.fullmatch(scope["path"]))
        if scope["method"] != "GET" or not is_open:
            return False
        parts = re.fullmatch(r"([0-9]{1,12})\.([0-9a-f]{64})", request.cookies.get(self.name, ""))
        return bool(parts and hmac.compare_digest(parts[2], self._signature(parts[1])) and int(parts[1]) > time.time())

    def _signature(self, text: str) -> str:
        return hmac.new(self._key, f"link cookie {text}".encode(), "sha256").hexdigest()
