"""Finds a round's logits among its measurements, and reads them as rows over the whole vocabulary."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.align.layouts.plans import Plan, assemble_to_measure, content_of, first_shard, shape_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.sums import widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.trials import Trial
from dumpd.comparator.model.names import HEADS
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.store.format.dtypes import Array, as_numbers

LOGITS_NAMES = rf"(^|\.)((next_token_|lm_|final_|output_|prediction_)?logits|logits_processor\.output(\.0)?)$|{HEADS}"
PLAIN_RESULTS = ("output", "output.0")
"""The root's result under these names is logits if it is as wide as the vocabulary."""

_REPLICAS_ERROR = 0.3
"""Ranks that hold the same logits are nearer to each other than this, and ranks that hold shards are not."""


@dataclass(frozen=True, eq=False)
class Logits:
    """Some tokens' logits in both runs. There is a trial for each shard of the vocabulary that is not yet joined."""

    name: str
    shards: list[Trial]
    numbers: Array | None
    """Each row's number among the round's tokens, where that is known."""

    @property
    def rows(self) -> int:
        return math.prod(shape_of(self.shards[0].target)[:-1])

    @property
    def width(self) -> int:
        return sum(shape_of(each.target)[-1] for each in self.shards)

    @property
    def is_equal(self) -> bool:
        return all(each.measure.is_equal for each in self.shards)

    def read(self) -> tuple[list[Array], list[Array]]:
        """Each side's shards as rows, without the columns that only pad the vocabulary."""
        both = [_unpadded(*(side.reshape(self.rows, -1) for side in each.raw_arrays())) for each in self.shards]
        return [left for left, _ in both], [right for _, right in both]


def logits_in(measurements: Sequence[Measurement], round: Round) -> list[Logits]:
    """The model's last logits count, since it may cap, scale or gather what its head returned."""
    found = [each for each in measurements if each.entry.layer_id is None and _holds_logits(each)]
    if not found:
        return []
    name = max(reversed(found), key=lambda each: each.entry.module == "").entry.name
    return [
        Logits(name, shards, _numbers_of(shards[0], round, is_one_ranks=value.tensor.alignment.rank_by_rank))
        for value in found
        if value.entry.name == name and value.tensor
        for shards in _by_tokens(value.tensor)
    ]


def is_as_wide_as_the_vocabulary(width: int, tree: ModuleTree, ranks: int = 1) -> bool:
    """The vocabulary is the largest table of embeddings, of which each of `ranks` may hold a shard."""
    embeddings = (each for each in tree.modules.values() if "Embedding" in each.module_class)
    rows, hidden = max((it for each in embeddings for it in each.weights.values() if len(it) == 2), default=(0, 0))
    return width != hidden and width in (rows, rows * ranks)


def _holds_logits(value: Measurement) -> bool:
    entry = value.entry
    if not (value.tensor and value.is_activation and entry.kind in ("output", "manual") and 0 < len(entry.shape) <= 3):
        return False
    if not math.prod(value.tensor.shape) or (width := value.tensor.shape[-1]) < 2 or _may_lack_shards(value):
        return False
    if any(re.search(LOGITS_NAMES, (each.origin or each.entry).name) for each in value.pair.bundles):
        return True
    if entry.name not in PLAIN_RESULTS or entry.module != "":
        return False
    return any(
        is_as_wide_as_the_vocabulary(width, each.side.tree, each.shards[0].parallel.get("tp", (0, 1))[1])
        for each in value.pair.bundles
    )


def _may_lack_shards(value: Measurement) -> bool:
    """A rank's head returns its part of the vocabulary, and a softmax over a part means nothing."""
    is_gathered = re.search(r"logits(_processor\.output)?$", value.entry.name) is not None
    return not is_gathered and all(each.lacks_ranks for each in value.pair.bundles)


def _by_tokens(tensor: TensorMeasurement) -> list[list[Trial]]:
    """Ranks that were compared one by one hold other tokens, copies, or shards of the vocabulary."""
    if not tensor.alignment.rank_by_rank:
        return [[tensor.worst]]
    groups: dict[Hashable, list[Trial]] = defaultdict(list)
    for trial in (each for each in tensor.trials if math.prod(shape_of(each.target))):
        groups[_tokens_key(trial)].append(trial)
    return [_one_copy_of(group) for group in groups.values()]


def _tokens_key(trial: Trial) -> Hashable:
    shard = first_shard(trial.target)
    if trial.tokens and not trial.tokens.columns:
        return trial.tokens.numbers.tobytes()
    if "tp" not in shard.parallel:
        return content_of(trial.baseline)
    return tuple((axis, place) for axis, place in shard.parallel.items() if axis != "tp")


def _one_copy_of(trials: list[Trial]) -> list[Trial]:
    distinct: dict[Hashable, Trial] = {}
    for trial in trials:
        known = distinct.setdefault(key := content_of(trial.baseline), trial)
        distinct[key] = max(known, trial, key=_severity)
    first, *rest = distinct.values()
    if rest and _are_replicas(first.baseline, rest[0].baseline):
        return [max(trials, key=_severity)]
    return [first, *rest]


def _severity(trial: Trial) -> tuple[float, float]:
    return trial.measure.mismatches, trial.measure.rel_l2


def _are_replicas(first: Plan, second: Plan) -> bool:
    """Goes by their last rows. All shards of a row may share a large offset, so that is taken off."""
    if (shape := shape_of(first)) != shape_of(second):
        return False
    rows = np.array([widened(assemble_to_measure(each).reshape(-1, shape[-1])[-1]) for each in (first, second)])
    is_counted = np.isfinite(rows) & (rows > MASKED_BELOW)
    if not np.array_equal(*is_counted) or not is_counted.any():
        return np.array_equal(*is_counted)
    rows = rows[:, is_counted[0]]
    return bool(np.std(rows[0] - rows[1]) <= _REPLICAS_ERROR * np.std(rows[0]))


def _numbers_of(trial: Trial, round: Round, *, is_one_ranks: bool) -> Array | None:
    *lead, _ = shape_of(trial.target)
    if trial.tokens and trial.tokens.numbers.shape[-1] == 1:
        return np.broadcast_to(trial.tokens.numbers[..., 0], lead).reshape(-1)
    # Steps that were batched alike are compared whole, and an engine's have a row for each request's last token.
    ends = [
        round.offsets[batch] + batch.runs[number].tokens[-1]
        for batch in round.target_batches
        if not is_one_ranks or first_shard(trial.target).rank in batch.ranks
        for number in (range(len(batch.runs)) if batch.logit_owners is None else batch.logit_owners.tolist())
    ]
    return np.array(ends) if len(ends) == math.prod(lead) and not round.blocks else None


def _unpadded(baseline: Array, target: Array) -> tuple[Array, Array]:
    """A head whose weight was padded with zeros gives logits of 0 at its end, which no sampler is shown."""
    ends = [as_numbers(side[[0, len(side) // 2, -1]]) == 0 for side in (baseline, target)]
    is_blank = np.logical_and(*ends).all(0)
    width = len(is_blank) - int(is_blank.sum())
    is_padded = 2 * width >= len(is_blank) and not is_blank[:width].any()
    return (baseline[:, :width], target[:, :width]) if is_padded else (baseline, target)
