"""`dumpd.compare`, for notebooks, scripts and tests."""

import contextlib
import io
import os
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from dumpd.comparator.explain.figures import LOCAL_ELEMENT_BUDGET, FigureCollector
from dumpd.comparator.explain.tokenizer import load_decoder
from dumpd.comparator.measure.executors.choice import open_executor
from dumpd.comparator.model.option_files import options_over
from dumpd.comparator.model.records import Config, Summary
from dumpd.comparator.pipeline import comparison
from dumpd.core.errors import InvalidValueError
from dumpd.core.paths import writable
from dumpd.core.wording import shortened
from dumpd.library.references import captures_to_judge
from dumpd.report.html import HtmlReport
from dumpd.report.json_lines import json_line
from dumpd.report.terminal import TerminalReport
from dumpd.store.capture import Capture, load

Reference = str | os.PathLike[str] | Capture
_WIDTH = 120


class ReportedSummary(Summary, tag="summary", dict=True):
    """A summary that prints, and shows in a notebook, as the terminal's report."""

    def __str__(self) -> str:
        return str(vars(self).get("report") or repr(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def compare(
    baseline: Reference,
    target: Reference,
    *,
    noise: Reference | None = None,
    config: str | os.PathLike[str] | None = None,
    tokenizer: str | None = None,
    html: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Summary:
    """Find where `target` departs from `baseline`, as `dumpd compare` does. It needs no controller.

    Each is a path, a job, a URL, or what `dumpd.load` returned. `options` are those of a comparison, such as `filter`.
    The result has the `verdict` and the `cause`, and prints as the command's report.
    """
    given = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in options.items()}
    chosen = options_over(given, Path(config) if config else None)
    decode = load_decoder(tokenizer) if tokenizer else None
    names = name_of(target), name_of(baseline), None if noise is None else name_of(noise)
    report, text = TerminalReport(verbosity=chosen.verbosity), io.StringIO()
    console = Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False, highlight=False)
    with captures_to_judge(*names) as folders, contextlib.closing(open_executor(scheduler, folders)) as executor:
        page_file, page = writable(os.fspath(html), folders) if html else None, HtmlReport()
        figures = FigureCollector(LOCAL_ELEMENT_BUDGET) if html else None
        with contextlib.ExitStack() as held:
            left, right, *clean = (held.enter_context(load(folder)) for folder in folders)
            for record in comparison.compare(
                left,
                right,
                chosen,
                noise=clean[0] if clean else None,
                decode=decode,
                executor=executor,
                figure_collector=figures,
            ):
                if isinstance(record, Config):
                    record.config.update(folders.urls)
                report.add(record, console)
                if html:
                    page.add(json_line(record))
    if page_file and figures:
        page_file.write_text(page.render(figures.figures), "utf-8")
    assert isinstance(record, Summary)
    report.show(record, console)
    summary = ReportedSummary(**msgspec.structs.asdict(record))
    vars(summary)["report"] = text.getvalue().rstrip()
    return summary


def name_of(reference: Reference) -> str:
    if isinstance(reference, Capture):
        return str(reference.path)
    if not (isinstance(reference, str | os.PathLike) and os.fspath(reference)):
        raise InvalidValueError(
            f"{shortened(reference, 40)} is no capture. Give a path, a job, a URL, or what dumpd.load returned."
        )
    return os.fspath(reference)
