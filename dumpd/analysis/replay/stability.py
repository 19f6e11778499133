"""Lists the modules that turn rounding-sized noise into much more."""

from dumpd.comparator.judges.calibration import Calibration
from dumpd.comparator.measure.precision import rounding
from dumpd.comparator.model.records import Unstable

_UNSTABLE_GAIN = 4
_MAX_LISTED = 50


def unstable_modules(calibration: Calibration, dtype: str) -> list[Unstable]:
    """Returns the worst module first, each with its worst tensor."""
    worst: dict[str, Unstable] = {}
    for name, seen in sorted(calibration.tensors.items(), key=lambda item: -item[1].typical):
        if (gain := seen.typical / rounding(dtype)) > _UNSTABLE_GAIN and seen.module is not None:
            worst.setdefault(seen.module, Unstable(seen.module, name, seen.typical, round(gain, 1)))
    return list(worst.values())[:_MAX_LISTED]
