"""Chooses how tokens are paired, and plans the rounds of a comparison."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch, batches_of, spreads_of
from dumpd.comparator.align.tokens.by_step import counted_batches, pair_replicas, pair_steps
from dumpd.comparator.align.tokens.coverage import paired_tokens
from dumpd.comparator.align.tokens.guides import Guides, guides_in, read_guides, stored_guides, stored_samples
from dumpd.comparator.align.tokens.pairing import Match, Rules, agreeing, pair_sequences
from dumpd.comparator.align.tokens.rounds import Batches, Round, are_alike, rounds_of, whole_round
from dumpd.comparator.align.tokens.sequences import Sequence, link, link_in_turn
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Place, Side

_Sides = tuple[Side, Side]
_Guides = dict[Place, list[Guides]]


@dataclass(frozen=True)
class Schedule:
    aligner: str
    rounds: list[Round]
    batches: tuple[Batches, Batches]
    matches: list[Match] = field(default_factory=list)

    @property
    def unpaired(self) -> int:
        return sum(
            int((batch.is_real & ~seen).sum()) for batch, seen in paired_tokens(self.rounds, self.batches).items()
        )


@dataclass(frozen=True)
class _Reading:
    """One way to understand a side's tokens."""

    batches: Batches
    sequences: list[Sequence]


def plan_rounds(baseline: Side, target: Side, options: Options) -> Schedule:
    sides, aligner = (baseline, target), options.aligner
    guides: list[_Guides] = [{}, {}]
    samples: dict[Place, set[Hashable]] = {}
    for side, own in zip(sides, guides, strict=True):
        for place in side.places:
            own[place] = guides_in(side, stored := stored_guides(side, place))
            samples[place] = stored_samples(stored)
    have_ids = all(any(each.values()) for each in guides)
    if aligner in ("auto", "smart") and have_ids:
        schedule = _by_ids(sides, guides, options)
        schedule = schedule if aligner == "smart" or options.common_tokens else _with_different_prompts(schedule, sides)
    elif aligner in ("concat_steps", "smart") or (aligner == "auto" and "step" in options.skip_keys):
        schedule = _in_turn(sides, guides if have_ids else None)
    else:
        left, right = (next(_readings(side, own)).batches for side, own in zip(sides, guides, strict=True))
        schedule = _per_step(sides, (left, right), may_shift=options.token_aligner != "per_step")
        if aligner == "auto" and _may_be_rebatched(sides, samples):
            schedule = _by_samples(sides, options) or schedule
    rounds = [*schedule.rounds, *_final_weights(schedule.rounds)]
    return replace(schedule, rounds=sorted(rounds, key=lambda each: each.place.step))


def _final_weights(rounds: list[Round]) -> Iterator[Round]:
    """Where two runs ended on the same batch, what their last updates made of the weights."""
    pairs = ((left, right) for each in rounds for left, right in itertools.product(each.baseline, each.target))
    for pair in dict.fromkeys(pairs):
        if all(place.step + 1 == place.replica.final_weights_step for place in pair):
            left, right = ([Place(place.replica, place.step + 1)] for place in pair)
            yield Round(left, right)


def likeliest_reading(side: Side) -> tuple[Batches, list[Sequence]]:
    """For a capture that has no other to be read against."""
    reading = next(_readings(side, {place: read_guides(side, place) for place in side.places}))
    return reading.batches, reading.sequences


def _readings(side: Side, guides: _Guides) -> Iterator[_Reading]:
    for spread in spreads_of(list(guides.values())):
        for continues in (None, True, False):
            batches = {place: batches_of(side, place, own, spread) for place, own in guides.items()}
            every = [batch for each in batches.values() for batch in each]
            yield _Reading(batches, link(every, continues))
            if all(run.start is not None for batch in every[1:] for run in batch.runs):
                break


def _by_ids(sides: _Sides, guides: list[_Guides], options: Options) -> Schedule:
    """Where a capture can be read in several ways, the one that pairs most tokens is taken."""
    setups = (rank.manifest.setup for side in sides for replica in side.replicas for rank in replica.ranks)
    rules = Rules(all(setup.get("causal", True) for setup in setups), options.common_tokens)
    best: Schedule | None = None
    for left, right in itertools.product(*map(_readings, sides, guides)):
        batches = left.batches, right.batches
        if _ran_the_same(sides, batches):
            return _per_step(sides, batches, may_shift=False)
        # Of two equal requests, such as a warm-up and the real one, the one in the range of steps pairs first.
        wanted = sorted(right.sequences, key=lambda each: not options.covers(each.stretches[0].batch.place.step))
        matches = pair_sequences(left.sequences, wanted, rules)
        found = Schedule("smart", [*rounds_of(matches, batches), *_without_tokens(sides, batches)], batches, matches)
        if best is None or found.unpaired < best.unpaired:
            best = found
        if not best.unpaired:
            break
    assert best is not None
    return best


