"""Makes one plan of several steps' plans, so that their tensors are measured at once."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from msgspec import structs

from dumpd.comparator.align.layouts.alignment import Layout
from dumpd.comparator.align.layouts.plans import Arrange, Join, PickRows, Plan, Shape, over_shards, shape_of
from dumpd.store.readers.interface import Stored


def form_of(shards: Sequence[Stored]) -> Hashable:
    """Equal for two steps' shards of one tensor if one plan serves both."""
    if len(shards) == 1:
        return shards[0].rank, shards[0].entry.shape, shards[0].entry.dtype
    contents: dict[str | None, int] = {}
    return tuple(
        [
            (it.rank, it.entry.shape, it.entry.dtype, contents.setdefault(it.entry.checksum, len(contents)))
            for it in shards
        ]
    )


def stack_of(plan: Plan, example: Sequence[Stored], steps: Sequence[Sequence[Stored]]) -> Plan:
    """Does with each step's shards what `plan` does with the example's. The steps become a new first dimension."""
    if isinstance(plan, Stored):
        at = example.index(plan)
        parts: list[Plan] = [shards[at] for shards in steps]
    else:
        parts = [over_shards(plan, dict(zip(example, shards, strict=True))) for shards in steps]
    if not (shape := shape_of(plan)):
        parts = [Arrange(part, (1,)) for part in parts]
    return Arrange(Join(tuple(parts), 0), (len(parts), *shape))


def reshaped(plan: Plan, shape: Shape) -> Plan:
    if shape_of(plan) == shape:
        return plan
    return Arrange(plan.part if isinstance(plan, Arrange) and plan.order is None else plan, shape)


def concatenated(plans: Sequence[Plan]) -> Plan:
    """Joins them along the first dimension. Their other dimensions must hold equally many elements."""
    if len(plans) == 1:
        return plans[0]
    rest = shape_of(plans[0])[1:]
    parts = tuple([reshaped(plan, (shape_of(plan)[0], *rest)) for plan in plans])
    return Arrange(Join(parts, 0), (sum(shape_of(part)[0] for part in parts), *rest))


def as_rows(plan: Plan, width: int) -> Plan:
    """A row for each run along its last dimension, whose last element is repeated up to `width`."""
    *outer, own = shape_of(plan)
    rows = reshaped(plan, (math.prod(outer), own))
    if own == width:
        return rows
    return PickRows(rows, {0: np.arange(math.prod(outer))}, np.minimum(np.arange(width), own - 1)[None], 1)


def joined_layouts(layouts: Sequence[Layout], words: str) -> Layout:
    """Concatenates each copy. `words` are added to the description."""
    count = max(len(layout.copies) for layout in layouts)
    return structs.replace(
        layouts[0],
        copies=tuple(concatenated([it.copies[copy % len(it.copies)] for it in layouts]) for copy in range(count)),
        description=layouts[0].description + words,
        inferred_sum=any(layout.inferred_sum for layout in layouts),
        padding=tuple(each for layout in layouts for each in layout.padding),
    )
