"""Chooses how tokens are paired, and plans the rounds of a comparison."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from dumpd.comparator.align.tokens.batches import Batch, TokenSharding, batches_of, token_shardings
from dumpd.comparator.align.tokens.by_step import RelativeError, counted_batches, pair_replicas, pair_steps
from dumpd.comparator.align.tokens.coverage import Schedule, count_of
from dumpd.comparator.align.tokens.linking import Linker, link_in_turn
from dumpd.comparator.align.tokens.metadata import (
    TokenMetadata,
    is_given_embeddings,
    metadata_in,
    read_metadata,
    stored_metadata,
    stored_samples,
)
from dumpd.comparator.align.tokens.pairing import SequenceMatch, agreeing, pair_sequences
from dumpd.comparator.align.tokens.repeats import Repeats
from dumpd.comparator.align.tokens.rounds import Batches, Round, are_alike, rounds_of, whole_round
from dumpd.comparator.align.tokens.sequences import Sequence
from dumpd.comparator.align.tokens.surplus import Reason, surplus_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Place, Side

_Sides = tuple[Side, Side]
_Metadata = dict[Place, list[TokenMetadata]]


@dataclass(frozen=True)
class _Interpretation:
    """One way to split a side's tokens into batches and link them into sequences."""

    batches: Batches
    sequences: list[Sequence]
    has_losses: bool
    relinked: Callable[[list[Sequence]], "_Interpretation"] | None
    """Links it again with the help of the other run's sequences. None if that cannot change anything."""


def plan_rounds(baseline: Side, target: Side, options: Options, error: RelativeError) -> Schedule:
    sides, aligner = (baseline, target), options.aligner
    metadata: list[_Metadata] = [{}, {}]
    samples: dict[Place, set[Hashable]] = {}
    for side, own in zip(sides, metadata, strict=True):
        for place in side.places:
            own[place] = metadata_in(side, stored := stored_metadata(side, place))
            samples[place] = stored_samples(stored)
    have_ids = all(any(each.values()) for each in metadata)
    if aligner in ("auto", "smart") and have_ids:
        schedule = _by_ids(sides, metadata, options)
        schedule = schedule if aligner == "smart" or options.common_tokens else _with_different_prompts(schedule, sides)
    elif aligner in ("concat_steps", "smart") or (aligner == "auto" and "step" in options.skip_keys):
        schedule = _in_turn(sides, metadata if have_ids else None)
    else:
        left, right = (next(_interpretations(side, own)).batches for side, own in zip(sides, metadata, strict=True))
        schedule = _per_step(sides, (left, right), None if options.token_aligner == "per_step" else error)
        if aligner == "auto" and _may_be_rebatched(sides, samples):
            schedule = _by_samples(sides, options) or schedule
    rounds = [*schedule.rounds, *_final_weights(schedule.rounds)]
    return replace(schedule, rounds=sorted(rounds, key=lambda each: each.place.step))


def _final_weights(rounds: list[Round]) -> Iterator[Round]:
    """Yields a round for the weights after the last update, where two runs ended on the same batch."""
    pairs = ((left, right) for each in rounds for left, right in itertools.product(each.baseline, each.target))
    for pair in dict.fromkeys(pairs):
        if all(place.step + 1 == place.replica.final_weights_step for place in pair):
            left, right = ([Place(place.replica, place.step + 1)] for place in pair)
            yield Round(left, right)


def likeliest_sequences(side: Side) -> tuple[Batches, list[Sequence]]:
    """The batches and sequences of a single capture, which has no other to confirm an interpretation."""
    found = next(_interpretations(side, {place: read_metadata(side, place) for place in side.places}))
    return found.batches, found.sequences


def _interpretations(side: Side, metadata: _Metadata) -> Iterator[_Interpretation]:
    lost = {
        place
        for place, own in metadata.items()
        if not own and (side.has_lost(place) or is_given_embeddings(side, place))
    }

    def linked(sharding: TokenSharding, linker: Linker, *, may_relink: bool) -> _Interpretation:
        batches = {place: batches_of(side, place, own, sharding) for place, own in metadata.items()}
        sequences = linker.link(batch for each in batches.values() for batch in each)
        if linker.is_certain or not may_relink:
            return _Interpretation(batches, sequences, bool(lost), None)
        return _Interpretation(
            batches, sequences, bool(lost), lambda others: linked(sharding, Linker(None, lost, others), may_relink=True)
        )

    for sharding in token_shardings(list(metadata.values())):
        yield linked(sharding, first := Linker(None, lost), may_relink=True)
        for continues in (True, False) if first.has_guessed else ():
            yield linked(sharding, Linker(continues, lost), may_relink=False)


def _by_ids(sides: _Sides, metadata: list[_Metadata], options: Options) -> Schedule:
    """Pairs tokens by their ids.

    Where a capture has several interpretations, it takes the one that pairs most tokens.
    """
    manifests = [rank.manifest for side in sides for replica in side.replicas for rank in replica.ranks]
    is_causal = all(each.setup.get("causal", True) for each in manifests)
    is_in_eval_mode = all(each.setup.get("training") is False for each in manifests)
    best: Schedule | None = None
    for left, right in _pairs_of_interpretations(sides, metadata):
        batches = left.batches, right.batches
        if _ran_the_same(sides, batches):
            return _per_step(sides, batches)
        # Of two equal requests, such as a warm-up and the real one, the one in the range of steps pairs first.
        wanted = sorted(right.sequences, key=lambda each: not options.covers(each.chunks[0].batch.place.step))
        matches = pair_sequences(left.sequences, wanted, is_causal=is_causal)
        is_repeatable = is_in_eval_mode or any(each.decodes_from is not None for each in (*left.sequences, *wanted))
        repeats = Repeats(matches, left.sequences, wanted, is_causal=is_causal)
        matches = [*matches, *repeats.find(is_repeatable=is_repeatable, pairs_common_starts=options.common_tokens)]
        rounds = [*rounds_of(matches, batches), *_without_tokens(sides, batches)]
        surplus = list(surplus_of(matches, (left.sequences, right.sequences))) if is_causal else []
        if left.has_losses or right.has_losses:  # Then a token may lack its counterpart for that reason alone.
            surplus = [each for each in surplus if each.reason is Reason.REJECTED]
        found = Schedule("smart", rounds, batches, matches, surplus)
        if best is None or count_of(found.paired) > count_of(best.paired):
            best = found
        if not count_of(best.unpaired):
            break
    assert best is not None
    return best


