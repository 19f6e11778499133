"""What a token takes on from the others, where a module mixes them as attention does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.judges.noise import Noise
from dumpd.comparator.measure.metrics import Measure
from dumpd.store.format.dtypes import Array

_SHARE_OF_SPREAD = 2 / 3
"""Even attention passes on the root mean square of the errors, less what the tokens have in common."""
_USUAL_WORST, _REACH = 2.5, 2.0
"""A token that is further off than that many times the others, as after a tie, moves one by this much of it."""


@dataclass(frozen=True)
class Cached:
    """The errors of the tokens that a module has seen in earlier steps."""

    typical: float = 0.0
    worst: float = 0.0
    squares: float = 0.0
    count: int = 0

    def after(self, inherited: Sequence[Noise], count: int) -> "Cached":
        total = self.count + count
        typical, worst, spread = (
            max((getattr(each, key) for each in inherited), default=0.0) for key in ("typical", "worst", "spread")
        )
        # A step of one token has no median, so the typical error is averaged over the steps.
        typical = min(typical, _USUAL_WORST * self.typical or typical) if count < self.count else typical
        average = (self.typical * self.count + typical * count) / (total or 1)
        return Cached(average, max(self.worst, worst), self.squares + spread**2 * count, total)


@dataclass(frozen=True, eq=False)
class Mixing:
    """Works out how much error each token of one value takes on from the others."""

    cached: Cached
    sequences: Array | None
    """For each of the round's tokens, its sequence. Set only where a token sees no later one."""

    def by_unit(self, inherited: Sequence[Noise], own: Array, made: Measure) -> tuple[Array | float, Array | float]:
        """The error that each unit is expected to take on, and how much more any one may. `own` are the units' own."""
        cached, usual = self.cached, max([self.cached.typical, *(each.typical for each in inherited)])
        spread: Array | float
        worst: Array | float
        # An encoder's tokens have the highest numbers, and all see each other.
        is_causal = self.sequences is not None and made.tokens.size and made.tokens[-1] < len(self.sequences)
        if self.sequences is None or not is_causal or not all(each.has_tokens_of(made) for each in inherited):
            whole = cached.after(inherited, len(own))
            spread, worst = math.sqrt(whole.squares / (whole.count or 1)), whole.worst
        else:
            spread, worst, of_unit = np.zeros(len(own)), np.zeros(len(own)), self.sequences[made.tokens]
            order = np.argsort(of_unit, kind="stable")
            for places in np.split(order, np.flatnonzero(np.diff(of_unit[order])) + 1):
                counts = cached.count + np.arange(1, len(places) + 1)
                spread[places] = np.sqrt((cached.squares + np.cumsum(np.square(own[places]))) / counts)
                worst[places] = np.maximum(np.maximum.accumulate(own[places]), cached.worst)
        reach = _REACH * np.maximum(worst - _USUAL_WORST * usual, 0)
        return np.maximum(_SHARE_OF_SPREAD * spread, cached.typical), reach
