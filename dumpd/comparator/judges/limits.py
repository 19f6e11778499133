"""How much error a value may have, and how a measure is held against that. docs/verdicts.md gives the reasons."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumpd.comparator.judges.mixing import Mixing
from dumpd.comparator.judges.noise import Noise
from dumpd.comparator.measure.metrics import Measure, median
from dumpd.comparator.measure.precision import model_rounding
from dumpd.store.format.dtypes import Array

MOST_TYPICAL, MOST_OF_A_TOKEN = 0.35, 0.45
"""A doubled value has an error of 0.5, so no limit may be as wide as that."""

_TOKEN_FACTOR = 4
_GROWTH, _MOST_GROWTH = 3, 4


@dataclass(frozen=True, eq=False)
class Limit:
    """How much error a value may have.

    A unit is a token or, where tokens are not known, a row. Its gain is its error over the error expected of it.
    """

    dtype: str | None
    """The coarsest one that the value has passed through."""
    gain: float = math.inf
    """The most gain that the median unit may have."""
    token_gain: float = math.inf
    """The most gain that any one unit may have."""
    own: float = 1.0
    """The part of the expected error that is not inherited. With nothing else set, the gains are plain errors."""
    inherited: Sequence[Noise] = ()
    mixing: Mixing | None = None
    whole: float = math.inf
    """The most error that the whole tensor may have."""
    aside: Array | None = None
    """The numbers of the tokens that are not held to it."""

    @functools.cached_property
    def expected(self) -> float:
        """In the median unit."""
        cached = self.mixing.cached.typical if self.mixing else 0.0
        return math.hypot(max([cached, *(each.typical for each in self.inherited)]), self.own)

    @property
    def typical(self) -> float:
        return min(self.gain * self.expected, self.whole)

    def without(self, tokens: Array) -> "Limit":
        """The same for the other tokens."""
        return replace(self, aside=tokens if self.aside is None else np.union1d(self.aside, tokens), whole=math.inf)

    def is_counted(self, found: Measure) -> Array:
        is_alive = found.sizes > 0
        return (
            is_alive & ~np.isin(found.tokens, self.aside) if self.aside is not None and found.tokens.size else is_alive
        )

    def median_gain(self, found: Measure) -> float:
        return median((found.errors / self._by_unit(found, at_most=False)[0])[self.is_counted(found)])

    def unit_gains(self, found: Measure) -> Array:
        """Each unit's gain, beyond what the worst of the others may have passed on to it."""
        expected, reach = self._by_unit(found, at_most=True)
        return np.asarray(np.where(self.is_counted(found), np.maximum(found.errors - reach, 0) / expected, 0))

    def unit_excess(self, found: Measure) -> Array:
        """How many times its limit each unit's error is."""
        return self.unit_gains(found) / self.token_gain

    def excess(self, found: Measure) -> float:
        """How many times its limit the worst of its errors is."""
        if found.mismatches or found.is_equal:
            return math.inf if found.mismatches else 0.0
        whole = found.error / self.whole if self.whole else math.inf
        if math.isinf(self.token_gain):
            return whole
        # No unit is expected to have less than the median one, so this spares most values the work by unit.
        bound = max(found.median_error / self.gain, found.worst_error / self.token_gain) / self.expected
        if bound > 1:
            bound = max(self.median_gain(found) / self.gain, float(self.unit_excess(found).max()))
        return max(whole, bound)

    def accepts(self, found: Measure) -> bool:
        return self.excess(found) <= 1

    def _by_unit(self, found: Measure, *, at_most: bool) -> tuple[Array, Array | float]:
        inherited = np.zeros(len(found.errors))
        for each in self.inherited:
            np.maximum(inherited, each.by_unit(found, at_most=at_most, mixes=self.mixing is not None), out=inherited)
        floor, reach = self.mixing.by_unit(self.inherited, inherited, found) if self.mixing else (0.0, 0.0)
        return np.hypot(np.maximum(inherited, floor), self.own), reach


def whole_limit(dtype: str | None, error: float) -> Limit:
    """A limit on the whole alone. It suits a gradient or an update, in which any one row can cancel to nothing."""
    return Limit(dtype, whole=error)


@functools.lru_cache(maxsize=64)
def fixed_limit(dtype: str | None, tokens: int | None, earlier: tuple[float, float] = (0.0, 0.0)) -> Limit:
    """The limit where inputs are unknown. `earlier` are the worst errors of a whole and of a unit that agreed."""

    def grown(floor: float, noise: float) -> float:
        # Noise builds up from module to module, and a bug jumps.
        return max(floor, min(_GROWTH * noise, _MOST_GROWTH * floor))

    # With few tokens, as in decoding, a noisy one is not averaged away.
    whole = grown(model_rounding(dtype) * (1 + 1 / (tokens or math.inf)), earlier[0])
    token = grown(min(_TOKEN_FACTOR * model_rounding(dtype), MOST_OF_A_TOKEN), earlier[1])
    return Limit(dtype, whole, max(whole, token), whole=whole)
