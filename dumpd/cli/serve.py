"""`dumpd serve`: turns its flags into the controller's setup."""

import enum
import gc
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from dumpd.cli.compare_flags import Scheduler
from dumpd.cli.flags import flag, size_from
from dumpd.core.environment import AGENT_PORT, HTTP_PORT, read_environment
from dumpd.core.errors import InvalidValueError

_PORTS: dict[str, Any] = {"min": 0, "max": 65535}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class LogFormat(str, enum.Enum):
    """How the controller writes its log."""

    text = "text"
    json = "json"


def serve(
    folder: Annotated[
        Path | None, flag("Where captures go. Default: DUMPD_DIR, or ./dumps.", "FOLDER", "--dir")
    ] = None,
    host: Annotated[str, flag("Where to listen. Default: 127.0.0.1. Any other needs DUMPD_TOKEN.", "IP")] = "127.0.0.1",
    port: Annotated[int, flag(f"For HTTP. Default: {HTTP_PORT}. 0 takes a free one.", "N", **_PORTS)] = HTTP_PORT,
    agent_host: Annotated[str | None, flag("Where to listen for agents. Default: as --host.", "IP")] = None,
    agent_port: Annotated[int, flag(f"For agents. Default: {AGENT_PORT}.", "N", **_PORTS)] = AGENT_PORT,
    rank_timeout: Annotated[
        float, flag("When a silent rank is given up on. Default: 10.", "SECONDS", min=2, max=3600)
    ] = 10,
    quota: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Delete the oldest captures beyond this, such as 20GiB.")
    ] = None,
    retention: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete captures that are older, such as 90m, 12h or 7d.")
    ] = None,
    reference: Annotated[
        list[str] | None, typer.Option(metavar="NAME=MODEL", help="A model that /compare may replay on. Repeatable.")
    ] = None,
    scheduler: Scheduler = None,
    log_format: Annotated[LogFormat, typer.Option(help="json writes an object a line.")] = LogFormat.text,
    ssl_certfile: Annotated[str | None, flag("Serve HTTPS. The --ssl options are uvicorn's.", "FILE")] = None,
    ssl_keyfile: Annotated[str | None, flag("The certificate's key.", "FILE")] = None,
    ssl_keyfile_password: Annotated[str | None, flag("That key's password.", "TEXT")] = None,
    ssl_version: Annotated[int | None, flag("One of Python's ssl.PROTOCOL_* numbers.", "N")] = None,
    ssl_cert_reqs: Annotated[int | None, flag("2 requires a client certificate.", "N", min=0, max=2)] = None,
    ssl_ca_certs: Annotated[str | None, flag("The authorities that sign clients' certificates.", "FILE")] = None,
    ssl_ciphers: Annotated[str | None, flag("The ciphers to allow, as OpenSSL lists them.", "LIST")] = None,
) -> None:
    """Run the controller."""
    tls = {name: value for name, value in locals().items() if name.startswith("ssl_") and value is not None}

    gc.disable()  # Collecting would add a fifth to the time of starting. The server turns it on again.
    from dumpd.controller.api.server import ServerSetup, serve
    from dumpd.controller.captures.housekeeping import StorageLimits

    environment = read_environment()
    setup = ServerSetup(
        root=(folder or environment.dir).absolute(),
        host=host,
        port=port,
        agent_host=agent_host or host,
        agent_port=agent_port,
        rank_timeout=rank_timeout,
        limits=StorageLimits(environment.min_free_bytes, size_from(quota, "--quota"), _retention_seconds(retention)),
        references=dict(map(_named_model, reference or ())),
        scheduler=scheduler,
        json_logs=log_format is LogFormat.json,
        token=environment.read_token(),
        tls=tls,
    )
    serve(setup)


def _named_model(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not (name and model):
        raise InvalidValueError(f"--reference cannot be {text!r}. Give NAME=MODEL, as in smol=./models/smol.")
    # Workers run in another folder.
    return name, str(Path(model).absolute()) if Path(model).exists() else model


def _retention_seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not (age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text)) or not float(age[1]):
        raise InvalidValueError(f"--retention cannot be {text!r}. Give a number and a unit: 30s, 90m, 12h or 7d.")
    return float(age[1]) * _SECONDS[age[2]]
