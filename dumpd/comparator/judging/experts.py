"""Inside a mixture of experts, rows are gathered in the order of the routing, and no token is known for any."""

import re
from collections import defaultdict
from collections.abc import Sequence

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.model.operators import is_one_expert, is_router
from dumpd.comparator.results import Result

_MEMBER = re.compile(r"(.+)\.[^.]+\.(\d+)")
_MAX_EXPERTS = 512
GATHERED = "its rows are gathered in the order of the routing, so the enclosing module's output is checked instead"


def mark_routers(results: Sequence[Result]) -> None:
    """By name, or by giving one score for each of the numbered modules beside it."""
    numbered: dict[str, set[str]] = defaultdict(set)
    for module in {result.pair.entry.module or "" for result in results}:
        if member := _MEMBER.fullmatch(module):
            numbered[member[1]].add(member[2])
    for result in results:
        entry = result.pair.entry
        if entry.kind == "output" and result.finding and not result.finding.worst.measure.exact:
            members, scores = numbered.get(entry.parent or "", set()), entry.shape[-1] if entry.shape else 0
            # An expert that no token chose does not run.
            has_experts = len(members) > 1 and scores / 2 <= max(map(int, members)) + 1 <= scores <= _MAX_EXPERTS
            is_named = is_router(entry.module, entry.module_class) or is_router(entry.parent, None)
            result.is_router = is_named or (has_experts and not _MEMBER.fullmatch(entry.module or ""))


def gathered_tensors(results: Sequence[Result], round: Round) -> set[Result]:
    """Those that cannot be lined up in this round, and whose mixture's own output can."""
    mixtures: dict[str, Result] = {}
    for result in results:
        entry = result.pair.entry
        if result.is_router and entry.parent and not is_router(entry.parent, None):
            mixtures.setdefault(entry.parent, result)
    checked = {each.pair.entry.module for each in results if each.pair.entry.is_main_output and each.finding}
    is_reordered = bool(round.blocks) or not all(batch.is_real.all() for batch in round.target_batches)
    inside: dict[str, list[Result]] = {}
    for result in results if mixtures else ():
        parts = (result.pair.entry.module or "").split(".")
        paths = (".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1))
        if (mixture := next((path for path in paths if path in mixtures and path in checked), None)) is not None:
            inside.setdefault(mixture, []).append(result)
    found: set[Result] = set()
    for mixture, members in inside.items():
        router = mixtures[mixture].finding
        assert router is not None
        tokens = router.worst.measure.tokens.size
        gathered = [each for each in members if _is_gathered(each, mixture, tokens)]
        is_spread = len({bundle.topology for bundle in members[0].pair.bundles}) > 1 and any(
            is_one_expert(each.record.name) and (not each.finding or each.finding.has_unequal_replicas)
            for each in gathered
        )
        may_flip = any(not each.finding for each in gathered) or any(
            each.finding and each.finding.worst.measure.mismatches and each.finding.worst.measure.exact
            for each in members
        )
        if is_reordered or is_spread or may_flip:
            found.update(each for each in gathered if each.record.status != "errored" and not each.pair.was_dropped)
    return found


def _is_gathered(result: Result, mixture: str, tokens: int) -> bool:
    if re.match(r"\.[^.]+\.\d+(\.|$)", (result.pair.entry.module or "").removeprefix(mixture)):
        return True
    return result.pair.entry.is_tensor and not (result.finding and result.finding.worst.measure.tokens.size == tokens)
