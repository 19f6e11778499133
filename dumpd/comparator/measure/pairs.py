"""Compares the pairs of one round, in execution order, and gives a first result for each, which the judge refines."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from dumpd.comparator.align.layouts.alignment import Alignment, ShapeError, alignments, no_layout
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.padding import is_blank
from dumpd.comparator.align.layouts.plans import Plan, shape_of
from dumpd.comparator.align.tokens.locating import locate, picked_rows
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.rows import NoCommonRowsError, row_alignments
from dumpd.comparator.judging.precision import Precision
from dumpd.comparator.judging.tolerance import rounding, without_inputs
from dumpd.comparator.measure.jobs import Job
from dumpd.comparator.measure.selection import opaque_result
from dumpd.comparator.measure.tensors import Finding, best_of
from dumpd.comparator.measure.values import differing_values, value_of
from dumpd.comparator.model.operators import in_any_layer, kind_of
from dumpd.comparator.model.options import Threshold
from dumpd.comparator.model.records import Error, Held, Location, Skip, TensorComparison, ValueComparison
from dumpd.comparator.model.regexes import SlowRegexError, is_whole_of
from dumpd.comparator.model.thresholds import Predicate
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.comparator.results import Result
from dumpd.errors import DumpdError, InvalidValueError
from dumpd.store.rank_reader import Stored
from dumpd.store.roles import last_word

_NO_TOKEN_DIM = (
    "it has no dimension that runs over the tokens, and the runs batched them differently. "
    "Name that dimension with override_dims, or leave the tensor out"
)
_MAYBE_PADDING = "If the surplus is padding, say so with override_dims, as in h[tp:padded]"


Searches = dict[str, tuple[int, int]]
"""For each name in any layer that did not take its first layout: how many were tried, and which was kept."""


class PairComparer:
    def __init__(
        self, round: Round, precision: Precision, thresholds: list[Threshold] | None, searches: Searches | None = None
    ) -> None:
        self._round = round
        self._searches = Searches() if searches is None else searches
        self._jobs: dict[Hashable, Job] = {}
        self._job_of: dict[Pair, Job] = {}
        self._candidates_of: dict[Pair, Iterator[Finding]] = {}
        self._hints, self._token_count = round.hints, round.token_count
        self._precision = precision
        self._rules = [(rule.match, Predicate(rule.predicate)) for rule in thresholds or ()]
        self._plans: dict[str, set[str]] = defaultdict(set)
        # One module's output is usually the next one's input, stored once. It is measured once too.
        self._findings: dict[Hashable, Finding] = {}
        batches = (*round.baseline_batches, *round.target_batches)
        self._unpadded_lengths = {(length, False) for batch in batches for length in (batch.size, batch.grid[1])}

    def job_for(self, pair: Pair) -> Job | None:
        """What `compare` will likely measure, from metadata alone. Its result never depends on the job being run."""
        baseline, target = pair.baseline, pair.target
        if baseline is None or target is None or not pair.all_tensors:
            return None
        try:
            return self._new_job(pair, baseline, target)
        except SlowRegexError:
            raise
        except Exception:  # It goes wrong again in `compare`, which reports it.
            return None

    def _new_job(self, pair: Pair, baseline: Bundle, target: Bundle) -> Job | None:
        """None where an earlier pair's job reads the same bytes, or no layout fits."""
        if (files := (_files_of(baseline), _files_of(target))) in self._jobs:
            self._job_of[pair] = self._jobs[files]
            return None
        tried, kept = self._searches.get(in_any_layer(pair.entry.name), (1, 0))
        rest = self._candidates(pair, baseline, target)
        if not (first := list(itertools.islice(rest, tried))):
            return None
        expected = first[min(kept, len(first) - 1)]
        others = expected.replica_trials + [trial for each in first if each is not expected for trial in each.trials]
        job = Job(baseline.shards + target.shards, expected.trials, others, _may_lean(pair, expected))
        self._jobs[files] = self._job_of[pair] = job
        self._candidates_of[pair] = itertools.chain(first, rest)
        return job

    def compare(self, pair: Pair) -> Result | None:
        """None where the two sides hold it for different tokens of this round."""
        bundle, place = pair.bundles[0], self._round.place
        steps = [each.step for each in self._round.baseline]
        location = Location(place.step, place.replica.name, bundle.call, bundle.tags, steps)
        head: dict[str, Any] = {"name": pair.entry.name, "location": location}
        try:
            return self._compare(pair, head)
        except NoCommonRowsError:
            return None
        except ShapeError as error:
            target, baseline = map(_as_stored, pair.bundles)
            record = TensorComparison(
                **head, status="skipped", reason=str(error), baseline=baseline, target=target, diff=None
            )
            return Result(pair, record)
        except UnalignedError as error:
            return Result(pair, Skip(**head, reason=str(error)))
        except SlowRegexError:
            raise
        except Exception as error:  # One bad tensor must not stop the rest.
            message = str(error) if isinstance(error, DumpdError) else f"comparing it failed with {error!r}"
            return Result(pair, Error(**head, reason=message, errors=[message]))

    def _compare(self, pair: Pair, head: dict[str, Any]) -> Result:
        baseline, target = pair.baseline, pair.target
        job = self._job_of.pop(pair, None)
        for bundle in () if job and job.is_done else pair.bundles:
            for shard in bundle.shards if bundle.is_foreign or (baseline and target) else ():
                shard.file.verify(shard.entry)
        if dropped := [shard.entry.dropped for side in pair.bundles for shard in side.shards if shard.entry.dropped]:
            raise UnalignedError(f"dropped: {dropped[0]}")
        if baseline is None or target is None:
            raise UnalignedError(f"only in the {'target' if baseline is None else 'baseline'}")
        if opaque := opaque_result(pair):
            raise UnalignedError(f"a {opaque}, which dumpd cannot look into. Return a tuple, a dict or a dataclass")
        if not pair.all_tensors:
            return _values(pair, baseline, target, head)
        finding = self.find(pair, baseline, target)
        left, right = finding.held()
        result = Result(
            pair, TensorComparison(**head, status="passed", baseline=left, target=right, diff=None), finding
        )
        result.settle()
        return result

    def find(self, pair: Pair, baseline: Bundle, target: Bundle) -> Finding:
        """Raises `UnalignedError`, `NoCommonRowsError` or a `DumpdError`."""
        name, predicate = in_any_layer(pair.entry.name), self._predicate_for(pair.entry.name)
        plans, candidates = self._plans[name], self._candidates_of.pop(pair, None)
        key = _files_of(baseline), _files_of(target), predicate
        if (finding := self._findings.get(key)) is None:
            tried: list[Finding] = []

            def fits(candidate: Finding) -> bool:
                tried.append(candidate)
                return self._cuts_only_padding(candidate.alignment)

            candidates = candidates or self._candidates(pair, baseline, target)
            if (finding := best_of(filter(fits, candidates), plans)) is None:
                if self._round.blocks:
                    raise UnalignedError(_NO_TOKEN_DIM)
                raise ShapeError(f"{no_layout(baseline, target)}. {_MAYBE_PADDING}")
            self._findings[key] = finding
            if len(tried) > 1 or name in self._searches:
                self._searches[name] = len(tried), tried.index(finding)
        if finding.passed:
            self._unpadded_lengths.update(each.kept for layout in finding.layouts.values() for each in layout.padding)
            plans.add(finding.plan)
        return finding

    def _candidates(self, pair: Pair, baseline: Bundle, target: Bundle) -> Iterator[Finding]:
        """One for each possible layout, likeliest first. None has been measured."""
        loose = without_inputs(self._precision.of(pair), self._token_count)
        predicate = self._predicate_for(pair.entry.name)
        tolerance = replace(loose, predicate=predicate) if predicate else loose
        locate = functools.partial(_tokens_of, self._round, target)
        return (Finding(each, tolerance, loose, locate) for each in self._alignments(baseline, target))

    def _predicate_for(self, name: str) -> Predicate | None:
        found = next((predicate for pattern, predicate in self._rules if is_whole_of(pattern, name)), None)
        if self._rules and found is None:
            raise InvalidValueError("No regex of diff_threshold matches its whole name. Add a rule for '.*'.")
        return found

    def _alignments(self, baseline: Bundle, target: Bundle) -> Iterator[Alignment]:
        if not self._round.blocks:
            try:
                yield from alignments(baseline, target, self._hints)
            except ShapeError:
                # One run may keep only its last logits, or one row of positions for the whole batch.
                by_rows = self._round.by_rows()
                rows = row_alignments(baseline, target, by_rows) if by_rows.blocks else iter(())
                if (first := next(rows, None)) is None:
                    raise
                yield from (first, *rows)
            return
        if target.entry.of == "param":  # It sums over the steps so far, however they were batched.
            yield from alignments(baseline.within(max(baseline.by_step)), target, self._hints)
            return
        yield from row_alignments(baseline, target, self._round)
        # What does not depend on the batch, such as a weight, is the same in every step.
        steps = [baseline.within(step) for step in baseline.by_step]
        if len({tuple(shard.entry.checksum for shard in each.shards) for each in steps}) == 1:
            with contextlib.suppress(UnalignedError):
                yield from alignments(steps[0], target, self._hints)

    def _cuts_only_padding(self, alignment: Alignment) -> bool:
        cut = (*alignment.baseline.padding, *alignment.target.padding)
        return all(
            each.is_declared or (each.is_slight and each.kept in self._unpadded_lengths) or is_blank(each.plan)
            for each in cut
        )


