"""`dumpd export`, which reads one capture and needs no controller."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from dumpd.cli.flags import flag
from dumpd.cli.output import remark
from dumpd.core.errors import InvalidValueError
from dumpd.core.paths import writable
from dumpd.core.wording import counted


def export(
    capture: Annotated[str, typer.Argument(help="A folder, a job for its newest capture, or a URL.")],
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write CSV there. Default: standard output.")] = None,
    tensorboard: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write TensorBoard's files there.")] = None,
    filter: Annotated[str, flag('Which tensors, such as "layer_id == 3 and step % 10 == 0".', "EXPR")] = "",
) -> None:
    """Write the statistics of CAPTURE's tensors. Exits 2 if it has gaps, once the rest is written."""
    from dumpd.analysis.export import Export, tensorboard_parts
    from dumpd.library.references import local_capture
    from dumpd.store.capture import load

    with local_capture(capture) as folder:
        job, runs = Export(load(folder), filter), None
        if tensorboard:
            tensorboard_parts()
            runs = _unused(writable(tensorboard, [folder], is_folder=True))
        if csv and csv != "-":
            with writable(csv, [folder]).open("w", encoding="utf-8", newline="") as file:
                job.to_csv(file)
        elif csv or not runs:
            try:
                job.to_csv(sys.stdout)
                sys.stdout.flush()
            except BrokenPipeError:  # The reader left early, as `head` does.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return
        if runs:
            job.to_tensorboard(runs)
    remark(f"Exported {counted(job.count, 'tensor')}." + " Check the filter." * bool(filter and not job.count))
    for problem in job.problems:
        remark(f"  problem: {problem}")
    raise typer.Exit(2 if job.problems else 0)


def _unused(folder: Path) -> Path:
    if any(folder.glob("*.rank*/*tfevents*")):
        raise InvalidValueError(f"{folder} holds an export already, and TensorBoard would mix the two. Choose another.")
    return folder
