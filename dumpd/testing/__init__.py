"""Checks for tests. pytest imports this with the plugin at every start, so it loads the comparator only when used."""

from typing import TYPE_CHECKING, Any

import dumpd

if TYPE_CHECKING:
    from dumpd.comparator.model.records import Summary
    from dumpd.library.comparing import Reference

__all__ = ["assert_matches"]


def assert_matches(baseline: "Reference", target: "Reference", **options: Any) -> "Summary":
    """Raise an AssertionError with the report, unless the verdict is `match`. It takes what `dumpd.compare` does."""
    __tracebackhide__ = True
    summary = dumpd.compare(baseline, target, **options)
    if summary.verdict != "match":
        raise AssertionError(str(summary))
    return summary
