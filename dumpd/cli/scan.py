"""`dumpd scan`, which reads one capture and needs no controller."""

from typing import Annotated

import typer

from dumpd.cli import compare_flags as flags
from dumpd.cli.reporting import Format, report_and_exit


def scan(
    capture: Annotated[str, typer.Argument(help="A folder, a job for its newest capture, or a URL.")],
    verbosity: flags.Verbosity = None,
    output_format: flags.OutputFormat = Format.text,
    as_json: flags.Json = False,
    report_path: flags.ReportPath = None,
    html: flags.Html = None,
) -> None:
    """Name the module and rank where NaN or Inf arose. Exits 0 for none, 1 for some, 2 for incomplete or an error."""
    options = flags.options_from(dict(locals()), None)
    from dumpd.analysis.scan.scan import scan as run
    from dumpd.cli.drawings import Drawings
    from dumpd.library.references import captures_to_judge
    from dumpd.store.capture import load

    with captures_to_judge(capture) as (folder,):
        report_and_exit(
            lambda progress: run(load(folder), progress),
            Format.json if as_json else output_format,
            options.verbosity,
            report_path,
            [folder],
            {"target_path": capture},
            Drawings([folder], html) if html else None,
        )
