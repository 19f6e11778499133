"""Gives a tensor the tolerance that its inputs' errors and its kind of operator allow."""

import math
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.judging.calibration import Seen
from dumpd.comparator.judging.lineage import Origin
from dumpd.comparator.judging.noise import Noise
from dumpd.comparator.judging.tolerance import ALWAYS_WRONG, Tolerance
from dumpd.comparator.measure.metrics import Measure, median

# How many times the error of its inputs and its own rounding the median token may have.
_SIMPLE_GAIN = 3.5
_LEAF_GAINS = {"simple": _SIMPLE_GAIN, "norm": _SIMPLE_GAIN, "activation": 6.0}
_OWN_CODE_GAIN = 4.0
_UNKNOWN_GAIN = 8.0
_PASSING_ON_GAIN = 1.3
_LEAST_GAIN = 1.5
_TOKEN_GAIN = 2.0
"""On top of that, for any one token. Where tokens meet it is larger."""
_MIXING_TOKEN_GAIN = 3.0
_SCORE_GAIN = 1.5
_CALIBRATED_GAIN = 2.2
_CALIBRATED_TOKEN_GAIN = 3.5
_MAX_TYPICAL = 0.4
_MAX_ROUNDINGS = 4096
_TIED = 0.1


@dataclass(frozen=True)
class Given:
    """What is known of a tensor before its own error is looked at."""

    dtype: str | None
    rounding: float
    inherited: Noise
    origin: Origin
    seen: Seen | None
    token_count: int

    @property
    def is_calibrated(self) -> bool:
        return self.seen is not None and self.seen.typical > self.rounding / 4


def tolerance_for(given: Given, found: Measure, *, has_ceiling: bool = True) -> Tolerance:
    """Without a ceiling, it is all that the inputs explain, however wrong they are."""
    origin, inherited = given.origin, given.inherited
    mixes = origin.kind in ("attention", "mixing") and not origin.passed_on
    gain, token_gain = gain_of(origin), _MIXING_TOKEN_GAIN if mixes else _TOKEN_GAIN
    given_tokens = np.asarray(inherited.worst if mixes else inherited.of_tokens(given.token_count))
    # After a tie in routing a token may be anything, and where tokens meet it moves the others.
    own_tokens = median(given_tokens[found.tokens]) if given_tokens.ndim and found.tokens.size else 0.0
    typical = math.hypot(max(inherited.typical, own_tokens, inherited.spread * mixes / 2), given.rounding)
    by_token = np.hypot(given_tokens, given.rounding)
    limit, token_limits = gain * typical, gain * token_gain * by_token
    if has_ceiling:
        # A bug that adds a little in every module must not pass as noise for ever.
        ceiling = min(_MAX_TYPICAL, _MAX_ROUNDINGS * given.rounding)
        limit = limit if inherited.worst > _TIED else min(limit, ceiling)
        token_limits = np.where(by_token > _TIED, token_limits, np.minimum(token_limits, ALWAYS_WRONG))
    # A clean run shows what this very operator does, unless it differed in nothing here.
    if (seen := given.seen) and given.is_calibrated and not origin.passed_on:
        limit = typical * max(_LEAST_GAIN, _CALIBRATED_GAIN * seen.gain)
        token_limits = np.maximum(
            token_limits * _CALIBRATED_TOKEN_GAIN * seen.token_excess, _TOKEN_GAIN * _LEAST_GAIN * by_token
        )
        token_limits = np.maximum(token_limits, _TOKEN_GAIN * limit)
    token_limits = np.maximum(token_limits, limit)
    # The median of a few tokens is nearly as noisy as one of them.
    limit *= (median(token_limits) / limit) ** (1 / max(1, found.rows))
    return Tolerance(given.dtype, limit, token_limits if token_limits.ndim else float(token_limits))


def gain_of(origin: Origin) -> float:
    if origin.passed_on:
        return _PASSING_ON_GAIN
    if origin.kind == "attention":
        gain = _UNKNOWN_GAIN * 2 if origin.is_leaf else max(_SIMPLE_GAIN, 1 + _SCORE_GAIN * _score_size(origin))
    elif origin.kind == "softmax":
        gain = max(_UNKNOWN_GAIN, _SIMPLE_GAIN * _score_size(origin))
    elif origin.is_leaf:
        gain = _LEAF_GAINS.get(origin.kind, _UNKNOWN_GAIN)
    else:
        gain = _OWN_CODE_GAIN
    return gain * (2 if origin.is_partial else 1)


def _score_size(origin: Origin) -> float:
    """How large attention's scores may be. A softmax turns their absolute error into a relative one."""
    # Queries and keys are among the results of attention's children, or both in one.
    kind = "input" if origin.kind == "softmax" else "output"
    terms = [each.finding for each in origin.sources if each.pair.entry.kind == kind]
    sizes = sorted(each.worst.measure.size for each in terms if each)[-2:] or [0.0]
    return sizes[-1] * (1 if origin.kind == "softmax" else sizes[0])
