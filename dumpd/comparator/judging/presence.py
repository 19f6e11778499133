"""Tensors that agree where they are, or differ, but that not the right ranks hold. They become gaps."""

import math
from collections.abc import Sequence

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.model.operators import is_one_expert
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.comparator.results import Result
from dumpd.protocol.wording import numbered


def settle_presence(results: Sequence[Result], round: Round) -> None:
    for result in results:
        pair, gap = result.pair, None
        if result.record.status == "failed" and not pair.entry.role:
            gap = next(filter(None, map(_spans_stages, pair.bundles)), None)
        elif result.record.status == "passed":
            gap = _has_a_hole(pair) or (
                None
                if round.blocks or (result.finding and result.finding.alignment.is_part)
                else _held_differently(pair)
            )
        if gap:
            result.revise("skipped", gap)


def _held_differently(pair: Pair) -> str | None:
    """Where both sides have one topology, the same ranks must hold it, and return the same part of the result."""
    target, baseline = pair.bundles
    if baseline.topology != target.topology or baseline.side.splits != target.side.splits:
        return None
    left, right = _holders(baseline), _holders(target)
    for side, extra in ((baseline, left - right), (target, right - left)):
        if extra:
            return f"on {numbered('rank', sorted(extra))} only in the {side.side.label}"
    if target.entry.is_of_root("output") and math.prod(baseline.entry.shape) != math.prod(target.entry.shape):
        sizes = f"{list(baseline.entry.shape)} in the baseline and {list(target.entry.shape)} in the target"
        return f"each rank returns {sizes}. Is an all-gather missing?"
    return None


def _holders(bundle: Bundle) -> set[int]:
    """A data-parallel rank may have no tokens, and a tensor-parallel one may not."""
    return {shard.rank for shard in bundle.shards if all(shard.entry.shape) or set(shard.parallel) != {"tp"}}


def _has_a_hole(pair: Pair) -> str | None:
    """Where both sides lack the same shard, the rest agree. dumpd's own hooks lose none without saying so."""
    entry, tags = pair.entry, pair.bundles[0].tags
    if entry.role or not pair.all_tensors or not all(map(_missing_ranks, pair.bundles)):
        return None
    if is_one_expert(entry.name) or any("expert" in tag for tag in tags):
        return None
    return (
        f"in neither run on {numbered('rank', _missing_ranks(pair.bundles[0]))}, so it may lack a shard. "
        "If it is whole, pass allow_skipped_pattern for it"
    )


def _missing_ranks(bundle: Bundle) -> list[int]:
    is_hooked = bundle.entry.module is not None and not bundle.is_foreign
    # SGLang says of each file whether it came from a parallel run.
    if is_hooked or bundle.side.is_rank_by_rank or not bundle.shards[0].parallel:
        return []
    if len(bundle.ranks) > 1 and len({shard.entry.checksum for shard in bundle.shards}) == 1:
        return []
    stage = bundle.side.stages[bundle.replica].of_rank
    return [rank for rank in stage if stage[rank] == stage[bundle.ranks[0]] and rank not in bundle.ranks]


def _spans_stages(bundle: Bundle) -> str | None:
    stage = bundle.side.stages[bundle.replica].of_rank
    if len(stages := sorted({stage[rank] for rank in bundle.ranks})) > 1:
        return (
            f"dumped under one name by pipeline {numbered('stage', stages)}, which seem to number their layers "
            "each from 0. Give dumpd.dump the global layer number"
        )
    return None
