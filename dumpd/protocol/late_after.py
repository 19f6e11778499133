"""Parses `late_after`, the seconds after which /diagnose counts a rank as late for a collective."""

import math

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened

EVERY_GROUP = "*"


def read_thresholds(words: list[str]) -> dict[str, float]:
    """The seconds for each process group, from words such as `0.5` and `tp=0.02`."""
    thresholds = {}
    for word in words:
        group, _, number = word.rpartition("=")
        try:
            seconds = float(number)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise InvalidValueError(
                f"'late_after' cannot be {shortened(word)}. Give seconds above 0, as 0.5, or tp=0.02 for one group."
            )
        thresholds[group or EVERY_GROUP] = seconds
    return thresholds
