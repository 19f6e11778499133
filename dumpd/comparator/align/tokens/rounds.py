"""A round is what is compared at once: some steps of the target, against the baseline's steps with the same tokens."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dumpd.comparator.align.layouts.inference import LayoutHints
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.pairing import SequenceMatch
from dumpd.comparator.align.tokens.sequences import Sequence
from dumpd.comparator.pairing.bundles import Place, topology_of
from dumpd.store.format.dtypes import Array

Batches = dict[Place, list[Batch]]


@dataclass(frozen=True, eq=False)
class TokenBlock:
    """Paired tokens that lie in one batch on each side, as indices into those two batches."""

    baseline: Batch
    target: Batch
    baseline_tokens: Array
    target_tokens: Array

    def side(self, is_target: int) -> tuple[Batch, Array]:
        return (self.target, self.target_tokens) if is_target else (self.baseline, self.baseline_tokens)

    @cached_property
    def firsts(self) -> Array:
        """The index of each sequence's first token among the block's."""
        return np.unique(self.target.sequence[self.target_tokens], return_index=True)[1]

    @cached_property
    def encoded(self) -> "TokenBlock | None":
        """The source texts of its sequences."""
        left, right = self.baseline.encoder, self.target.encoder
        if not (left and right):
            return None
        rows = (batch.sequence[tokens[self.firsts]].tolist() for batch, tokens in map(self.side, (0, 1)))
        both = [(left.runs[ours].tokens, right.runs[theirs].tokens) for ours, theirs in zip(*rows, strict=True)]
        if any(len(ours) != len(theirs) for ours, theirs in both):
            return None
        return TokenBlock(left, right, np.concatenate([it[0] for it in both]), np.concatenate([it[1] for it in both]))

    @property
    def shifts(self) -> Array | None:
        """The target's stated positions less the baseline's, with a row for each rotary axis."""
        left, right = self.baseline.stated, self.target.stated
        if left is None or right is None:
            return None
        axes = len(left) if len(left) == len(right) else 1
        return np.asarray(right[:axes, self.target_tokens] - left[:axes, self.baseline_tokens])


@dataclass(frozen=True, eq=False)
class Round:
    """The steps and batches of both sides that are compared together. A side that lacks the step has none."""

    baseline: list[Place]
    target: list[Place]
    baseline_batches: list[Batch] = field(default_factory=list)
    target_batches: list[Batch] = field(default_factory=list)
    blocks: list[TokenBlock] = field(default_factory=list)
    """Empty where both ran the same batches, so that tensors are compared whole."""
    steps: list["Round"] = field(default_factory=list)
    """The rounds that were joined to make this one, if they have no blocks."""
    is_evenly_shifted: bool = False
    """Whether the positions of each of its sequences differ by one constant, from its first token to its last."""

    @property
    def place(self) -> Place:
        return (self.target or self.baseline)[0]

    @cached_property
    def baseline_steps(self) -> list[int]:
        return sorted(place.step for place in self.baseline)

    @cached_property
    def offsets(self) -> dict[Batch, int]:
        """Where each batch begins among the numbers of the round's tokens. An encoder's tokens come last."""
        batches = [*self.target_batches, *(each.encoder for each in self.target_batches if each.encoder)]
        return dict(zip(batches, itertools.accumulate((each.size for each in batches), initial=0), strict=False))

    @property
    def hints(self) -> tuple[LayoutHints, LayoutHints]:
        left, right = (
            side[0].hints if len(side) == 1 else LayoutHints() for side in (self.baseline_batches, self.target_batches)
        )
        # The batch is the same, so what one side says of its sequences holds for the other.
        sequences = max(left.sequences, right.sequences, key=len)
        return LayoutHints(sequences, left.zigzag, self.has_padding), LayoutHints(
            sequences, right.zigzag, self.has_padding
        )

    @cached_property
    def has_padding(self) -> bool:
        return not all(batch.is_real.all() for batch in self.offsets)

    def by_rows(self) -> "Round":
        """The same round with its tokens paired one by one, if both sides ran the same batch."""
        if self.blocks or not are_alike(self.baseline_batches, self.target_batches):
            return self
        both = zip(self.baseline_batches, self.target_batches, strict=True)
        blocks = [TokenBlock(a, b, np.flatnonzero(a.is_real), np.flatnonzero(b.is_real)) for a, b in both]
        return replace(self, blocks=blocks, steps=[])

    @cached_property
    def has_equal_ids(self) -> bool:
        return all(
            (left := each.baseline.ids) is not None
            and (right := each.target.ids) is not None
            and np.array_equal(left[each.baseline_tokens], right[each.target_tokens])
            for each in self.blocks
        )

    @cached_property
    def token_count(self) -> int | None:
        if self.blocks:
            return sum(len(block.target_tokens) for block in self.blocks)
        return sum(int(batch.is_real.sum()) for batch in self.target_batches) or None


def whole_round(baseline: Place | None, target: Place | None, batches: tuple[Batches, Batches]) -> Round:
    left, right = ([place] if place else [] for place in (baseline, target))
    return Round(
        left, right, batches[0].get(baseline, []) if baseline else [], batches[1].get(target, []) if target else []
    )


def are_alike(baseline: list[Batch], target: list[Batch]) -> bool:
    """Whether two steps were batched in the same way, whatever their ids."""
    if len(baseline) != len(target) or not all(map(Batch.is_like, baseline, target)):
        return False
    return len(target) < 2 or topology_of(baseline[0].place.replica) == topology_of(target[0].place.replica)


def blocks_of(matches: Iterable[SequenceMatch]) -> list[TokenBlock]:
    shared: dict[tuple[Batch, Batch], list[TokenBlock]] = defaultdict(list)
    for part in (part for match in matches for part in _overlaps(match)):
        shared[part.baseline, part.target].append(part)
    blocks = []
    for (left, right), parts in shared.items():
        left_tokens, right_tokens = (np.concatenate([each.side(at)[1] for each in parts]) for at in (0, 1))
        order = np.argsort(right_tokens, kind="stable")
        blocks.append(TokenBlock(left, right, left_tokens[order], right_tokens[order]))
    return blocks


def rounds_of(matches: list[SequenceMatch], batches: tuple[Batches, Batches]) -> Iterator[Round]:
    """Groups matched tokens into rounds, each with one step of the target."""
    uneven = {id(match.target) for match in matches if not _is_evenly_shifted(match)}
    for group in _without_overlap(matches):
        by_step: dict[object, list[TokenBlock]] = defaultdict(list)
        for block in blocks_of(group):
            by_step[block.target.place, block.baseline.place.replica].append(block)
        for blocks in by_step.values():
            places = sorted({block.baseline.place for block in blocks}, key=lambda place: place.step)
            blocks.sort(key=lambda block: (block.target.offset, block.baseline.place.step))
            is_even = not uneven or all(
                uneven.isdisjoint(it.target.sequence_ids[it.target_tokens].tolist()) for it in blocks
            )
            whole = replace(whole_round(places[0], blocks[0].target.place, batches), is_evenly_shifted=is_even)
            if len(places) == 1 and _is_one_to_one(blocks, whole):
                yield whole
            else:
                held = [batch for place in places for batch in batches[0][place]]
                yield replace(whole, baseline=places, baseline_batches=held, blocks=blocks)


def _without_overlap(matches: list[SequenceMatch]) -> list[list[SequenceMatch]]:
    """Groups the matches so that each group has each of the target's tokens once."""
    groups: list[dict[Sequence, list[SequenceMatch]]] = []
    for match in matches:
        for group in groups:
            if not match.is_repeat or all(it.end <= match.start or match.end <= it.start for it in group[match.target]):
                group[match.target].append(match)
                break
        else:
            groups.append(defaultdict(list, {match.target: [match]}))
    return [[match for own in group.values() for match in own] for group in groups]


