"""A round is what is compared at once: one step of the target, against the baseline's steps with the same tokens."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from dumpd.comparator.align.layouts.inference import LayoutHints
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.pairing import Match
from dumpd.comparator.pairing.bundles import Place, topology_of
from dumpd.store.format.dtypes import Array

_MAX_STEPS = 32
"""The most steps of the baseline in one round. It bounds how much metadata is in memory."""

Batches = dict[Place, list[Batch]]


@dataclass(frozen=True, eq=False)
class Block:
    """Paired tokens that lie in one batch on each side, as indices into those two batches."""

    baseline: Batch
    target: Batch
    baseline_tokens: Array
    target_tokens: Array


@dataclass(frozen=True, eq=False)
class Round:
    """The steps and batches of both sides that are compared together. A side that lacks the step has none."""

    baseline: list[Place]
    target: list[Place]
    baseline_batches: list[Batch] = field(default_factory=list)
    target_batches: list[Batch] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    """Empty where both ran the same batch, so that tensors are compared whole."""

    @property
    def place(self) -> Place:
        return (self.target or self.baseline)[0]

    @property
    def hints(self) -> tuple[LayoutHints, LayoutHints]:
        left, right = (
            side[0].hints if len(side) == 1 else LayoutHints() for side in (self.baseline_batches, self.target_batches)
        )
        # The batch is the same, so what one side says of its sequences holds for the other.
        sequences = max(left.sequences, right.sequences, key=len)
        has_padding = not all(batch.is_real.all() for batch in self.target_batches)
        return LayoutHints(sequences, left.zigzag, has_padding), LayoutHints(sequences, right.zigzag, has_padding)

    def by_rows(self) -> "Round":
        """The same round with its tokens paired one by one, if both sides ran the same batch."""
        if self.blocks or not are_alike(self.baseline_batches, self.target_batches):
            return self
        both = zip(self.baseline_batches, self.target_batches, strict=True)
        return replace(
            self, blocks=[Block(a, b, np.flatnonzero(a.is_real), np.flatnonzero(b.is_real)) for a, b in both]
        )

    @property
    def has_equal_ids(self) -> bool:
        return all(
            (left := each.baseline.ids) is not None
            and (right := each.target.ids) is not None
            and np.array_equal(left[each.baseline_tokens], right[each.target_tokens])
            for each in self.blocks
        )

    @property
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


def blocks_of(matches: Iterable[Match]) -> list[Block]:
    shared: dict[tuple[Batch, Batch], list[tuple[Array, Array]]] = defaultdict(list)
    for match in matches:
        for left, right, *tokens in _overlaps(match):
            shared[left, right].append((tokens[0], tokens[1]))
    blocks = []
    for (left, right), parts in shared.items():
        left_tokens, right_tokens = (np.concatenate(side) for side in zip(*parts, strict=True))
        order = np.argsort(right_tokens, kind="stable")
        blocks.append(Block(left, right, left_tokens[order], right_tokens[order]))
    return blocks


def rounds_of(matches: Iterable[Match], batches: tuple[Batches, Batches]) -> Iterator[Round]:
    """Groups matched tokens into rounds, each with one step of the target."""
    by_step: dict[object, dict[Place, list[Block]]] = defaultdict(lambda: defaultdict(list))
    for block in blocks_of(matches):
        by_step[block.target.place, block.baseline.place.replica][block.baseline.place].append(block)
    for by_place in by_step.values():
        places = sorted(by_place, key=lambda place: place.step)
        for some in (places[start : start + _MAX_STEPS] for start in range(0, len(places), _MAX_STEPS)):
            blocks = sorted((block for place in some for block in by_place[place]), key=lambda b: b.target.offset)
            target = blocks[0].target.place
            whole = whole_round(some[0], target, batches)
            if len(places) == 1 and _is_one_to_one(blocks, whole):
                yield whole
            else:
                yield Round(
                    some, [target], [b for place in some for b in batches[0][place]], whole.target_batches, blocks
                )


def _is_one_to_one(blocks: list[Block], whole: Round) -> bool:
    if not are_alike(whole.baseline_batches, whole.target_batches) or len(blocks) != len(whole.target_batches):
        return False
    return all(
        block.baseline.offset == block.target.offset
        and np.array_equal(block.baseline_tokens, block.target_tokens)
        and len(block.target_tokens) == block.target.is_real.sum()
        for block in blocks
    )


def _overlaps(match: Match) -> Iterator[tuple[Batch, Batch, Array, Array]]:
    sides = match.baseline.chunks, match.target.chunks
    position = match.start
    while position < match.end:
        left, right = (side[bisect.bisect(side, position, key=lambda each: each.start) - 1] for side in sides)
        end = min(match.end, *(each.start + len(each.tokens) for each in (left, right)))
        tokens = [each.tokens[position - each.start : end - each.start] for each in (left, right)]
        yield left.batch, right.batch, tokens[0], tokens[1]
        position = end
