"""Gathers the commands, and turns errors into a message and exit code 2."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dumpd.cli import browse, compare, control, demo, diagnose, export, probe, replay, repro, run, scan, serve, transfer
from dumpd.cli.flags import with_groups_spread
from dumpd.cli.sglang import ListFlagsCommand
from dumpd.core.errors import DumpdError
from dumpd.core.wording import without_token
from dumpd.engines.opt_in import ATTACH_VARIABLE
from dumpd_client import DumpClientError, __version__

ERROR = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _add(*commands: Callable[..., None], **options: Any) -> None:
    for command in commands:
        app.command(**options)(with_groups_spread(command))


_add(demo.demo, serve.serve)
_add(run.run, context_settings={"allow_interspersed_args": False})
_add(control.status, control.enable, control.disable, control.step, control.reset)
_add(probe.probe, compare.compare, replay.replay, repro.repro, cls=ListFlagsCommand)
_add(scan.scan, diagnose.diagnose)
_add(browse.ls, browse.show, export.export, control.pin, control.unpin, control.rm, transfer.pull, transfer.push)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dumpd {__version__}")
        raise typer.Exit


@app.callback()
def dumpd(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Dump tensors from a live multi-rank PyTorch model, and find where two runs diverge."""


def main() -> None:
    os.environ.pop(ATTACH_VARIABLE, None)  # In a pod that sets it, a replay's reference must not join the job.
    try:
        app(prog_name="dumpd")
    except (DumpdError, DumpClientError, OSError) as error:
        print(f"dumpd: {without_token(str(error))}", file=sys.stderr)
        sys.exit(ERROR)
    except Exception:
        # Python's own exit code would be 1, which means `diverged`.
        logging.exception("dumpd failed unexpectedly. Please report this.")
        sys.exit(ERROR)