def _pairs_of_interpretations(
    sides: _Sides, metadata: list[_Metadata]
) -> Iterator[tuple[_Interpretation, _Interpretation]]:
    """Each is made anew, since pairing may move its sequences."""
    for at in itertools.count():
        for right in _interpretations(sides[1], metadata[1]):
            if (left := next(itertools.islice(_interpretations(sides[0], metadata[0]), at, None), None)) is None:
                return
            yield left, right
            if left.relinked or right.relinked:
                right = right.relinked(left.sequences) if right.relinked else right
                left = left.relinked(right.sequences) if left.relinked else left
                yield left, right.relinked(left.sequences) if left.relinked and right.relinked else right


def _ran_the_same(sides: _Sides, batches: tuple[Batches, Batches]) -> bool:
    def is_same(left: list[Batch], right: list[Batch]) -> bool:
        return are_alike(left, right) and all(map(Batch.has_the_inputs_of, left, right))

    pairs = pair_steps(*sides)
    return all(left and right and is_same(batches[0][left], batches[1][right]) for left, right in pairs)


def _per_step(sides: _Sides, batches: tuple[Batches, Batches], shift_by: RelativeError | None = None) -> Schedule:
    return Schedule("per_step", [whole_round(*pair, batches) for pair in pair_steps(*sides, shift_by)], batches)


def _without_tokens(sides: _Sides, batches: tuple[Batches, Batches]) -> Iterator[Round]:
    """Steps that ran no tokens pair in order."""
    for replicas in pair_replicas(sides[0].replicas, sides[1].replicas):
        idle = (
            [place for place, held in own.items() if place.replica is replica and not (held or side.has_lost(place))]
            for side, own, replica in zip(sides, batches, replicas, strict=True)
        )
        yield from (whole_round(left, right, batches) for left, right in itertools.zip_longest(*idle))
    # A lost step pairs with none. Its round is there to report the damage.
    for at, side in enumerate(sides):
        for place in (place for place, held in batches[at].items() if not held and side.has_lost(place)):
            yield Round([], [place]) if at else Round([place], [])


def _with_different_prompts(schedule: Schedule, sides: _Sides) -> Schedule:
    """Where the first steps are alike in all but their ids, the runs were asked different things: that is the cause."""
    batches = schedule.batches
    if count_of(schedule.paired):
        return schedule
    pairs = [(left, right) for left, right in pair_steps(*sides) if left and right]
    if pairs and are_alike(batches[0][pairs[0][0]], batches[1][pairs[0][1]]):
        return _per_step(sides, batches)
    return schedule


def _in_turn(sides: _Sides, metadata: list[_Metadata] | None) -> Schedule:
    """Each side's steps are joined along the tokens, and paired by count."""
    if metadata is None:
        left, right = counted_batches(*sides)
    else:
        left, right = (next(_interpretations(side, own)).batches for side, own in zip(sides, metadata, strict=True))
    batches, every = (left, right), [[batch for each in side.values() for batch in each] for side in (left, right)]
    steps = list(pair_steps(*sides))
    by_row = len({batch.grid[0] for side in every for batch in side}) == 1
    sequences = [link_in_turn(side, by_row=by_row) for side in every]
    matches = []
    for replicas in pair_replicas(sides[0].replicas, sides[1].replicas):
        own = (
            [each for each in side if each.replica is replica]
            for side, replica in zip(sequences, replicas, strict=True)
        )
        for ours, theirs in zip(*own, strict=False):
            match = agreeing(ours, theirs)
            matches.append(
                match if match.is_sampled_apart else SequenceMatch(ours, theirs, 0, min(ours.end, theirs.end))
            )
    if all(a and b and are_alike(left[a], right[b]) for a, b in steps) and not any(m.is_sampled_apart for m in matches):
        return replace(_per_step(sides, batches), aligner="concat_steps")
    return Schedule("concat_steps", [*rounds_of(matches, batches), *_without_tokens(sides, batches)], batches, matches)


def _may_be_rebatched(sides: _Sides, samples: dict[Place, set[Hashable]]) -> bool:
    """Whether the runs may have batched the same samples differently. Equal checksums rule that out with no read."""
    if not all(side.format.records_model_inputs for side in sides) or not all(samples.values()):
        return False
    return not all(left and right and samples[left] == samples[right] for left, right in pair_steps(*sides))


def _by_samples(sides: _Sides, options: Options) -> Schedule | None:
    """Pairs the samples of a model without tokens, where the runs batched them differently."""
    metadata = [{place: read_metadata(side, place, as_samples=True) for place in side.places} for side in sides]
    if not all(len({each.content for each in own}) == 1 for side in metadata for own in side.values()):
        return None
    found = _by_ids(sides, metadata, options)
    if not any(each.blocks for each in found.rounds) or (count_of(found.unpaired) and not options.common_tokens):
        return None
    for batch in (batch for side in found.batches for each in side.values() for batch in each):
        batch.ids, batch.position, batch.sequence = None, batch.sequence, batch.position
    return replace(found, aligner="samples")
