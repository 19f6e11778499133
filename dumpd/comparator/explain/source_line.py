"""Finds the line of source at fault, where a module's operators were captured."""

from collections.abc import Sequence
from typing import NamedTuple

from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.operator_pairs import is_paired_by_chance, only_moves_values
from dumpd.store.format.records import Operator


class LineAtFault(NamedTuple):
    """An operator, and the sentence that says why it is blamed."""

    operator: Operator
    sentence: str
    only_in: str | None = None
    """The side that alone runs it."""


def line_at_fault(first: Result, earlier: Sequence[Result], module: str | None) -> LineAtFault | None:
    """Looks at the module's operators up to `first`, which is the first value that differs."""
    error = first.tensor.figures.error if first.tensor else 0.0
    lone: dict[str, Result] = {}
    """For each side, the first of the latest row of operators that it alone runs."""
    in_a_row: set[str] = set()
    differing = last = None
    for result in (*earlier, first):
        if (operator := result.entry.op) is None or result.entry.module != module:
            continue
        if is_paired_by_chance(result.pair):
            continue
        last = operator if result.pair.target and not only_moves_values(operator) else last
        if len(result.pair.bundles) == 1:
            if (side := result.pair.bundles[0].side.label) not in in_a_row and not only_moves_values(operator):
                lone[side] = result
                in_a_row.add(side)
        elif result is first or (result.tensor and result.tensor.figures.error > error / 2 > 0):
            differing = result
            break
        else:
            in_a_row.clear()
    if first.decision.fault == "missing_reduction" and first.entry.op is None and last:
        return _worded("The partial sums come from", last)
    # A line that the runs spell differently is a likelier culprit than an operator that one has in addition.
    is_edited = differing and len({each.entry.op and each.entry.op.code for each in differing.pair.bundles}) > 1
    blamed = differing if is_edited else lone.get("target") or lone.get("baseline") or differing
    if blamed is None or (operator := blamed.entry.op) is None:
        return None
    if blamed is differing:
        return _worded("It first shows in", operator)
    side = blamed.pair.bundles[0].side.label
    return _worded(f"Only the {side} runs", operator)._replace(only_in=side)


def _worded(what: str, operator: Operator) -> LineAtFault:
    ending = f": {operator.code}" if operator.code else "."
    return LineAtFault(operator, f" {what} {operator.name}, at {operator.source}{ending}")