def _is_evenly_shifted(match: SequenceMatch) -> bool:
    """Before a cached prefix, the positions are unknown, so that only no shift at all counts."""
    shifts = {0} if match.start else set()
    for part in _overlaps(match):
        shifts.update([] if (found := part.shifts) is None else found.reshape(-1).tolist())
    return len(shifts) < 2


def _is_one_to_one(blocks: list[TokenBlock], whole: Round) -> bool:
    if not are_alike(whole.baseline_batches, whole.target_batches) or len(blocks) != len(whole.target_batches):
        return False
    return all(
        block.baseline.offset == block.target.offset
        and np.array_equal(block.baseline_tokens, block.target_tokens)
        and len(block.target_tokens) == block.target.is_real.sum()
        and np.array_equal(block.baseline.position[block.baseline_tokens], block.target.position[block.target_tokens])
        for block in blocks
    )


def _overlaps(match: SequenceMatch) -> Iterator[TokenBlock]:
    sides = match.baseline.chunks, match.target.chunks
    left, right = (max(0, bisect.bisect(side, match.start, key=lambda each: each.start) - 1) for side in sides)
    while left < len(sides[0]) and right < len(sides[1]):
        ours, theirs = sides[0][left], sides[1][right]
        start, end = max(match.start, ours.start, theirs.start), min(match.end, ours.end, theirs.end)
        if start >= match.end:
            return
        if start < end:
            tokens = [each.tokens[start - each.start : end - each.start] for each in (ours, theirs)]
            yield TokenBlock(ours.batch, theirs.batch, *tokens)
        left, right = left + (ours.end <= theirs.end), right + (theirs.end <= ours.end)
