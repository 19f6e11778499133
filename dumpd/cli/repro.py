"""`dumpd repro`, which writes a script that runs the module at fault alone."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from dumpd.cli.compare_flags import CauseFlags
from dumpd.cli.reporting import showing_progress
from dumpd.core.errors import InvalidValueError
from dumpd.core.paths import writable
from dumpd.core.wording import printable, size_in_words


def repro(
    baseline: Annotated[str, typer.Argument(help="The capture to trust: a folder, a job for its newest, or a URL.")],
    target: Annotated[str, typer.Argument(help="The capture with the fault.")],
    model: Annotated[
        str, typer.Option(metavar="MODEL", help="The target's model: a hub id, a folder, or package.module:factory.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    flags: CauseFlags,
) -> None:
    """Write FOLDER/repro.py, which runs the module at fault alone, and run it once.

    The script exits 1 while the module gives another result than the baseline did, and 0 once it agrees.
    """
    options = flags.options()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InvalidValueError(f"{out} is there already, and dumpd overwrites nothing. Give a new or empty folder.")
    from dumpd.analysis.repro.folder import write_repro
    from dumpd.comparator.model.records import Summary
    from dumpd.comparator.pipeline.comparison import compare
    from dumpd.library.references import captures_to_judge
    from dumpd.report.wording import kind_of, place_of
    from dumpd.store.capture import load

    sys.path.append(str(Path.cwd()))  # For a factory in the user's own folder.
    with captures_to_judge(target, baseline) as folders:
        writable(str(out), folders)
        good, bad = map(load, folders)
        with showing_progress(may_redraw=True) as progress:
            summary = next(each for each in compare(good, bad, options, progress) if isinstance(each, Summary))
        outcome = write_repro(good, bad, summary, model, options, out)
    assert summary.cause is not None
    size = size_in_words(sum(file.stat().st_size for file in out.iterdir()))
    verdict = "The fault shows." if outcome.shows_the_fault else f"The fault does not show. {outcome.advice}"
    for line in (
        f"Wrote {out} ({size}), for {place_of(summary.cause)}: {kind_of(summary.cause)}.",
        f"$ {shlex.join(['python', str(out / 'repro.py')])}",
        *outcome.said.splitlines()[-1:],
        verdict,
    ):
        print(printable(line))
