"""Tells weights that were rounded to 8 bits or fewer, and how far that usually took them in this pair of runs."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from dumpd.comparator.measure.weight_layouts import Pairing
from dumpd.comparator.pairing.weights import ReplicaWeights, Weight
from dumpd.store.format.fingerprints import Fingerprint

_NARROW = ("int8", "uint8", "int32", "float8", "float4", "qint", "quint", "bits")
"""int32 holds packed values."""
_REPEATS = 0.0022
"""Neighbours in bfloat16 are equal about once in 1,000 times, and in int8 at least once in 255."""
_INT8_ERROR, _FLOAT8_ERROR, _INT4_ERROR = 0.01, 0.03, 0.12
_INT8_PEAK = 127
_PEERS = 3.0
_ERROR_PER_REPEAT = 4.0
"""On an even grid the relative error is about the chance of a repeat. In float8 it is twice that."""


def is_narrow(shard: Fingerprint) -> bool:
    return not shard.is_vector and shard.dtype.startswith(_NARROW)


def is_in_codes(weight: Weight) -> bool:
    """Its sums are of quantized values, with no scale to turn them back into numbers."""
    return is_narrow(weight.first) and not all(shard.scale for shard in weight.shards)


def stores_fewer_bits(baseline: ReplicaWeights, target: ReplicaWeights) -> bool:
    """Whether the target keeps quantized matrices where the baseline has none, in more than a stray module."""
    theirs, own = (_narrow_by_module(each) for each in (baseline, target))
    narrowed = sum(1 for module, is_held_narrow in own.items() if is_held_narrow and theirs.get(module) is False)
    return narrowed >= max(len(theirs) / 10, 1 if len(theirs) < 3 else 2)


def _narrow_by_module(weights: ReplicaWeights) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for name, weight in weights.by_name.items():
        if not weight.first.is_vector:
            module = name.removesuffix(weight.first.key)
            found[module] = found.get(module, False) or is_narrow(weight.first)
    return found


def nominal_error(own: Weight, other: Weight | None) -> float:
    """For storage that cannot be lined up. Bytes hold two values each unless there are as many as the other has."""
    if own.first.dtype.startswith("float8"):
        return _FLOAT8_ERROR
    is_unpacked = own.first.dtype in ("int8", "qint8") or (other is not None and other.first.shape == own.first.shape)
    if not is_unpacked:
        return _INT4_ERROR
    # A byte may hold one code of fewer bits. Zero points are small too, and the other run has none.
    peak = max(shard.peak for shard in own.shards) if other is not None and is_in_codes(own) else 0.0
    return min(_INT8_ERROR * max(1.0, _INT8_PEAK / peak), _INT4_ERROR) if peak else _INT8_ERROR


def repeats_of(weight: Weight) -> float:
    return max(shard.repeats for shard in weight.shards)


def is_on_a_grid(*weights: Weight) -> bool:
    """Whether either takes few distinct values, as noise or further training would not leave it."""
    return any(is_narrow(each.first) or repeats_of(each) >= _REPEATS for each in weights)


def is_coarser(baseline: Weight, target: Weight) -> bool:
    """Whether one is on a grid that the other is not on."""
    fewer, more = sorted(map(repeats_of, (baseline, target)))
    return is_narrow(baseline.first) or is_narrow(target.first) or more >= max(_REPEATS, 1.5 * fewer)


@dataclass(frozen=True)
class UsualError:
    """The medians over the matrices that differ by more than their dtypes explain."""

    relative: float
    per_peak: float
    """Where a whole matrix shares one scale, its error goes with its largest element."""

    @classmethod
    def among(cls, matrices: Iterable[tuple[Weight, Pairing]]) -> "UsualError":
        errors = [(pairing.distance.residual, _crest(weight, pairing)) for weight, pairing in matrices] or [(0.0, 1.0)]
        return cls(statistics.median_low(each for each, _ in errors), statistics.median_low(a / b for a, b in errors))

    def limit(self, baseline: Weight, target: Weight, pairing: Pairing) -> float:
        """The most error that rounding explains in this matrix: by the others', or by the grid that it is on."""
        by_peers = _PEERS * max(self.relative, self.per_peak * _crest(baseline, pairing))
        return max(by_peers, _ERROR_PER_REPEAT * abs(repeats_of(baseline) - repeats_of(target)))


def _crest(weight: Weight, pairing: Pairing) -> float:
    return max(1.0, max(shard.peak for shard in weight.shards) / (pairing.baseline.size or 1))