def _values(pair: Pair, baseline: Bundle, target: Bundle, head: dict[str, Any]) -> Result:
    differing = differing_values(baseline, target)
    _, left, right = differing[0] if differing else (0, value_of(baseline.entry), value_of(target.entry))
    record = ValueComparison(
        **head,
        status="failed" if differing else "passed",
        baseline_value=left,
        target_value=right,
        values_equal=not differing,
    )
    return Result(pair, record)


def _tokens_of(round: Round, target: Bundle, alignment: Alignment, plan: Plan) -> Tokens | None:
    if alignment.tokens is not None:
        return picked_rows(alignment.tokens, shape_of(plan))
    rank = plan.rank if alignment.rank_by_rank and isinstance(plan, Stored) else None
    return None if round.blocks else locate(round, shape_of(plan), target, rank)


def _may_lean(pair: Pair, finding: Finding) -> tuple[float, float] | None:
    """The judge asks that of a plain operator's result, if it differs by rounding and no more."""
    entry, tolerance = pair.entry, finding.tolerance
    if entry.kind != "output" or tolerance.predicate or tolerance.dtype is None:
        return None
    is_plain = kind_of(entry.module_class, last_word(entry.module or "")) in ("simple", "norm")
    return (rounding(tolerance.dtype) / 8, 4 * tolerance.typical) if is_plain else None


def _as_stored(bundle: Bundle) -> Held:
    return Held(bundle.entry.shape, bundle.entry.dtype or "", bundle.ranks, "as the first rank stored it", "whole")


def _files_of(bundle: Bundle) -> Hashable:
    return bundle.dims, *[(shard.file.path, shard.entry.key, shard.entry.placements) for shard in bundle.shards]
