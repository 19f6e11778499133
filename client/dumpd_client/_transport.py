"""Turns an operation's requests into HTTP, and every failure into the client's own errors."""

import ipaddress
import json
import os
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import httpx
from pydantic import ValidationError

from dumpd_client._errors import DumpClientError, InvalidRequestError, TimedOutError, UnreachableError, error_for
from dumpd_client._operations import Request, ServerRequest

_DEFAULT_URL = "http://127.0.0.1:7460"


def controller_url(url: str | None) -> str:
    url = url or os.environ.get("DUMPD_URL") or _DEFAULT_URL
    return (url if "://" in url else f"http://{url}").rstrip("/")


class Endpoint:
    """A controller's address and credentials, and the translation between operations and httpx."""

    def __init__(self, url: str | None, timeout: float, token: str | None, tls: ssl.SSLContext | None) -> None:
        url = controller_url(url)
        self.url = re.sub(r"://.*@", "://", url)
        """Without the token that it may have held, since errors show it."""
        self._timeout = timeout
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise UnreachableError(f"{self.url!r} is not a controller's URL. Give one like {_DEFAULT_URL}.")
        token = (token or parsed.password or _token_from_environment()).strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise DumpClientError("The token is not one word of ASCII characters. Check DUMPD_TOKEN or its file.")
        self.options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {token}"} if token else {},
            **_connection_options(parsed, tls),
        }

    def arguments(self, request: Request, blocks: Callable[[IO[bytes]], object]) -> dict[str, Any]:
        headers = {"Content-Type": "application/json", **({"Idempotency-Key": request.key} if request.key else {})}
        try:
            content: object = None if request.body is None else json.dumps(request.body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(400, f"A setting cannot be sent as JSON: {error}.") from None
        if (file := request.source) is not None:
            content, headers["Content-Type"] = blocks(file), "application/x-tar"
            if file.seekable():  # So that the controller can make room, or refuse at once.
                start = file.tell()
                headers["Content-Length"] = str(file.seek(0, os.SEEK_END) - file.seek(start))
        return {
            "method": request.method,
            "url": self.url + request.path,
            "content": content,
            "headers": headers,
            "params": {key: value for key, value in request.query.items() if value is not None},
            "timeout": httpx.Timeout(self._timeout, read=self._timeout + request.wait),
        }

    def answer(self, response: httpx.Response) -> Any:
        try:
            body = response.json() if response.content else None
        except ValueError:
            body = None
        if not response.is_success:
            detail = body.get("detail") if isinstance(body, dict) else None
            raise error_for(response.status_code, str(detail or f"{self.url} answered {response.status_code}."))
        return {} if body is None else body

    def own_error(self, error: BaseException) -> DumpClientError | None:
        """Says what a library's error means for the controller."""
        if isinstance(error, httpx.ConnectTimeout | httpx.NetworkError | httpx.ProtocolError | httpx.ProxyError):
            remedy = "Start one with `dumpd serve`, or set DUMPD_URL."
            if _is_caused_by(error, ssl.SSLCertVerificationError):
                remedy = "Set SSL_CERT_FILE to the authority that signed its certificate."
            reason = str(error) or type(error).__name__
            return UnreachableError(f"No controller answers at {self.url} ({reason}). {remedy}")
        if isinstance(error, httpx.TimeoutException):
            return TimedOutError(f"{self.url} did not answer within {self._timeout} s. Raise `timeout`.")
        if isinstance(error, httpx.HTTPError | ValidationError | KeyError):
            return UnreachableError(f"{self.url} does not answer as a dumpd controller. Check the URL.")
        return None


@contextmanager
def to_a_server(request: ServerRequest) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Gives the options of a client for this request alone, and the request's arguments."""
    options = {**_connection_options(httpx.URL(request.url), None), "timeout": request.timeout}
    content = None if request.body is None else json.dumps(request.body)
    headers = {"Content-Type": "application/json", **request.headers}
    try:
        yield options, {"method": request.method, "url": request.url, "content": content, "headers": headers}
    except httpx.TimeoutException:
        raise TimedOutError(f"{request.url} did not answer in {request.timeout:.0f} s. See `dumpd diagnose`.") from None
    except httpx.HTTPError as error:
        reason = str(error) or type(error).__name__
        raise UnreachableError(f"No model server answers at {request.url} ({reason}). Check the URL.") from None


def _connection_options(url: httpx.URL, tls: ssl.SSLContext | None) -> dict[str, Any]:
    return {
        "verify": tls or (_trusted_roots() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)),
        # A proxy set in the environment cannot reach this machine's loopback.
        "trust_env": not _is_loopback(url.host),
    }


def _is_caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    return error is not None and (isinstance(error, kind) or _is_caused_by(error.__cause__ or error.__context__, kind))


def _token_from_environment() -> str:
    token, file = os.environ.get("DUMPD_TOKEN", ""), os.environ.get("DUMPD_TOKEN_FILE")
    try:
        return Path(file).read_text("utf-8-sig") if file and not token else token
    except OSError as error:
        raise DumpClientError(f"DUMPD_TOKEN_FILE ({file}) cannot be read: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise DumpClientError(f"DUMPD_TOKEN_FILE ({file}) is not UTF-8 text. Check that it holds the token.") from None


def _trusted_roots() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context(trust_env=True)
    except OSError as error:
        raise DumpClientError(f"SSL_CERT_FILE cannot be read: {error}. Check its path.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
