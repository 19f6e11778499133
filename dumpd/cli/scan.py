"""`dumpd scan`, which reads one capture and needs no controller."""

from typing import Annotated

import typer

from dumpd.cli.compare_flags import options_from
from dumpd.cli.reporting import ReportFlags, report_and_exit


def scan(
    capture: Annotated[str, typer.Argument(help="A folder, a job for its newest capture, or a URL.")],
    output: ReportFlags,
) -> None:
    """Name the module and rank where NaN or Inf arose. Exits 0 for none, 1 for some, 2 for incomplete or an error."""
    options = options_from({"verbosity": output.verbosity}, None)
    from dumpd.analysis.scan.scan import scan as run
    from dumpd.cli.drawings import Drawings
    from dumpd.library.references import captures_to_judge
    from dumpd.store.capture import load

    with captures_to_judge(capture) as (folder,):
        report_and_exit(
            lambda progress: run(load(folder), progress),
            output,
            options.verbosity,
            [folder],
            {"target_path": capture},
            Drawings([folder], output.html) if output.html else None,
        )
