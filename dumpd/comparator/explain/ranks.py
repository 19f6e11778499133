"""Says which of the target's ranks, and which tokens, a difference is in."""

import numpy as np

from dumpd.comparator.align.layouts.plans import SHARED, content_of, owners, shards_of
from dumpd.comparator.align.tokens.locating import batches_of_tokens, place_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.judges.statistics import accepts
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import measure
from dumpd.comparator.measure.tensors import TensorMeasurement, ranks_of
from dumpd.comparator.measure.trials import Trial
from dumpd.store.format.dtypes import Array

_MAX_TOKENS = 256


def wrong_ranks(value: Measurement, decision: Decision) -> list[int]:
    """The target's ranks whose own part of the value differs."""
    target, baseline = value.pair.bundles
    if decision.fault == "unlike_replicas":
        return [shard.rank for shard in target.shards if shard.entry.shape != baseline.entry.shape] or target.ranks
    if decision.fault in ("missing_reduction", "unreduced_gradient"):
        return sorted(target.ranks)
    if value.reading:
        wrong = (ranks for ranks, each in value.reading.distances if not accepts(decision, each.error))
        return sorted(set[int]().union(*wrong))
    if value.tensor:
        return _of_tensor(value.tensor, decision)
    return list(dict.fromkeys(each.rank for each in value.unequal_values or ()))


def wrong_tokens(tensor: TensorMeasurement, decision: Decision, round: Round) -> tuple[list[int], list[int]]:
    """Returns the sequences and positions of the tokens whose errors stand clearly apart from the rest, if any do."""
    found, tokens, limit = tensor.figures, tensor.worst.tokens, decision.limit
    # Without token ids, a rank's own rows need not be the step's.
    if tokens is None or (tokens.columns and tensor.alignment.rank_by_rank and not tensor.is_replicated("target")):
        return [], []
    if decision.tokens is not None:
        return place_of(round, tokens, decision.tokens[:_MAX_TOKENS].tolist())
    is_real = np.ones(len(found.tokens), bool)
    if not tokens.columns:
        is_real = np.concatenate([batch.is_real for batch in round.offsets])[found.tokens]
    errors, numbers = found.errors[is_real], found.tokens[is_real]
    wrong = (limit.unit_excess(found)[is_real] > 1) | np.isinf(errors) if limit else errors > 0
    wrong &= errors >= errors.max(initial=0, where=wrong) / 50
    # A step that decodes has one token for each sequence, and they may well all be wrong.
    batches = () if tokens.columns else batches_of_tokens(round, numbers[:1].tolist())
    is_decoding = any(each.size == len(each.runs) or round.token_count == 1 for each, _ in batches)
    if is_decoding and not wrong.any():
        wrong = errors > (limit.typical if limit else 0)
    elif not is_decoding and (wrong.all() or not wrong.any() or errors[wrong].min() < 2 * np.median(errors[~wrong])):
        return [], []
    return place_of(round, tokens, numbers[wrong][:_MAX_TOKENS].tolist())


def _of_tensor(tensor: TensorMeasurement, decision: Decision) -> list[int]:
    wrong: set[int] = set()
    for trial in decision.wrong_trials or [tensor.worst]:
        owned = owners(trial.target)
        ranks = ranks_of([trial.target]) if SHARED in owned else np.unique(owned).tolist()
        if len(ranks) > 1 and SHARED not in owned:
            ranks = _wrong_parts(trial, decision, owned, ranks)
        # Equal copies were tried once, and are equally wrong.
        twins = [trial.target] if tensor.alignment.rank_by_rank else tensor.alignment.target.copies
        for twin in (copy for copy in twins if content_of(copy) == content_of(trial.target)):
            shards = zip(shards_of(trial.target), shards_of(twin), strict=True)
            wrong.update(same.rank for shard, same in shards if shard.rank in ranks)
    return sorted(wrong)


def _wrong_parts(trial: Trial, decision: Decision, owned: Array, ranks: list[int]) -> list[int]:
    if decision.bias:
        columns = decision.bias.columns or (0, owned.shape[-1])
        return list(np.unique(owned[..., columns[0] : columns[1]]).tolist())
    baseline, target = trial.arrays()
    parts = {rank: measure(baseline[owned == rank], target[owned == rank]) for rank in ranks}
    largest = max(part.rel_l2 for part in parts.values())
    unequal = [rank for rank, part in parts.items() if part.mismatches]
    limit = min(largest / 2, decision.limit.typical if decision.limit else largest)
    return unequal or [rank for rank, part in parts.items() if part.rel_l2 >= limit]
