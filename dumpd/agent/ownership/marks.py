"""What is known of a tensor's rows: which of them hold something of another request."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


class ColumnMarks(NamedTuple):
    """A second axis that runs over tokens, as in attention's scores."""

    foreign: Flags
    has_unknown: bool = False
    """Any element may hold more than its own two tokens, as after a mask of unknown origin or a sum over the keys."""
    is_apart: bool = False
    """A mask, or the choice of the keys, keeps the requests apart."""
    is_weights: bool = False
    """A softmax has followed that, so nothing is left of the other requests."""

    @property
    def is_own(self) -> bool:
        return not (self.has_unknown or self.foreign.any())

    def joined(self, other: "ColumnMarks | None") -> "ColumnMarks":
        if other is None:
            return self
        has_unknown, is_apart = self.has_unknown or other.has_unknown, self.is_apart or other.is_apart
        return ColumnMarks(
            _either(self.foreign, other.foreign), has_unknown, is_apart, self.is_weights and other.is_weights
        )


class Marks(NamedTuple):
    """A table has None in their place. So has what the step makes of its own in a way that cannot be followed."""

    foreign: Flags
    """One for each row. Without an axis, one for the whole tensor."""
    axis: int | None = None
    is_constant: bool = False
    """Made of weights and of no request's data."""
    columns: ColumnMarks | None = None

    def along(self, axis: int, size: int) -> Flags:
        """For the rows of any axis."""
        return self.foreign if self.axis == axis and len(self.foreign) == size else np.full(size, self.foreign.any())

    def at(self, axis: int | None) -> "Marks":
        return self if self.axis is None else self._replace(axis=axis)

    def shifted(self, by: int) -> "Marks":
        return self if self.axis is None or not by else self._replace(axis=self.axis + by)

    def with_columns_moved(self) -> "Marks":
        """The scores among one request's tokens may now hold those against another's."""
        if self.columns is None or not self.columns.foreign.any():
            return self
        return self._replace(columns=self.columns._replace(has_unknown=True))

    def mixed(self) -> "Marks":
        """After an operator that lets any row reach any other."""
        return Marks(np.array([self.foreign.any()]), None, self.is_constant, self.columns)


CONSTANT = Marks(np.zeros(1, bool), is_constant=True)
OUTSIDE = Marks(np.ones(1, bool))
"""Of unknown origin, as a cache is. It may be anyone's, and so may whatever it is worked into."""


def is_all_foreign(marks: Marks | None) -> bool:
    return marks is not None and bool(marks.foreign.all())


def of_requests(every: Iterable[Marks | None]) -> list[Marks]:
    return [marks for marks in every if marks is not None and not marks.is_constant]


def merged(every: list[Marks | None]) -> Marks | None:
    """Element by element. A table that is worked into a token's row leaves it that token's."""
    if not (known := of_requests(every)):
        return None if any(marks is None for marks in every) else CONSTANT
    lead, *others = sorted(known, key=lambda marks: (marks.axis is None, marks.axis))
    foreign, columns = lead.foreign, lead.columns
    for other in others:
        if other.axis is not None and other.axis != lead.axis:
            columns = ColumnMarks(other.foreign).joined(columns)
        else:
            foreign = _either(foreign, other.foreign)
        if other.columns is not None:
            columns = other.columns.joined(columns)
    return Marks(foreign, lead.axis, False, columns)


def _either(first: Flags, second: Flags) -> Flags:
    if first is second:
        return second
    return first | (second if len(first) == len(second) else second.any())
