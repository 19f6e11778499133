"""`dumpd diagnose`."""

from typing import Annotated

import typer

from dumpd.cli.flags import Json, Url, flag
from dumpd.cli.reporting import Format
from dumpd.core.errors import ConflictError
from dumpd.core.wording import numbered, printable
from dumpd.protocol.late_after import read_thresholds
from dumpd.protocol.names import HOW_TO_ATTACH
from dumpd_client import DumpClient
from dumpd_client._inspection import JobDiagnosis


def diagnose(
    job: Annotated[str | None, flag("One job. Default: every job that has not shut down.", "NAME")] = None,
    stuck_after: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="When a wait counts as a hang. Default: 5.")
    ] = None,
    late_after: Annotated[
        list[str] | None,
        typer.Option(metavar="[GROUP=]SECONDS", help="When a rank is late for a collective. Default: 0.1. Repeatable."),
    ] = None,
    url: Url = None,
    output_format: Annotated[Format, typer.Option(help="json is the same as --json.")] = Format.text,
    as_json: Json = False,
) -> None:
    """Say why ranks hang or lag. Exits 0 for healthy, 1 for a finding, 2 for unknown or an error."""
    with DumpClient(url) as client:
        diagnosis = client.diagnose(job=job, stuck_after=stuck_after, late_after=read_thresholds(late_after or []))
    if not diagnosis.jobs:
        raise ConflictError(f"No job has live ranks. {HOW_TO_ATTACH}.")
    if as_json or output_format is Format.json:
        print(diagnosis.model_dump_json())
    else:
        for each in diagnosis.jobs:
            _show(each)
    verdicts = {finding.verdict for each in diagnosis.jobs for finding in each.findings}
    raise typer.Exit(1 if verdicts - {"unknown"} else 2 if verdicts else 0)


def _show(job: JobDiagnosis) -> None:
    for finding in job.findings or [job]:
        ranks = f"{numbered('rank', finding.ranks)} of " if finding.ranks else ""
        place = f", {ranks}replica {finding.replica}" if finding.replica is not None else ""
        print(printable(f"{job.job}: {finding.verdict}{place}"))
        print(f"  {printable(finding.evidence)}")
    for note in job.notes:
        print(f"  note: {printable(note)}")
