"""`dumpd compare`, which reads folders and needs no controller."""

import contextlib
from typing import Annotated

import typer

from dumpd.cli.compare_flags import CompareFlags, Scheduler
from dumpd.cli.reporting import ReportFlags, report_and_exit
from dumpd.comparator.measure.executors.gc_tuning import collect_seldom
from dumpd.core.errors import InvalidValueError


def compare(
    baseline: Annotated[
        str | None, typer.Argument(help="The capture to trust: a folder, a job for its newest, or a URL.")
    ] = None,
    target: Annotated[str | None, typer.Argument(help="The capture to check. Either may be SGLang's dumps.")] = None,
    baseline_path: Annotated[
        str | None, typer.Option(metavar="CAPTURE", help="BASELINE, as SGLang's comparator takes it.")
    ] = None,
    target_path: Annotated[str | None, typer.Option(metavar="CAPTURE", help="TARGET, likewise.")] = None,
    noise: Annotated[
        str | None, typer.Option(metavar="CAPTURE", help="A second clean run, to calibrate the verdict.")
    ] = None,
    *,
    flags: CompareFlags,
    scheduler: Scheduler = None,
    output: ReportFlags,
    viz_bundle_details: Annotated[
        bool, typer.Option("--viz-bundle-details", help="Draw each tensor as a PNG.")
    ] = False,
    viz_output_dir: Annotated[str, typer.Option(metavar="FOLDER", help="Where those go.")] = "comparator_viz",
    visualize_per_token: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the error by layer and token as a PNG.")
    ] = None,
) -> None:
    """Find where TARGET departs from BASELINE.

    Exits 0 for match, 1 for diverged, and 2 for incomplete or an error.
    """
    collect_seldom()
    options = flags.options(verbosity=output.verbosity)
    from dumpd.comparator.measure.executors.choice import open_executor
    from dumpd.comparator.pipeline import comparison
    from dumpd.library.references import captures_to_judge
    from dumpd.store.capture import load

    given = [word for word in (baseline, target) if word is not None]
    sides = [path or (given.pop(0) if given else "") for path in (baseline_path, target_path)]
    if given or not all(sides):
        raise InvalidValueError(
            "Give two captures: dumpd compare BASELINE TARGET. Put them before --grouping-skip-keys and "
            "--diff-threshold, which take all the words that follow."
        )
    decode = flags.decoder()
    with contextlib.ExitStack() as leases:
        folders = leases.enter_context(captures_to_judge(sides[1], sides[0], noise or None))
        left, right, clean = load(folders[0]), load(folders[1]), load(folders[2]) if noise else None
        drawings = None
        if output.html or viz_bundle_details or visualize_per_token:
            from dumpd.cli.drawings import Drawings

            tensors_folder = viz_output_dir if viz_bundle_details else None
            drawings = Drawings(folders, output.html, tensors_folder, visualize_per_token)
        figure_collector = drawings.figure_collector if drawings else None
        executor = leases.enter_context(contextlib.closing(open_executor(scheduler, folders)))
        report_and_exit(
            lambda progress: comparison.compare(
                left,
                right,
                options,
                progress,
                noise=clean,
                decode=decode,
                executor=executor,
                figure_collector=figure_collector,
            ),
            output,
            options.verbosity,
            folders,
            folders.urls,
            drawings,
            flags.write_pairs,
        )
