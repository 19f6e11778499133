"""Aligns a tensor between runs that batched their tokens differently, by picking the rows of paired tokens."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from dumpd.comparator.align.layouts.alignment import MAX_TRIED, Alignment, Layout, arranged, layout_of, mesh_for
from dumpd.comparator.align.layouts.arrangement import orders, shape_penalty, squeezed, transposed
from dumpd.comparator.align.layouts.folds import Fold
from dumpd.comparator.align.layouts.inference import Recipe
from dumpd.comparator.align.layouts.meshes import Mesh, UnalignedError
from dumpd.comparator.align.layouts.padding import cut_to
from dumpd.comparator.align.layouts.plans import Arrange, Join, PickRows, Plan, Shape, shape_of
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.rounds import Block, Round
from dumpd.comparator.align.tokens.token_dims import TokenDims, token_dims_of
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.core.wording import numbered
from dumpd.store.format.dtypes import Array

_MAX_RECIPES = 200

_Fit = tuple[bool, Shape]


class NoCommonRowsError(Exception):
    """Each side holds this tensor for other tokens of the round."""


@dataclass(eq=False)
class _RowSource:
    """One way to find a batch's tokens in a bundle: a recipe for its shards, and the dimensions that hold tokens."""

    bundle: Bundle
    mesh: Mesh
    recipe: Recipe
    view: TokenDims
    has_keys: bool
    """Whether the last dimension runs over the tokens attended to, as in an attention matrix."""

    @property
    def penalty(self) -> float:
        return self.recipe.penalty + self.view.penalty + self.view.spans_step + self.has_keys / 2

    @property
    def rest(self) -> Shape:
        rest = self.view.rest(self.recipe.shape)
        return rest[:-1] if self.has_keys else rest

    @property
    def fit(self) -> _Fit:
        """A key that is equal for sources whose rows can be stacked on each other."""
        return self.has_keys, squeezed(self.rest)

    @functools.cached_property
    def form(self) -> list[Fold]:
        """The recipe's folds, without what depends on the batch."""
        return [replace(f, sequences=(), length=None) if f.sequences or f.length else f for f in self.recipe.folds]

    def unlikeness(self, lead: "_RowSource") -> tuple[bool, bool, float]:
        return self.form != lead.form, self.view.dims != lead.view.dims, self.penalty


_ByBatch = dict[Batch, _RowSource]


@dataclass(eq=False)
class _Choices:
    """A source for the largest batch, and the most similar source for each other batch.

    Those are chosen lazily, since few candidates are ever tried.
    """

    batch: Batch
    lead: _RowSource
    readings: dict[Batch, dict[_Fit, list[_RowSource]]]

    @functools.cached_property
    def choice(self) -> _ByBatch:
        lead, fit = self.lead, self.lead.fit
        choice = {batch: min(own[fit], key=lambda each: each.unlikeness(lead)) for batch, own in self.readings.items()}
        return {**choice, self.batch: lead}


def row_alignments(baseline: Bundle, target: Bundle, round: Round) -> Iterator[Alignment]:
    """Yields them likeliest first, and none if a side has no dimension for tokens.

    Raises `UnalignedError` or `NoCommonRowsError`.
    """
    has_several = any(batch.size < batch.tokens_in_step for batch in (*round.baseline_batches, *round.target_batches))
    for may_span in (False, True)[: 1 + has_several]:
        lefts = list(_choices(baseline, round.baseline_batches, [block.baseline for block in round.blocks], may_span))
        rights = list(_choices(target, round.target_batches, [block.target for block in round.blocks], may_span))
        yield from _fitting(lefts, rights, round, must_span=may_span)


def _fitting(lefts: list[_Choices], rights: list[_Choices], round: Round, *, must_span: bool) -> Iterator[Alignment]:
    found = []
    for left, right in itertools.product(lefts, rights):
        if must_span and not any(each.view.spans_step for side in (left, right) for each in side.choice.values()):
            continue
        permutations = _permutations(left.lead, right.lead)
        penalty = shape_penalty(
            transposed(left.lead.rest, permutations[0]), transposed(right.lead.rest, permutations[1])
        )
        if penalty is not None and left.lead.has_keys == right.lead.has_keys:
            found.append((penalty + left.lead.penalty + right.lead.penalty, left, right, permutations))
    for number, (_, left, right, permutations) in enumerate(sorted(found, key=lambda each: each[0])[:MAX_TRIED]):
        if alignment := _alignment(round.blocks, (left.choice, right.choice), permutations):
            yield alignment
        elif not number:
            raise NoCommonRowsError


def _choices(bundle: Bundle, every: list[Batch], used: list[Batch], may_span: bool) -> Iterator[_Choices]:
    """Yields the ways to find the tokens of all the `used` batches.

    The largest batch leads, since its shape is the least ambiguous.
    """
    ranks = {(batch.place.step, rank) for batch in every for rank in batch.ranks}
    if strays := [
        shard.rank for shard in bundle.shards if (shard.step, shard.rank) not in ranks and all(shard.entry.shape)
    ]:
        raise UnalignedError(f"on {numbered('rank', sorted(set(strays)))}, whose token ids were not captured")
    readings = {
        batch: sorted(_readings(bundle, batch, may_span), key=lambda each: each.penalty)
        for batch in dict.fromkeys(used)
    }
    by_fit: dict[Batch, dict[_Fit, list[_RowSource]]] = {batch: {} for batch in readings}
    for batch, own in readings.items():
        for each in own:
            by_fit[batch].setdefault(each.fit, []).append(each)
    common = set.intersection(*map(set, by_fit.values()))
    for lead in readings[largest := max(readings, key=lambda batch: batch.size)][:MAX_TRIED]:
        if lead.fit in common:
            yield _Choices(largest, lead, by_fit)


