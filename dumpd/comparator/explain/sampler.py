"""Checks a greedy run's tokens against its own logits. The sampler is no module, so no tensor shows its faults."""

from collections.abc import Iterator

import numpy as np

from dumpd.comparator.align.tokens.locating import place_of
from dumpd.comparator.align.tokens.next_tokens import NextTokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.sequences import UNKNOWN
from dumpd.comparator.measure.logits import Logits
from dumpd.comparator.measure.sums import widened
from dumpd.store.format.dtypes import Array


def not_greedy(logits: Logits, rows: Array, round: Round, following: NextTokens, first: int) -> Iterator[str]:
    """Gives a sentence for each token from the position `first` on whose logit is not the highest."""
    assert logits.numbers is not None
    numbers, shards = logits.numbers[rows], logits.read()[1]
    positions = place_of(round, logits.shards[0].tokens, numbers.tolist())[1]
    for row, position, token in zip(rows, positions, following.in_the_target(round)[numbers], strict=True):
        if position + 1 < first or token == UNKNOWN:
            continue
        values = widened(np.concatenate([shard[row] for shard in shards]))
        if token < len(values) and values[token] < values.max():
            yield (
                f"The target chose token {token} for position {position + 1}, although its logit for token "
                f"{values.argmax()} is {values.max() - values[token]:.3g} higher. "
                "Look at its sampler, and at any penalty or processor that it applies to the logits."
            )
