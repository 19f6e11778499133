"""`dumpd demo`."""

from typing import Annotated

import typer


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave everything up to play with, until Ctrl-C.")] = False,
    built_in: Annotated[bool, typer.Option("--built-in", help="Use the small built-in model, and no hub.")] = False,
) -> None:
    """Serve a model on 1 rank and on 3, plant a bug, and find it. Exits 0 only if it is found."""
    from dumpd.demo.script import run_demo

    raise typer.Exit(0 if run_demo(keep=keep, built_in=built_in) else 1)