def _readings(bundle: Bundle, batch: Batch, may_span: bool) -> Iterator[_RowSource]:
    step = batch.place.step
    own, whole = bundle.within(step, batch.ranks), bundle.within(step)
    if not whole.shards:
        raise UnalignedError(f"missing from step {step} of the {bundle.side.label}")
    is_one_of_several = batch.size < batch.tokens_in_step
    for held, spans_step in ((own, False), (whole, True))[: 1 + (may_span and is_one_of_several)]:
        with contextlib.suppress(*[UnalignedError] * is_one_of_several):
            mesh = mesh_for(held, batch.hints) if held.shards else Mesh([], [], "")
            for recipe in _with_cuts(mesh, batch):
                shape = recipe.shape
                for view in token_dims_of(shape, held, batch, spans_step=spans_step):
                    yield _RowSource(held, mesh, recipe, view, False)
                    if len(shape) == 4 and view.dims[-1] == 2 and shape[-1] > batch.slot.max():
                        yield _RowSource(held, mesh, recipe, view, True)


def _with_cuts(mesh: Mesh, batch: Batch) -> Iterator[Recipe]:
    for recipe in mesh.recipes[:_MAX_RECIPES]:
        yield recipe
        for fold, length in itertools.product(recipe.folds, {batch.size, batch.grid[1]}):
            if fold.kind == "join" and fold.dim < 2 and 0 < recipe.shape[fold.dim] - length < 2 * fold.size:
                yield from cut_to(mesh, recipe, fold.dim, length)


def _permutations(left: _RowSource, right: _RowSource) -> tuple[Shape | None, Shape | None]:
    """The transposition that `dims` ask for, among the dimensions that are left beside the tokens."""
    rests = [
        replace(dims, dims=tuple(dim for at, dim in enumerate(dims.dims) if at not in each.view.dims))
        for each in (left, right)
        if (dims := each.bundle.dims) and not each.has_keys
    ]
    return orders(*rests) if len(rests) == 2 else (None, None)


def _alignment(
    blocks: list[Block], choices: tuple[_ByBatch, _ByBatch], permutations: tuple[Shape | None, Shape | None]
) -> Alignment | None:
    parts: tuple[list[Layout], list[Layout]] = [], []
    numbers, keys_wide = [], max(int(b.position.max()) for block in blocks for b in (block.baseline, block.target)) + 1
    for block in blocks:
        batches, tokens = (block.baseline, block.target), (block.baseline_tokens, block.target_tokens)
        readings = [choice[batch] for choice, batch in zip(choices, batches, strict=True)]
        indices = [readings[side].view.indices(batches[side], tokens[side]) for side in (0, 1)]
        if not (kept := (indices[0][-1] >= 0) & (indices[1][-1] >= 0)).any():
            continue
        numbers.append(tokens[1][kept] + block.target.offset)
        keys = _keys(batches, [each[kept] for each in tokens], keys_wide) if readings[0].has_keys else (None, None)
        for side, reading in enumerate(readings):
            picks = {dim: index[kept] for dim, index in zip(reading.view.dims, indices[side], strict=True)}
            layout = layout_of(reading.mesh, reading.recipe, reading.bundle)
            copies = tuple(PickRows(copy, picks, keys[side]) for copy in layout.copies)
            parts[side].append(structs.replace(layout, copies=copies))
    if not numbers:
        return None
    left, right = (_stacked(layouts) for layouts in parts)
    left_order, right_order = (order and (0, *(dim + 1 for dim in order)) for order in permutations)
    shape = transposed(shape_of(right.copies[0]), right_order)
    is_part = shape[0] < sum(len(block.target_tokens) for block in blocks)
    return Alignment(
        arranged(left, shape, left_order), arranged(right, shape, right_order), False, np.concatenate(numbers), is_part
    )


def _keys(batches: tuple[Batch, Batch], tokens: list[Array], width: int) -> list[Array]:
    """For each token, the columns of the keys that both sides had by then. The token's own key fills up its row."""
    position = batches[1].position[tokens[1]]
    ends = []
    for batch, own in zip(batches, tokens, strict=True):
        ends.append(np.array([batch.position[run.tokens[-1]] for run in batch.runs])[batch.sequence[own]])
    slots = [batch.slot[own][:, None] for batch, own in zip(batches, tokens, strict=True)]
    back = np.arange(width) - position[:, None]
    is_shared = (np.arange(width) <= np.minimum(*ends)[:, None]) & (np.minimum(*slots) + back >= 0)
    return [slot + back * is_shared for slot in slots]


def _stacked(layouts: list[Layout]) -> Layout:
    first = layouts[0]
    rest = shape_of(first.copies[0])[1:]

    def rows(layout: Layout, copy: int) -> Plan:
        plan = layout.copies[copy % len(layout.copies)]
        return plan if shape_of(plan)[1:] == rest else Arrange(plan, (shape_of(plan)[0], *rest))

    count = max(len(layout.copies) for layout in layouts)
    copies = [Join(tuple(rows(layout, copy) for layout in layouts), 0) for copy in range(count)]
    return structs.replace(
        first,
        copies=first.copies if len(layouts) == 1 else tuple(copies),
        description=f"{first.description}; rows of paired tokens",
        inferred_sum=any(layout.inferred_sum for layout in layouts),
        padding=tuple(each for layout in layouts for each in layout.padding),
    )
