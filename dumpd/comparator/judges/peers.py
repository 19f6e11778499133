"""The pair is its own yardstick: what a module does to errors, its counterparts in other layers do too."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property

from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.operations import Operation, operation_of
from dumpd.comparator.measure.measurement import Measurement

_FEWEST, _SATURATED = 2, 8


class Peers:
    """Finds the gain of a value's peers, which modules of the same class make at the same point of their calls."""

    def __init__(self, flow: Dataflow, *, inherits: bool) -> None:
        self._flow, self._inherits = flow, inherits
        self._operations: dict[Measurement, Operation] = {}

    def usual_gain(self, value: Measurement, operation: Operation, rounding: float) -> float | None:
        """That of its median peer, and more where its own scores are larger. None without enough peers."""
        gains = []
        for peer in (each for each in self._by_role[self._role_of(value)] if each is not value):
            ratio = (1 + operation.score_size) / (1 + self._operation_of(peer).score_size)
            # Much larger scores saturate, and then say nothing of smaller ones.
            gains += [self._gain_of(peer, rounding) * max(1.0, ratio)] if ratio > 1 / _SATURATED else []
        return statistics.median(gains) if len(gains) >= _FEWEST else None

    @cached_property
    def _by_role(self) -> dict[Hashable, list[Measurement]]:
        found: dict[Hashable, list[Measurement]] = defaultdict(list)
        for each in self._flow.call_of:
            # A module that is equal in both runs has had no error to show its gain on.
            if each.tensor and not each.tensor.is_equal and self._flow.maker_of(each):
                found[self._role_of(each)].append(each)
        return found

    def _role_of(self, value: Measurement) -> Hashable:
        maker, entry = self._flow.maker_of(value), value.entry
        assert maker is not None
        own = maker.inputs or maker.outputs
        place = self._flow.siblings_of(value).index(value), len(self._flow.sources_of(value))
        return (own and own[0].entry.module_class) or None, entry.module_class, entry.kind, entry.shape, place

    def _gain_of(self, peer: Measurement, rounding: float) -> float:
        assert peer.tensor is not None
        sources = (each.tensor for each in self._operation_of(peer).sources if self._inherits)
        errors = (each.figures.median_error for each in sources if each and not each.figures.exact)
        return peer.tensor.figures.median_error / math.hypot(max(errors, default=0.0), rounding)

    def _operation_of(self, peer: Measurement) -> Operation:
        if peer not in self._operations:
            maker = self._flow.maker_of(peer)
            assert maker is not None
            self._operations[peer] = operation_of(peer, maker, self._flow)
        return self._operations[peer]
