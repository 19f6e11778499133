"""Decides, from statistics alone, whether a trigger's condition holds. A plain state machine."""

import math

from dumpd.protocol.names import counted
from dumpd.protocol.triggers import Trigger
from dumpd.store.dtypes import epsilon
from dumpd.store.records import Entry, Statistics

_MAX_SERIES = 500_000
_MEMORY = 10
"""The history follows about this many times as many steps as it takes to begin judging."""
_LEAST_SPREAD = 0.05
"""Of a statistic's own scale. One that has hardly moved so far must not fire on a tremor."""


class _History:
    """A running mean and variance, which forget slowly."""

    __slots__ = ("count", "mean", "variance")

    def __init__(self) -> None:
        self.count, self.mean, self.variance = 0, 0.0, 0.0

    def add(self, value: float, memory: int) -> None:
        self.count += 1
        share, change = 1 / min(self.count, memory), value - self.mean
        self.mean += share * change
        self.variance = (1 - share) * (self.variance + share * change * change)


class Conditions:
    def __init__(self, trigger: Trigger) -> None:
        self._trigger = trigger
        self._on_nan = not {"nan", "nonfinite"}.isdisjoint(trigger.when)
        self._on_inf = not {"inf", "nonfinite"}.isdisjoint(trigger.when)
        self._followed = [name for name in trigger.when if name not in ("nan", "inf", "nonfinite")]
        self._histories: dict[tuple[object, ...], _History] = {}

    def met_by(self, entry: Entry) -> tuple[str, str] | None:
        """The condition that this tensor meets, and the evidence."""
        if (stats := entry.stats) is None or not entry.selected:
            return None
        if stats.nan and self._on_nan:
            return "nan", f"{entry.name} holds {counted(stats.nan, 'NaN')} among {math.prod(entry.shape):,} values."
        if self._on_inf and (infinite := stats.inf - stats.negative_inf):
            return "inf", f"{entry.name} holds {counted(infinite, 'Inf')} among {math.prod(entry.shape):,} values."
        # Token ids and positions move as they please.
        if self._followed and not entry.recompute and epsilon(entry.dtype or ""):
            for name in self._followed:
                if evidence := self._departure(entry, stats, name):
                    return name, evidence
        return None

    def _departure(self, entry: Entry, stats: Statistics, name: str) -> str | None:
        if stats.norm is None:
            return None
        size = stats.norm / math.sqrt(max(1, math.prod(entry.shape) - stats.inf - stats.nan))
        # A norm grows with the batch, and the root mean square does not.
        value: float = size if name == "norm" else getattr(stats, name)
        series = (entry.name, entry.layer_id, entry.call, name)
        if (history := self._histories.get(series)) is None:
            if len(self._histories) >= _MAX_SERIES:
                return None
            history = self._histories[series] = _History()
        scale = 1.0 if name == "zeros" else max(abs(history.mean), 0.0 if name == "norm" else size)
        spread = max(math.sqrt(history.variance), _LEAST_SPREAD * scale)
        if history.count >= self._trigger.history and abs(value - history.mean) > self._trigger.sigmas * spread:
            what = {"norm": "root mean square", "zeros": "share of zeros"}.get(name, name)
            return (
                f"The {what} of {entry.name} is {value:.4g}. Over the {counted(history.count, 'step')} before, "
                f"it was {history.mean:.4g}, give or take {math.sqrt(history.variance):.2g}."
            )
        history.add(value, _MEMORY * self._trigger.history)
        return None
