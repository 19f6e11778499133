"""Counts flipped choices, and holds their number against what the scores' errors explain."""

import math
from collections import defaultdict

from dumpd.comparator.judges.choices.routers import Routers
from dumpd.comparator.model.names import in_any_layer

FLIP_RATE = 3.0
"""Of each pick, per unit of the scores' relative error. Normally distributed scores give 0.7 to 1.5."""
UNLIKELY = 5e-4

Count = tuple[float, float]
"""Flips, and how many were expected."""


class FlipCount:
    """The flips of a whole capture, so that decoding is judged as a prefill is."""

    def __init__(self) -> None:
        self._totals: dict[str, Count] = defaultdict(lambda: (0.0, 0.0))
        self._latest: dict[str, Count] = defaultdict(lambda: (0.0, 0.0))
        """Since they were last no more than expected, so that a clean prefill does not dilute a fault in decoding."""
        self._tries = 0
        self._seen: set[tuple[str, int]] = set()
        self.routers = Routers()

    def is_repeated(self, name: str, errors: bytes) -> bool:
        """Whether these tokens came before, error for error. A request that is sent again flips again."""
        is_seen = (key := (name, hash(errors))) in self._seen
        self._seen.add(key)
        return is_seen

    def add(self, name: str, flips: float, expected: float) -> Count | None:
        """Returns the count so far, for this module or for those of all layers, once the flips are too many."""
        self._tries += 1
        counts = []
        for key in dict.fromkeys((name, in_any_layer(name))):
            self._totals[key] = total = self._totals[key][0] + flips, self._totals[key][1] + expected
            latest = self._latest[key][0] + flips, self._latest[key][1] + expected
            self._latest[key] = latest if latest[0] > latest[1] else (0.0, 0.0)
            counts += [(total, 1), (latest, self._tries)]
        return next((count for count, tries in counts if flips and not is_plausible(*count, tries)), None)


def is_plausible(flips: float, expected: float, tries: int = 1) -> bool:
    """Whether chance can give so many, by the tail of a Poisson distribution."""
    if flips <= expected or not expected:
        return flips <= expected
    log_chance = flips * math.log(expected) - expected - math.lgamma(flips + 1)
    return log_chance - math.log(1 - expected / (flips + 1)) >= math.log(UNLIKELY / tries)
