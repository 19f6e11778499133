"""The report for a terminal: verdict and cause first, and at normal verbosity no longer than a screen."""

import sys
import textwrap
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from dumpd.comparator.model.options import Verbosity
from dumpd.comparator.model.records import (
    Cause,
    Comparison,
    Config,
    InputIds,
    RankInfo,
    Record,
    StatisticsComparison,
    Summary,
    TensorComparison,
)
from dumpd.core.wording import counted, printable, tagged
from dumpd.report.wording import (
    bitwise_line,
    coverage_line,
    details,
    effect_line,
    gist_of,
    headline,
    inexact_line,
    inputs_line,
    kind_of,
    layouts_line,
    named,
    outputs_line,
    place_of,
    rank_line,
    scope_line,
    source_line,
    token_output_line,
    where_of,
)

_SCREEN_LINES = 23
_MAX_ITEMS = 4
_MIN_EFFECTS = 5
_LABEL_WIDTH = 12
_MAX_ITEM_LENGTH = 600
_STYLES = {"match": "bold green", "diverged": "bold red", "incomplete": "bold yellow"}

Row = tuple[str, str]


def stdout_console() -> Console:
    """A console for stdout. It writes no colour codes to a pipe, whatever the environment forces."""
    return Console(force_terminal=None if sys.stdout.isatty() else False, soft_wrap=True, highlight=False)


class TerminalReport:
    """Takes a comparison's records as they come, and then prints the summary."""

    def __init__(self, sides: str = "", verbosity: Verbosity = "normal") -> None:
        self._sides = sides
        self._verbosity = verbosity
        self._failures: list[Comparison] = []
        self._inputs: list[str] = []
        self._is_scan = self._is_by_statistics = False

    def add(self, record: Record, console: Console | None = None) -> None:
        """A verbose report prints each record to `console` as it comes."""
        self._is_by_statistics |= isinstance(record, StatisticsComparison)
        if isinstance(record, Config):
            baseline, target = record.config["baseline_path"], record.config["target_path"]
            self._is_scan = baseline is None
            self._sides = target if self._is_scan else f"{target} against {baseline}"
        elif isinstance(record, Comparison) and record.status == "failed" and len(self._failures) < _MAX_ITEMS:
            self._failures += [] if record.allowed else [record]
        elif isinstance(record, InputIds) and record.rows[0].decoded_text is not None:
            self._inputs.append(f"{record.label}: {inputs_line(record.rows[0])}")
        if console and self._verbosity == "verbose":
            _print(_record_rows(record), console)

    def show(self, summary: Summary, console: Console) -> None:
        words = f": {headline(summary, is_scan=self._is_scan, is_by_statistics=self._is_by_statistics)}"
        words = f" at {place_of(summary.cause)}{words}" if summary.cause else words
        words += f" ({scope_line(summary.scope)})" if summary.scope else ""
        console.print(Text.assemble((summary.verdict, _STYLES[summary.verdict]), printable(words)), soft_wrap=True)
        if self._verbosity == "minimal":
            return
        for items in range(_MAX_ITEMS, 0, -1) if self._verbosity == "normal" else [sys.maxsize - 1]:
            rows = list(self._rows(summary, items))
            if len(list(_wrapped(rows, console.width))) < _SCREEN_LINES:
                break
        _print(rows, console)

    def _rows(self, summary: Summary, items: int) -> Iterator[Row]:
        if summary.cause:
            yield from _cause_rows(summary.cause)
            first = next((each for each in self._failures if each.name == summary.cause.name), None)
            if isinstance(first, TensorComparison) and (layouts := layouts_line(first)):
                yield "layout", layouts
            if summary.cause.downstream:
                yield "then", f"{counted(summary.cause.downstream, 'more tensor')} downstream"
        also = [
            f"{place_of(cause)}: {kind_of(cause)}; {where_of(cause)}. {cause.evidence}"
            for cause in summary.other_causes
            if not any(cause.module in each.modules for each in summary.inexact)
        ]
        yield from _section("also", also, items)
        yield from _section("inexact", list(map(inexact_line, summary.inexact)), sys.maxsize)
        if outputs := summary.outputs:
            yield "outputs", outputs_line(outputs)
            if worst := outputs.worst[: max(2, items - 1)]:
                yield "", "worst: " + "; ".join(map(token_output_line, worst))
        yield from _section("effects", list(map(effect_line, summary.effects or ())), max(items, _MIN_EFFECTS))
        unstable = [f"{each.name}: {each.amplification:.0f} times its rounding" for each in summary.unstable]
        yield from _section("unstable", unstable, items)
        yield from _section("gaps", summary.problems, items)
        counts = (f"{getattr(summary, status):,} {status}" for status in ("passed", "failed", "skipped", "errored"))
        yield "scanned" if self._is_scan else "compared", self._sides
        bits = f"; {bitwise_line(summary.bitwise)}" if summary.bitwise else ""
        yield "", ", ".join(counts) + bits
        if summary.tokens:
            yield "tokens", coverage_line(summary.tokens)
        if summary.scope and summary.scope.left_out:
            yield "left out", ", ".join(summary.scope.left_out)
        yield from _section("pairs", summary.pairs.examples if summary.pairs else [], sys.maxsize)
        yield from _section("input", self._inputs, len(self._inputs))
        yield from _section("set-up", summary.setup_differences, items)
        yield from _section("notes", summary.notes, items + 1)


def _cause_rows(cause: Cause) -> Iterator[Row]:
    yield "tensor", named(cause)
    if cause.baseline_name not in (None, cause.name):
        yield "", f"the baseline's {cause.baseline_name}"
    yield "where", f"{where_of(cause)}; replica {cause.replica}"
    yield "evidence", cause.evidence
    if line := source_line(cause):
        yield "line", line


def _record_rows(record: Record) -> Iterator[Row]:
    if isinstance(record, RankInfo):
        yield from _section("ranks", [f"{record.label}: {rank_line(row)}" for row in record.rows], sys.maxsize)
    elif isinstance(record, InputIds):
        yield from _section("input", [f"{record.label}: {inputs_line(row)}" for row in record.rows], sys.maxsize)
    elif isinstance(record, Comparison):
        yield (
            record.status,
            f"step {record.location.step}: {tagged(record.name, record.location.tags)}: {gist_of(record)}",
        )
        yield from (("", line) for line in details(record))


def _section(label: str, texts: list[str], limit: int) -> Iterator[Row]:
    shown = texts[:limit]
    yield from ((label if index == 0 else "", text) for index, text in enumerate(shown))
    if hidden := len(texts) - len(shown):
        yield "", f"and {hidden:,} more, which --verbosity verbose lists"


def _print(rows: Iterable[Row], console: Console) -> None:
    for label, text in _wrapped(rows, console.width):
        console.print(Text.assemble((f"  {label}".ljust(_LABEL_WIDTH), "dim"), text), soft_wrap=True)


def _wrapped(rows: Iterable[Row], width: int) -> Iterator[Row]:
    for label, text in rows:
        clipped = text if len(text) <= _MAX_ITEM_LENGTH else text[:_MAX_ITEM_LENGTH] + "..."
        # Names and paths stay whole, so that they can be copied.
        lines = textwrap.wrap(
            printable(clipped), max(20, width - _LABEL_WIDTH), break_long_words=False, break_on_hyphens=False
        )
        yield from ((label if index == 0 else "", line) for index, line in enumerate(lines))
