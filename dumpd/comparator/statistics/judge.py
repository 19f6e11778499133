"""Goes through a round in execution order, and decides which distances are rounding.

A tensor fails only where no clean run could give its statistics. Where one might, it becomes a gap.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.lineage import Tree, maker_of
from dumpd.comparator.judging.precision import Precision
from dumpd.comparator.judging.tolerance import rounding, without_inputs
from dumpd.comparator.model.operators import in_any_layer, is_router, kind_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.model.thresholds import Predicate
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.statistics.distance import own_rounding
from dumpd.comparator.statistics.outcomes import Outcome
from dumpd.comparator.statistics.readings import Reading
from dumpd.errors import InvalidValueError
from dumpd.store.dtypes import epsilon
from dumpd.store.records import Entry
from dumpd.store.roles import last_word

_COARSE = 1e-5
_PLAIN_ROUNDINGS = 3
_GROWTH = 4
_JUMP_GAIN = 14
"""Times the worst error so far. Clean runs of seven architectures reached 4. From half of it on, a tensor is a gap."""
_SCORE_GAIN = 4
_NEGLIGIBLE = 8
_IN_DOUBT = 'different, but {}, and statistics cannot tell that from a bug. Capture with "mode": "tensors"'
_TIE = _IN_DOUBT.format("a near-tie in a top-k choice may have flipped")
_PADDING = _IN_DOUBT.format("perhaps only in its padding")
_SWAMPED = _IN_DOUBT.format("attention's scores are so large that rounding alone can do that")
_JUMP = _IN_DOUBT.format("only by a few times the rounding before it")
_DRIFT = _IN_DOUBT.format("rounding has built up to about as much")


class Judge:
    def __init__(self, sides: tuple[Side, Side], options: Options, noise: Mapping[str, float]) -> None:
        """`noise` has, for names in any layer, the largest error of a run that is known to be clean."""
        self.precision, self.noise = Precision(*sides), noise
        manifests = [rank.manifest for side in sides for each in side.replicas for rank in each.ranks]
        self.is_filtered = bool(options.filter) or any(manifest.settings.get("filter") for manifest in manifests)
        self.tree = Tree(*sides, is_filtered=self.is_filtered)
        self.is_set_up_alike = all(
            (each.setup, each.size) == (manifests[0].setup, manifests[0].size) for each in manifests
        )
        self.rules = [(rule.match, Predicate(rule.predicate)) for rule in options.diff_threshold or ()]
        if any("_abs" in predicate.text for _, predicate in self.rules):
            raise InvalidValueError("Statistics do not show max_abs or mean_abs. Use rel, rel_l2 or cosine.")
        self.drift = 0.0
        """The worst error among gradients so far. An optimizer turns it into a difference between the weights."""
        self.doubt: str | None = None
        """Why failures prove nothing from here on. A cache or the weights carry that into later steps."""
        self.negligible: set[str] = set()
        self.coarse_error = 0.0
        """The worst that has passed as rounding in 16 bits or fewer. Statistics of most bugs are as near as that."""

    def judge(self, outcomes: Sequence[Outcome], round: Round) -> None:
        self.negligible |= _negligible_weights(outcomes)
        judge = _RoundJudge(self, round)
        for outcome in outcomes:
            if outcome.readings:
                judge.decide(outcome)


class _RoundJudge:
    def __init__(self, judge: Judge, round: Round) -> None:
        self._judge, self._tokens = judge, round.token_count
        padded = (batch for batch in round.target_batches if not batch.is_real.all())
        self._padding: dict[tuple[int, ...], float] = {batch.grid: 1 - batch.is_real.mean() for batch in padded}
        """Its share of the tokens, by the batch's rows and columns."""
        self._has_equal_ids = round.by_rows().has_equal_ids
        self._noise = judge.drift
        self._activations: str | None = None
        self._has_failed = False
        self._sizes: dict[str | None, list[float]] = defaultdict(list)
        """Of what each module's children have returned."""
        self._given: set[str | None] = set()
        self._has_attended = False
        self._score_size: float | None = None
        """Set from where attention has mixed tokens, until a fingerprint has shown what that did."""

    def decide(self, outcome: Outcome) -> None:
        entry, judge = outcome.pair.entry, self._judge
        dtype = judge.precision.of(outcome.pair, self._activations)
        self._follow_attention(entry)
        outcome.limit = limit = self._limit(outcome, dtype)
        rule = self._rule_for(outcome) if dtype else None

        def accepts(error: float) -> bool:
            if rule is None or math.isinf(error):
                return error <= limit
            return rule.holds(rel=error * error / 2, rel_l2=error, cosine=1 - error * error / 2)

        outcome.readings.sort(key=lambda each: _doubt(each, accepts(each.worst.error)))
        worst, is_excused = outcome.readings[0].worst, entry.is_per_weight and _weight_of(entry) in judge.negligible
        if accepts(worst.error) or (is_excused and not worst.is_non_finite):
            if rule is None and not self._has_failed and worst.error > self._jump(entry, dtype) / 2:
                outcome.revise("skipped", self._doubt_about(outcome, dtype) or _JUMP)
            # Equal tensors' statistics differ a little, if one side's were worked out from stored values.
            if not (is_excused or (_is_coarse(dtype) and worst.error <= _own_rounding(outcome))):
                self._learn(outcome, dtype, worst.error)
                if rule is None and _is_coarse(dtype):
                    judge.coarse_error = max(judge.coarse_error, worst.error)
        elif not self._has_failed and (doubt := self._doubt_about(outcome, dtype)):
            outcome.revise("skipped", doubt)
            judge.doubt = doubt
        else:
            wrong = (ranks for ranks, each in outcome.readings[0].distances if not accepts(each.error))
            outcome.ranks = sorted(set[int]().union(*wrong))
            outcome.kind = "non_finite" if worst.is_non_finite else outcome.kind
            allowed = f"the rule is {rule.text}" if rule else f"rounding in {dtype} allows {limit:.2g}"
            size = f". That takes a relative L2 error of about {worst.error:.2g}, where {allowed}"
            outcome.revise("failed", f"{worst.evidence}{size * math.isfinite(worst.error)}.")
            self._has_failed |= not _is_a_mask(entry)
        outcome.limit = None if rule or not dtype else limit
        if worst.checks_order and dtype and not _is_a_mask(entry):
            self._score_size = None
        if entry.kind == "input":
            self._given.add(entry.module)
        elif entry.kind == "output":
            self._sizes[entry.parent].append(outcome.readings[0].baseline.copies[0][1].size)

    def _limit(self, outcome: Outcome, dtype: str | None) -> float:
        if dtype is None:
            return 0.0
        entry, judge = outcome.pair.entry, self._judge
        floor = max(4 * _own_rounding(outcome), _GROWTH * judge.noise.get(in_any_layer(entry.name), 0.0))
        limit = without_inputs(dtype, None if entry.is_per_weight else self._tokens, (self._noise, self._noise)).whole
        is_plain = entry.kind == "output" and not judge.tree.children.get(entry.module) and entry.module in self._given
        is_plain &= _kind(entry.module, judge) in ("simple", "norm", "activation")
        # While all has been equal, one operator can only add its own rounding.
        if not self._noise and (entry.kind == "param" or (is_plain and judge.is_set_up_alike)):
            limit = min(limit, _PLAIN_ROUNDINGS * rounding(dtype, 2**14))
        limit = min(limit, self._jump(entry, dtype))
        # Optimizers keep squares, which have twice the relative error.
        return max(floor, limit * (2 if entry.kind == "optimizer" else 1))

    def _jump(self, entry: Entry, dtype: str | None) -> float:
        """16 bits allow much in all. But where every module is seen, noise builds up and only a bug jumps."""
        is_followed = entry.kind in ("input", "output") and not (self._judge.is_filtered or entry.is_of_root("input"))
        if not is_followed or not _is_coarse(dtype):
            return math.inf
        seen = max(self._noise, rounding(dtype), self._judge.noise.get(in_any_layer(entry.name), 0.0))
        return _JUMP_GAIN * seen * max(1.0, self._score_size or 0.0)

    def _rule_for(self, outcome: Outcome) -> Predicate | None:
        rules, name = self._judge.rules, outcome.pair.entry.name
        found = next((predicate for pattern, predicate in rules if is_whole_of(pattern, name)), None)
        if rules and found is None:
            raise InvalidValueError(f"No regex of diff_threshold matches all of {name!r}. Add a rule for '.*'.")
        return found

    def _learn(self, outcome: Outcome, dtype: str | None, error: float) -> None:
        entry = outcome.pair.entry
        if error and not self._has_failed:
            self._noise = max(self._noise, error)
            self._activations = self._judge.precision.carried(self._activations, dtype)
            if entry.kind == "grad":
                self._judge.drift = max(self._judge.drift, error)

    def _doubt_about(self, outcome: Outcome, dtype: str | None) -> str | None:
        entry, worst, judge = outcome.pair.entry, outcome.readings[0].worst, self._judge
        maker, is_coarse = maker_of(entry), _is_coarse(dtype)
        if _is_a_mask(entry) or (judge.rules and dtype):
            return None
        if self._padding and not self._outgrows_padding(outcome):
            # Back ends differ in what they give a row that attends to nothing, and padding may hold any id.
            may_have_attended = self._score_size is not None or (judge.is_filtered and not entry.role)
            may_have_attended |= is_coarse and self._has_attended and not worst.is_non_finite
            if (may_have_attended and not judge.is_set_up_alike) or (entry.role and self._has_equal_ids):
                return _PADDING
            if judge.doubt == _PADDING:
                return _PADDING
        if worst.is_non_finite or entry.role or entry.is_of_root("input"):
            return None
        if judge.doubt or (not self._noise and judge.is_set_up_alike):
            return judge.doubt
        if self._noise and (dtype is None or (is_coarse and self._is_in_a_mixture(maker))):
            return _TIE
        # A softmax turns the scores' absolute error into a relative one.
        if worst.error <= _SCORE_GAIN * (self._score_size or 0.0) * max(self._noise, rounding(dtype)):
            return _SWAMPED
        return _DRIFT if worst.error <= _GROWTH * self._noise else None

    def _outgrows_padding(self, outcome: Outcome) -> bool:
        """Whether one run has more NaN and Inf than padding can hold, and the other has not."""
        reading, shape = outcome.readings[0], outcome.pair.entry.shape
        if (room := self._padding.get(shape[:2])) is None or not reading.worst.is_non_finite:
            return False
        ours, theirs = (
            any(sum((each.non_finite or ())[:2]) > room * each.count + 0.5 for _, each in side.copies)
            for side in (reading.baseline, reading.target)
        )
        return ours != theirs

    def _follow_attention(self, entry: Entry) -> None:
        maker = maker_of(entry)
        if entry.kind in ("input", "output", "op") and _kind(maker, self._judge) in ("attention", "softmax"):
            is_leaf = not self._judge.tree.children.get(maker)
            # Queries and keys are among the results of attention's children, or both in one.
            if sizes := sorted(self._sizes[maker])[-2:] or [1.0] * is_leaf:
                self._score_size, self._has_attended = sizes[0] * sizes[-1], True

    def _is_in_a_mixture(self, maker: str | None) -> bool:
        tree = self._judge.tree
        family = {maker, *tree.children.get(maker, ()), *tree.children.get((maker or "").rpartition(".")[0], ())}
        return "expert" in (maker or "") or any(is_router(path, tree.classes.get(path)) for path in family)


