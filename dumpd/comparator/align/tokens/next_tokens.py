"""Says which token came after each of a round's tokens, in whichever step and run that was."""

from collections.abc import Hashable

import numpy as np

from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.coverage import Schedule
from dumpd.comparator.align.tokens.rounds import Batches, Round
from dumpd.comparator.align.tokens.sequences import UNKNOWN
from dumpd.comparator.align.tokens.surplus import Reason
from dumpd.store.format.dtypes import Array


class NextTokens:
    """The ids that follow the tokens of two runs."""

    def __init__(self, schedule: Schedule) -> None:
        sides = [_sampled_ids(side, schedule) for side in schedule.batches]
        self._following = {batch: ids for side in sides for batch, ids in _following(side).items()}
        self._ids = np.unique(np.concatenate([np.array([UNKNOWN]), *self._following.values()]))[1:]
        self._parted_at: dict[Hashable, int] = {}

    def fit(self, width: int) -> bool:
        """Whether logits of that width are over these tokens, and not over a classifier's labels.

        A few ids may lie beyond the vocabulary, since they stand for images.
        """
        return bool(4 * (self._ids >= width).sum() <= len(self._ids))

    def in_the_target(self, round: Round) -> Array:
        return np.concatenate([self._after(batch) for batch in round.offsets])

    def of(self, round: Round) -> Array:
        """By the number of the token. A rollout never feeds its last token, so there the baseline's is taken."""
        found = self.in_the_target(round)
        for block in round.by_rows().blocks:
            numbers = block.target_tokens + round.offsets[block.target]
            theirs = self._after(block.baseline)[block.baseline_tokens]
            found[numbers] = np.where(found[numbers] == UNKNOWN, theirs, found[numbers])
        return found

    def of_one_text(self, round: Round, vocabulary: float) -> Array:
        """By the number of the token: whether it is no padding, and both runs had the same ids up to it.

        Steps of one shape are paired whatever their ids. Give the rounds in order.
        """
        found = np.concatenate([batch.is_real for batch in round.offsets])
        for block in round.by_rows().blocks:
            batch, tokens = block.target, block.target_tokens
            if batch.ids is None or block.baseline.ids is None:
                continue
            ids = np.stack([batch.ids[tokens], block.baseline.ids[block.baseline_tokens]])
            differs = (ids[0] != ids[1]) & ((ids != UNKNOWN) & (ids < vocabulary)).all(0)
            if not (differs.any() or self._parted_at):
                continue
            for token, is_other in zip(tokens.tolist(), differs.tolist(), strict=True):
                sequence = int(batch.sequence_ids[token]) or (batch, int(batch.sequence[token]))
                if is_other:
                    self._parted_at.setdefault(sequence, int(batch.position[token]))
                found[round.offsets[batch] + token] = batch.position[token] < self._parted_at.get(sequence, np.inf)
        return found

    def _after(self, batch: Batch) -> Array:
        return self._following[batch] if batch in self._following else np.full(batch.size, UNKNOWN)


def _sampled_ids(batches: Batches, schedule: Schedule) -> dict[Batch, Array]:
    """Each batch's ids, without those that only fill the row of a sequence that has ended."""
    found = {it: it.ids.astype(np.int64) for held in batches.values() for it in held if it.ids is not None and it.size}
    for each in (each for each in schedule.surplus if each.reason is Reason.FILLER):
        for batch, tokens in each.sequence.between(each.start, each.end):
            if batch in found:
                found[batch][tokens] = UNKNOWN
    return found


def _following(ids_of: dict[Batch, Array]) -> dict[Batch, Array]:
    if not ids_of:
        return {}
    batches = sorted(ids_of, key=lambda each: each.place.step)
    starts = np.cumsum([0, *(each.size for each in batches)])
    # A run that was not linked into a sequence is one of its own.
    owners = [
        np.where(it.sequence_ids, it.sequence_ids, -1 - starts[at] - it.sequence) for at, it in enumerate(batches)
    ]
    real = np.flatnonzero(np.concatenate([each.is_real for each in batches]))
    ids = np.concatenate([ids_of[each] for each in batches])[real]
    sequences = np.unique(np.concatenate(owners)[real], return_inverse=True)[1].astype(np.int64)
    keys = (sequences << 32) + np.concatenate([each.position for each in batches])[real]
    order = np.argsort(keys, kind="stable")
    # Of the tokens that ran at one position, the last is the one that was kept. The others were rejected drafts.
    later = order[np.searchsorted(keys[order], keys + 1, "right") - 1]
    found = np.full(starts[-1], UNKNOWN, np.int64)
    found[real] = np.where(keys[later] == keys + 1, ids[later], UNKNOWN)
    return dict(zip(batches, np.split(found, starts[1:-1]), strict=True))
