"""Narrows down a fault in fused code by operands and products, of which a quantized model has little else.

They prove no fault, since a module may do more than multiply. But once one is proven, they show where it began.
"""

import itertools
from collections.abc import Hashable, Sequence

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.fused_code import enclosing, is_presumed
from dumpd.comparator.measure.measurement import Measurement

_JUMP = 4
"""A small fault may grow until it is far, and then lies further back."""


def narrowed_by_products(wrong: Measurement, earlier: Sequence[Measurement], flow: Dataflow) -> Call | None:
    """The innermost call in which they go from near to far and stay so. None if they do not show one."""
    checked = flow.fused.last_checked(wrong)
    sides = [each for each in earlier if each.tensor and is_presumed(each) and not _is_guessed(each)]
    tail = list(itertools.takewhile(flow.fused.hides, reversed(sides)))[::-1]
    before = sides[: len(sides) - len(tail)]
    near = [each for each in before if not flow.fused.hides(each)]
    agreed = {_kind_of(each, flow) for each in near}
    trusted = agreed - {_kind_of(each, flow) for each in before if flow.fused.hides(each)}
    begin = flow.index[checked] if checked else -1
    end = next((each for each in tail if flow.index[each] > begin and _kind_of(each, flow) in trusted), None)
    if end is None or end.tensor is None or (maker := flow.maker_of(end)) is None:
        return None
    usual = max(each.tensor.figures.median_error for each in near if each.tensor)
    if end.tensor.figures.median_error <= max(end.tensor.near, _JUMP * usual):
        return None
    # A wrong branch may have come before a right one, as queries come before keys.
    start = checked
    for each in (each for each in before if flow.index[each] > begin):
        if not flow.fused.hides(each):
            start = each
        elif _kind_of(each, flow) in agreed:
            break
    return enclosing(maker, flow.call_of[start] if start else None, lambda call: call.parent)


def _is_guessed(value: Measurement) -> bool:
    return any(each.entry.guessed for each in value.pair.bundles)


def _kind_of(value: Measurement, flow: Dataflow) -> Hashable:
    """Modules of one class treat their products alike, unless only some have a bias."""
    info = flow.trees[1].modules.get(value.entry.module or "")
    return value.entry.module_class, value.entry.kind, frozenset(info.weights if info else ())
