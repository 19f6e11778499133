"""What counts as NaN or Inf, for a trigger and for a scan alike."""

from typing import NamedTuple

from dumpd.protocol.names import counted
from dumpd.store.records import Entry, Statistics

_VIEWS = frozenset(
    f"aten.{name}"
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "as_strided", "expand", "permute", "t", "transpose", "diagonal"),
        *("select", "slice", "split", "split_with_sizes", "unsafe_split", "unbind", "squeeze", "unsqueeze", "unfold"),
    )
)


class NonFinite(NamedTuple):
    nan: int = 0
    inf: int = 0
    """Only +inf."""
    negative_inf: int = 0

    @property
    def is_fault(self) -> bool:
        """-inf alone is how masks are written."""
        return bool(self.nan or self.inf)

    def __str__(self) -> str:
        parts = [counted(count, word) for count, word in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return " and ".join(parts) or f"{self.negative_inf:,} -inf"


FINITE = NonFinite()
_PLAIN = {"nan": NonFinite(nan=1), "inf": NonFinite(inf=1), "-inf": NonFinite(negative_inf=1)}


def non_finite_in(entry: Entry, stats: Statistics | None) -> NonFinite:
    if stats is None:
        # Strict JSON holds such a float, as a loss's `item()` may be, as text. An argument is more likely a limit.
        return _PLAIN.get(entry.value, FINITE) if entry.kind != "input" and isinstance(entry.value, str) else FINITE
    if not (stats.nan or stats.inf) or is_a_view(entry):
        return FINITE
    return NonFinite(stats.nan, stats.inf - stats.negative_inf, stats.negative_inf)


def is_a_view(entry: Entry) -> bool:
    """It computes nothing, and may show memory that has not been written yet."""
    return entry.op is not None and entry.op.name in _VIEWS
