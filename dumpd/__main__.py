"""Lets `python -m dumpd` run the commands."""

from dumpd.cli.main import main

main()
