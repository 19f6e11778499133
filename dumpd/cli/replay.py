"""`dumpd replay`, which judges one capture against a reference model."""

import sys
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from dumpd.cli import compare_flags as flags
from dumpd.cli.reporting import Format, report_and_exit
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
    filter: flags.Filter = None,
    start_step: flags.StartStep = None,
    end_step: flags.EndStep = None,
    diff_threshold: flags.DiffThreshold = None,
    common_tokens: flags.CommonTokens = None,
    quantized: flags.Quantized = None,
    exact: flags.Exact = None,
    effects: flags.Effects = None,
    override_target_dims: flags.SideOverrides = None,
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
    html: flags.Html = None,
) -> None:
    """Judge CAPTURE against a reference model.

    Each module is judged on its own error, against MODEL in high precision. Exits as compare does.
    """
    options = flags.options_from(dict(locals()), config)
    from dumpd.comparator.model.options import Sensitivity
    from dumpd.library.references import captures_to_judge
    from dumpd.store.capture import load

    if sensitivity not in (choices := get_args(Sensitivity)):
        raise InvalidValueError(f"The sensitivity {sensitivity!r} is not known. Choose from: {', '.join(choices)}.")
    from dumpd.analysis.replay.replay import replay as run
    from dumpd.cli.drawings import Drawings
    from dumpd.comparator.explain.tokenizer import load_decoder

    sys.path.append(str(Path.cwd()))  # For a factory in the user's own folder.
    how, decode = cast(Sensitivity, sensitivity), load_decoder(tokenizer) if tokenizer else None
    with captures_to_judge(capture) as (folder,):
        drawings = Drawings([folder], html) if html else None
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
            Format.json if as_json else output_format,
            options.verbosity,
            report_path,
            [folder],
            {"target_path": capture},
            drawings,
            write_pairs,
        )
