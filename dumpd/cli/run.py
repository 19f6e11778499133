"""`dumpd run`: becomes another command, in an environment that makes its Python processes attach."""

import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from dumpd import engines
from dumpd.cli.flags import flag
from dumpd.core.environment import read_environment
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import printable
from dumpd.engines.opt_in import ATTACH_VARIABLE, GRAPHS_VARIABLE, PATCHES_VARIABLE
from dumpd.protocol.names import check_agent_address, check_name

_NOT_FOUND, _NOT_RUNNABLE = 127, 126


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="The command and its arguments, after --.")
    ] = None,
    job: Annotated[str | None, flag("The job's name. Default: DUMPD_JOB, or `default`.", "NAME")] = None,
    controller: Annotated[str | None, flag("Where agents connect. Default: DUMPD_CONTROLLER.", "ADDRESS")] = None,
    model_class: Annotated[str | None, flag("The model's class, where a process runs several.", "CLASS")] = None,
    patches: Annotated[Path | None, flag("A YAML file of source patches, which add dump calls.", "FILE")] = None,
    graphs: Annotated[bool, typer.Option("--graphs", help="Let captures tap the program's CUDA graphs.")] = False,
    print_env: Annotated[bool, typer.Option("--print-env", help="Print the variables to set, for a pod.")] = False,
) -> None:
    """Run a command with dumpd attached.

    It attaches in each process that runs a model: dumpd run -- vllm serve ...
    """
    environment = read_environment()  # A mistake shows now, and not in a worker's log.
    check_name(job if job is not None else environment.job, "job")
    check_agent_address(controller or environment.controller)
    if model_class is not None and not all(part.isidentifier() for part in model_class.split(".")):
        raise InvalidValueError(f"--model-class cannot be {model_class!r}. Give a class's name, such as GPTModel.")
    if patches := patches or (Path(given) if (given := os.environ.get(PATCHES_VARIABLE)) else None):
        from dumpd.engines.patches import read_patches

        read_patches(patches)
    bootstrap = str(Path(engines.__file__).with_name("bootstrap"))
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != bootstrap]
    chosen = {
        ATTACH_VARIABLE: "1",
        "PYTHONPATH": os.pathsep.join([bootstrap, *(others if others != [""] else [])]),
        "DUMPD_JOB": job,
        "DUMPD_CONTROLLER": controller,
        "DUMPD_MODEL_CLASS": model_class,
        GRAPHS_VARIABLE: "1" if graphs else None,
        PATCHES_VARIABLE: str(patches.absolute()) if patches else None,
    }
    variables = {name: value for name, value in chosen.items() if value is not None}
    if print_env:
        print(*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), sep="\n")
    elif command:
        _become(command, variables)
    else:
        raise InvalidValueError("There is no command to run. Give it after --, as in `dumpd run -- python serve.py`.")


def _become(command: list[str], variables: dict[str, str]) -> None:
    """Replaces this process with the command, so that signals and the exit code need no forwarding."""
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, and the command would inherit that.
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        print(printable(f"dumpd: cannot run {command[0]!r}: {reason}. Check its name and PATH."), file=sys.stderr)
        raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE) from None
