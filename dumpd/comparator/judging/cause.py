"""Turns the failures that nothing before them explains into causes: module, kind, ranks, tokens and evidence."""

import math
from collections.abc import Sequence

import numpy as np

from dumpd.comparator.align.tokens.locating import place_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.backward import UNREDUCED, is_backward
from dumpd.comparator.judging.lineage import maker_of
from dumpd.comparator.judging.partial_sums import MISSING_REDUCTION
from dumpd.comparator.judging.patterns import Pattern, find_pattern, is_unreduced
from dumpd.comparator.judging.places import blame_gradient, line_of
from dumpd.comparator.judging.weight_gradients import culprit_first
from dumpd.comparator.measure.tensors import Finding
from dumpd.comparator.measure.values import differing_values
from dumpd.comparator.model.operators import in_any_layer
from dumpd.comparator.model.records import Cause, CauseKind, TensorComparison
from dumpd.comparator.pairing.matching import Pair
from dumpd.comparator.results import Result
from dumpd.protocol.wording import counted, shortened
from dumpd.store.roles import role_by_name

_MAX_TOKENS = 256
_MAX_CAUSES = 5


class Causes:
    def __init__(self, *, is_filtered: bool, is_replay: bool) -> None:
        self.found: list[Cause] = []
        self._is_filtered, self._is_replay = is_filtered, is_replay
        self._blamed: dict[str, Cause] = {}
        self._agreed: dict[tuple[str, str], tuple[int, list[object]]] = {}
        """By replica and name: the last step in which a weight agreed, and its checksums in each run."""

    def add(self, results: Sequence[Result], setup: list[Pair], round: Round) -> None:
        """`setup` holds the round's pairs that differ in set-up."""
        latest: Cause | None = None
        is_muddied = False
        results = results if self.found else culprit_first(results)
        for index, result in enumerate(results):
            entry, where = result.pair.entry, result.record.location
            if entry.kind == "param" and result.record.status == "passed":
                self._agreed[where.replica, entry.name] = where.step, _checksums(result)
            if not result.has_failed:
                continue
            # The same mistake in every layer, or in every step, is one cause.
            place = in_any_layer(maker_of(entry) or entry.name)
            is_own = result.is_new and not is_muddied
            is_own &= result.origin is not None and (result.origin.is_known or entry.kind == "param")
            if not self.found or (is_own and place not in self._blamed and len(self.found) < _MAX_CAUSES):
                latest = self._blamed[place] = self._explain(results, index, setup, round)
                self.found.append(latest)
            else:
                latest = self._blamed.get(place) if result.is_new and place in self._blamed else latest or self.found[0]
                assert latest is not None
                latest.downstream += 1
            # After these, what a module was given is no longer what its inputs' errors say.
            is_opaque = (
                result.finding is None or result.record.reason or entry.role or result.finding.worst.measure.exact
            )
            is_apart = result.finding is not None and (
                result.finding.has_unequal_replicas or bool(result.finding.summed_sides)
            )
            is_muddied |= is_apart or (bool(is_opaque) and not self._is_replay)

    def _explain(self, results: Sequence[Result], index: int, setup: list[Pair], round: Round) -> Cause:
        first, earlier = results[index], results[:index]
        entry, record, finding = first.pair.entry, first.record, first.finding
        sequences: list[int] = []
        tokens: list[int] = []
        kind: CauseKind
        if finding is not None and isinstance(record, TensorComparison):
            kind, evidence = _diagnose(first, record, finding)
            ranks = (
                record.target.ranks
                if kind == "missing_reduction" or record.reason == UNREDUCED
                else finding.wrong_ranks()
            )
            sequences, tokens = _wrong_tokens(first, finding, round)
        else:
            target, baseline = first.pair.bundles
            differing = differing_values(baseline, target)
            kind, ranks, (_, left, right) = "different_values", [rank for rank, _, _ in differing], differing[0]
            evidence = f"It is {shortened(left)} in the baseline and {shortened(right)} in the target."
        # An input with nothing before it came from the caller, as an encoder's does ahead of the root.
        is_first = all((each.pair.entry.kind, each.pair.entry.module) == ("input", entry.module) for each in earlier)
        if entry.is_of_root("input") or entry.role or (entry.kind == "input" and is_first and not self._is_filtered):
            module: str | None = ""
            kind = (
                kind if kind == "shifted_positions" and finding and finding.worst.measure.exact else "different_inputs"
            )
            evidence = f"The two runs were not given the same input. {evidence}"
        elif is_backward(entry):
            module, reason = blame_gradient(results, index)
            evidence += reason + self._what_else_came_before(earlier)
        else:
            module = maker_of(entry)
            evidence += self._what_came_before(first, earlier, setup) + line_of(first, earlier, module)
        where = record.location
        return Cause(module, record.name, kind, where.step, where.replica, ranks, tokens, sequences, evidence)

    def _what_else_came_before(self, earlier: Sequence[Result]) -> str:
        """Of a gradient."""
        backward = [each.record for each in earlier if is_backward(each.pair.entry) and len(each.pair.bundles) > 1]
        if unchecked := sum(each.status in ("skipped", "errored") and not each.allowed for each in backward):
            return f" It may start earlier: {counted(unchecked, 'gradient')} before it could not be compared."
        return " It may start earlier, in something that the filter left out." * self._is_filtered

    def _what_moved(self, weight: Result) -> str:
        if (agreed := self._agreed.get((weight.record.location.replica, weight.pair.entry.name))) is None:
            return ""
        step, before = agreed
        sides = zip(weight.pair.bundles, before, _checksums(weight), strict=True)
        if still := next((bundle.side.label for bundle, old, new in sides if old == new), None):
            return f" It agreed in step {step}, and has not been updated since in the {still}."
        return f" It agreed in step {step}, so the runs update it differently."

    def _what_came_before(self, first: Result, earlier: Sequence[Result], setup: list[Pair]) -> str:
        entry, origin = first.pair.entry, first.origin
        if entry.kind == "param":
            return self._what_moved(first)
        if unchecked := sum(
            each.record.status in ("skipped", "errored") and not each.record.allowed for each in earlier
        ):
            return f" It may start earlier: {counted(unchecked, 'tensor')} before it could not be compared."
        if unlike := [
            each.entry.name for each in setup if (each.entry.kind, each.entry.module) == ("input", entry.module)
        ]:
            return f" The runs also differ in how they pass {unlike[0]}."
        if self._is_filtered and not (origin and origin.is_known and not origin.is_partial):
            return " It may start earlier, in something that the filter left out."
        if entry.kind == "input":
            return " It first shows at a child's input, so it comes from this module's own code."
        if entry.kind == "output" and self._is_replay:
            return " The reference was given the same inputs."
        if entry.kind == "output" and origin and origin.is_known:
            are_clean = not any(each.has_failed for each in origin.sources)
            return " The module's inputs agree." if are_clean else " That is far more than its inputs' errors explain."
        return ""


