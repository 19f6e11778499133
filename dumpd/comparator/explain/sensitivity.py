"""What a verdict allowed for: how small a bug it could have seen, and which ties it let pass."""

import math
from collections import Counter
from collections.abc import Iterator

from dumpd.comparator.align.tokens.locating import place_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.metrics import median
from dumpd.comparator.model.records import DetectionLimit, NearTie
from dumpd.comparator.results import Result
from dumpd.protocol.wording import counted, listing

_MAX_TIES = 100
_BINS_PER_DOUBLING = 8


class Sensitivity:
    def __init__(self) -> None:
        self.near_ties: list[NearTie] = []
        self._tied_tokens = 0
        self._typical: Counter[int] = Counter()
        self._token: Counter[int] = Counter()
        self._gradient: Counter[int] = Counter()

    def add(self, result: Result, round: Round) -> None:
        if (finding := result.finding) is None or result.record.status != "passed":
            return
        if result.ties is not None and len(result.ties) and (tokens := finding.worst.tokens):
            self._tied_tokens += len(result.ties)
            sequences, positions = place_of(round, tokens, result.ties.tolist())
            tie = NearTie(result.record.name, result.record.location.step, positions, sequences)
            self.near_ties += [tie] * (len(self.near_ties) < _MAX_TIES)
        tolerance, entry = finding.tolerance, result.pair.entry
        if tolerance.typical and not (tolerance.predicate or entry.kind in ("param", "grad", "optimizer")):
            self._typical[_bin(tolerance.typical)] += 1
            self._token[_bin(min(1.0, median(tolerance.token)))] += 1
        elif entry.kind == "grad" and 0 < tolerance.whole < math.inf and not tolerance.predicate:
            self._gradient[_bin(tolerance.whole)] += 1

    @property
    def limit(self) -> DetectionLimit | None:
        if not self._typical:
            return None
        return DetectionLimit(_median(self._typical), _value(max(self._typical)), _median(self._token))

    def lines(self) -> Iterator[str]:
        if limit := self.limit:
            yield (
                f"Detection limit: a relative L2 error above {limit.typical:.2g} shows in a typical tensor, above "
                f"{limit.worst:.2g} in any, and above {limit.one_token:.2g} in a single token. Less passes as rounding."
            )
        if self._gradient:
            yield f"In a typical gradient, a relative L2 error above {_median(self._gradient):.2g} shows."
        if self.near_ties:
            yield (
                f"Near-ties in top-k flipped within noise, which is no bug: {counted(self._tied_tokens, 'choice')} in "
                f"{listing(dict.fromkeys(each.name for each in self.near_ties), 2)}. Those tokens differ from there on."
            )


def _bin(limit: float) -> int:
    return math.ceil(math.log2(limit) * _BINS_PER_DOUBLING)


def _value(bin: int) -> float:
    return float(f"{2 ** (bin / _BINS_PER_DOUBLING):.2g}")


def _median(bins: Counter[int]) -> float:
    left = bins.total() / 2
    return next(_value(bin) for bin in sorted(bins) if (left := left - bins[bin]) <= 0)
