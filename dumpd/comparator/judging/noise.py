"""The errors that tensors carry into the modules that use them."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dumpd.comparator.measure.metrics import Measure, median
from dumpd.store.dtypes import Array


@dataclass(frozen=True, eq=False)
class Noise:
    typical: float = 0.0
    worst: float = 0.0
    spread: float = 0.0
    """The root mean square over tokens, which is what averaging over them meets."""
    by_token: Array | None = field(default=None, repr=False)
    """By each token's number. None where any token may have the worst."""

    def of_tokens(self, count: int) -> Array | float:
        if self.by_token is None or len(self.by_token) != count:
            return self.worst
        return np.maximum(self.by_token, self.typical)

    def scaled(self, factor: float) -> "Noise":
        by_token = None if self.by_token is None else self.by_token * factor
        return Noise(self.typical * factor, self.worst * factor, self.spread * factor, by_token)

    def forgetting_tokens(self) -> "Noise":
        return Noise(self.typical, self.worst, self.spread)


NONE, TOTAL = Noise(), Noise(1.0, 1.0, 1.0)


def noise_of(measures: list[Measure], count: int) -> Noise:
    """`count` is that of the step's tokens, where the capture says."""
    typical = max(each.typical for each in measures)
    if without_tokens := [each for each in measures if not each.tokens.size]:
        if any(each.mismatches for each in without_tokens):
            return TOTAL
        return Noise(typical, max(each.worst_row for each in measures), max(each.rel_l2 for each in measures))
    by_token = np.zeros(max(count, *(int(each.tokens[-1]) + 1 for each in measures)), np.float32)
    worst = spread = 0.0
    for each in measures:
        errors = each.token_errors if each.worst_token <= 1 else np.minimum(each.token_errors, 1)
        by_token[each.tokens] = np.maximum(by_token[each.tokens], errors) if worst else errors
        worst = max(worst, min(each.worst_token, 1.0))
        spread = max(spread, math.sqrt(float(errors @ errors) / len(errors)))
    return Noise(min(typical, 1.0), worst, spread, by_token)


def after_cancelling(noise: Noise, source: Measure, made: Measure) -> Noise:
    """Where a sum is smaller than its terms, as when a huge activation is taken back, their errors remain."""
    if noise.by_token is None or not made.token_sizes.all() or not np.array_equal(source.tokens, made.tokens):
        return noise
    by_token, factors = noise.by_token.copy(), np.nan_to_num(source.token_sizes / made.token_sizes, nan=1, posinf=1)
    by_token[made.tokens] *= np.maximum(factors, 1)
    return Noise(noise.typical * max(1.0, median(factors)), float(by_token.max()), noise.spread, by_token)


def of_some_tokens(tokens: Array, count: int) -> Noise:
    """These may be anything from here on."""
    by_token = np.zeros(count, np.float32)
    by_token[tokens] = 1
    return Noise(0.0, 1.0, float(np.sqrt(by_token.mean())), by_token)


def worst_of(noises: Iterable[Noise]) -> Noise:
    return functools.reduce(_worse, noises, NONE)


def _worse(left: Noise, right: Noise) -> Noise:
    if not (left.worst and right.worst):
        return left if left.worst else right
    a, b = left.by_token, right.by_token
    by_token: Array | None
    if a is not None and b is not None and len(a) == len(b):
        by_token = np.maximum(a, b)
    else:
        known, other = (a, right) if a is not None and (b is None or len(a) > len(b)) else (b, left)
        by_token = None if known is None else np.maximum(known, other.worst)
    return Noise(
        max(left.typical, right.typical), max(left.worst, right.worst), max(left.spread, right.spread), by_token
    )
