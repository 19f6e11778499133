"""Operators pair by name and count, which means little where two runs implement a module differently."""

from collections.abc import Sequence

from dumpd.comparator.results import Result

_OTHER_CODE = (
    "different, but the runs do not have the same operators in this module, whose own results agree. "
    "Compare operators between runs of one implementation and layout"
)


def settle_operators(results: Sequence[Result]) -> None:
    operators = [each for each in results if each.pair.entry.op]
    if not (unlike := {each.pair.entry.module for each in operators if not _has_counterpart(each)}):
        return
    outputs = [each for each in results if each.pair.entry.kind == "output" and each.finding]
    agreeing = {each.pair.entry.module for each in outputs if each.record.status == "passed"}
    agreeing -= {each.pair.entry.module for each in outputs if each.record.status == "failed"}
    for result in operators:
        if result.record.status == "failed" and result.pair.entry.module in unlike & agreeing:
            result.revise("skipped", _OTHER_CODE)


def _has_counterpart(result: Result) -> bool:
    lines = {bundle.entry.op and bundle.entry.op.code for bundle in result.pair.bundles}
    return result.finding is not None and len(lines) == 1
