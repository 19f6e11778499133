"""Prints a stream of records as the user asked, and exits with the verdict's code."""

import contextlib
import enum
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dumpd.cli.flags import flag
from dumpd.cli.output import remark
from dumpd.core.paths import writable
from dumpd.core.urls import is_url, shown

if TYPE_CHECKING:
    from dumpd.cli.drawings import Drawings
    from dumpd.comparator.model.options import Verbosity
    from dumpd.comparator.model.records import Record

_EXIT_CODES = {"match": 0, "diverged": 1, "incomplete": 2}
_PROGRESS_AFTER_SECONDS = 1.0
_LOG_EVERY_SECONDS = 10.0

Progress = Callable[[float], None]


class Format(str, enum.Enum):
    """How a command prints its result."""

    text = "text"
    json = "json"


@dataclass(frozen=True)
class ReportFlags:
    """The flags of every command that ends in a verdict."""

    verbosity: Annotated[str | None, flag("minimal, normal (the default) or verbose.", "LEVEL")] = None
    output_format: Annotated[Format, typer.Option(help="json prints every record, as JSON Lines.")] = Format.text
    as_json: Annotated[bool, flag("The same as --output-format json.", None, "--json")] = False
    report_path: Annotated[str | None, flag("Also write the JSON Lines to this file.", "FILE")] = None
    html: Annotated[str | None, flag("Also write a report with pictures, as one HTML file.", "FILE")] = None


def report_and_exit(
    run: Callable[[Progress], Iterator["Record"]],
    output: ReportFlags,
    verbosity: "Verbosity",
    captures: Sequence[Path],
    references: Mapping[str, str],
    drawings: "Drawings | None" = None,
    pairs_path: str | None = None,
) -> None:
    """`references` are the captures as the user named them, by their keys in the config record."""
    from dumpd.comparator.model.option_files import pairs_as_yaml
    from dumpd.comparator.model.records import Config, Summary
    from dumpd.report.json_lines import json_line
    from dumpd.report.terminal import TerminalReport, stdout_console

    report, console = TerminalReport(verbosity=verbosity), stdout_console()
    is_json = output.as_json or output.output_format is Format.json
    is_streaming = is_json or verbosity == "verbose"
    pairs_file = writable(pairs_path, captures) if pairs_path else None
    try:
        with (
            writable(path, captures).open("wb") if (path := output.report_path) else contextlib.nullcontext() as file,
            showing_progress(not (is_streaming and sys.stdout.isatty())) as progress,
        ):
            for record in run(progress):
                if isinstance(record, Config):  # Show the URL, and not the temporary folder that it was fetched to.
                    record.config.update({key: shown(name) for key, name in references.items() if is_url(name)})
                report.add(record, None if is_json else console)
                for stream in filter(None, (file, sys.stdout.buffer if is_json else None)):
                    stream.write(json_line(record))
                if drawings:
                    drawings.add(json_line(record))
        assert isinstance(record, Summary)
        try:
            if not is_json:
                report.show(record, console)
            sys.stdout.flush()
        finally:  # The files are written even if the report's reader has left.
            if drawings:
                drawings.write()
            if pairs_file:
                pairs_file.write_text(pairs_as_yaml(record.pairs.rules if record.pairs else []), encoding="utf-8")
    except BrokenPipeError:
        # The reader left early, as `head` does. Left to click, this would exit 1, which means `diverged`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_EXIT_CODES["incomplete"]) from None
    raise typer.Exit(_EXIT_CODES[record.verdict])


@contextlib.contextmanager
def showing_progress(may_redraw: bool) -> Iterator[Progress]:
    """On stderr, and only once the work proves long: a bar on a terminal, and an occasional line in a log."""
    from rich.console import Console
    from rich.progress import Progress as Bar

    has_bar = may_redraw and sys.stderr.isatty()
    bar = Bar(console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not has_bar)
    task = bar.add_task("Comparing", total=1.0)
    due = time.monotonic() + (_PROGRESS_AFTER_SECONDS if has_bar else _LOG_EVERY_SECONDS)

    def advance(fraction: float) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        if has_bar:
            bar.start()
            bar.update(task, completed=fraction)
        else:
            due = time.monotonic() + _LOG_EVERY_SECONDS
            remark(f"Comparing: {fraction:.0%}")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
