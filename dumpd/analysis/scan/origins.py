"""Finds, among a step's ranks, those on which NaN or Inf arose, and passes over those that were only sent it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dumpd.analysis.scan.checks import FiniteCheck
from dumpd.analysis.scan.operators import kind_of
from dumpd.store.format.records import Entry, Group
from dumpd.store.format.roles import last_word

_MASK_WORDS = ("mask", "bias", "where", "full", "fill")


@dataclass(eq=False)
class FirstNonFinite:
    """The first tensor with NaN or Inf among one rank's checks of a step."""

    step: list[FiniteCheck]
    at: int

    @property
    def first(self) -> FiniteCheck:
        return self.step[self.at]

    @property
    def entry(self) -> Entry:
        return self.first.entry

    @property
    def rank(self) -> int:
        return self.first.stored.rank

    @property
    def earlier(self) -> list[FiniteCheck]:
        return self.step[: self.at]

    @cached_property
    def maker(self) -> str | None:
        """The module whose own code made it. For a child's input that is the parent."""
        entry = self.entry
        if entry.kind in ("input", "manual"):
            return "" if entry.is_of_root("input") else entry.parent
        return entry.module

    @property
    def sources(self) -> list[FiniteCheck]:
        """The inputs of the call that made it, and what that call had computed or got from its children by then."""
        found: list[FiniteCheck] = []
        for each in reversed(self.earlier):
            is_given = each.entry.kind == "input" and each.entry.module == self.maker
            if found and found[-1].entry.kind == "input" and not is_given:
                break
            if is_given or (each.entry.kind in ("output", "op") and each.entry.parent == self.maker):
                found.append(each)
        return found[::-1]


def onsets_in(ranks: Sequence[list[FiniteCheck]], stage_of: Mapping[int, int]) -> list[FirstNonFinite]:
    """Returns the first NaN or Inf of each rank that has any.

    The ranks on which it arose come before those it was sent to.
    """
    # NaN in padding harms nothing until a module spreads it.
    tests: tuple[Callable[[FiniteCheck], bool], ...] = (
        lambda each: each.is_fault and not each.is_in_padding,
        lambda each: each.is_fault,
    )
    for counts in tests:
        firsts = ((step, next((at for at, each in enumerate(step) if counts(each)), None)) for step in ranks)
        if onsets := [_back_to_negative_inf(FirstNonFinite(step, at)) for step, at in firsts if at is not None]:
            return sorted(onsets, key=lambda onset: _precedence(onset, onsets, ranks, stage_of))
    return []


def place_of(entry: Entry) -> Hashable:
    return entry.name, entry.call, entry.recompute


def senders_of(entry: Entry) -> Group | None:
    """The group whose collective returned it, if one did."""
    return entry.op.group if entry.op and entry.of == "output" else None


def _precedence(
    onset: FirstNonFinite, onsets: list[FirstNonFinite], ranks: Sequence[list[FiniteCheck]], stage_of: Mapping[int, int]
) -> tuple[int, ...]:
    """A sort key that puts the earliest first.

    Ranks are in step at the tensors that they all compute, so nothing after one such tensor can have caused anything
    before it.
    """
    entry, stage = onset.entry, stage_of[onset.rank]
    peers = [step for step in ranks if step and stage_of[step[0].stored.rank] == stage]
    common = set.intersection(*({place_of(each.entry) for each in step} for step in peers))
    passed = sum(place_of(each.entry) in common for each in onset.earlier)
    is_late = entry.is_backward or entry.recompute > 0
    phase = 0 if entry.kind == "param" else 3 if entry.is_per_weight else 1 + is_late
    flow = (phase, -stage if is_late else stage) if len(set(stage_of.values())) > 1 else (0, 0)
    # Between two such places, what a module returned was made there, and what it was given may have been sent.
    is_common, is_given = place_of(entry) in common, entry.kind == "input"
    return _was_sent(onset, onsets), *flow, passed, is_common, is_given, onset.rank


def _was_sent(onset: FirstNonFinite, onsets: list[FirstNonFinite]) -> bool:
    entry, others = onset.entry, [each for each in onsets if each is not onset]
    if senders := senders_of(entry):
        return any(each.rank in senders.ranks for each in others)
    # A stage that nothing declares is still given the very tensor that the one before it returned.
    return entry.is_of_root("input") and any(
        each.entry.is_of_root("output") and each.stats == onset.first.stats
        for other in others
        if not (other.entry.is_of_root("input") and other.first.stats == onset.first.stats)
        for each in other.step
    )


def _back_to_negative_inf(onset: FirstNonFinite) -> FirstNonFinite:
    """Moves the onset back to an earlier -inf that led to it.

    An overflow or a log(0) gives -inf too, so -inf counts as a mask only where it is used as one.
    """
    if onset.entry.is_backward or _takes_masks(onset.entry):
        return onset
    given = [each for each in onset.sources if each.found.negative_inf]
    if not given or any(map(_is_a_mask, given)) or any(_takes_masks(each.entry) for each in given[:1]):
        return onset
    earliest = FirstNonFinite(onset.step, onset.step.index(given[0]))
    while before := [each for each in earliest.sources if each.found.negative_inf]:
        if any(map(_is_a_mask, before)):
            return onset
        earliest = FirstNonFinite(onset.step, onset.step.index(before[0]))
    return onset if _takes_masks(earliest.entry) else earliest


def _takes_masks(entry: Entry) -> bool:
    if entry.op is not None and any(word in entry.op.name for word in ("softmax", "attention")):
        return True
    return kind_of(entry.module_class, last_word(entry.module or "")) in ("attention", "softmax")


def _is_a_mask(check: FiniteCheck) -> bool:
    entry, stats = check.entry, check.stats
    words = f"{entry.alias or entry.name} {entry.module_class}".lower()
    return any(word in words for word in _MASK_WORDS) or (stats is not None and stats.min == stats.max == 0)
