"""Lines steps up where the captures have no token ids to go by."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from dumpd.comparator.align.layouts.alignment import alignments, mesh_for
from dumpd.comparator.align.layouts.inference import LayoutHints
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.plans import Shape, assemble
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.rounds import Batches
from dumpd.comparator.align.tokens.runs import Run
from dumpd.comparator.pairing.bundles import Bundle, Place, Side
from dumpd.comparator.pairing.matching import pair_bundles
from dumpd.core.errors import DumpdError
from dumpd.store.completeness import Replica
from dumpd.store.format.dtypes import Array

_SAMPLED_TENSORS = 8
_CLEARLY_NEARER = 4

StepPair = tuple[Place | None, Place | None]
RelativeError = Callable[[Array, Array], float]
"""How far apart two arrays of one shape are. The caller gives it, since this folder does not measure."""


def pair_replicas(baseline: list[Replica], target: list[Replica]) -> list[tuple[Replica, Replica]]:
    """Pairs each replica with the one of its name on the other side, or else with that side's first."""

    def partner(replica: Replica, others: list[Replica]) -> Replica:
        return next((other for other in others if other.name == replica.name), others[0])

    pairs = [(partner(each, baseline), each) for each in target if baseline]
    used = {left for left, _ in pairs}
    return pairs + [(each, partner(each, target)) for each in baseline if target and each not in used]


def pair_steps(baseline: Side, target: Side, shift_by: RelativeError | None = None) -> Iterator[StepPair]:
    """Pairs steps of equal number. With `shift_by`, the numbers may be shifted to where the values agree best."""
    for left, right in pair_replicas(baseline.replicas, target.replicas):
        shift = _shift(baseline, left, target, right, shift_by) if shift_by else 0
        places = {step + shift: Place(left, step) for step in left.step_numbers}
        others = {step: Place(right, step) for step in right.step_numbers}
        yield from ((places.get(step), others.get(step)) for step in sorted({*places, *others}))


def counted_batches(baseline: Side, target: Side) -> tuple[Batches, Batches]:
    """Makes up one batch for each step, with as many tokens as most of the step's tensors have rows."""
    shapes = {place: list(_shapes(side, place)) for side in (baseline, target) for place in side.places}
    firsts = [found[0][0] for found in shapes.values() if found]
    # Without dims, tokens lie along the dimension that changes from step to step.
    varying = next((dim for dim, sizes in enumerate(zip(*firsts, strict=False)) if len(set(sizes)) > 1), 0)

    def batches(place: Place) -> list[Batch]:
        dims = ((shape, varying if dim is None else dim) for shape, dim in shapes[place])
        counts = Counter(shape[dim] for shape, dim in dims if dim < len(shape) and shape[dim])
        ranks = {rank.rank for rank in place.replica.ranks}
        return [Batch(place, ranks, (1, count), [Run(np.arange(count))]) for count, _ in counts.most_common(1)]

    left, right = ({place: batches(place) for place in side.places} for side in (baseline, target))
    return left, right


def _shapes(side: Side, place: Place) -> Iterator[tuple[Shape, int | None]]:
    for bundle in [each for each in side.bundles([place])[0] if _is_tensor(each)][: 4 * _SAMPLED_TENSORS]:
        with contextlib.suppress(UnalignedError, DumpdError, IndexError):
            yield mesh_for(bundle, LayoutHints()).recipes[0].shape, bundle.dims.token_dim if bundle.dims else None


def _is_tensor(bundle: Bundle) -> bool:
    return bundle.entry.role is None and all(shard.entry.key is not None for shard in bundle.shards)


def _shift(baseline: Side, left: Replica, target: Side, right: Replica, error: RelativeError) -> int:
    """What to add to the baseline's step numbers, where one run began counting or capturing a step earlier."""
    ours, theirs = left.step_numbers, right.step_numbers
    shifts = list(dict.fromkeys((0, theirs[0] - ours[0], theirs[-1] - ours[-1])))
    if len(shifts) == 1:
        return 0

    def distance(shift: int) -> float:
        common = sorted({step + shift for step in ours}.intersection(theirs))
        if not common:
            return math.inf
        return _distance(baseline, Place(left, common[0] - shift), target, Place(right, common[0]), error)

    distances = {shift: distance(shift) for shift in shifts}
    # Two runs of equal length most likely ran the same steps, whatever they called them.
    likeliest = shifts[1] if len(ours) == len(theirs) or math.isinf(distances[0]) else 0
    nearest = min(shifts, key=distances.__getitem__)
    return nearest if distances[nearest] * _CLEARLY_NEARER < distances[likeliest] else likeliest


def _distance(baseline: Side, left: Place, target: Side, right: Place, error: RelativeError) -> float:
    errors: list[float] = []
    pairs = pair_bundles(baseline.bundles([left])[0], target.bundles([right])[0])
    tensors = [(pair.baseline, pair.target) for pair in pairs if pair.baseline and pair.target and pair.all_tensors]
    for ours, theirs in tensors[:_SAMPLED_TENSORS]:
        try:
            found = next(alignments(ours, theirs, (LayoutHints(), LayoutHints())))
            errors.append(error(assemble(found.baseline.copies[0]), assemble(found.target.copies[0])))
        except (UnalignedError, DumpdError):
            errors.append(1.0)
    return sum(errors) / len(errors) if errors else 1.0
