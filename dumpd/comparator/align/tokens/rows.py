"""Aligns a tensor between runs that batched their tokens differently, by picking the rows of paired tokens."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from msgspec import structs

from dumpd.comparator.align.layouts.alignment import MAX_TRIED, Alignment, Layout, arranged
from dumpd.comparator.align.layouts.arrangement import orders, shape_penalty, transposed
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.plans import PickRows, Plan, Shape, shape_of
from dumpd.comparator.align.layouts.stacks import joined_layouts, reshaped, stack_of
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.picks import Views, Widths, picks_of
from dumpd.comparator.align.tokens.rounds import Round, TokenBlock
from dumpd.comparator.align.tokens.row_sources import Reach, RowSource, SourceChoice, check_ranks, choices_of, forms_of
from dumpd.comparator.align.tokens.token_dims import OVER_TOKENS
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array

_Permutations = tuple[Shape | None, Shape | None]
_WORDS = {
    "rows": "; rows of paired tokens",
    "keys": "; rows and keys of paired tokens",
    "source keys": "; rows of paired tokens, and keys of their source",
    "cache": "; rows of paired tokens and of their cache",
    "static cache": "; rows of paired tokens and of their static cache",
    "request": "; rows of paired sequences",
}


class NoCommonRowsError(Exception):
    """Each side holds this tensor for other tokens of the round."""


@dataclass(frozen=True, eq=False)
class _StackPicks:
    """The picks of several blocks that are read alike, from a stack of each side's steps."""

    numbers: Array
    batches: tuple[list[Batch], list[Batch]]
    indices: tuple[list[Array], list[Array]]
    """For each side, the index among its batches, and then those along its view's `dims`."""
    keys: tuple[Array | None, Array | None]


@dataclass(frozen=True, eq=False)
class _Held:
    """A pair of bundles, with the blocks whose steps have them on both sides."""

    bundles: tuple[Bundle, Bundle]
    forms: tuple[dict[Batch, Hashable], dict[Batch, Hashable]]
    groups: list[tuple[tuple[Hashable, ...], tuple[TokenBlock, ...]]]
    """Blocks that follow each other and have the same forms."""
    lacks_steps: bool


