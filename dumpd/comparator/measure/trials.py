"""A trial is the unit of measuring. It holds plans and no values, so it can be sent to any process."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dumpd.comparator.align.layouts.plans import Plan, are_identical, assemble_to_measure, shards_of
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.measure.metrics import Measure
from dumpd.comparator.measure.scale_bias import ScaleBias, scale_biases
from dumpd.store.format.dtypes import Array, as_numbers, is_exact


@dataclass(eq=False, slots=True)
class Trial:
    """Two plans that are measured against each other: one copy of a tensor from each run, or two replicas."""

    baseline: Plan
    target: Plan
    tokens: Tokens | None
    measure: Measure = field(init=False)
    """Set once the trial's job has run."""
    known_biases: tuple[ScaleBias, ScaleBias] | None = None

    @property
    def biases(self) -> tuple[ScaleBias, ScaleBias]:
        """Jobs measure these for modules with weights. For any other tensor, this reads both sides again."""
        if self.known_biases is None:
            self.known_biases = scale_biases(*self.raw_arrays())
        return self.known_biases

    def arrays(self) -> tuple[Array, Array]:
        """Reads both sides, with padding set to zero. bfloat16 comes as float32, since ml_dtypes is slow to import."""
        left, right = self.raw_arrays()
        return (whole := as_numbers(left)), whole if right is left else as_numbers(right)

    def raw_arrays(self) -> tuple[Array, Array]:
        """The same, with bfloat16 left as `BFLOAT16_BITS`. Sides that are equal bit for bit come as one array twice."""
        if are_identical(self.baseline, self.target):
            for shard in shards_of(self.baseline):
                shard.file.verify(shard.entry)
            whole = assemble_to_measure(self.target)
            whole = self.tokens.without_padding(whole) if self.tokens else whole
            return whole, whole
        left, right = assemble_to_measure(self.baseline), assemble_to_measure(self.target)
        # A zero means the opposite in a mask of bools and in an additive mask, so such a pair keeps its padding.
        if self.tokens is None or is_exact(left) != is_exact(right):
            return left, right
        return self.tokens.without_padding(left), self.tokens.without_padding(right)

    def __reduce__(self) -> tuple[type["Trial"], tuple[Plan, Plan, Tokens | None]]:
        return Trial, (self.baseline, self.target, self.tokens)


def worst_of(measures: Sequence[Measure]) -> int:
    """The index of the worst of a tensor's trials. The report gives that one's figures."""
    if len(measures) == 1:
        return 0
    keys = [(each.mismatches, each.worst_row, each.rel_l2) for each in measures]
    return keys.index(max(keys))
