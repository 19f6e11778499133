"""What measuring found out about one pair. It is all that a judge goes by."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from dumpd.comparator.measure.statistics.readings import Reading
from dumpd.comparator.measure.tensors import TensorMeasurement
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


@dataclass(frozen=True, eq=False)
class Measurement:
    """Exactly one of the fields after `pair` is set."""

    pair: Pair
    tensor: TensorMeasurement | None = None
    reading: Reading | None = None
    """Where a side holds only statistics."""
    unequal_values: list[tuple[int, Any, Any]] | None = None
    """For a plain value: the target's ranks on which it differs, each with the baseline's value and its own."""
    obstacle: Obstacle | None = None

    @property
    def entry(self) -> Entry:
        return self.pair.entry

    @cached_property
    def is_activation(self) -> bool:
        """Floats that the model computes with, in whichever runs have it."""
        entries = (bundle.entry for bundle in self.pair.bundles)
        return all(epsilon(entry.dtype or "") for entry in entries) and not is_a_setting(self.entry)

    @property
    def size(self) -> float:
        """About its root mean square."""
        if self.reading:
            return self.reading.baseline.copies[0][1].size
        return self.tensor.figures.size if self.tensor else 0.0

    @property
    def is_affine(self) -> bool:
        """Whether both runs recorded its module as one operator with weights."""
        return all(bundle.side.tree.is_affine(bundle.entry) for bundle in self.pair.bundles)