class RowAligner:
    """Aligns the tensors of one round by its tokens, or by its encoder's. The picks are shared by all tensors."""

    def __init__(self, round: Round, *, of_encoder: bool = False) -> None:
        self._round, self._of_encoder = round, of_encoder
        self._blocks = [it.encoded for it in round.blocks if it.encoded] if of_encoder else round.blocks
        self._batches = [list(dict.fromkeys(block.side(at)[0] for block in self._blocks)) for at in (0, 1)]
        self._picks: dict[Hashable, _StackPicks | None] = {}

    def alignments(self, baseline: Bundle, target: Bundle, reaches: Sequence[Reach]) -> Iterator[Alignment]:
        """Yields them likeliest first, and none if a side has no dimension for tokens.

        Raises `UnalignedError`, or `NoCommonRowsError` if the likeliest of a reach has no rows.
        """
        if not self._blocks:
            return
        held = self._held(baseline, target)
        has_several = any(batch.size < batch.tokens_in_step for side in self._batches for batch in side)
        for reach in (each for each in reaches if each != "gathered" or has_several):
            lefts = choices_of(baseline, held.forms[0], reach)
            yield from self._fitting(held, lefts, choices_of(target, held.forms[1], reach) if lefts else [], reach)

    @cached_property
    def _key_counts(self) -> dict[str, int]:
        sources = (run for it in self._batches[1] if it.encoder for run in it.encoder.runs)
        positions = max(int(batch.position.max()) for side in self._batches for batch in side)
        return {"keys": positions + 1, "source keys": max((len(run.tokens) for run in sources), default=0)}

    def _held(self, baseline: Bundle, target: Bundle) -> _Held:
        check_ranks(baseline, self._round.baseline_batches)
        check_ranks(target, self._round.target_batches)
        left, right = forms_of(baseline, self._batches[0]), forms_of(target, self._batches[1])
        blocks = [each for each in self._blocks if each.baseline in left and each.target in right]
        if not blocks and (baseline.is_encoders or target.is_encoders):
            raise NoCommonRowsError
        if not blocks:
            raise UnalignedError("held for other steps in the two runs")
        is_constant = self._of_encoder or (baseline.is_encoders and target.is_encoders)
        if is_constant:  # Every step that decodes is given the encoder's result again.
            blocks = list({_content_of(each, baseline, target): each for each in reversed(blocks)}.values())[::-1]
        lacks_steps = False
        if len(blocks) < len(self._blocks):
            lacks_steps = not is_constant and any((it.baseline in left) != (it.target in right) for it in self._blocks)
            left, right = (
                {it.baseline: left[it.baseline] for it in blocks},
                {it.target: right[it.target] for it in blocks},
            )
        groups = itertools.groupby(blocks, lambda each: (left[each.baseline], right[each.target]))
        return _Held((baseline, target), (left, right), [(forms, tuple(own)) for forms, own in groups], lacks_steps)

    def _fitting(
        self, held: _Held, lefts: list[SourceChoice], rights: list[SourceChoice], reach: Reach
    ) -> Iterator[Alignment]:
        found = []
        for left, right in itertools.product(lefts, rights):
            if left.lead.view.mode != right.lead.view.mode or _cuts_features(left.lead, right.lead):
                continue
            if _is_transposed_by_choice(left.lead, right.lead):
                continue
            permutations = _permutations(left.lead, right.lead)
            rests = transposed(left.lead.rest, permutations[0]), transposed(right.lead.rest, permutations[1])
            if (penalty := shape_penalty(*rests)) is not None and _needs(reach, left, right):
                found.append((penalty + left.lead.penalty + right.lead.penalty, left, right, permutations))
        is_apart = False
        for number, (_, left, right, permutations) in enumerate(sorted(found, key=lambda each: each[0])[:MAX_TRIED]):
            if alignment := self._alignment(held, (left, right), permutations):
                yield structs.replace(alignment, is_guess=reach == "guessed")
            elif (is_apart := is_apart or not number) and reach != "guessed":
                break
        if is_apart:
            raise NoCommonRowsError

    def _alignment(
        self, held: _Held, choices: tuple[SourceChoice, SourceChoice], permutations: _Permutations
    ) -> Alignment | None:
        parts: tuple[list[Layout], list[Layout]] = [], []
        numbers, is_per_request = [], True
        for forms, blocks in held.groups:
            sources = [choice.sources[form] for choice, form in zip(choices, forms, strict=True)]
            for at, source in enumerate(sources):
                batch = blocks[0].side(at)[0]
                is_per_request &= source.view.kind in ("ends", "starts") or batch.size == len(batch.runs)
            key = blocks, (sources[0].view, sources[1].view), (sources[0].width, sources[1].width)
            if key not in self._picks:
                self._picks[key] = self._stack_picks(*key)
            if picks := self._picks[key]:
                numbers.append(picks.numbers)
                for at, source in enumerate(sources):
                    parts[at].append(
                        _picked(held.bundles[at], source, picks.batches[at], picks.indices[at], picks.keys[at])
                    )
        if not numbers:
            return None
        views = choices[0].lead.view, choices[1].lead.view
        left, right = (joined_layouts(layouts, _WORDS[views[0].mode]) for layouts in parts)
        left_order, right_order = (order and (0, *(dim + 1 for dim in order)) for order in permutations)
        shape = transposed(shape_of(right.copies[0]), right_order)
        wanted = sum(len(block.target_tokens) for _, blocks in held.groups for block in blocks)
        return Alignment(
            arranged(left, shape, left_order),
            arranged(right, shape, right_order),
            tokens=None if views[0].mode == "request" else np.concatenate(numbers),
            is_part=shape[0] < wanted and views[0].mode != "request",
            is_per_request=is_per_request,
            lacks_steps=held.lacks_steps,
            mode=views[0].mode,
            axes=tuple(_token_sizes(each.lead) for each in choices),
        )

    def _stack_picks(self, blocks: tuple[TokenBlock, ...], views: Views, widths: Widths) -> _StackPicks | None:
        count = self._key_counts.get(views[0].mode, 0) if "keys" in views[0].mode else 0
        found = [(block, picks) for block in blocks if (picks := picks_of(block, views, widths, count))]
        if not found:
            return None
        batches, indices, keys = [], [], []
        for at in (0, 1):
            places = {batch: number for number, batch in enumerate(dict.fromkeys(it.side(at)[0] for it, _ in found))}
            rows = [[np.full(len(picks.tokens), places[it.side(at)[0]]), *picks.indices[at]] for it, picks in found]
            batches.append(list(places))
            indices.append([np.concatenate(each) for each in zip(*rows, strict=True)])
            keys.append(np.concatenate([it.keys[at] for _, it in found if it.keys]) if count else None)
        numbers = np.concatenate([picks.tokens + self._round.offsets[block.target] for block, picks in found])
        return _StackPicks(numbers, (batches[0], batches[1]), (indices[0], indices[1]), (keys[0], keys[1]))


