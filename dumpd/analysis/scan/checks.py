"""Reads one rank's step, and says of each tensor whether it is finite."""

from dataclasses import dataclass

import numpy as np

from dumpd.core.errors import UnreadableError
from dumpd.store.format.dtypes import Array, epsilon
from dumpd.store.format.non_finite import FINITE, NonFinite, non_finite_in
from dumpd.store.format.records import Entry, Statistics
from dumpd.store.format.roles import last_word
from dumpd.store.format.statistics import statistics_of
from dumpd.store.readers.interface import Stored

_DISCARDING = ("aten.where", "aten.masked_fill", "aten.nan_to_num")


@dataclass(slots=True, eq=False)
class FiniteCheck:
    """Whether one tensor on one rank is finite, and whether any NaN or Inf in it is harmless."""

    stored: Stored
    entry: Entry
    found: NonFinite = FINITE
    stats: Statistics | None = None
    """The statistics are computed only for a tensor that is not finite."""
    gap: str | None = None
    """Why it could not be looked at."""
    is_damaged: bool = False
    is_in_padding: bool = False
    """Its NaN and Inf lie only in rows that the attention mask leaves out."""
    is_contained: bool = False
    """An operator's result whose NaN or Inf is discarded within its module."""

    @property
    def is_fault(self) -> bool:
        return self.found.is_fault and not self.is_contained


def checks_of(step: list[Stored]) -> list[FiniteCheck]:
    """Checks each value of a rank's step that holds numbers, in execution order."""
    known: dict[object, Statistics | None] = {}
    found = [_look_at(stored, known) for stored in step if _has_numbers(stored.entry)]
    if any(each.found.is_fault for each in found):
        _mark_contained(found)
        _mark_padding(found)
    return found


def _has_numbers(entry: Entry) -> bool:
    is_number = isinstance(entry.value, float) and entry.kind != "input"
    return entry.is_tensor or is_number or bool(_why_unseen(entry)) or non_finite_in(entry, None) != FINITE


def _why_unseen(entry: Entry) -> str | None:
    if entry.opaque and entry.is_of_root("output") and entry.name in ("output", "output.0"):
        return f"a {entry.opaque}, which dumpd cannot look into. Return a tuple, a dict or a dataclass"
    return f"dropped: {entry.dropped}" if entry.dropped else None


def _look_at(stored: Stored, known: dict[object, Statistics | None]) -> FiniteCheck:
    entry = stored.entry
    if (stats := entry.stats) is None and (gap := _why_unseen(entry)):
        return FiniteCheck(stored, entry, gap=gap)
    if stats is None and entry.is_tensor and epsilon(entry.dtype or ""):
        # One module's output is usually the next one's input, stored once.
        if (place := (stored.file.path, entry.key)) not in known:
            try:
                array = stored.array()
            except UnreadableError as error:
                return FiniteCheck(stored, entry, gap=str(error), is_damaged=True)
            with np.errstate(all="ignore"):
                known[place] = None if np.isfinite(array).all() else statistics_of(array)
        stats = known[place]
    return FiniteCheck(stored, entry, non_finite_in(entry, stats), stats)


def _mark_contained(step: list[FiniteCheck]) -> None:
    """Marks the NaN that a module computes and then discards, as `where(x > 0, log(x), 0)` does."""
    is_clean_after: dict[str | None, bool] = {}
    cleaned: set[object] = set()
    is_in_outputs = False
    for at in reversed(range(len(step))):
        entry, is_clean = step[at].entry, not (step[at].found.is_fault or step[at].gap)
        if entry.kind == "output":
            cleaned.clear()
            is_in_outputs = is_in_outputs and step[at + 1].entry.module == entry.module
            is_clean_after[entry.module] = is_clean and (not is_in_outputs or is_clean_after[entry.module])
        elif entry.kind == "input" and not is_clean:
            is_clean_after[entry.parent] = False
        elif entry.op is not None and entry.op.group is not None and not is_clean:
            is_clean_after[entry.module] = False
        elif entry.op is not None:
            place = entry.module, entry.shape
            step[at].is_contained = not is_clean and (is_clean_after.get(entry.module, False) or place in cleaned)
            if is_clean and entry.op.name.startswith(_DISCARDING):
                cleaned.add(place)
        is_in_outputs = entry.kind == "output"


def _mark_padding(step: list[FiniteCheck]) -> None:
    if (is_real := _real_tokens(step)) is None:
        return
    for each in step:
        entry = each.entry
        if each.found.is_fault and entry.key and entry.shape[:2] == is_real.shape and not entry.is_per_weight:
            try:
                values = each.stored.array()[is_real]
            except UnreadableError:
                continue
            each.is_in_padding = not non_finite_in(entry, statistics_of(values)).is_fault


def _real_tokens(step: list[FiniteCheck]) -> Array | None:
    """Marks the tokens that are no padding.

    Returns None unless the root was given exactly one mask, and that has padding.
    """
    metadata = (each for each in step if each.entry.role and each.entry.key and not epsilon(each.entry.dtype or ""))
    masks = [each for each in metadata if last_word(each.entry.alias or each.entry.name) == "attention_mask"]
    try:
        is_real = np.asarray(masks[0].stored.array() != 0) if len(masks) == 1 else None
    except UnreadableError:
        return None
    return None if is_real is None or is_real.all() else is_real
