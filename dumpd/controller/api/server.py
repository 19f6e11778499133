"""Runs the controller until it is interrupted."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvicorn

from dumpd.comparator.measure.executors.choice import check_scheduler
from dumpd.controller.api.app import create_app
from dumpd.controller.captures.housekeeping import StorageLimits
from dumpd.controller.controller import Controller
from dumpd.controller.ranks.hub import Hub
from dumpd.controller.state.database import Database
from dumpd.controller.state.logs import auditing_to, logging_to_stderr
from dumpd.core.environment import HOW_TO_MAKE_A_TOKEN
from dumpd.core.errors import DumpdError, InvalidValueError

logger = logging.getLogger("dumpd")

_REQUEST_GRACE_SECONDS = 3
_SHUTDOWN_SECONDS = 8
_STRONG_TOKEN_LENGTH = 16
_OPEN_FILES = 2**16


@dataclass(frozen=True)
class ServerSetup:
    """Everything that `dumpd serve` was told."""

    root: Path
    host: str
    port: int
    """0 takes a free one."""
    agent_host: str
    agent_port: int
    rank_timeout: float
    limits: StorageLimits
    references: Mapping[str, str]
    """The models that /compare may replay on, by name."""
    scheduler: str | None
    """The address of the Dask scheduler that comparisons use."""
    json_logs: bool
    token: str | None = field(repr=False)
    tls: Mapping[str, Any] = field(repr=False)
    """uvicorn's `ssl_*` options."""


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, controller: Controller) -> None:
        super().__init__(config)
        self._controller = controller

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping. Running captures go on within their limits.")
        # Python would wait for ever for a thread that is stuck on the disk.
        last_resort = threading.Timer(_SHUTDOWN_SECONDS, os._exit, [1])
        last_resort.daemon = True
        last_resort.start()
        await self._controller.begin_closing()
        await super().shutdown(sockets)


def serve(setup: ServerSetup) -> None:
    os.umask(0o007)
    # uvicorn raises the signal again once it has stopped, and the rest must still be closed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host = listening_address("--host", setup.host, setup.token)
    agent_host = listening_address("--agent-host", setup.agent_host, setup.token)
    if setup.tls and "ssl_certfile" not in setup.tls:
        raise InvalidValueError("The --ssl options have no effect without a certificate. Add --ssl-certfile.")
    if setup.scheduler is not None:
        check_scheduler(setup.scheduler)
    _allow_many_connections()
    with (
        logging_to_stderr(as_json=setup.json_logs, token=setup.token),
        _listen(host, setup.port) as listener,
        contextlib.closing(Database(setup.root, setup.rank_timeout)) as database,
        auditing_to(database.folder / "audit.log", setup.token),
        contextlib.suppress(KeyboardInterrupt),
    ):
        if setup.token is not None and len(setup.token) < _STRONG_TOKEN_LENGTH:
            logger.warning("The token is short enough to be guessed. %s", HOW_TO_MAKE_A_TOKEN)
        asyncio.run(_serve(setup, listener, agent_host, database))


async def _serve(setup: ServerSetup, listener: socket.socket, agent_host: str, database: Database) -> None:
    with contextlib.closing(Hub(agent_host, setup.agent_port, setup.rank_timeout, setup.token)) as hub:
        controller = Controller(setup.root, hub, database, setup.limits, setup.references, setup.scheduler)
        config = uvicorn.Config(
            create_app(controller, setup.token),
            log_config=None,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,  # With them, a client could choose the address that the audit log shows.
            timeout_graceful_shutdown=_REQUEST_GRACE_SECONDS,
            **setup.tls,
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidValueError(f"TLS cannot be set up: {error}. Check the --ssl options' files.") from None
        host, port = listener.getsockname()[:2]
        url = f"{'https' if config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        gc.freeze()  # Otherwise each full collection would stall the event loop while it visits the imported modules.
        gc.enable()
        async with controller.running():
            _announce(f"dumpd serves {url} for agents at {hub.address}, and keeps captures in {setup.root}", setup)
            await _Server(config, controller).serve([listener])


def _allow_many_connections() -> None:
    """Each agent holds one or two, and the usual soft limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _announce(line: str, setup: ServerSetup) -> None:
    if setup.json_logs:
        logger.info("%s", line)
    else:
        print(line, flush=True)


def listening_address(option: str, host: str, token: str | None) -> str:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise InvalidValueError(f"{option} {host} is not an IP address. Give one, or 0.0.0.0 for all.") from None
    if token is None and not address.is_loopback:
        raise InvalidValueError(
            f"{option} {host} is not a loopback address, and captures hold users' prompts. Set DUMPD_TOKEN or "
            f"DUMPD_TOKEN_FILE, here and for the agents and clients. {HOW_TO_MAKE_A_TOKEN}"
        )
    return str(address)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise DumpdError(
            f"Cannot listen on {host}, port {port}: {reason}. Stop what uses it, or choose another with --port."
        ) from None
    # Accepted connections inherit it. Without it, each answer waits 40 ms for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
