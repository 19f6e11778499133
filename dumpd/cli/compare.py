"""`dumpd compare`, which reads folders and needs no controller."""

import contextlib
from typing import Annotated

import typer

from dumpd.cli import compare_flags as flags
from dumpd.cli.reporting import Format, report_and_exit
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
    filter: flags.Filter = None,
    start_step: flags.StartStep = None,
    end_step: flags.EndStep = None,
    diff_threshold: flags.DiffThreshold = None,
    preset: flags.Preset = None,
    grouping_skip_keys: flags.SkipKeys = None,
    token_aligner: flags.Aligner = None,
    common_tokens: flags.CommonTokens = None,
    quantized: flags.Quantized = None,
    exact: flags.Exact = None,
    override_dims: flags.Overrides = None,
    override_baseline_dims: flags.SideOverrides = None,
    override_target_dims: flags.SideOverrides = None,
    rename: flags.Renames = None,
    rename_baseline: flags.SideRenames = None,
    rename_target: flags.SideRenames = None,
    pairs: flags.Pairs = None,
    write_pairs: flags.WritePairs = None,
    allow_skipped_pattern: flags.AllowSkipped = None,
    allow_failed_pattern: flags.AllowFailed = None,
    config: flags.ConfigFile = None,
    tokenizer: flags.Tokenizer = None,
    verbosity: flags.Verbosity = None,
    output_format: flags.OutputFormat = Format.text,
    as_json: flags.Json = False,
    report_path: flags.ReportPath = None,
    scheduler: flags.Scheduler = None,
    html: flags.Html = None,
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
    options = flags.options_from(dict(locals()), config)
    from dumpd.comparator.explain.tokenizer import load_decoder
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
    decode = load_decoder(tokenizer) if tokenizer else None
    with contextlib.ExitStack() as leases:
        folders = leases.enter_context(captures_to_judge(sides[1], sides[0], noise or None))
        left, right, clean = load(folders[0]), load(folders[1]), load(folders[2]) if noise else None
        drawings = None
        if html or viz_bundle_details or visualize_per_token:
            from dumpd.cli.drawings import Drawings

            drawings = Drawings(folders, html, viz_output_dir if viz_bundle_details else None, visualize_per_token)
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
            Format.json if as_json else output_format,
            options.verbosity,
            report_path,
            folders,
            folders.urls,
            drawings,
            write_pairs,
        )
