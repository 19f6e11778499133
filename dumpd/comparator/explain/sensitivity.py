"""What a verdict allowed for: how small a bug it could have seen, and which ties it let pass."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from dumpd.comparator.align.tokens.locating import place_of, steps_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.limits import MOST_OF_A_TOKEN, MOST_TYPICAL
from dumpd.comparator.model.records import DetectionLimit, NearTie
from dumpd.core.wording import counted, listing

_MAX_TIES = 100
_BINS_PER_DOUBLING = 8
_SURE = 20
"""How many times its limit an error must be, for a tensor's statistics to show it nine times in ten."""


class Sensitivity:
    """Gathers the limits and the ties of all rounds, and turns them into the detection limit."""

    def __init__(self, *, is_quantized: bool) -> None:
        self._most = 1.0 if is_quantized else MOST_TYPICAL
        self.tied: set[object] = set()
        """The target's tokens that a tie has excused."""
        self.near_ties: list[NearTie] = []
        self._choices = 0
        self._typical: Counter[int] = Counter()
        self._token: Counter[int] = Counter()
        self._gradient: Counter[int] = Counter()

    def add(self, result: Result, round: Round) -> None:
        decision, tensor, limit = result.decision, result.tensor, result.decision.limit
        if decision.differs:
            return
        if decision.tokens is not None and tensor and (tokens := tensor.worst.tokens):
            self._choices += len(decision.tokens)
            self.tied.update((round.place, number) for number in decision.tokens.tolist())
            steps = np.array(steps_of(round, decision.tokens.tolist()))
            for step in np.unique(steps)[: _MAX_TIES - len(self.near_ties)].tolist():
                sequences, positions = place_of(round, tokens, decision.tokens[steps == step].tolist())
                self.near_ties.append(NearTie(result.record.name, step, positions, sequences))
        if limit is None or not limit.typical or not (decision.is_measured_alike or result.measurement.reading):
            return
        if result.entry.kind == "grad":
            self._gradient[_bin(limit.whole)] += 1
        elif result.entry.kind not in ("param", "optimizer"):
            # No error beyond these ceilings passes, however wide a limit is.
            self._typical[_bin(min(limit.typical, self._most))] += 1
            if tensor:
                self._token[_bin(min(limit.token_gain * limit.expected, max(self._most, MOST_OF_A_TOKEN)))] += 1

    @property
    def limit(self) -> DetectionLimit | None:
        if not self._typical:
            return None
        return DetectionLimit(
            _median(self._typical), _value(max(self._typical)), _median(self._token) if self._token else math.inf
        )

    @property
    def limit_in_words(self) -> str | None:
        if (limit := self.limit) is None:
            return None
        if not self._token:
            return (
                f"Detection limit: a relative L2 error above {limit.typical:.2g} can show in a typical tensor, and "
                f"above {limit.worst:.2g} in any. One that changes no norm or mean may take {_SURE} times that."
            )
        return (
            f"Detection limit: a relative L2 error above {limit.typical:.2g} shows in a typical tensor, above "
            f"{limit.worst:.2g} in any, and above {limit.one_token:.2g} in a single token. Less passes as rounding."
        )

    def lines(self) -> Iterator[str]:
        yield from filter(None, [self.limit_in_words])
        if self._gradient:
            yield f"In a typical gradient, a relative L2 error above {_median(self._gradient):.2g} shows."
        if self.near_ties:
            yield (
                f"Near-ties in top-k flipped within noise, which is no bug: {counted(self._choices, 'choice')} in "
                f"{listing(dict.fromkeys(each.name for each in self.near_ties), 2)}. Those tokens differ from there on."
            )


def _bin(limit: float) -> int:
    return math.ceil(math.log2(limit) * _BINS_PER_DOUBLING)


def _value(bin: int) -> float:
    return float(f"{2 ** (bin / _BINS_PER_DOUBLING):.2g}")


def _median(bins: Counter[int]) -> float:
    left = bins.total() / 2
    return next(_value(bin) for bin in sorted(bins) if (left := left - bins[bin]) <= 0)