def _checksums(result: Result) -> list[object]:
    return [{(shard.rank, shard.entry.checksum) for shard in bundle.shards} for bundle in result.pair.bundles]


def _diagnose(result: Result, record: TensorComparison, finding: Finding) -> Pattern:
    diff, baseline, target, entry = record.diff, record.baseline, record.target, result.pair.entry
    assert diff is not None
    if record.reason == UNREDUCED:
        return "replicas_disagree", (
            f"The {finding.summed_sides[0]}'s ranks each hold a different gradient for a weight that they share. Their "
            f"sum has a relative L2 error of {diff.rel_l2:.2g}: look for a missing all-reduce."
        )
    if record.reason == MISSING_REDUCTION:
        likeness = "equals" if finding.passed else "is nearer than any of them to"
        return "missing_reduction", (
            f"The {finding.summed_sides[0]}'s ranks each hold a different tensor. Their sum {likeness} the other run's "
            f"(relative L2 error {diff.rel_l2:.2g}), but the model goes on without summing them: look for a "
            "missing all-reduce."
        )
    if diff.mismatches and not finding.worst.measure.exact:
        return "non_finite", (
            f"NaN or Inf differs at {counted(diff.mismatches, 'element')}: the target has {target.nan:,} NaN and "
            f"{target.inf:,} Inf, the baseline {baseline.nan:,} and {baseline.inf:,}."
        )
    if choice := result.rerouted:
        return "changed_routing", (
            f"The top-k choice differs for {counted(len(choice.changed), 'token')} by more than the scores in "
            f"{choice.scores.record.name} explain."
        )
    size = (
        f"{_size(record, finding)}. The largest difference is {diff.max_abs_diff:.3g} at {list(diff.max_diff_coord)}."
    )
    for check in record.replicated_checks:
        if not check.passed and is_unreduced(finding, check.side):
            return "missing_reduction", (
                f"The {check.side}'s ranks each hold a different tensor. But for a bias, their sum is the other run's: "
                "look for a missing all-reduce."
            )
        if not check.passed:
            return "replicas_disagree", f"The {check.side}'s ranks should hold one tensor, and do not. {size}"
    kind, words = find_pattern(finding, result.inherited) or ("different_values", "")
    if kind == "constant_offset" and role_by_name(entry.alias or entry.name) == "positions":
        kind = "shifted_positions"
    if entry.kind == "param" and kind != "permuted_shards":
        kind = "different_weights"
    return kind, f"{words} {size}".strip()


