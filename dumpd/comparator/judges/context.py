"""What all the judges know of a comparison before they see any of its values."""

from dataclasses import dataclass
from functools import cached_property

from dumpd.comparator.judges.calibration import Calibration
from dumpd.comparator.judges.weights.judge import WeightDecision, Weights
from dumpd.comparator.measure.precision import Precision
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.attributes import AttributeDifference, attribute_differences
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.ports.port import Port
from dumpd.store.format.records import Manifest

ASSUMED_QUANTIZATION_ERROR = 0.027
"""That of float8. It stands in where no fingerprints show how far quantization took the weights."""


@dataclass(frozen=True, eq=False)
class Context:
    """The two runs, the user's options, and what their weights and a clean run have shown."""

    sides: tuple[Side, Side]
    options: Options
    weights: Weights
    noise: Calibration | None
    is_replay: bool
    """In a replay every module starts from the captured values, and so inherits no error."""
    port: Port | None = None
    """Set where the runs are of different implementations."""

    @cached_property
    def calibration(self) -> Calibration:
        return self.noise or Calibration()

    @cached_property
    def manifests(self) -> list[Manifest]:
        return [rank.manifest for side in self.sides for replica in side.replicas for rank in replica.ranks]

    @cached_property
    def precision(self) -> Precision:
        return Precision(*self.sides)

    @cached_property
    def is_filtered(self) -> bool:
        return bool(self.options.filter) or any(each.settings.get("filter") for each in self.manifests)

    @cached_property
    def attributes(self) -> dict[str, list[AttributeDifference]]:
        return attribute_differences(*self.sides)

    @cached_property
    def quantization_error(self) -> float:
        """Of the worst matrix, and 0 unless the target is quantized."""
        weights = (each for decisions in self.weights.decisions.values() for each in decisions)
        error = max((each.error for each in weights if each.outcome != "differs"), default=0.0)
        return (error or ASSUMED_QUANTIZATION_ERROR) if self.weights.is_quantized else 0.0

    @cached_property
    def quantizing_modules(self) -> frozenset[str]:
        """The paths of the target's that may quantize their inputs, if the baseline has such modules too."""
        theirs, own = ([path for path, it in side.tree.modules.items() if it.may_quantize] for side in self.sides)
        return frozenset(own if theirs else ())

    def weights_of(self, module: str | None) -> list[WeightDecision]:
        return self._weights_by_module.get(module, [])

    @cached_property
    def _weights_by_module(self) -> dict[str | None, list[WeightDecision]]:
        found: dict[str | None, list[WeightDecision]] = {}
        for decision in (each for of_replica in self.weights.decisions.values() for each in of_replica):
            found.setdefault(decision.module, []).append(decision)
        return found