def _ran_the_same(sides: _Sides, batches: tuple[Batches, Batches]) -> bool:
    def is_same(left: list[Batch], right: list[Batch]) -> bool:
        return are_alike(left, right) and all(
            a.ids is not None and b.ids is not None and np.array_equal(a.ids[a.is_real], b.ids[b.is_real])
            for a, b in zip(left, right, strict=True)
        )

    pairs = pair_steps(*sides, may_shift=False)
    return all(left and right and is_same(batches[0][left], batches[1][right]) for left, right in pairs)


def _per_step(sides: _Sides, batches: tuple[Batches, Batches], *, may_shift: bool) -> Schedule:
    return Schedule(
        "per_step", [whole_round(*pair, batches) for pair in pair_steps(*sides, may_shift=may_shift)], batches
    )


def _without_tokens(sides: _Sides, batches: tuple[Batches, Batches]) -> Iterator[Round]:
    """Steps that ran no tokens pair in order."""
    for replicas in pair_replicas(sides[0].replicas, sides[1].replicas):
        idle = (
            [place for place, held in side.items() if place.replica is replica and not held]
            for side, replica in zip(batches, replicas, strict=True)
        )
        yield from (whole_round(left, right, batches) for left, right in itertools.zip_longest(*idle))


def _with_different_prompts(schedule: Schedule, sides: _Sides) -> Schedule:
    """Where the first steps are alike in all but their ids, the runs were asked different things: that is the cause."""
    paired, batches = paired_tokens(schedule.rounds, schedule.batches), schedule.batches
    if any(seen.any() for seen in paired.values()):
        return schedule
    pairs = [(left, right) for left, right in pair_steps(*sides, may_shift=False) if left and right]
    if pairs and are_alike(batches[0][pairs[0][0]], batches[1][pairs[0][1]]):
        return _per_step(sides, batches, may_shift=False)
    return schedule


def _in_turn(sides: _Sides, guides: list[_Guides] | None) -> Schedule:
    """Each side's steps are joined along the tokens, and paired by count."""
    if guides is None:
        left, right = counted_batches(*sides)
    else:
        left, right = (next(_readings(side, own)).batches for side, own in zip(sides, guides, strict=True))
    batches, every = (left, right), [[batch for each in side.values() for batch in each] for side in (left, right)]
    steps = list(pair_steps(*sides, may_shift=False))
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
            matches.append(match if match.is_sampled_apart else Match(ours, theirs, 0, min(ours.end, theirs.end)))
    if all(a and b and are_alike(left[a], right[b]) for a, b in steps) and not any(m.is_sampled_apart for m in matches):
        return replace(_per_step(sides, batches, may_shift=False), aligner="concat_steps")
    return Schedule("concat_steps", [*rounds_of(matches, batches), *_without_tokens(sides, batches)], batches, matches)


def _may_be_rebatched(sides: _Sides, samples: dict[Place, set[Hashable]]) -> bool:
    """Checksums tell where they are not, which spares reading every input."""
    if not all(side.format.records_model_inputs for side in sides) or not all(samples.values()):
        return False
    return not all(
        left and right and samples[left] == samples[right] for left, right in pair_steps(*sides, may_shift=False)
    )


def _by_samples(sides: _Sides, options: Options) -> Schedule | None:
    """For a model without tokens whose samples were batched in another way."""
    guides = [{place: read_guides(side, place, as_samples=True) for place in side.places} for side in sides]
    if not all(len({each.content for each in own}) == 1 for side in guides for own in side.values()):
        return None
    found = _by_ids(sides, guides, options)
    if not any(each.blocks for each in found.rounds) or (found.unpaired and not options.common_tokens):
        return None
    for batch in (batch for side in found.batches for each in side.values() for batch in each):
        batch.ids, batch.position, batch.sequence = None, batch.sequence, batch.position
    return replace(found, aligner="samples")
