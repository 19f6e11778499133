"""What a report's pictures need beyond the records. The controller keeps it beside them."""

from typing import Any

from msgspec import Struct

from dumpd.comparator.model.records import Location, TokenOutput

NOT_FINITE = 1e9
"""Stands for the error of a token with NaN or Inf, since JSON has no infinity."""


class TensorKey(Struct, omit_defaults=True):
    """Tells one record from all others of a comparison."""

    name: str
    step: int
    replica: str
    call: int
    tags: dict[str, Any] = {}
    baseline_shift: int = 0
    """Its first baseline step less `step`. One pass against a long decode has a record for each part of that."""

    @classmethod
    def of(cls, name: str, place: Location) -> "TensorKey":
        shift = min(place.baseline_steps, default=place.step) - place.step
        return TensorKey(name, place.step, place.replica, place.call, place.tags, shift)


class Token(Struct, array_like=True):
    """One of the target's tokens."""

    step: int
    sequence: int
    position: int | None
    """None for the column that has a step's tensors without tokens, and for padding."""
    text: str
    """Its id, where there is no tokenizer."""
    is_source: bool = False
    """Whether it is an encoder's, whose positions are counted apart."""


class Elements(TensorKey, omit_defaults=True, kw_only=True):
    """The spread of one tensor's errors over its elements, and its worst elements."""

    has_failed: bool
    histogram: list[int]
    """Counts the elements by their error, as a share of the baseline's root mean square."""
    worst: list[tuple[list[int], str, str]]
    """The index, and both values as text."""
    worst_tokens: list[Token] = []
    thumbnails: list[list[list[float]]] = []


class Figures(Struct):
    """The data behind a report's pictures."""

    elements: list[Elements] = []
    tokens: list[Token] = []
    """The columns of the heat map."""
    errors: dict[str, dict[int, float]] = {}
    """Its rows: for each layer, a relative error by index into `tokens`."""
    sources: dict[str, dict[int, tuple[int, bool]]] = {}
    """For each of those errors, the index of its tensor in `tensors`, and whether that did not pass in this token."""
    tensors: list[TensorKey] = []
    tokens_left_out: int = 0
    has_texts: bool = False
    """Whether a tokenizer gave the tokens' texts."""
    outputs: list[TokenOutput] = []
    """The worst tokens of each stretch of positions, by their log-prob and by KL."""
