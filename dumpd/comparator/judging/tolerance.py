"""How much rounding noise one tensor may have. docs/causes.md has the reasons and the measurements."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.measure.metrics import Measure
from dumpd.comparator.model.thresholds import Predicate
from dumpd.store.dtypes import Array, epsilon

ALWAYS_WRONG = 0.75
"""No rounding gives this much. A row that is zeroed or replaced has an error of 1 or more."""

_BFLOAT16_EPSILON = 2.0**-7
_ANY = 1e300
_ROW_FACTOR = 4
_GROWTH = 3
_MAX_GROWTH = 4


@dataclass(frozen=True, eq=False)
class Tolerance:
    """Limits on relative L2 errors."""

    dtype: str | None
    """The coarsest one that the tensor's value has passed through."""
    typical: float = 0.0
    """For the median token."""
    token: float | Array = 0.0
    """For each token, by its number; or for any."""
    whole: float = math.inf
    predicate: Predicate | None = None

    @classmethod
    def of_the_whole(cls, dtype: str | None, limit: float) -> "Tolerance":
        """For a gradient or an update, of which any one row can cancel to nothing."""
        return cls(dtype, _ANY, _ANY, limit)

    def accepts(self, found: Measure) -> bool:
        if found.mismatches or found.exact:
            return not found.mismatches
        if self.predicate:
            figures = {name: getattr(found, name) for name in ("max_abs", "mean_abs", "rel_l2", "cosine")}
            return self.predicate.holds(rel=found.rel_diff, **figures)
        return self.excess(found) <= 1

    def excess(self, found: Measure) -> float:
        """How many times its limit the worst of its errors is."""
        if not (found.rel_l2 or found.worst_row):
            return 0.0
        if not (self.typical and self.whole):
            return math.inf
        worst = self.token_excess(found).max() if isinstance(self.token, np.ndarray) else found.worst_token / self.token
        return max(found.typical / self.typical, found.error / self.whole, float(worst))

    def token_excess(self, found: Measure) -> Array:
        """For each of its tokens, or for its worst row where it has none."""
        limits = np.asarray(self.token)
        with np.errstate(all="ignore"):
            if not found.tokens.size:
                return np.asarray([found.worst_row / limits.max()])
            is_known = limits.ndim and found.tokens[-1] < len(limits)
            return np.asarray(found.token_errors / (limits[found.tokens] if is_known else limits.max()))


def rounding(dtype: str | None, terms: int = 0) -> float:
    """What one operator adds, that sums over so many terms."""
    spacing = min(epsilon(dtype or "") or 0.0, 4 * _BFLOAT16_EPSILON)
    # 16-bit kernels accumulate in float32, so only their result is rounded.
    return spacing / 2 if spacing > 1e-5 else spacing * max(12, math.sqrt(terms) / 2)


@functools.lru_cache(maxsize=64)
def without_inputs(dtype: str | None, tokens: int | None, earlier: tuple[float, float] = (0.0, 0.0)) -> Tolerance:
    """For a tensor of which it is not known what it was made from. `earlier` are the worst errors that have passed."""
    spacing = epsilon(dtype or "") or 0.0
    floor = 16 * min(spacing, _BFLOAT16_EPSILON) if spacing > 1e-5 else 256 * spacing

    def grown(floor: float, noise: float) -> float:
        # Noise builds up from module to module, and a bug jumps.
        return max(floor, min(_GROWTH * noise, _MAX_GROWTH * floor, ALWAYS_WRONG))

    # With few tokens, as in decoding, a noisy one is not averaged away.
    whole = grown(floor * (1 + 1 / (tokens or math.inf)), earlier[0])
    return Tolerance(dtype, whole, max(whole, grown(_ROW_FACTOR * floor, earlier[1])), whole)


def coarsest(dtypes: Iterable[str | None]) -> str | None:
    return _coarsest(tuple(dtypes))


@functools.lru_cache(maxsize=256)
def _coarsest(dtypes: tuple[str | None, ...]) -> str | None:
    spacings = {dtype: spacing for dtype in dtypes if dtype and (spacing := epsilon(dtype))}
    return max(spacings, key=spacings.__getitem__, default=None)
