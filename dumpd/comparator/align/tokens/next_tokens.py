"""Says which token came after each of a round's tokens, in whichever step and run that was."""

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.rounds import Batches, Round
from dumpd.comparator.align.tokens.sequences import UNKNOWN
from dumpd.store.format.dtypes import Array


class NextTokens:
    """The ids that follow the tokens of two runs."""

    def __init__(self, batches: tuple[Batches, Batches]) -> None:
        sides = [[it for held in side.values() for it in held if it.ids is not None and it.size] for side in batches]
        self._following = {batch: ids for side in sides for batch, ids in _following(side).items()}
        self.highest_id = max((int(ids.max()) for ids in self._following.values()), default=UNKNOWN)

    def of(self, round: Round) -> Array:
        """By the number of the token. A rollout never feeds its last token, so there the baseline's is taken."""
        found = np.concatenate([self._after(batch) for batch in round.offsets])
        for block in round.blocks:
            numbers = block.target_tokens + round.offsets[block.target]
            theirs = self._after(block.baseline)[block.baseline_tokens]
            found[numbers] = np.where(found[numbers] == UNKNOWN, theirs, found[numbers])
        for other, own in () if round.blocks else zip(round.baseline_batches, round.target_batches, strict=False):
            if other.is_like(own):
                part = found[round.offsets[own] :][: own.size]
                part[...] = np.where(part == UNKNOWN, self._after(other), part)
        return found

    def _after(self, batch: Batch) -> Array:
        return self._following[batch] if batch in self._following else np.full(batch.size, UNKNOWN)


def _following(batches: list[Batch]) -> dict[Batch, Array]:
    if not batches:
        return {}
    batches = sorted(batches, key=lambda each: each.place.step)
    starts = np.cumsum([0, *(each.size for each in batches)])
    # A run that was not linked into a sequence is one of its own.
    owners = [
        np.where(it.sequence_ids, it.sequence_ids, -1 - starts[at] - it.sequence) for at, it in enumerate(batches)
    ]
    real = np.flatnonzero(np.concatenate([each.is_real for each in batches]))
    ids = np.concatenate([each.ids for each in batches if each.ids is not None])[real]
    sequences = np.unique(np.concatenate(owners)[real], return_inverse=True)[1].astype(np.int64)
    keys = (sequences << 32) + np.concatenate([each.position for each in batches])[real]
    order = np.argsort(keys, kind="stable")
    # Of the tokens that ran at one position, the last is the one that was kept. The others were rejected drafts.
    later = order[np.searchsorted(keys[order], keys + 1, "right") - 1]
    found = np.full(starts[-1], UNKNOWN, np.int64)
    found[real] = np.where(keys[later] == keys + 1, ids[later], UNKNOWN)
    return dict(zip(batches, np.split(found, starts[1:-1]), strict=True))
