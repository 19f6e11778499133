"""Measures a round's pairs. For a tensor, that is a search for the layout under which the two runs are nearest.

A search is a generator. It yields a job when it needs figures, and is resumed when the job has finished, so that the
searches of a whole round can be under way at once. It yields None when it has to wait for an earlier search.
"""

import math
from collections.abc import Generator, Hashable
from typing import TypeVar

from dumpd.comparator.align.layouts.alignment import Alignment, ShapeError, no_layout
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.plans import Plan, assemble_to_measure, shape_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.rows import NoCommonRowsError
from dumpd.comparator.align.tokens.token_dims import OVER_TOKENS
from dumpd.comparator.measure.candidates import Candidates
from dumpd.comparator.measure.jobs import JobFailure, MeasureJob
from dumpd.comparator.measure.measurement import Measurement, Obstacle, ObstacleKind
from dumpd.comparator.measure.precision import Precision, model_rounding, rounding
from dumpd.comparator.measure.statistics.readings import StatisticsCache, nearest_reading
from dumpd.comparator.measure.sums import widened
from dumpd.comparator.measure.tensors import TensorMeasurement, comes_near
from dumpd.comparator.measure.values import differing_values
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.regexes import SlowRegexError
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.core.errors import DumpdError
from dumpd.store.format.roles import is_a_setting

Found = TypeVar("Found")
Search = Generator[MeasureJob | None, None, Found]

_MISARRANGED = 0.5
"""Shards in a wrong arrangement give a larger relative error than this."""
_NO_TOKEN_DIM = (
    "it has no dimension that runs over the tokens, and the runs batched them differently. "
    "Name that dimension with override_dims, or leave the tensor out"
)
_BATCHED_APART = (
    "batched differently in the two runs, and statistics cannot be cut by token. "
    'Send both the same batches, or capture with "mode": "tensors"'
)
_MAYBE_PADDING = "If the surplus is padding, say so with override_dims, as in h[tp:padded]"


