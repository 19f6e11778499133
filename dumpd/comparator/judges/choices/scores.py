"""Finds the floats by which a choice may have been made, and says how precise they are."""

import math
from collections.abc import Iterator

import numpy as np

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.choices.rows import has_tokens, is_dense, row_count, width_of
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.precision import Precision
from dumpd.store.format.dtypes import Array, epsilon

MAX_SCORES = 2048
_ROUNDINGS = 2
"""Scores go through a softmax or a sigmoid before the choice, which may round two of them to one value."""
_NEARBY = 12


class Scores:
    """The scores among one round's values."""

    def __init__(self, flow: Dataflow, precision: Precision) -> None:
        self._flow, self._precision = flow, precision

    def floats_near(self, value: Measurement) -> Iterator[Measurement]:
        """What is returned together with the value, and then what it may be made from, the latest first."""
        nearby = (*self._flow.siblings_of(value), *reversed(self._flow.sources_of(value)))
        if value not in self._flow.call_of:
            at = self._flow.index[value]
            nearby = tuple(self._flow.measurements[max(0, at - _NEARBY) : at + 3])
        return (each for each in nearby if each.tensor and each.is_activation and each.tensor is not value.tensor)

    def near(self, value: Measurement) -> Iterator[Measurement]:
        """Of those floats, the ones that have a dense row for each of the value's rows."""
        for each in self.floats_near(value):
            has_its_rows = has_tokens(each) == has_tokens(value) and row_count(each) == row_count(value)
            if has_its_rows and width_of(each) > 1 and is_dense(each):
                yield each

    def are_of_experts(self, scores: Measurement, call: Call) -> bool:
        """Whether a weight of their module, or of its child, makes one score for each of the call's experts."""
        width, entry = math.prod(scores.entry.shape[-1:]), self._flow.first_of(scores).entry
        if not scores.is_activation or entry.kind != "output" or width > MAX_SCORES:
            return False
        for tree in (tree for tree in self._flow.trees if width in tree.expert_counts(call.module)):
            children = (tree.modules[path] for path in tree.children.get(entry.module or "", ()))
            shapes = [*tree.weights_of(entry), *(shape for child in children for shape in child.weights.values())]
            if any(len(shape) == 2 and width in shape for shape in shapes):
                return True
            if not tree.weight_shapes and entry.layer_id is not None:  # The capture has no shapes.
                return True
        return False

    def error_of(self, scores: Measurement) -> float:
        """In the mean token, as a share of the scores' spread."""
        assert scores.tensor is not None
        found, spacing = scores.tensor.figures, self.spacing(scores)
        stats = found.stats[0]
        rounding = spacing * max(1.0, 0.25 / stats.std) if stats and stats.std else spacing
        return float(np.mean(np.minimum(np.hypot(found.errors, rounding), 1)))

    def slack(self, scores: Measurement, rows: Array) -> Array:
        """For each row, how far apart two scores may be that the choice still takes for equal."""
        return np.asarray(_ROUNDINGS * self.spacing(scores) * np.maximum(np.abs(rows).max(axis=1), 1))

    def spacing(self, scores: Measurement) -> float:
        return epsilon(self._precision.of(scores.pair) or "") or 0.0