def _size(record: TensorComparison, finding: Finding) -> str:
    found, tolerance = finding.worst.measure, finding.tolerance
    allows = f"rounding in {tolerance.dtype} allows"
    if found.mismatches:
        return f"It differs in {counted(found.mismatches, 'element')} of {math.prod(record.target.shape):,}"
    if tolerance.predicate:
        return f"Its rel_diff is {found.rel_diff:.2g}, and the rule is {tolerance.predicate.text}"
    if leaning := finding.leaning:
        by = f"{leaning.significance:.0f} standard errors"
        return f"Its error of {found.typical:.2g} is small, but leans one way by {by}, as rounding does not"
    if found.typical > tolerance.typical:
        return (
            f"Its relative L2 error is {found.typical:.2g} in the median token, where {allows} {tolerance.typical:.2g}"
        )
    if found.error > tolerance.whole:
        return f"Its relative L2 error is {found.error:.2g}, where {allows} {tolerance.whole:.2g}"
    excess = tolerance.token_excess(found)
    error = float(found.token_errors[excess.argmax()]) if found.tokens.size else found.worst_row
    return f"Its worst token has a relative L2 error of {error:.2g}, where {allows} {error / (excess.max() or 1):.2g}"


def _wrong_tokens(result: Result, finding: Finding, round: Round) -> tuple[list[int], list[int]]:
    """Their sequences and positions, where some stand clearly apart from the rest."""
    found, tokens = finding.worst.measure, finding.worst.tokens
    # Without token ids, a rank's own rows need not be the step's.
    if tokens is None or (tokens.columns and finding.alignment.rank_by_rank and not finding.is_replicated("target")):
        return [], []
    if result.rerouted:
        return place_of(round, tokens, result.rerouted.changed[:_MAX_TOKENS].tolist())
    is_real = np.ones(len(found.tokens), bool)
    if not tokens.columns:
        is_real = np.concatenate([batch.is_real for batch in round.target_batches])[found.tokens]
    errors, numbers = found.token_errors[is_real], found.tokens[is_real]
    wrong = (
        (errors > 0)
        if finding.tolerance.predicate or found.exact
        else finding.tolerance.token_excess(found)[is_real] > 1
    )
    wrong &= errors >= errors.max(initial=0, where=wrong) / 50
    # A step that decodes has one token for each sequence, and they may well all be wrong.
    is_decoding = not tokens.columns and all(len(run.tokens) == 1 for each in round.target_batches for run in each.runs)
    if is_decoding and not wrong.any():
        wrong = errors > finding.tolerance.typical
    elif not is_decoding and (wrong.all() or not wrong.any() or errors[wrong].min() < 2 * np.median(errors[~wrong])):
        return [], []
    return place_of(round, tokens, numbers[wrong][:_MAX_TOKENS].tolist())
