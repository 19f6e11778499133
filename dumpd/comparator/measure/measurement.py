"""What measuring found out about one pair. A judge goes by nothing else."""

from dataclasses import dataclass, field
from typing import Literal

from dumpd.comparator.measure.statistics.readings import Reading
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.values import UnequalValue
from dumpd.comparator.pairing.matching import Pair
from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_a_setting

ObstacleKind = Literal["setup", "one_sided", "misshapen", "unaligned", "dropped", "error"]


@dataclass(frozen=True)
class Obstacle:
    """Why a pair has no distance."""

    kind: ObstacleKind
    text: str


@dataclass(eq=False, slots=True)
class Measurement:
    """One pair and what was found for it: exactly one of `tensor`, `reading`, `unequal_values` and `obstacle`."""

    pair: Pair
    tensor: TensorMeasurement | None = None
    reading: Reading | None = None
    """Where a side holds only statistics."""
    unequal_values: list[UnequalValue] | None = None
    """For a plain value."""
    obstacle: Obstacle | None = None
    entry: Entry = field(init=False)
    is_activation: bool = field(init=False)
    """Whether it holds floats that the model computes with, in each run that has it."""

    def __post_init__(self) -> None:
        self.entry, other = self.pair.entry, self.pair.bundles[-1].entry
        are_floats = epsilon(self.entry.dtype or "") and epsilon(other.dtype or "")
        self.is_activation = bool(are_floats) and not is_a_setting(self.entry)

    @property
    def size(self) -> float:
        """About its root mean square."""
        if self.reading:
            return self.reading.baseline.copies[0][1].size
        return self.tensor.figures.size if self.tensor else 0.0

    @property
    def is_affine(self) -> bool:
        """Whether both runs recorded its module as one operator with weights."""
        target, baseline = self.pair.bundles[0], self.pair.bundles[-1]
        return target.side.tree.is_affine(target.entry) and baseline.side.tree.is_affine(baseline.entry)