def _doubt(reading: Reading, is_accepted: bool) -> tuple[bool, bool, float]:
    """A sum has only two statistics to be wrong in, so it must fit clearly, and is never the nearest misfit."""
    return not is_accepted, reading.is_partial and not is_accepted, reading.worst.error


def _is_coarse(dtype: str | None) -> bool:
    return (epsilon(dtype or "") or 0.0) > _COARSE


def _own_rounding(outcome: Outcome) -> float:
    reading = outcome.readings[0]
    return own_rounding(reading.baseline.copies[0][1], reading.target.copies[0][1])


def _kind(module: str | None, judge: Judge) -> str:
    return kind_of(judge.tree.classes.get(module), last_word(module or ""))


def _is_a_mask(entry: Entry) -> bool:
    return entry.kind == "input" and not entry.role and "mask" in (entry.alias or entry.name).rpartition("input")[2]


def _negligible_weights(outcomes: Sequence[Outcome]) -> set[str]:
    """Those whose gradient is nothing but rounding in both runs, as that of a bias on attention's keys is."""
    sizes = [
        (
            each.pair.entry,
            max(figures.size for side in (reading.baseline, reading.target) for _, figures in side.copies),
        )
        for each in outcomes
        for reading in each.readings[:1]
        if each.pair.entry.kind == "grad" and each.pair.entry.is_per_weight
    ]
    largest: dict[str | None, float] = defaultdict(float)
    for entry, size in sizes:
        largest[entry.module] = max(largest[entry.module], size)
    return {
        _weight_of(entry)
        for entry, size in sizes
        if 0 < size < min(_NEGLIGIBLE * (epsilon(entry.dtype or "") or 0), 0.01) * largest[entry.module]
    }


def _weight_of(entry: Entry) -> str:
    return entry.name.removesuffix(".grad").partition(".optimizer.")[0]
