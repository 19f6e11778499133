"""`dumpd probe`. The client leads the walk, and this process compares, so that any model can be the reference."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dumpd.cli.compare_flags import CompareFlags, Effects
from dumpd.cli.flags import Url, flag, size_from
from dumpd.cli.output import remark
from dumpd.cli.reporting import ReportFlags, report_and_exit, showing_progress
from dumpd.core.errors import InvalidValueError
from dumpd.core.paths import writable
from dumpd_client import DumpClient, Summary
from dumpd_client._operations import Operation
from dumpd_client._probe.walk import DEFAULT_MAX_TOKENS, DEFAULT_PROMPT, Outcome, Walk
from dumpd_client._transport import controller_url

if TYPE_CHECKING:
    from dumpd.cli.drawings import Drawings
    from dumpd.comparator.explain.inventory import Decode
    from dumpd.comparator.model.options import Options
    from dumpd.comparator.model.records import Record


def probe(
    target: Annotated[str, typer.Argument(help="The suspect server's URL, such as http://canary:8000.")],
    baseline: Annotated[str | None, flag("A good server's URL.", "URL")] = None,
    reference: Annotated[
        str | None, flag("In place of a good server: a hub id, a folder, or package.module:factory.", "MODEL")
    ] = None,
    model: Annotated[str | None, flag("The model to ask for, where a server has several.", "NAME")] = None,
    prompt: Annotated[str, flag("A prompt that shows the difference.", "TEXT")] = DEFAULT_PROMPT,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="How many tokens to generate.")] = DEFAULT_MAX_TOKENS,
    max_bytes: Annotated[
        str | None, flag("The most that a rank stores in one capture. Default: the job's max_bytes, or 1GiB.", "SIZE")
    ] = None,
    url: Url = None,
    effects: Effects = None,
    *,
    flags: CompareFlags,
    output: ReportFlags,
) -> None:
    """Find the module, rank, token and line at which the server TARGET goes wrong.

    It sends the same greedy request to each server, and captures only that. A server's API key comes from
    OPENAI_API_KEY. Exits as compare does.
    """
    options = flags.options(effects=effects, verbosity=output.verbosity)
    from dumpd.comparator.measure.executors.gc_tuning import collect_seldom

    collect_seldom()
    if (budget := size_from(max_bytes, "--max-bytes")) == 0:
        raise InvalidValueError("--max-bytes cannot be 0. Give a size such as 500MB.")
    for path in (path for path in (output.report_path, output.html, flags.write_pairs) if path):
        writable(path, [])
    judge = LocalJudge(controller_url(url), reference, options, flags.decoder(), output.html)
    walk = Walk(target, baseline, judge, has_reference=reference is not None, max_bytes=budget, progress=remark)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with DumpClient(url) as client:
            outcome = client._run(walk.run(model, prompt, max_tokens))
    except KeyboardInterrupt:
        remark("The probe was interrupted.")
        raise typer.Exit(128 + signal.SIGINT) from None
    report_and_exit(
        lambda progress: judge.records_of(outcome),
        output,
        options.verbosity,
        [],
        {},
        judge.reports[outcome.summary.id].drawings,
        flags.write_pairs,
    )


@dataclass
class _Report:
    records: list["Record"]
    drawings: "Drawings | None"


class LocalJudge:
    """Fetches each pair of captures and compares it here. It keeps the records until the walk has chosen among them."""

    def __init__(
        self, controller: str, reference: str | None, options: "Options", decode: "Decode | None", html: str | None
    ) -> None:
        self.reports: dict[str, _Report] = {}
        self._controller, self._reference, self._options = controller, reference, options
        self._decode, self._html = decode, html

    def compare(self, baseline: str | None, target: str, more: dict[str, Any]) -> Operation[Summary]:
        import msgspec

        from dumpd.cli.drawings import Drawings
        from dumpd.comparator.model.records import Config

        yield from ()  # It sends nothing through the walk's client.
        drawings = Drawings([], self._html) if self._html else None
        *records, summary = self._compare(baseline, target, self._options.model_copy(update=more), drawings)
        sides = {"baseline": baseline or self._reference, "target": target}
        for record in (each for each in records if isinstance(each, Config)):
            record.config.update({f"{role}_path": name for role, name in sides.items()})
        self.reports[number := str(len(self.reports))] = _Report(records, drawings)
        return Summary.model_validate({**msgspec.to_builtins(summary), **sides, "id": number})

    def keep_only(self, kept: str | None) -> Operation[None]:
        yield from ()  # The controller holds none of its comparisons.

    def records_of(self, outcome: Outcome) -> Iterator["Record"]:
        import msgspec

        from dumpd.comparator.model import records

        own = self.reports[outcome.summary.id].records
        yield from own
        for other in (each for each in outcome.comparisons if each != outcome.summary.id):
            yield from (each for each in self.reports[other].records if isinstance(each, records.Comparison))
        yield msgspec.convert(outcome.summary.model_dump(), records.Summary)

    def _compare(
        self, baseline: str | None, target: str, options: "Options", drawings: "Drawings | None"
    ) -> list["Record"]:
        from dumpd.comparator.measure.executors.choice import open_executor
        from dumpd.comparator.pipeline.comparison import compare
        from dumpd.library.references import captures_to_judge
        from dumpd.store.capture import load

        urls = (f"{self._controller}/captures/{each}" for each in (target, baseline) if each)
        shown: dict[str, Any] = {"decode": self._decode, "figure_collector": drawings and drawings.figure_collector}
        with captures_to_judge(*urls) as folders, showing_progress(may_redraw=True) as progress:
            if self._reference is None:
                with contextlib.closing(open_executor(None, folders)) as executor:
                    return list(
                        compare(load(folders[0]), load(folders[1]), options, progress, executor=executor, **shown)
                    )
            from dumpd.analysis.replay.replay import replay

            sys.path.append(str(Path.cwd()))  # For a factory in the user's own folder.
            return list(replay(load(folders[0]), self._reference, options, progress, **shown))
