"""The commands that start processes of their own."""

import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from dumpd.cli.compare_flags import Scheduler
from dumpd.environment import AGENT_PORT, HTTP_PORT, parse_size, read_environment
from dumpd.errors import InvalidValueError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class LogFormat(str, enum.Enum):
    text = "text"
    json = "json"


def serve(
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where captures go. Default: DUMPD_DIR, or ./dumps.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs DUMPD_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For HTTP. 0 takes a free one.")] = HTTP_PORT,
    agent_host: Annotated[str | None, typer.Option(help="The address for agents. Default: that of --host.")] = None,
    agent_port: Annotated[int, typer.Option(min=0, max=65535, help="For agents. 0 takes a free one.")] = AGENT_PORT,
    rank_timeout: Annotated[
        float, typer.Option(min=2, max=3600, help="Seconds until a silent rank is given up on.")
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
    ssl_certfile: Annotated[str | None, typer.Option(help="Serve HTTPS. This and the next are uvicorn's.")] = None,
    ssl_keyfile: str | None = None,
    ssl_keyfile_password: str | None = None,
    ssl_version: int | None = None,
    ssl_cert_reqs: Annotated[int | None, typer.Option(min=0, max=2, help="2 requires a client certificate.")] = None,
    ssl_ca_certs: str | None = None,
    ssl_ciphers: str | None = None,
) -> None:
    """Run the controller."""
    tls = {name: value for name, value in locals().items() if name.startswith("ssl_") and value is not None}

    from dumpd.controller.housekeeping import Limits
    from dumpd.controller.server import Setup, serve

    environment = read_environment()
    setup = Setup(
        root=(folder or environment.dir).absolute(),
        host=host,
        port=port,
        agent_host=agent_host or host,
        agent_port=agent_port,
        patience=rank_timeout,
        limits=Limits(environment.min_free_bytes, _quota_bytes(quota), _retention_seconds(retention)),
        references=dict(map(_named_model, reference or ())),
        scheduler=scheduler,
        json_logs=log_format is LogFormat.json,
        token=environment.read_token(),
        tls=tls,
    )
    serve(setup)


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave everything up to play with, until Ctrl-C.")] = False,
    built_in: Annotated[bool, typer.Option("--built-in", help="Use the small built-in model, and no hub.")] = False,
) -> None:
    """Serve a model on 1 rank and on 3, plant a bug, and find it. Exits 0 only if it is found."""
    from dumpd.demo.script import run_demo

    raise typer.Exit(0 if run_demo(keep=keep, built_in=built_in) else 1)


def _named_model(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not (name and model):
        raise InvalidValueError(f"--reference cannot be {text!r}. Give NAME=MODEL, as in smol=./models/smol.")
    # Workers run in another folder.
    return name, str(Path(model).absolute()) if Path(model).exists() else model


def _quota_bytes(text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError:
        raise InvalidValueError(f"--quota cannot be {text!r}. Give a size such as 500MB or 20GiB.") from None


def _retention_seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not (age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text)) or not float(age[1]):
        raise InvalidValueError(f"--retention cannot be {text!r}. Give a number and a unit: 30s, 90m, 12h or 7d.")
    return float(age[1]) * _SECONDS[age[2]]
