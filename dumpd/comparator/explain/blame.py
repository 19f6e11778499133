"""Finds the module to blame for a gradient that differs first."""

from collections.abc import Sequence

from dumpd.comparator.explain.results import Result
from dumpd.comparator.explain.weight_gradients import are_all_wrong, is_weights_gradient, shared_factor
from dumpd.store.format.records import OWN_SUFFIX

Blame = tuple[str | None, str]


def blame_gradient(results: Sequence[Result], index: int) -> Blame:
    """Returns the module whose backward pass made `results[index]` wrong, and a sentence that says why."""
    first, earlier = results[index], results[:index]
    entry = first.entry
    if entry.kind == "optimizer":
        return entry.module, " Nothing before it differs, so it comes from the optimizer."
    if cut := _first_cut(first, earlier):
        return (
            cut.entry.parent,
            f" Before it, {_only_in_one(cut)}: look for a detach, or code run without autograd.",
        )
    if entry.is_per_weight:
        return _blame_weight(first, results)
    if first.decision.fault == "missing_reduction":
        return entry.module, " The forward pass agrees."
    if entry.of == "output" and entry.module == "":
        is_half = any("float16" in (each.entry.dtype, each.entry.autocast) for each in first.pair.bundles)
        advice = ' A loss scaler is allowed for only in captures with "params": true.' * is_half
        return "", f" The model's results agree and their gradient does not, so the loss differs.{advice}"
    own = (entry.name + OWN_SUFFIX, entry.call)
    is_cleared = any((each.entry.name, each.entry.call) == own and each.record.status == "passed" for each in earlier)
    if entry.of == "input" and not is_cleared:
        return entry.module, " The forward pass and the gradients before it agree, so this module's backward is wrong."
    return entry.parent, " The forward pass agrees, so it comes from the backward of this module's own code."


def _blame_weight(first: Result, results: Sequence[Result]) -> Blame:
    gradients = list(filter(is_weights_gradient, results))
    if (factor := shared_factor(results)) is not None:
        if lone := next(filter(_is_lone, gradients), None):
            return (
                lone.entry.module,
                f" {_only_in_one(lone)}, which changes the norm that the others are clipped by.",
            )
        return "", (
            f" The other weights' gradients are the baseline's times {factor:.4g} too: look at how the loss is scaled, "
            "and how they are averaged over ranks and clipped."
        )
    if not any(each.is_measured and each.entry.kind == "grad" for each in set(results).difference(gradients)):
        reason = ' It may start in the backward of any later module: capture with "grads": true to see which.'
    elif are_all_wrong(results):
        return "", (
            " Nearly all weights' gradients differ, and no gradient that they come from: look at how they are "
            "cleared between steps, accumulated and reduced over ranks."
        )
    else:
        reason = " No gradient that it comes from differs, so look at how this one is computed or reduced."
    if twins := [
        each.entry.value_name for each in gradients if each is not first and each.tensor and each.tensor is first.tensor
    ]:
        reason += f" The weight is tied to {twins[0]}, whose module adds to it too."
    return first.entry.module, reason


def _first_cut(first: Result, earlier: Sequence[Result]) -> Result | None:
    """Finds an activation near `first` that both runs have, but that has a gradient in only one of them."""
    values = {(each.entry.name, each.entry.call) for each in earlier if each.is_measured}
    wrong = first.entry
    for result in filter(_is_lone, earlier):
        entry = result.entry
        is_near = entry.module == wrong.module if wrong.is_per_weight else entry.layer_id == wrong.layer_id
        if is_near and not entry.is_per_weight and (entry.value_name, entry.call) in values:
            return result
    return None


def _is_lone(result: Result) -> bool:
    return result.entry.kind == "grad" and len(result.pair.bundles) == 1 and not result.record.allowed


def _only_in_one(lone: Result) -> str:
    return f"{lone.entry.value_name} has a gradient in the {lone.pair.bundles[0].side.label} only"
