"""Explains a cause between two implementations: what came before it without a counterpart, and each side's names."""

from collections.abc import Sequence

from dumpd.comparator.explain.results import Result
from dumpd.comparator.model.records import Cause
from dumpd.comparator.ports.port import Lone, Port
from dumpd.core.wording import listing
from dumpd.store.format.records import Entry

_UNRELATED = 0.7


def across_a_port(cause: Cause, first: Result, lone: Sequence[Lone], port: Port) -> Cause:
    """`cause` is in the frame's terms, and `first` is its tensor."""
    skipped = (each.pair.entry for each in lone if each.following is first.pair)
    if (made := [each for each in skipped if each.kind == "output"]) and cause.kind != "different_inputs":
        has_stopped = first.tensor is not None and first.tensor.figures.error > _UNRELATED
        has_stopped &= first.entry.kind != "output"  # The caller's own result does pair.
        signs = has_stopped, bool(port.trees[0].weights_of(made[0])), len({each.module for each in made}) == 1
        # The next module or the code between them may as well be at fault. Their caller is then the safer answer.
        if sum(signs) > 1 or made[0].parent != cause.module:
            cause.module = made[0].module
        names = listing((each.name for each in made), 3)
        cause.evidence += f" After the last pair that agrees, it may start in what has no counterpart: {names}."
    elif first.entry.kind == "input" and cause.kind != "different_inputs" and cause.module == first.entry.parent:
        # Its caller may count as another's code only because a filter left that caller's own values out.
        info = port.trees[0].modules.get(first.entry.module or "")
        cause.module = info.parent if info and info.parent is not None else cause.module
    if (origin := next(filter(None, (each.origin for each in first.pair.bundles)), None)) is None:
        return cause
    if port.frame == "target":
        cause.baseline_name = origin.name
        cause.evidence += _left_out_before(origin, lone, port)
    elif port.keeps_names:
        cause.target_name, cause.target_module = origin.name, origin.maker
        cause.evidence += f" The target holds it in {origin.name}." * (origin.name != cause.name)
    else:
        cause.evidence += f" The baseline makes it in {cause.module or 'its root'}." * (origin.module is None)
        cause.baseline_name, cause.name = cause.name, origin.name
        given = (each.pair.entry for each in lone if each.pair.target and each.pair.entry.kind == "input")
        has_unchecked_inputs = origin.kind == "output" and any(each.module == origin.module for each in given)
        cause.module = (
            "" if cause.kind == "different_inputs" else origin.parent if has_unchecked_inputs else origin.maker
        )
    return cause


def _left_out_before(origin: Entry, lone: Sequence[Lone], port: Port) -> str:
    """A module's inputs may agree with earlier tensors of the baseline than those that its counterpart is given."""
    own = (each.pair.entry for each in lone if each.pair.target is None)
    is_a_leafs = origin.kind == "output" and bool(port.trees[1].weights_of(origin))
    inputs = (it for it in own if (it.module, it.kind) == (origin.maker, "input"))
    if not (given := [each for each in inputs if is_a_leafs or each.shape == origin.shape]):
        return ""
    return (
        f" The baseline makes it from {given[0].name}, which has no counterpart, "
        "so the target may leave out a step before this module."
    )
