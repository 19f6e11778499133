"""The errors that values carry into what is made from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dumpd.comparator.measure.metrics import Measure
from dumpd.store.format.dtypes import Array

_CANCELLED = 4
"""A sum has cancelled a term's peak if its own is this many times smaller."""


@dataclass(frozen=True, eq=False)
class Noise:
    """How much error one value carries into what is computed from it, as relative L2 errors."""

    typical: float = 0.0
    worst: float = 0.0
    measures: Sequence[Measure] = ()
    """Where these are known, they say which unit has which error. Otherwise any may have the worst."""
    coefficient: float = 0.0
    """Set for a term of a sum, whose error remains where its value cancels."""

    @classmethod
    def of(cls, measures: Sequence[Measure]) -> "Noise":
        typical, worst = max(each.median_error for each in measures), max(each.worst_error for each in measures)
        return cls(min(typical, 1.0), min(worst, 1.0), measures)

    @cached_property
    def spread(self) -> float:
        """The root mean square over units, which is what averaging over them meets."""
        errors = (np.minimum(each.errors, 1) for each in self.measures if each.worst_error)
        return max((math.sqrt(float(each @ each) / len(each)) for each in errors), default=self.typical)

    def has_tokens_of(self, made: Measure) -> bool:
        """Whether it says of each of that value's tokens what error it has."""
        is_flat = not self.measures and self.worst <= self.typical
        return is_flat or (bool(self.measures) and all(np.array_equal(it.tokens, made.tokens) for it in self.measures))

    def by_unit(self, made: Measure, *, at_most: bool, mixes: bool) -> Array | float:
        """For each unit of a value that is made from it. `at_most` allows for a normalization of small units.

        Where it is not known which unit feeds which, any may inherit the worst, unless `mixes` accounts for that.
        """
        unknown = self.worst if at_most and not mixes else self.typical
        if not (self.measures and self.worst):
            return unknown
        found = np.full(len(made.errors), self.typical, np.float32)
        for source in (each for each in self.measures if each.worst_error):
            if (at := _same_units(source, made)) is None:
                np.maximum(found, unknown, out=found)
                continue
            errors = np.minimum((source.own_errors if at_most and not self.coefficient else source.errors)[at[0]], 1)
            if self.coefficient:
                sizes = np.hypot(source.sizes[at[0]], _cancelled(source, made) if at_most else 0.0)
                share = abs(self.coefficient) * sizes / np.maximum(made.sizes[at[1]], 1e-30)
                errors = np.maximum(errors, self.typical) * np.clip(share, 1, 1e4)
            found[at[1]] = np.maximum(found[at[1]], errors)
        return found


NO_NOISE, ANY_NOISE = Noise(), Noise(1.0, 1.0)


def flat_noise(error: float) -> Noise:
    return Noise(error, error) if error else NO_NOISE


def _cancelled(term: Measure, total: Measure) -> float:
    """Sizes may leave out a massive activation. Its error remains where a sum cancels it, as a last layer does."""
    return term.peak if term.peak > _CANCELLED * total.peak else 0.0


def _same_units(source: Measure, made: Measure) -> tuple[Array | slice, Array | slice] | None:
    """The places of the units that both have, in each. None where their units are of different kinds."""
    if not (source.tokens.size and made.tokens.size):
        return (slice(None), slice(None)) if len(source.errors) == len(made.errors) else None
    if len(source.tokens) == len(made.tokens) and source.tokens[-1] == made.tokens[-1]:
        return slice(None), slice(None)
    _, ours, theirs = np.intersect1d(source.tokens, made.tokens, assume_unique=True, return_indices=True)
    return ours, theirs
