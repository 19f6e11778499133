"""What is known of a tensor's rows: which of them hold something of another request."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


class Marks(NamedTuple):
    """A tensor of unknown origin has None in their place."""

    foreign: Flags
    """One for each row. Without an axis, one for the whole tensor."""
    axis: int | None = None
    is_constant: bool = False
    """Made of weights and of no request's data."""
    columns: Flags | None = None
    """Where a second axis runs over tokens too, as in attention's scores."""

    def along(self, axis: int, size: int) -> Flags:
        """For the rows of any axis."""
        return self.foreign if self.axis == axis and len(self.foreign) == size else np.full(size, self.foreign.any())

    def at(self, axis: int | None) -> "Marks":
        return self if self.axis is None else self._replace(axis=axis)

    def shifted(self, by: int) -> "Marks":
        return self if self.axis is None or not by else self._replace(axis=self.axis + by)

    def mixed(self) -> "Marks":
        """After an operator that lets any row reach any other."""
        return Marks(np.array([self.foreign.any()]), None, self.is_constant, self.columns)


CONSTANT = Marks(np.zeros(1, bool), is_constant=True)


def of_requests(every: Iterable[Marks | None]) -> list[Marks]:
    return [marks for marks in every if marks is not None and not marks.is_constant]


def merged(every: list[Marks | None]) -> Marks | None:
    """Element by element. What the model itself works into a token's row, such as a rotary table, is that token's."""
    if not (known := of_requests(every)):
        return None if any(marks is None for marks in every) else CONSTANT
    lead, *others = sorted(known, key=lambda marks: (marks.axis is None, marks.axis))
    foreign, columns = lead.foreign, lead.columns
    for other in others:
        if other.axis is not None and other.axis != lead.axis:
            columns = _either(columns, other.foreign)
        else:
            foreign = _either(foreign, other.foreign)
        if other.columns is not None:
            columns = _either(columns, other.columns)
    return Marks(foreign, lead.axis, False, columns)


def _either(first: Flags | None, second: Flags) -> Flags:
    if first is None or first is second:
        return second
    return first | (second if len(first) == len(second) else second.any())
