"""How many of each side's tokens have a counterpart, and what became of the rest."""

from collections.abc import Iterable, Iterator

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.pairing import Match
from dumpd.comparator.align.tokens.rounds import Batches, Round
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Coverage, Parting
from dumpd.core.wording import counted, numbered
from dumpd.store.format.dtypes import Array

_MAX_PARTINGS = 100


def paired_tokens(rounds: Iterable[Round], batches: tuple[Batches, Batches]) -> dict[Batch, Array]:
    """For each batch, marks the tokens that these rounds compare with the other run."""
    paired = {batch: np.zeros(batch.size, bool) for side in batches for each in side.values() for batch in each}
    for each in (each for each in rounds if each.baseline and each.target):
        for block in each.blocks:
            paired[block.baseline][block.baseline_tokens] = paired[block.target][block.target_tokens] = True
        for batch in () if each.blocks else (*each.baseline_batches, *each.target_batches):
            paired[batch] = batch.is_real
    return paired


def coverage_of(
    aligner: str, rounds: list[Round], matches: list[Match], batches: tuple[Batches, Batches], options: Options
) -> tuple[Coverage, list[str]]:
    """Returns the coverage, and a sentence for each kind of token that was not compared."""
    paired = paired_tokens(rounds, batches)
    inside = paired_tokens((each for each in rounds if options.covers(each.place.step)), batches)
    counts, sentences = [], []
    for label, side in zip(("baseline", "target"), batches, strict=True):
        held = [batch for each in side.values() for batch in each]
        compared = sum(int(inside[batch].sum()) for batch in held)
        alone = {
            batch: int((batch.is_real & ~paired[batch]).sum()) for batch in held if options.covers(batch.place.step)
        }
        counts += [compared, compared + sum(alone.values())]
        if steps := sorted({batch.place.step for batch, count in alone.items() if count}):
            sentences.append(
                f"{sum(alone.values()):,} of the {label}'s {counted(counts[-1], 'token')}, in "
                f"{numbered('step', steps)}, are only in the {label}."
            )
    partings = [each for each in _partings(matches) if options.covers(each.step)][:_MAX_PARTINGS]
    for each in partings[:3]:
        sentences.append(
            f"The runs part ways at position {each.position} of sequence {each.sequence} in step {each.step}: token "
            f"{each.baseline_id} in the baseline, {each.target_id} in the target. Everything before it was compared."
        )
    padding = sum(int((~b.is_real).sum()) for side in batches for each in side.values() for b in each)
    return Coverage(aligner, counts[0], counts[1], counts[2], counts[3], padding, partings), sentences


def _partings(matches: list[Match]) -> Iterator[Parting]:
    for match in (match for match in matches if match.parts_ways):
        chunk = next(each for each in reversed(match.target.chunks) if each.start <= match.end)
        sequence = int(chunk.batch.sequence[chunk.tokens[0]])
        ids = (int(each.ids[match.end - each.start]) for each in (match.baseline, match.target))
        yield Parting(chunk.batch.place.step, sequence, match.end, *ids)
