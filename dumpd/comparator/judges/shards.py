"""Excuses for values that not the right ranks hold, or that are a rank's own working. None can be covered."""

import math

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Excuse
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.model.names import is_one_expert
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.core.wording import listing, numbered

_MAYBE_A_PART = "different, but perhaps one part of a tensor whose other ranks were not captured. Capture every rank"
_RANK_LOCAL = (
    "different, but the enclosing module's output agrees, so it seems to be each rank's own working. "
    "Leave it out with a filter if it is"
)
_VANISHES = 10
"""How many times smaller a difference must have become in the enclosing output, for it not to have been a bug."""


def for_agreement(value: Measurement, round: Round) -> Excuse | None:
    is_rebatched = round.blocks or (value.tensor and value.tensor.alignment.is_part)
    gap = _has_a_hole(value.pair) or (None if is_rebatched else _held_differently(value.pair))
    return Excuse(gap, "impossible") if gap else None


def for_difference(value: Measurement, decision: Decision, flow: Dataflow, *, is_replay: bool) -> Excuse | None:
    entry = value.entry
    gap = None if entry.role else next(filter(None, map(_spans_stages, value.pair.bundles)), None)
    if gap is None and not (entry.is_of_root("output") or entry.is_backward or value.reading):
        if _may_be_a_part(value, flow):
            gap = _MAYBE_A_PART
        elif entry.module != "" and _is_rank_local(value, decision, flow, is_replay=is_replay):
            gap = _RANK_LOCAL
    return Excuse(gap, "impossible") if gap else None


def unlike_replicas(value: Measurement, round: Round) -> str | None:
    """In words, where ranks that should hold one tensor hold several shapes, so that no layout fits."""
    if round.blocks or len(round.target_batches) > 1 or len(value.pair.bundles) < 2 or not value.pair.all_tensors:
        return None
    for own, other in (value.pair.bundles, value.pair.bundles[::-1]):
        shapes = dict.fromkeys(shard.entry.shape for shard in own.shards)
        if len(shapes) < 2 or len(own.ranks) < len(own.shards) or own.side.stages[own.replica].count > 1:
            continue
        is_whole = len({shard.entry.checksum for shard in other.shards}) == 1 and other.entry.shape in shapes
        is_declared = own.dims is not None and own.dims.replicated and not own.dims.axes - set(own.dims.replicated)
        if (is_whole or is_declared) and all(map(all, shapes)):
            held = listing(str(list(shape)) for shape in shapes)
            return f"The {own.side.label}'s ranks should hold one tensor, and hold several shapes: {held}."
    return None


def _held_differently(pair: Pair) -> str | None:
    """Where both sides have one topology, the same ranks must hold it, and return the same part of the result."""
    target, baseline = pair.bundles
    if target.replica.size == 1 or baseline.topology != target.topology or baseline.side.splits != target.side.splits:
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
    is_hooked = bundle.entry.module is not None and bundle.format.records_every_call
    # SGLang says of each file whether it came from a parallel run.
    if is_hooked or bundle.side.is_rank_by_rank or not bundle.shards[0].parallel:
        return []
    if len(bundle.ranks) > 1 and all(len({it.entry.checksum for it in own}) == 1 for own in bundle.by_step.values()):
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


def _may_be_a_part(value: Measurement, flow: Dataflow) -> bool:
    if value.tensor is None or value.tensor.alignment.rank_by_rank:
        return False
    # Ranks that all hold the very same bytes hold the whole.
    lacking = [bundle.shards for bundle in value.pair.bundles if bundle.lacks_ranks]
    if all(len(shards) > 1 and len({shard.entry.checksum for shard in shards}) == 1 for shards in lacking):
        return False
    enclosing = [each.tensor for each in flow.enclosing_results(value) if each.tensor]
    return not enclosing or any(tensor.is_near for tensor in enclosing)


def _is_rank_local(value: Measurement, decision: Decision, flow: Dataflow, *, is_replay: bool) -> bool:
    """Such as token ids shifted into a rank's part of the vocabulary, its number of heads, or a bias added later."""
    if len({bundle.topology for bundle in value.pair.bundles}) == 1 or not _could_be_local(value):
        return False
    # Where some rank has the other run's very floats, the rest are wrong, unless they were given their own inputs.
    call, tensor = flow.call_of.get(value), value.tensor
    had_local_input = call is not None and any(_is_apart(each) and each is not value for each in call.inputs)
    if tensor and not (tensor.figures.exact or had_local_input) and len(decision.wrong_trials) < len(tensor.trials):
        return False
    # An input's own module may be as local as it is.
    results = (each for each in flow.enclosing_results(value) if not (flow.call_of[each] is call and _is_apart(each)))
    if (main := next(results, None)) is None or main.tensor is None:
        return False
    between = flow.measurements[flow.index[value] + 1 : flow.index[main]]
    if any(_is_apart(each) and not _could_be_local(each) for each in between) or any(
        map(_is_apart, flow.siblings_of(main))
    ):
        return False
    if not tensor or tensor.figures.exact:
        return True
    # A reference goes on from each captured value that is no rank's own, so a bug may show only in the next of those.
    fed = [each.tensor for each in between if is_replay and each.tensor and not _could_be_local(each)]
    return all(each.figures.mean_abs < tensor.figures.mean_abs / _VANISHES for each in (*fed, main.tensor))


def _is_apart(value: Measurement) -> bool:
    return bool(value.unequal_values) or (value.tensor is not None and not value.tensor.is_near)


def _could_be_local(value: Measurement) -> bool:
    return value.entry.kind == "input" if value.tensor is None else value.tensor.may_be_rank_local
