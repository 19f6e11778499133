"""Says where a first difference comes from when it is a gradient's, and names the line where operators were kept."""

import math
import statistics
from collections.abc import Sequence

from dumpd.compare.judging.backward import UNREDUCED, error_at
from dumpd.compare.judging.partial_sums import MISSING_REDUCTION
from dumpd.compare.results import Result
from dumpd.store.records import OWN_SUFFIX


def culprit_first(results: Sequence[Result]) -> Sequence[Result]:
    """Clipping by the total norm lets one wrong gradient scale all weights' gradients. It is the one that stands out."""
    first = next((each for each in results if each.has_failed), None)
    gradients = {each: each.finding for each in results if each.finding and _is_weights_gradient(each)}
    failed = {each: finding for each, finding in gradients.items() if each.has_failed}
    if first not in failed or len(failed) < max(3, len(gradients) / 2):
        return results
    sizes = [[side.abs_mean for side in each.worst.measure.stats if side] for each in failed.values()]
    factor = statistics.median([each[1] / each[0] for each in sizes if len(each) == 2 and all(each)] or [1.0])
    excess = {
        each: math.inf if each.record.reason == UNREDUCED else error_at(finding, factor) / finding.tolerance.whole
        for each, finding in failed.items()
    }
    if (largest := max(excess.values())) <= 1:
        first.shared_factor = factor
        return results
    culprit = next(each for each in failed if excess[each] >= largest / 2)
    at = results.index(first)
    return [*results[:at], culprit, *(each for each in results[at:] if each is not culprit)]


def _is_weights_gradient(result: Result) -> bool:
    return result.pair.entry.kind == "grad" and result.pair.entry.is_per_weight


def blame_gradient(first: Result, earlier: Sequence[Result]) -> tuple[str | None, str]:
    """The module whose backward pass made it, and why."""
    entry = first.pair.entry
    if entry.kind == "optimizer":
        return entry.module, " Nothing before it differs, so it comes from the optimizer."
    if cut := _first_cut(first, earlier):
        name, label = cut.pair.entry.value_name, cut.pair.bundles[0].side.label
        return cut.pair.entry.parent, (
            f" Before it, {name} has a gradient in the {label} only: look for a detach, or code run without autograd."
        )
    if first.shared_factor:
        return "", (
            f" All weights' gradients are the baseline's times {first.shared_factor:.4g}: look at how the loss is "
            "scaled, and how they are averaged over ranks and clipped."
        )
    if entry.is_per_weight:
        return entry.module, " No gradient that it comes from differs, so look at how this one is computed or reduced."
    if first.record.reason == MISSING_REDUCTION:
        return entry.module, " The forward pass agrees."
    if entry.of == "output" and entry.module == "":
        return "", " The model's results agree and their gradient does not, so the loss differs."
    own = (entry.name + OWN_SUFFIX, entry.call)
    is_cleared = any(
        (each.pair.entry.name, each.pair.entry.call) == own and each.record.status == "passed" for each in earlier
    )
    if entry.of == "input" and not is_cleared:
        return entry.module, " The forward pass and the gradients before it agree, so this module's backward is wrong."
    return entry.parent, " The forward pass agrees, so it comes from the backward of this module's own code."


def _first_cut(first: Result, earlier: Sequence[Result]) -> Result | None:
    """An activation of both runs that the gradient reaches in one of them only, in the layer of `first`."""
    values = {(each.pair.entry.name, each.pair.entry.call) for each in earlier if each.finding}
    layer = first.pair.entry.layer_id
    for result in earlier:
        entry = result.pair.entry
        is_lone = entry.kind == "grad" and len(result.pair.bundles) == 1 and not result.record.allowed
        is_near = not entry.is_per_weight and entry.layer_id == layer and not first.pair.entry.is_per_weight
        if is_lone and is_near and (entry.value_name, entry.call) in values:
            return result
    return None


def line_of(first: Result, earlier: Sequence[Result], module: str | None) -> str:
    """The module's first operator that only one run has, or that already has much of the error."""
    error = first.finding.worst.measure.error if first.finding else 0.0
    for result in (*earlier, first):
        entry = result.pair.entry
        if entry.op is None or entry.module != module:
            continue
        is_alone = len(result.pair.bundles) == 1
        if result is first or is_alone or (result.finding and result.finding.worst.measure.error > error / 2 > 0):
            what = f"Only the {result.pair.bundles[0].side.label} runs" if is_alone else "It first shows in"
            return f" {what} {entry.op.name}, at {entry.op.source}" + (f": {entry.op.code}" if entry.op.code else ".")
    return ""