class PairMeasurer:
    """Makes the searches of one round, which must be started in execution order. Each learns from earlier ones."""

    def __init__(
        self, round: Round, precision: Precision, *, by_statistics: bool = False, is_exact: bool = False
    ) -> None:
        self._round, self._precision, self._candidates = round, precision, Candidates(round)
        self._by_statistics, self._statistics = by_statistics, StatisticsCache()
        self._is_exact = is_exact
        # With few tokens, as in decoding, a noisy one is not averaged away.
        self._few_tokens_factor = 1 + 1 / (round.token_count or math.inf)
        self._started = 0
        self._running: dict[Hashable, int] = {}
        self._found: dict[Hashable, TensorMeasurement] = {}
        """Both are by the stored bytes. One module's output is usually the next one's input, and is measured once."""
        batches = (*round.baseline_batches, *round.target_batches)
        self._proven: dict[Hashable, int] = {(size, False): 0 for it in batches for size in (it.size, it.grid[1])}
        """The layouts and unpadded lengths that are known to be right, each with the first search that showed it."""

    def measure(self, pair: Pair) -> Search[Measurement | None]:
        """Returns None where the two sides hold the tensor for different tokens of this round."""
        baseline, target = pair.baseline, pair.target
        try:
            if not (baseline and target and pair.all_tensors) or self._by_statistics:
                return self._without_layout(pair)
            try:
                return Measurement(pair, (yield from self._find(pair, baseline, target)))
            except (UnalignedError, NoCommonRowsError, DumpdError):
                _verify(pair)  # Damage is the reason to report, and under this process's path of the file.
                raise
        except NoCommonRowsError:
            return None
        except UnalignedError as error:
            kind: ObstacleKind = "misshapen" if isinstance(error, ShapeError) else "unaligned"
            return Measurement(pair, obstacle=Obstacle(kind, str(error)))
        except SlowRegexError:
            raise
        except Exception as error:  # One bad tensor must not stop the rest.
            return Measurement(pair, obstacle=Obstacle("error", JobFailure.of(error).reason))

    def find_now(self, pair: Pair, baseline: Bundle, target: Bundle) -> TensorMeasurement:
        """Runs one search in this process. Raises `UnalignedError`, `NoCommonRowsError` or a `DumpdError`."""
        for job in filter(None, self._find(pair, baseline, target)):
            job.finish(job.run())
        return self._found[_bytes_of(baseline), _bytes_of(target)]

    def _without_layout(self, pair: Pair) -> Measurement:
        """Measures statistics or a plain value, or says why the pair cannot be measured."""
        baseline, target = pair.baseline, pair.target
        # An entry can count as dropped because its file is damaged, which is an error even on one side alone.
        if not self._by_statistics and ((baseline and target) or pair.was_dropped):
            _verify(pair)
        if dropped := [shard.entry.dropped for side in pair.bundles for shard in side.shards if shard.entry.dropped]:
            return Measurement(pair, obstacle=Obstacle("dropped", f"dropped: {dropped[0]}"))
        if baseline is None or target is None:
            return Measurement(pair, obstacle=Obstacle("one_sided", f"only in the {pair.bundles[0].side.label}"))
        if self._by_statistics and self._round.blocks:
            raise UnalignedError(_BATCHED_APART)
        if self._by_statistics and all(shard.entry.is_tensor for side in pair.bundles for shard in side.shards):
            near = self._near(self._precision.of(pair))
            return Measurement(pair, reading=nearest_reading(baseline, target, self._statistics, near))
        return Measurement(pair, unequal_values=differing_values(baseline, target, is_exact=self._is_exact))

    def _find(self, pair: Pair, baseline: Bundle, target: Bundle) -> Search[TensorMeasurement]:
        number = self._started = self._started + 1
        key = _bytes_of(baseline), _bytes_of(target)
        while key in self._running:
            yield None
        if (found := self._found.get(key)) is None:
            self._running[key] = number
            try:
                found = self._found[key] = yield from self._nearest(pair, baseline, target, number)
            finally:
                del self._running[key]
        if found.alignment.mode and pair.entry.kind == "input" and not is_a_setting(pair.entry):
            self._prove(_axes_key(pair, found), number)
        if found.is_near:
            lengths = [each.kept for each in found.alignment.baseline.padding + found.alignment.target.padding]
            for fact in (_layout_key(pair, found), *lengths):
                self._prove(fact, number)
        return found

    def _prove(self, fact: Hashable, number: int) -> None:
        self._proven[fact] = min(number, self._proven.get(fact, number))

    def _nearest(self, pair: Pair, baseline: Bundle, target: Bundle, number: int) -> Search[TensorMeasurement]:
        dtype, best = self._precision.of(pair), None
        near, unverified = self._near(dtype), target.shards + baseline.shards
        # A judge looks for a scale bias in the result of a module with weights, if it differs by rounding and no more.
        has_bias = dtype and pair.entry.kind == "output" and target.side.tree.is_affine(pair.entry)
        bias_range = (rounding(dtype) / 8, 4 * near) if has_bias else None
        candidates, apart = self._candidates.of(baseline, target), None
        while True:
            try:
                candidate = next(candidates)
            except StopIteration:
                break
            except NoCommonRowsError as error:
                apart = error
                break
            if best and candidate.alignment.is_guess and best.alignment.mode and best.figures.rel_l2 < _MISARRANGED:
                break
            if best and candidate.alignment.is_guess and not _may_replace(candidate.alignment, best):
                continue
            if not (yield from self._cuts_only_padding(candidate.alignment, number)):
                continue
            yield from _done(MeasureJob(candidate.trials, unverified, bias_range))
            unverified, replica_trials = [], [trial for apart in candidate.replicas.values() for trial in apart]
            if replica_trials and all(comes_near(trial.measure, near) for trial in candidate.trials):
                yield from _done(MeasureJob(replica_trials, []))
            other = TensorMeasurement(candidate, near)
            if candidate.alignment.is_guess and not (yield from self._is_borne_out(pair, other, number)):
                continue
            best = other if best is None or _is_nearer(other, best) else best
            # Partial sums can come near to being replicas, so unequal replicas settle nothing.
            if not best.replica_trials and (best.is_near or self._has_a_proven_layout(pair, best, number)):
                break
        if apart and (best is None or not (best.is_near or best.alignment.mode)):
            raise apart
        if best is None and self._round.blocks:
            raise UnalignedError(_NO_TOKEN_DIM)
        if best is None:
            raise ShapeError(f"{no_layout(baseline, target)}. {_MAYBE_PADDING}")
        if best.replica_trials and not all(best.comes_near(trial.measure) for trial in best.trials):
            yield from _done(MeasureJob(best.replica_trials, []))
        return best

    def _near(self, dtype: str | None) -> float:
        return model_rounding(dtype) * self._few_tokens_factor

    def _is_proven(self, fact: Hashable, number: int) -> bool:
        return self._proven.get(fact, number) < number

    def _has_a_proven_layout(self, pair: Pair, found: TensorMeasurement, number: int) -> bool:
        """A tensor after a bug is near under no layout. It keeps the layout that it had in an earlier layer."""
        return found.figures.rel_l2 < _MISARRANGED and self._is_proven(_layout_key(pair, found), number)

    def _is_borne_out(self, pair: Pair, found: TensorMeasurement, number: int) -> Search[bool]:
        """Whether a guess at the token dimensions is right: by its values, by its call's input, or by another layer."""
        if found.is_near:
            return True
        while min(self._running.values()) < number:
            yield None
        has_its_inputs_axes = pair.entry.kind == "output" and self._is_proven(_axes_key(pair, found), number)
        return has_its_inputs_axes or self._has_a_proven_layout(pair, found, number)

    def _cuts_only_padding(self, alignment: Alignment, number: int) -> Search[bool]:
        for cut in alignment.baseline.padding + alignment.target.padding:
            if cut.is_declared or (cut.is_slight and self._is_proven(cut.kept, number)) or _is_blank(cut.plan):
                continue
            # An earlier tensor may yet show that its shards were padded from this length.
            while cut.is_slight and not self._is_proven(cut.kept, number) and min(self._running.values()) < number:
                yield None
            if not (cut.is_slight and self._is_proven(cut.kept, number)):
                return False
        return True


