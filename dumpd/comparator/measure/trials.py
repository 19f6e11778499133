"""A trial is two plans to be measured against each other. It is plain data, so any process can do that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dumpd.comparator.align.layouts.plans import Plan, are_identical, assemble, assemble_to_measure, shards_of
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.measure.metrics import Measure, measure
from dumpd.comparator.measure.scale_bias import ScaleBias, scale_biases
from dumpd.store.format.dtypes import Array, is_exact


@dataclass(eq=False)
class Trial:
    """Its figures are worked out on first use, unless a worker's have been filled in."""

    baseline: Plan
    target: Plan
    tokens: Tokens | None
    # Not cached properties, which until Python 3.12 share one lock among all of a worker's threads.
    known_measure: Measure | None = None
    known_biases: tuple[ScaleBias, ScaleBias] | None = None

    @property
    def measure(self) -> Measure:
        if self.known_measure is None:
            numbers = self.tokens.numbers if self.tokens else None
            self.known_measure = measure(*self.arrays(assemble_to_measure), numbers)
        return self.known_measure

    @property
    def biases(self) -> tuple[ScaleBias, ScaleBias]:
        if self.known_biases is None:
            self.known_biases = scale_biases(*self.arrays(assemble_to_measure))
        return self.known_biases

    def arrays(self, read: Callable[[Plan], Array] = assemble) -> tuple[Array, Array]:
        """One array twice, where the checksums say so and the bytes bear them out."""
        if are_identical(self.baseline, self.target):
            for shard in shards_of(self.baseline):
                shard.file.verify(shard.entry)
            whole = read(self.target)
            whole = self.tokens.without_padding(whole) if self.tokens else whole
            return whole, whole
        left, right = read(self.baseline), read(self.target)
        # In two kinds of mask, a zero means the opposite.
        if self.tokens is None or is_exact(left) != is_exact(right):
            return left, right
        return self.tokens.without_padding(left), self.tokens.without_padding(right)


def worst_trial(trials: Sequence[Trial]) -> Trial:
    if len(trials) == 1:
        return trials[0]
    return max(trials, key=lambda each: (each.measure.mismatches, each.measure.worst_row, each.measure.rel_l2))
