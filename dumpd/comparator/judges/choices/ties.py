"""Which tokens a flipped choice excuses, and in which values."""

import numpy as np

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.choices.hidden import HiddenChoices
from dumpd.comparator.judges.choices.picks import Choice, Choices
from dumpd.comparator.judges.choices.rows import Rows, has_tokens, holds_weights_of_picks, rows_of
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.judges.limits import MOST_OF_A_TOKEN, Limit
from dumpd.comparator.judges.operations import Operation
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.store.format.dtypes import Array

TIED = Excuse("a near-tie in a top-k choice flipped for some of its tokens", "exempt", is_partial=True, is_noise=True)
BEYOND_A_TIE = Excuse(
    "different in a token that a near-tie has moved, by more than another choice explains. Run both in float32",
    "impossible",
    is_noise=True,
)
_GAIN = 1.5
"""An error that stands out from rounding is not amplified by chance, as rounding is."""
_UNRELATED, _MOST_SIZE_RATIO = 1.7, 16
"""Another expert's result has about the same size, and at worst another direction, which is an error of 1.41."""


class Ties:
    """The ties of one round.

    A tie excuses its token only in what is made directly from the choice. After that the token has a measured error,
    which is inherited like any other.
    """

    def __init__(self, flow: Dataflow, choices: Choices) -> None:
        self._flow, self._choices, self.hidden = flow, choices, HiddenChoices(flow, choices)
        self._unseen: dict[Call | TensorMeasurement | None, Array] = {}
        """Of choices whose picks do not show them: by the call that made them, and by a value that carries them."""
        self.tokens: Array = np.zeros(0, np.int64)
        """All that have been tied so far."""

    def note(self, value: Measurement, tokens: Array) -> None:
        if has_tokens(value):
            self.tokens = np.union1d(self.tokens, tokens)

    def find_hidden(self, value: Measurement, wrong: Array) -> Array | None:
        if (tokens := self.hidden.ties(value, wrong)) is not None:
            self._unseen[self._flow.maker_of(value)] = self._unseen[value.tensor] = tokens
        return tokens

    def aside_in(self, value: Measurement, operation: Operation | None) -> Array | None:
        """`operation` is None where it is not known what the value was made from."""
        if operation and operation.kind in ("handed_on", "sum") and not holds_weights_of_picks(value):
            return None
        maker, parts = self._flow.maker_of(value), [] if operation else [self.tokens]
        if self._unseen and maker:
            carriers = (each.tensor for each in self._flow.sources_of(value) if holds_weights_of_picks(each))
            parts += (self._unseen[key] for key in (maker, *carriers) if key in self._unseen)
        for choice in (each for each in self._choices.behind(value) if has_tokens(each.picks) == has_tokens(value)):
            parts += [choice.ties, *[choice.reordered] * (choice.picks.entry.shape == value.entry.shape)]
            # Renumbered picks may be equal again, and then only their weights show the tie to the module they go to.
            if choice.picks.entry.shape == value.entry.shape and value.entry.kind == "input" and len(choice.ties):
                self._unseen[value.tensor] = np.union1d(self._unseen.get(value.tensor, choice.ties), choice.ties)
        return aside if parts and len(aside := np.concatenate(parts)) else None

    def is_beyond_a_tie(self, value: Measurement, operation: Operation | None, limit: Limit) -> bool:
        """Whether a token that is set aside is further off than another choice can have taken it."""
        assert value.tensor is not None
        found = value.tensor.figures
        if limit.aside is None or not has_tokens(value) or holds_weights_of_picks(value):
            return False
        is_tied = np.isin(found.tokens, limit.aside)
        # A parent that renumbers the picks may serve some of them itself.
        if operation and any(not each.is_derived for each in self.left_to_a_child(value, operation)):
            alike = (each for each in operation.sources if each.is_activation and not holds_weights_of_picks(each))
            sources = (each.tensor.figures for each in alike if each.tensor)
            given = [each.errors for each in sources if np.array_equal(each.tokens, found.tokens)]
            if (found.errors > _GAIN * np.max(given, axis=0) + limit.token_gain * limit.expected)[is_tied].any():
                return True
        error = found.own_errors.max(initial=0, where=is_tied)
        if self._flow.fused.around(value):  # The mixture's result has gone into a sum, which a flip only moves.
            return bool(error > MOST_OF_A_TOKEN)
        if error < 1 - 1 / _MOST_SIZE_RATIO or (rows := rows_of(value)) is None:
            return False
        sizes = _sizes(rows, limit.aside)
        # A token's result is as small as its weights, and they are zero for an expert that is elsewhere.
        for weights in filter(None, (rows_of(each) for each in self._weights_given_to(value))):
            if np.array_equal(weights[0], rows[0]):
                sizes = sizes * _sizes(weights, limit.aside)[::-1]
        return bool(error > _UNRELATED or (sizes.max(axis=0) > _MOST_SIZE_RATIO * sizes.min(axis=0)).any())

    def left_to_a_child(self, value: Measurement, operation: Operation) -> list[Choice]:
        """Those that went to a child which has returned the value's tokens, so that their error is measured."""
        assert value.tensor is not None
        found: list[Choice] = []
        for each in operation.sources:
            if each.entry.kind != "output" or each.tensor is None or holds_weights_of_picks(each):
                continue
            given = [*filter(None, map(self._choices.of, self._flow.call_of[each].inputs))]
            if given and np.array_equal(each.tensor.figures.tokens, value.tensor.figures.tokens):
                found += given
        return found

    def _weights_given_to(self, value: Measurement) -> list[Measurement]:
        maker = self._flow.maker_of(value)
        return (
            [each for each in maker.inputs if each.tensor in self._unseen and holds_weights_of_picks(each)]
            if maker
            else []
        )


def _sizes(rows: Rows, tokens: Array) -> Array:
    """The norms of these tokens, in a row for each run."""
    return np.asarray(np.linalg.norm(np.array(rows[1:])[:, np.isin(rows[0], tokens)], axis=2))
