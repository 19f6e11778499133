"""What counts as NaN or Inf, for a trigger and for a scan alike."""

from typing import NamedTuple

from dumpd.core.wording import counted
from dumpd.store.format.records import Entry, Statistics

_VIEWS = frozenset(
    f"aten.{name}"
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "as_strided", "expand", "permute", "t", "transpose", "diagonal"),
        *("select", "slice", "split", "split_with_sizes", "unsafe_split", "unbind", "squeeze", "unsqueeze", "unfold"),
    )
)


class NonFinite(NamedTuple):
    """How many NaNs and infinities a value holds."""

    nan: int = 0
    inf: int = 0
    """Only +inf, except in a gradient or optimizer state, which is never a mask."""
    negative_inf: int = 0

    @property
    def is_fault(self) -> bool:
        """-inf alone is no fault, since attention masks are written with it."""
        return bool(self.nan or self.inf)

    def __str__(self) -> str:
        parts = [counted(count, word) for count, word in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return " and ".join(parts + [f"{self.negative_inf:,} -inf"] * bool(self.negative_inf))


FINITE = NonFinite()
_PLAIN = {"nan": NonFinite(nan=1), "inf": NonFinite(inf=1), "-inf": NonFinite(negative_inf=1)}


def non_finite_in(entry: Entry, stats: Statistics | None) -> NonFinite:
    if stats is None:
        # An argument is more likely a limit than a fault.
        return FINITE if entry.kind == "input" else _in_plain_data(entry.value)
    if not (stats.nan or stats.inf) or is_a_view(entry):
        return FINITE
    masked = 0 if entry.kind in ("grad", "optimizer") else stats.negative_inf
    return NonFinite(stats.nan, stats.inf - masked, masked)


def statistics_of_number(entry: Entry) -> Statistics | None:
    """A dumped loss or learning rate counts as a tensor of one element."""
    if entry.kind != "manual":
        return None
    if isinstance(value := entry.value, str) and (found := _PLAIN.get(value)):
        return Statistics(None, None, None, None, 0.0, None, found.nan, 1 - found.nan, found.negative_inf)
    return Statistics(value, value, value, abs(value), float(not value), None) if type(value) in (int, float) else None


def _in_plain_data(value: object) -> NonFinite:
    """Counts the NaNs and infinities in plain data, such as a loss's `item()`. JSON stores them as text."""
    if isinstance(value, list) and (found := [each for each in map(_in_plain_data, value) if each is not FINITE]):
        return NonFinite(*map(sum, zip(*found, strict=True)))
    return _PLAIN.get(value, FINITE) if isinstance(value, str) else FINITE


def is_a_view(entry: Entry) -> bool:
    """Whether its operator is a view, which computes nothing and may show memory that has not been written yet."""
    return entry.op is not None and entry.op.name in _VIEWS
