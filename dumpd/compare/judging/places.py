"""Says where a first difference comes from when it is a gradient's, and names the line where operators were kept."""

from collections.abc import Sequence

from dumpd.compare.results import Result
from dumpd.store.records import OWN_SUFFIX


def blame_gradient(first: Result, earlier: Sequence[Result]) -> tuple[str | None, str]:
    """The module whose backward pass made it, and why."""
    entry = first.pair.entry
    if entry.kind == "optimizer":
        return entry.module, " Nothing before it differs, so it comes from the optimizer."
    if entry.is_per_weight:
        return entry.module, " It is the first gradient to differ, in the order of the backward pass."
    if entry.of == "output" and entry.module == "":
        return "", " The model's results agree and their gradient does not, so the loss differs."
    own = (entry.name + OWN_SUFFIX, entry.call)
    is_cleared = any(
        (each.pair.entry.name, each.pair.entry.call) == own and each.record.status == "passed" for each in earlier
    )
    if entry.of == "input" and not is_cleared:
        return entry.module, " The forward pass and the gradients before it agree, so this module's backward is wrong."
    return entry.parent, " The forward pass agrees, so it comes from the backward of this module's own code."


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
