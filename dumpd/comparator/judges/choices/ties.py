"""Which tokens a flipped choice excuses, and in which values."""

import math

import numpy as np

from dumpd.comparator.judges.choices.picks import Choices, is_dense
from dumpd.comparator.judges.dataflow import Call, Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.judges.operations import Operation
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.unmasking import MIN_WIDTH
from dumpd.store.format.dtypes import Array

TIED = Excuse("a near-tie in a top-k choice flipped for some of its tokens", "exempt", is_partial=True, is_noise=True)


class Ties:
    """Those of one round.

    A tie excuses its token only in what is made directly from the choice. After that the token has a measured error,
    which is inherited like any other.
    """

    def __init__(self, flow: Dataflow, choices: Choices) -> None:
        self._flow, self._choices = flow, choices
        self._hidden: dict[Call | TensorMeasurement | None, Array] = {}
        """Of choices that were not captured: by the call that made them, and by the first value to show them."""
        self.tokens: Array = np.zeros(0, np.int64)
        """All that have been tied so far."""

    def note(self, tokens: Array) -> None:
        self.tokens = np.union1d(self.tokens, tokens)

    def find_hidden(self, value: Measurement, wrong: Array) -> Array | None:
        if (tokens := self._choices.hidden_ties(value, wrong)) is not None:
            self._hidden[self._flow.maker_of(value)] = self._hidden[value.tensor] = tokens
        return tokens

    def aside_in(self, value: Measurement, operation: Operation | None) -> Array | None:
        """`operation` is None where it is not known what the value was made from."""
        if operation and operation.kind in ("handed_on", "sum") and not holds_weights_of_picks(value):
            return None
        maker, parts = self._flow.maker_of(value), [] if operation else [self.tokens]
        if self._hidden and maker:
            carriers = (each.tensor for each in self._flow.sources_of(value) if holds_weights_of_picks(each))
            parts += (self._hidden[key] for key in (maker, *carriers) if key in self._hidden)
        for choice in self._choices.behind(value):
            parts += [choice.ties, *[choice.reordered] * (choice.picks.entry.shape == value.entry.shape)]
        return aside if parts and len(aside := np.concatenate(parts)) else None


def holds_weights_of_picks(value: Measurement) -> bool:
    """Whether it can: it has a few values for each token, or mostly zeros."""
    if (tensor := value.tensor) is None or not len(tensor.figures.errors):
        return False
    return math.prod(tensor.shape) < MIN_WIDTH * len(tensor.figures.errors) or not is_dense(value)