def _is_transposed_by_choice(left: RowSource, right: RowSource) -> bool:
    """A square batch fits either order of its axes. It takes the other run's, or a transposition would pass."""
    is_free = any(each.batch.grid[0] == each.batch.grid[1] > 1 and not each.bundle.dims for each in (left, right))
    return is_free and {left.is_batch_first, right.is_batch_first} == {False, True}


def _cuts_features(left: RowSource, right: RowSource) -> bool:
    """A dimension that has one size in both runs, and not that of either's tokens, is no cache.

    Taking it for one would compare a part of it, and could hide a difference in the rest.
    """
    is_over_tokens = left.view.mode in OVER_TOKENS
    return is_over_tokens and left.width == right.width and left.width not in (left.batch.width, right.batch.width)


def _needs(reach: Reach, *choices: SourceChoice) -> bool:
    """Whether a shorter reach has not yielded these already."""
    views = (each.view for choice in choices for each in choice.sources.values())
    return reach == "usual" or any(view.spans_step or view.is_guess for view in views)


def _content_of(block: TokenBlock, baseline: Bundle, target: Bundle) -> Hashable:
    sides = zip((baseline, target), map(block.side, (0, 1)), strict=True)
    return tuple(
        (
            batch.sequence[tokens[block.firsts]].tobytes(),
            *(it.entry.checksum for it in bundle.by_step[batch.place.step]),
        )
        for bundle, (batch, tokens) in sides
    )


def _token_sizes(source: RowSource) -> Shape:
    shape = source.view.unmerged(source.recipe.shape)
    return *(shape[dim] for dim in source.view.dims), source.width


def _picked(
    bundle: Bundle, source: RowSource, batches: list[Batch], indices: list[Array], keys: Array | None
) -> Layout:
    view, layout = source.view, source.layout
    example, steps = bundle.by_step[source.bundle.shards[0].step], [bundle.by_step[it.place.step] for it in batches]

    def rows(plan: Plan) -> Plan:
        shape, key_dim = view.unmerged(shape_of(plan)), view.key_dim or 0
        if len(steps) == 1 and steps[0] is example:
            return PickRows(reshaped(plan, shape), dict(zip(view.dims, indices[1:], strict=True)), keys, key_dim)
        stack = reshaped(stack_of(plan, example, steps), (len(steps), *shape))
        return PickRows(stack, dict(zip((0, *(dim + 1 for dim in view.dims)), indices, strict=True)), keys, key_dim + 1)

    return structs.replace(layout, copies=tuple(map(rows, layout.copies)))


def _permutations(left: RowSource, right: RowSource) -> _Permutations:
    """The transposition that `dims` ask for, among the dimensions that are left beside the tokens."""
    rests = [
        replace(dims, dims=tuple(dim for at, dim in enumerate(dims.dims) if at not in each.view.dims))
        for each in (left, right)
        if (dims := each.bundle.dims) and each.view.key_dim is None and each.view.heads == 1
    ]
    return orders(*rests) if len(rests) == 2 else (None, None)
