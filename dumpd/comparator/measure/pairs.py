"""Measures the pairs of one round, in execution order."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from dumpd.comparator.align.layouts.alignment import Alignment, ShapeError, alignments, no_layout
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.padding import is_blank
from dumpd.comparator.align.layouts.plans import Plan, shape_of
from dumpd.comparator.align.tokens.locating import locate, picked_rows
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.rows import NoCommonRowsError, row_alignments
from dumpd.comparator.measure.jobs import Job
from dumpd.comparator.measure.measurement import Measurement, Obstacle, ObstacleKind
from dumpd.comparator.measure.precision import Precision, model_rounding, rounding
from dumpd.comparator.measure.statistics.readings import Known, nearest_reading
from dumpd.comparator.measure.tensors import TensorMeasurement, nearest_of
from dumpd.comparator.measure.values import differing_values
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.regexes import SlowRegexError
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.core.errors import DumpdError
from dumpd.store.readers.interface import Stored

_NO_TOKEN_DIM = (
    "it has no dimension that runs over the tokens, and the runs batched them differently. "
    "Name that dimension with override_dims, or leave the tensor out"
)
_BATCHED_APART = (
    "batched differently in the two runs, and statistics cannot be cut by token. "
    'Send both the same batches, or capture with "mode": "tensors"'
)
_MAYBE_PADDING = "If the surplus is padding, say so with override_dims, as in h[tp:padded]"


Searches = dict[str, tuple[int, int]]
"""For each name in any layer that did not take its first layout: how many were tried, and which was kept."""


class PairMeasurer:
    """It finds each pair's layout, and remembers within its round what that has shown."""

    def __init__(
        self, round: Round, precision: Precision, searches: Searches | None = None, *, by_statistics: bool = False
    ) -> None:
        self._round = round
        self._by_statistics, self._statistics = by_statistics, Known()
        self._searches = Searches() if searches is None else searches
        self._jobs: dict[Hashable, Job] = {}
        self._job_of: dict[Pair, Job] = {}
        self._candidates_of: dict[Pair, Iterator[TensorMeasurement]] = {}
        self._hints, self._token_count = round.hints, round.token_count
        self._precision = precision
        self._plans: dict[str, set[str]] = defaultdict(set)
        # One module's output is usually the next one's input, stored once. It is measured once too.
        self._found: dict[Hashable, TensorMeasurement] = {}
        batches = (*round.baseline_batches, *round.target_batches)
        self._unpadded_lengths = {(length, False) for batch in batches for length in (batch.size, batch.grid[1])}

    def job_for(self, pair: Pair) -> Job | None:
        """What `measure` will likely measure, from metadata alone. Its result never depends on the job being run."""
        baseline, target = pair.baseline, pair.target
        if baseline is None or target is None or self._by_statistics or not pair.all_tensors:
            return None
        try:
            return self._new_job(pair, baseline, target)
        except SlowRegexError:
            raise
        except Exception:  # It goes wrong again in `measure`, which reports it.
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
        job = Job(baseline.shards + target.shards, expected.trials, others, self._may_be_biased(pair, expected))
        self._jobs[files] = self._job_of[pair] = job
        self._candidates_of[pair] = itertools.chain(first, rest)
        return job

    def measure(self, pair: Pair) -> Measurement | None:
        """None where the two sides hold it for different tokens of this round."""
        try:
            return self._measure(pair)
        except NoCommonRowsError:
            return None
        except UnalignedError as error:
            kind: ObstacleKind = "misshapen" if isinstance(error, ShapeError) else "unaligned"
            return Measurement(pair, obstacle=Obstacle(kind, str(error)))
        except SlowRegexError:
            raise
        except Exception as error:  # One bad tensor must not stop the rest.
            message = str(error) if isinstance(error, DumpdError) else f"comparing it failed with {error!r}"
            return Measurement(pair, obstacle=Obstacle("error", message))

    def _measure(self, pair: Pair) -> Measurement:
        baseline, target = pair.baseline, pair.target
        job = self._job_of.pop(pair, None)
        for bundle in () if self._by_statistics or (job and job.is_done) else pair.bundles:
            for shard in bundle.shards:
                # An entry can count as dropped because its file is damaged, which is an error even on one side alone.
                if (baseline and target) or shard.entry.dropped:
                    shard.file.verify(shard.entry)
        if dropped := [shard.entry.dropped for side in pair.bundles for shard in side.shards if shard.entry.dropped]:
            return Measurement(pair, obstacle=Obstacle("dropped", f"dropped: {dropped[0]}"))
        if baseline is None or target is None:
            return Measurement(pair, obstacle=Obstacle("one_sided", f"only in the {pair.bundles[0].side.label}"))
        if self._by_statistics and self._round.blocks:
            raise UnalignedError(_BATCHED_APART)
        if self._by_statistics and all(shard.entry.is_tensor for side in pair.bundles for shard in side.shards):
            return Measurement(pair, reading=nearest_reading(baseline, target, self._statistics, self._near(pair)))
        if not pair.all_tensors:
            return Measurement(pair, unequal_values=differing_values(baseline, target))
        return Measurement(pair, self.find(pair, baseline, target))

    def find(self, pair: Pair, baseline: Bundle, target: Bundle) -> TensorMeasurement:
        """Raises `UnalignedError`, `NoCommonRowsError` or a `DumpdError`."""
        name = in_any_layer(pair.entry.name)
        plans, candidates = self._plans[name], self._candidates_of.pop(pair, None)
        key = _files_of(baseline), _files_of(target)
        if (found := self._found.get(key)) is None:
            tried: list[TensorMeasurement] = []

            def fits(candidate: TensorMeasurement) -> bool:
                tried.append(candidate)
                return self._cuts_only_padding(candidate.alignment)

            candidates = candidates or self._candidates(pair, baseline, target)
            if (found := nearest_of(filter(fits, candidates), plans)) is None:
                if self._round.blocks:
                    raise UnalignedError(_NO_TOKEN_DIM)
                raise ShapeError(f"{no_layout(baseline, target)}. {_MAYBE_PADDING}")
            self._found[key] = found
            if len(tried) > 1 or name in self._searches:
                self._searches[name] = len(tried), tried.index(found)
        if found.is_near:
            self._unpadded_lengths.update(each.kept for layout in found.layouts.values() for each in layout.padding)
            plans.add(found.plan)
        return found

    def _candidates(self, pair: Pair, baseline: Bundle, target: Bundle) -> Iterator[TensorMeasurement]:
        """One for each possible layout, likeliest first. None has been measured."""
        locate, near = functools.partial(_tokens_of, self._round, target), self._near(pair)
        return (TensorMeasurement(each, locate, near) for each in self._alignments(baseline, target))

    def _near(self, pair: Pair) -> float:
        # With few tokens, as in decoding, a noisy one is not averaged away.
        return model_rounding(self._precision.of(pair)) * (1 + 1 / (self._token_count or math.inf))

    def _may_be_biased(self, pair: Pair, expected: TensorMeasurement) -> tuple[float, float] | None:
        """The judge asks that of a result with weights of its own, if it differs by rounding and no more."""
        entry, dtype = pair.entry, self._precision.of(pair)
        if entry.kind != "output" or dtype is None or not pair.bundles[0].side.tree.is_affine(entry):
            return None
        return rounding(dtype) / 8, 4 * expected.near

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


def _tokens_of(round: Round, target: Bundle, alignment: Alignment, plan: Plan) -> Tokens | None:
    if alignment.tokens is not None:
        return picked_rows(alignment.tokens, shape_of(plan))
    rank = plan.rank if alignment.rank_by_rank and isinstance(plan, Stored) else None
    return None if round.blocks else locate(round, shape_of(plan), target, rank)


def _files_of(bundle: Bundle) -> Hashable:
    return bundle.dims, *[(shard.file.path, shard.entry.key, shard.entry.placements) for shard in bundle.shards]
