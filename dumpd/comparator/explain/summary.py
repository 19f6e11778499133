"""The last record of a comparison or a scan, and the one rule for its verdict."""

from collections import Counter
from collections.abc import Iterable, Sequence

from dumpd.comparator.model.records import (
    Bitwise,
    Cause,
    Coverage,
    DetectionLimit,
    Inexact,
    NearTie,
    Scope,
    Status,
    Summary,
)

NOTHING_COMPARED = "Nothing was compared. Check the filters and the steps."


def summary_of(
    counts: Counter[Status],
    causes: Sequence[Cause],
    problems: list[str],
    notes: list[str],
    *,
    nothing_checked: str | None,
    detection_limit: DetectionLimit | None = None,
    near_ties: Iterable[NearTie] = (),
    coverage: Coverage | None = None,
    setup_differences: Iterable[str] = (),
    scope: Scope | None = None,
    bitwise: Bitwise | None = None,
    inexact: Iterable[Inexact] = (),
) -> Summary:
    """`nothing_checked` is None if what passed has earned a match, and otherwise says why it has not."""
    if nothing_checked and not (problems or causes):
        problems = [nothing_checked]
    return Summary(
        verdict="diverged" if causes else "incomplete" if problems else "match",
        total=counts.total(),
        passed=counts["passed"],
        failed=counts["failed"],
        skipped=counts["skipped"],
        errored=counts["errored"],
        cause=causes[0] if causes else None,
        other_causes=list(causes[1:]),
        detection_limit=detection_limit,
        near_ties=list(near_ties),
        tokens=coverage if coverage and (coverage.baseline_total or coverage.target_total) else None,
        problems=problems,
        notes=notes,
        setup_differences=list(setup_differences),
        scope=scope,
        bitwise=bitwise,
        inexact=list(inexact),
    )
