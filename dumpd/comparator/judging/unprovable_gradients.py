"""Finds gradients whose difference proves nothing, for a reason that the forward pass shows. They become gaps."""

from collections.abc import Iterable, Iterator, Sequence

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.batching import settle_batching
from dumpd.comparator.judging.lineage import maker_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.regexes import found_in, is_whole_of
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.results import Result
from dumpd.protocol.wording import listing

_VALUE_UNCHECKED = "different, but its tensor could not be compared either"
_AFTER_A_TIE = "different, but a near-tie sent a token to another expert, which changes it. Run both in float32"
_SUMS_OVER_THE_BATCH = (
    "different, but a batch's sequences share its tensor, so it sums over them, and the runs batched them differently. "
    "Leave it out"
)


def gradients_of(values: Iterable[Result], backward: Iterable[Result]) -> set[Result]:
    names = {(each.pair.entry.name, each.pair.entry.call) for each in values}
    return {each for each in backward if (each.pair.entry.value_name, each.pair.entry.call) in names}


def settle_unprovable(results: Sequence[Result], forward: Sequence[Result], round: Round) -> None:
    unchecked = gradients_of((each for each in forward if each.record.status == "skipped"), results)
    swamped = next((each.record.reason for each in forward if each.is_swamped), None)
    tied = (each.pair.entry for each in forward if each.ties is not None and len(each.ties))
    mixtures = tuple({f"{path}." for entry in tied for path in (maker_of(entry), entry.parent) if path})
    for result in (each for each in results if each.record.status == "failed" and not each.record.reason):
        if result.finding and result.finding.worst.measure.mismatches:
            continue
        if result in unchecked or swamped:
            result.revise("skipped", swamped or _VALUE_UNCHECKED)
        elif round.blocks and _is_shared_by_sequences(result, round):
            result.revise("skipped", _SUMS_OVER_THE_BATCH)
        elif result.pair.entry.name.startswith(mixtures):
            result.revise("skipped", _AFTER_A_TIE)
    settle_batching([each for each in results if not each.pair.entry.is_per_weight], round)


def unfinished_gradients(sides: Iterable[Side], options: Options) -> Iterator[str]:
    """Once all rounds have been read."""
    names = dict.fromkeys(name for side in sides for names in side.unfinished.values() for name in names)
    wanted = (name for name in names if not options.filter or found_in(options.filter, name))
    if left_out := [name for name in wanted if not is_whole_of(options.allow_skipped_pattern, name)]:
        yield (
            f"The last step's gradients of weights ({listing(left_out, 2)}) were not compared, since they were still "
            "accumulating. Capture and compare up to a step in which the optimizer runs."
        )


def _is_shared_by_sequences(result: Result, round: Round) -> bool:
    """As position embeddings are, which have one row for a whole batch."""
    for bundle, batches in zip(result.pair.bundles, (round.target_batches, round.baseline_batches), strict=False):
        shape = () if bundle.entry.is_per_weight else bundle.entry.shape
        for rows, columns in (batch.grid for batch in batches):
            if rows > 1 and shape[:1] == (1,) and columns in shape[1:] and rows * columns != shape[1]:
                return True
    return False