def _done(job: MeasureJob) -> Search[None]:
    yield job
    if job.failure:
        raise DumpdError(job.failure.reason)


def _is_blank(plan: Plan) -> bool:
    """Whether it holds one value throughout, as padding does. A single element counts only if it is a usual filler."""
    values = widened(assemble_to_measure(plan))
    if values.size == 1:
        return values.item() in (0, -1, -math.inf)
    return bool((values == values.flat[0]).all()) and values.flat[0] != math.inf if values.size else True


def _may_replace(guess: Alignment, best: TensorMeasurement) -> bool:
    """A guess must not come nearer than the usual reading by looking at less."""
    if best.alignment.mode is None or best.alignment.is_guess:
        return True
    is_as_large = math.prod(shape_of(guess.target.copies[0])) >= math.prod(best.shape)
    return is_as_large and guess.mode not in OVER_TOKENS


def _is_nearer(other: TensorMeasurement, best: TensorMeasurement) -> bool:
    """Candidates come likeliest first, so a later one has to be clearly nearer to be preferred."""
    if other.is_near != best.is_near:
        return other.is_near
    if other.figures.exact and other.shape == best.shape:
        return other.figures.mismatches < best.figures.mismatches / 2
    return other.figures.rel_l2 < best.figures.rel_l2 / 2


def _layout_key(pair: Pair, found: TensorMeasurement) -> Hashable:
    return in_any_layer(pair.entry.name), found.alignment.baseline.description, found.alignment.target.description


def _axes_key(pair: Pair, found: TensorMeasurement) -> Hashable:
    return pair.entry.module, pair.entry.call, found.alignment.mode, found.alignment.axes


def _verify(pair: Pair) -> None:
    for bundle in pair.bundles:
        for shard in bundle.shards:
            shard.file.verify(shard.entry)


def _bytes_of(bundle: Bundle) -> Hashable:
    """A key that is equal for two bundles that are stored as the same bytes, and that have the same dims."""
    # A path is slow to hash, and its text is not.
    if bundle.shards[0].step == bundle.shards[-1].step:
        return bundle.dims, *[(str(it.file.path), it.entry.key, it.entry.placements) for it in bundle.shards]
    # Over many steps, one file and all the checksums tell as much.
    first = bundle.shards[0]
    return (
        bundle.dims,
        str(first.file.path),
        first.entry.key,
        first.entry.placements,
        *[it.step for it in bundle.shards],
        *[it.entry.checksum for it in bundle.shards],
    )
