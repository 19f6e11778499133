"""`dumpd replay`, which judges one capture against a reference model."""

import sys
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from dumpd.cli.compare_flags import Effects, ReplayFlags
from dumpd.cli.reporting import ReportFlags, report_and_exit
from dumpd.core.errors import InvalidValueError


def replay(
    capture: Annotated[str, typer.Argument(help="The capture to check: a folder, a job for its newest, or a URL.")],
    reference: Annotated[str, typer.Option(metavar="MODEL", help="A hub id, a folder, or package.module:factory.")],
    sensitivity: Annotated[
        str,
        typer.Option(
            metavar="HOW",
            help="How to measure each module's own noise: perturb its inputs, rerun it in the capture's dtype, "
            "or none. auto reruns a 16-bit capture.",
        ),
    ] = "auto",
    effects: Effects = None,
    *,
    flags: ReplayFlags,
    output: ReportFlags,
) -> None:
    """Judge CAPTURE against a reference model.

    Each module is judged on its own error, against MODEL in high precision. Exits as compare does.
    """
    options = flags.options(effects=effects, verbosity=output.verbosity)
    from dumpd.comparator.model.options import Sensitivity
    from dumpd.library.references import captures_to_judge
    from dumpd.store.capture import load

    if sensitivity not in (choices := get_args(Sensitivity)):
        raise InvalidValueError(f"The sensitivity {sensitivity!r} is not known. Choose from: {', '.join(choices)}.")
    from dumpd.analysis.replay.replay import replay as run
    from dumpd.cli.drawings import Drawings

    sys.path.append(str(Path.cwd()))  # For a factory in the user's own folder.
    how, decode = cast(Sensitivity, sensitivity), flags.decoder()
    with captures_to_judge(capture) as (folder,):
        drawings = Drawings([folder], output.html) if output.html else None
        figure_collector = drawings.figure_collector if drawings else None
        report_and_exit(
            lambda progress: run(
                load(folder),
                reference,
                options,
                progress,
                sensitivity=how,
                decode=decode,
                figure_collector=figure_collector,
            ),
            output,
            options.verbosity,
            [folder],
            {"target_path": capture},
            drawings,
            flags.write_pairs,
        )
