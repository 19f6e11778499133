"""Decides, from statistics alone, whether a trigger's condition holds."""

import math

from dumpd.core.wording import counted
from dumpd.protocol.triggers import Trigger
from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.non_finite import FINITE, is_a_view, non_finite_in, statistics_of_number
from dumpd.store.format.records import Entry, Statistics
from dumpd.store.format.roles import last_word
from dumpd.store.format.statistics import count_of

_MAX_SERIES = 500_000
_MASKED_BELOW = -9000.0
_MEMORY = 10
"""The running mean remembers about this many times the number of steps that the trigger's `history` asks for."""
_USUAL_FURTHEST = 2.5
"""How many standard deviations a short history's furthest value usually lies from its mean. Activations have heavy
tails, so that value bounds the spread where the variance understates it."""
_LEAST_SPREADS = {"min": 0.5, "max": 0.5, "mean": 0.05, "norm": 0.05, "zeros": 0.05}
"""The least spread that is assumed, as a share of the statistic's scale, so that a steady statistic does not fire on a
tiny change. Extremes get more, since a single element sets them."""
_LEAST_SPREADS_OF_GRADIENTS = {**_LEAST_SPREADS, "min": 4.0, "max": 4.0, "mean": 1.0, "norm": 1.0}
"""In healthy training, one batch took a gradient's norm to 5 times the usual, and its extremes to 12."""


class _History:
    """A running mean and variance, which forget slowly."""

    __slots__ = ("count", "furthest", "mean", "size", "variance")

    def __init__(self) -> None:
        self.count, self.mean, self.variance, self.furthest = 0, 0.0, 0.0, 0.0
        self.size = 0.0
        """The tensor's usual root mean square."""

    def add(self, value: float, size: float, memory: int) -> None:
        self.count += 1
        share, change = 1 / min(self.count, memory), value - self.mean
        self.furthest = max(self.furthest * (1 - share / _MEMORY), abs(change) * (self.count > 1))
        self.mean += share * change
        self.size += share * (size - self.size)
        self.variance = (1 - share) * (self.variance + share * change * change)


class TriggerConditions:
    """Keeps a history of each tensor's statistics, and checks new ones against the trigger's conditions."""

    def __init__(self, trigger: Trigger) -> None:
        self.is_full = False
        """Whether a tensor went unwatched, for want of room for its history."""
        self._trigger = trigger
        self._on_nan = not {"nan", "nonfinite"}.isdisjoint(trigger.when)
        self._on_inf = not {"inf", "nonfinite"}.isdisjoint(trigger.when)
        self._followed = [name for name in trigger.when if name not in ("nan", "inf", "nonfinite")]
        self._histories: dict[tuple[object, ...], _History] = {}

    def met_by(self, entry: Entry) -> tuple[str, str] | None:
        """Gives the condition that this tensor meets, with the evidence, or None."""
        if not entry.selected:
            return None
        if (found := non_finite_in(entry, stats := entry.stats)) is not FINITE:
            condition = "nan" if found.nan and self._on_nan else "inf" if found.inf and self._on_inf else None
            if condition and stats is None:
                return condition, f"{entry.name} holds {found}."
            if condition:
                return condition, f"{entry.name} holds {found} among {counted(math.prod(entry.shape), 'value')}."
        if self._followed and (stats := stats or statistics_of_number(entry)) and _has_a_history(entry, stats):
            for name in self._followed:
                if evidence := self._departure(entry, stats, name):
                    return name, evidence
        return None

    def _departure(self, entry: Entry, stats: Statistics, name: str) -> str | None:
        if stats.norm is None:
            return None
        size = stats.norm / math.sqrt(max(1, count_of(entry) - stats.inf - stats.nan))
        # A norm grows with the batch, and the root mean square does not.
        value: float = size if name == "norm" else getattr(stats, name)
        # A prompt is unlike a decoded token, so shapes of different magnitudes have different histories.
        series = (entry.name, entry.layer_id, entry.call, name, *map(int.bit_length, entry.shape))
        if (history := self._histories.get(series)) is None:
            if len(self._histories) >= _MAX_SERIES:
                self.is_full = True
                return None
            history = self._histories[series] = _History()
        scale = 1.0 if name == "zeros" else max(abs(history.mean), history.size)
        least = (_LEAST_SPREADS_OF_GRADIENTS if entry.kind == "grad" else _LEAST_SPREADS)[name]
        spread = max(math.sqrt(history.variance), history.furthest / _USUAL_FURTHEST, least * scale)
        if history.count >= self._trigger.history and abs(value - history.mean) > self._trigger.sigmas * spread:
            what = {"norm": "root mean square", "zeros": "share of zeros"}.get(name, name)
            return (
                f"The {what} of {entry.name} is {value:.4g}. Over {counted(history.count, 'like step')} before, "
                f"it was {history.mean:.4g}, give or take {math.sqrt(history.variance):.2g}."
            )
        history.add(value, size, _MEMORY * self._trigger.history)
        return None


def _has_a_history(entry: Entry, stats: Statistics) -> bool:
    """Whether past values predict this one. Those of token ids, positions and masks do not."""
    if not entry.is_tensor:
        return isinstance(entry.value, float)
    is_masked = stats.negative_inf or (stats.max == 0 and (stats.min or 0) <= _MASKED_BELOW)
    is_mask = is_masked or (entry.kind == "input" and "mask" in last_word(entry.alias or entry.name))
    return bool(epsilon(entry.dtype or "")) and not (entry.recompute or is_mask or is_a_view(entry))
