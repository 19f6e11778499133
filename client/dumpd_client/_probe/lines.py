"""Goes from the module at fault to its line."""

import math

from dumpd_client import _operations as operations
from dumpd_client._models import Cause, TensorInfo
from dumpd_client._operations import Operation
from dumpd_client._probe.findings import HAS_NO_LINE, Finding
from dumpd_client._probe.search import Search

_PAGE = 10_000


def look_closer(search: Search, finding: Finding, notes: list[str]) -> Operation[Finding]:
    """Gives the finding that says most, with its line, and adds to `notes` what a reader should know of that."""
    cause = finding.summary.cause
    if cause is None or cause.module is None or cause.kind in HAS_NO_LINE:
        return finding
    if not search.go_eager():
        # The report may name a part of what the engine has fused into one module.
        own = cause.module if cause.module in search.target_modules else cause.target_module
        notes += yield from _find_line(search, finding, cause, cause.module if own is None else own)
        return finding
    eager = yield from search.follow(finding.prompt, finding.count)
    if eager and eager[-1].summary.cause:
        return (yield from look_closer(search, eager[-1], notes))
    if eager and all(each.summary.verdict == "match" for each in eager):
        notes.append("Run eagerly, the request matches. So only the compiled code or a graph has the fault.")
    else:
        notes.append("No line is named. An eager run shows no fault, but could not be compared in full.")
    return finding


def _find_line(search: Search, finding: Finding, cause: Cause, module: str) -> Operation[list[str]]:
    """Puts the line into the cause, and gives what a reader should know of it."""
    search.say(f"The first difference is in {module or 'the root'}. Capturing its operators.")
    count, wanted = min(finding.count, cause.step + 1), search.tree.operators_of(module)
    sent, recordings = yield from search.record(finding.prompt, count, filter=wanted, ops=True, fingerprints=False)
    # Two implementations have few operators in common, so those of only one of them say nothing.
    again = None if finding.summary.pairs else (yield from search.compare(sent, count, recordings)).summary
    if again and again.verdict == "match":
        return ["No line is named, since the fault did not show when the request was sent again."]
    if (closer := again and again.cause) and closer.module == module and closer.source:
        cause.source, cause.code = closer.source, closer.code
        cause.only_in = closer.only_in
        if closer.only_in == "baseline":
            return ["That line is the baseline's, and the target runs nothing like it."]
        if closer.may_start_earlier and any(each.capture.dropped for each in recordings):
            return ["The fault may lie just before that line, since some operators could not be captured."]
        return []
    if maker := (yield from _operator_that_made(cause, module, recordings[0].capture.id)):
        operator, is_alone = maker
        cause.source, cause.code = operator.tags["source"], operator.tags["code"]
        alone = f" Only rank {operator.rank} runs it." * is_alone
        return [
            f"That line makes the tensor's values.{alone} As the runs' operators do not pair, the fault may lie before "
            "it, or in a later line that only reorders them."
        ]
    if any(each.overflowed for each in recordings):
        return ["No line is named, since that module's operators do not fit. Raise --max-bytes."]
    return ["No line is named, since none of that module's operators is seen to make the difference."]


def _operator_that_made(cause: Cause, module: str, capture: str) -> Operation[tuple[TensorInfo, bool] | None]:
    """The module's first operator whose result holds the values of the cause's tensor. Later ones only view them.

    A wrong sum does not tell which rank's part is wrong. So a line that just one rank runs comes first, with True.
    """
    # An engine's module may return a tuple where the baseline's does not.
    names = [cause.target_name or cause.name, cause.name, f"{cause.name}.0"]
    place = f"step == {cause.step} and rank in {cause.ranks or [0]}"
    wanted = f"{place} and (name in {names!r} or kind == 'op' and module == {module!r})"
    page = yield from operations.tensors(capture, filter=wanted, limit=_PAGE)
    found = [each for each in page.tensors if each.error is None]  # Without statistics, any two would be alike.
    operators = [each for each in found if each.tags.get("source")]
    makers: dict[int, TensorInfo] = {}
    for wrong in sorted((each for each in found if each.name in names), key=lambda it: names.index(it.name)):
        if maker := next((it for it in operators if it.rank == wrong.rank and _hold_the_same(it, wrong)), None):
            makers.setdefault(wrong.rank, maker)
    for maker in makers.values() if len(makers) > 1 and page.total <= _PAGE else ():
        if {each.rank for each in operators if each.tags["source"] == maker.tags["source"]} == {maker.rank}:
            return maker, True
    return (makers[min(makers)], False) if makers else None


def _hold_the_same(first: TensorInfo, second: TensorInfo) -> bool:
    """A norm is summed in the tensor's own order, so that of a transposed copy may differ in its last digits."""
    facts = [(math.prod(each.shape), each.min, each.max, each.nan, each.inf) for each in (first, second)]
    return facts[0] == facts[1] and math.isclose(first.norm or 0, second.norm or 0, rel_tol=1e-5)
