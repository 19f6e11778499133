"""How many of each side's tokens have a counterpart, and what became of the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.pairing import SequenceMatch
from dumpd.comparator.align.tokens.rounds import Batches, Round
from dumpd.comparator.align.tokens.surplus import Reason, Surplus
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Coverage, Parting
from dumpd.core.wording import counted, listing, numbered
from dumpd.store.format.dtypes import Array

_MAX_PARTINGS = 100
_EXPLANATIONS = {
    Reason.REJECTED: "Drafts that were not kept have no counterpart. They are",
    Reason.CACHED: "A cached prefix was not recomputed by the other run. It is",
    Reason.NEVER_FED: "The other run never fed its model the last token that it sampled. That leaves",
    Reason.FILLER: "A batch went on after some of its sequences had ended. Their rows were filled with",
}


@dataclass(frozen=True)
class Schedule:
    """The rounds of a comparison in their order, with the batches and the matches that they were made from."""

    aligner: str
    rounds: list[Round]
    batches: tuple[Batches, Batches]
    matches: list[SequenceMatch] = field(default_factory=list)
    surplus: list[Surplus] = field(default_factory=list)

    @cached_property
    def paired(self) -> dict[Batch, Array]:
        return _paired_tokens(self.rounds, self.batches)

    @cached_property
    def unpaired(self) -> dict[Batch, Array]:
        """For each batch, marks the tokens that lack a counterpart for no known reason."""
        found = {batch: batch.is_real & ~seen for batch, seen in self.paired.items()}
        for each in self.surplus:
            for batch, tokens in each.sequence.between(each.start, each.end):
                found[batch][tokens] = False
        return found


@dataclass
class TokenAccount:
    """What a summary says about the tokens."""

    coverage: Coverage
    gaps: list[str]
    """A sentence for each kind of token that was not compared, and should have been."""
    notes: list[str]
    left_out: list[str]


def count_of(marks: dict[Batch, Array]) -> int:
    return int(sum(map(np.count_nonzero, marks.values())))


def account_of(schedule: Schedule, options: Options) -> TokenAccount:
    inside = _paired_tokens((each for each in schedule.rounds if options.covers(each.place.step)), schedule.batches)
    counts, gaps, notes, left_out = [], [], [], dict[str, None]()
    for label, side in zip(("baseline", "target"), schedule.batches, strict=True):
        held = [batch for each in side.values() for batch in each]
        wanted = [batch for batch in held if options.covers(batch.place.step)]
        compared = count_of({batch: inside[batch] for batch in held})
        alone = {batch: schedule.unpaired[batch] for batch in wanted if schedule.unpaired[batch].any()}
        counts += [compared, compared + count_of({batch: batch.is_real & ~schedule.paired[batch] for batch in wanted})]
        if alone:
            steps = numbered("step", sorted({batch.place.step for batch in alone}))
            share = f"{count_of(alone):,} of the {label}'s {counted(counts[-1], 'token')}"
            gaps.append(f"{share}, in {steps}, are only in the {label}.")
        for reason, (count, places) in _surplus_in(schedule, set(wanted)).items():
            left_out[reason.value] = None
            tokens = f"{counted(count, 'token')} of the {label}"
            notes.append(f"{_EXPLANATIONS[reason]} {tokens}: {listing(places, 3)}.")
    partings = [each for each in _partings(schedule) if options.covers(each.step)][:_MAX_PARTINGS]
    for each in partings[:3]:
        gaps.append(
            f"The runs part ways at position {each.position} of sequence {each.sequence} in step {each.step}: token "
            f"{each.baseline_id} in the baseline, {each.target_id} in the target. Everything before it was compared."
        )
    padding = count_of({batch: ~batch.is_real for batch in schedule.paired})
    coverage = Coverage(schedule.aligner, counts[0], counts[1], counts[2], counts[3], padding, partings)
    return TokenAccount(coverage, gaps, notes, [*["padding"] * bool(padding), *left_out])


def _paired_tokens(rounds: Iterable[Round], batches: tuple[Batches, Batches]) -> dict[Batch, Array]:
    """For each batch, marks the tokens that these rounds compare with the other run."""
    paired = {batch: np.zeros(batch.size, bool) for side in batches for each in side.values() for batch in each}
    for each in (each for each in rounds if each.baseline and each.target):
        for block in each.blocks:
            paired[block.baseline][block.baseline_tokens] = paired[block.target][block.target_tokens] = True
        for batch in () if each.blocks else (*each.baseline_batches, *each.target_batches):
            paired[batch] = batch.is_real.copy()
    return paired


def _surplus_in(schedule: Schedule, batches: set[Batch]) -> dict[Reason, tuple[int, list[str]]]:
    """For each reason, how many of these batches' tokens it accounts for, and where they are."""
    counts, places, seen = defaultdict[Reason, int](int), defaultdict[Reason, list[str]](list), set[object]()
    for each in schedule.surplus:
        parts = [(it, tokens) for it, tokens in each.sequence.between(each.start, each.end) if it in batches]
        own = [(it, token) for it, tokens in parts for token in tokens[~schedule.paired[it][tokens]].tolist()]
        if own := [token for token in own if token not in seen]:
            seen.update(own)
            (batch, token), first, last = own[0], *(int(it.position[token]) for it, token in (own[0], own[-1]))
            positions = f"position {first}" if first == last else f"positions {first} to {last}"
            counts[each.reason] += len(own)
            places[each.reason].append(f"{positions} of sequence {batch.sequence[token]} in step {batch.place.step}")
    return {reason: (counts[reason], places[reason]) for reason in counts}


def _partings(schedule: Schedule) -> Iterator[Parting]:
    for match in (match for match in schedule.matches if match.parts_ways):
        sides = match.baseline, match.target
        firsts = (part for each in sides for part in each.between(match.end, match.end + 1))
        # A draft, or a sequence that pairs in another way from here on, has not parted.
        if not any(schedule.unpaired[batch][tokens].any() for batch, tokens in firsts):
            continue
        batch, tokens = next(match.target.between(match.end, match.end + 1))
        ids = (int(each.ids[match.end - each.start]) for each in sides)
        yield Parting(batch.place.step, int(batch.sequence[tokens[0]]), match.end, *ids)
