"""The noise that each tensor had in a run known to be clean."""

import math
from dataclasses import astuple, dataclass

from dumpd.comparator.judges.decisions import Decisions
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.model.names import in_any_layer


@dataclass(frozen=True)
class CalibratedNoise:
    """One tensor's noise in the clean run, at its worst over all steps."""

    module: str | None
    typical: float
    gain: float
    """That error over what its inputs and its own rounding brought."""
    token_gain: float
    bias: float
    """By what share it was larger or smaller."""


class Calibration:
    """Learns each tensor's noise from a comparison of the baseline with a clean run."""

    def __init__(self) -> None:
        self.tensors: dict[str, CalibratedNoise] = {}
        self.estimates: dict[str, float] = {}
        """Where there are only statistics: for names in any layer, the largest error."""

    @property
    def has_noise(self) -> bool:
        return any(each.token_gain for each in self.tensors.values()) or any(self.estimates.values())

    def add(self, decisions: Decisions) -> None:
        for value, decision in decisions.items():
            if (limit := decision.limit) is None:
                continue
            if value.reading and (error := value.reading.worst.error) < math.inf:
                name = in_any_layer(value.entry.name)
                self.estimates[name] = max(self.estimates.get(name, 0.0), error)
            if (tensor := value.tensor) is None or (found := tensor.figures).mismatches or math.isinf(limit.token_gain):
                continue
            gains = limit.unit_gains(found)
            is_affine = found.rel_l2 and value.entry.kind == "output" and value.is_affine
            bias = max(abs(each.scale) for each in tensor.worst.biases) if is_affine else 0.0
            figures = [found.median_error, limit.median_gain(found), float(gains.max(initial=0)), bias]
            if earlier := self.of(value):
                figures = list(map(max, figures, astuple(earlier)[1:]))
            self.tensors[_name(value)] = CalibratedNoise(value.entry.maker, *figures)

    def of(self, value: Measurement) -> CalibratedNoise | None:
        return self.tensors.get(_name(value)) if self.tensors else None


def _name(value: Measurement) -> str:
    """The baseline's, which both comparisons share."""
    bundle = value.pair.bundles[-1]
    return (bundle.origin or bundle.entry).name
