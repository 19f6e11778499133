"""Aligns an encoder's tensor between runs that batched their images or recordings differently.

Such a tensor has a share of its first dimension for each row of the encoder's input: one index, several, or a part of
one where patches are merged. An encoder that packs its images into one sequence has them along the second.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from msgspec import structs

from dumpd.comparator.align.layouts.alignment import MAX_TRIED, Alignment, Layout, layout_of, mesh_for
from dumpd.comparator.align.layouts.inference import LayoutHints
from dumpd.comparator.align.layouts.plans import PickRows, shape_of
from dumpd.comparator.align.layouts.stacks import joined_layouts
from dumpd.comparator.align.tokens.batches import Batch
from dumpd.comparator.align.tokens.media import Media, Stretch, common_stretches
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.pairing.bundles import Bundle

_WORDS = "; rows of the same input to an encoder"

_Span = tuple[Batch, int, int, int]
"""A batch, how many rows its input has, and the first and the number of those that both runs have."""


class MediaAligner:
    """Aligns one round's tensors by the rows of its encoders' inputs."""

    def __init__(self, round: Round) -> None:
        self._round = round

    def alignments(self, baseline: Bundle, target: Bundle) -> Iterator[Alignment]:
        for spans, dim in itertools.product(self._spans.values(), (0, 1)):
            held = [
                it
                for it in spans
                if all(at[0].place.step in own.by_step for at, own in zip(it, (baseline, target), strict=True))
            ]
            options = [_fitting(_pieces(baseline, left, dim), _pieces(target, right, dim)) for left, right in held]
            # Each side is sharded in its own way, and alike in all its steps.
            for chosen in zip(*options, strict=False):
                if len({shape_of(left.copies[0])[1:] for left, _ in chosen}) == 1:
                    left, right = (joined_layouts(side, _WORDS) for side in zip(*chosen, strict=True))
                    is_one_each = not dim and shape_of(left.copies[0])[0] == sum(span[3] for span, _ in held)
                    yield Alignment(left, right, mode="media", axes=dim, is_guess=not is_one_each)

    @cached_property
    def _spans(self) -> dict[str, list[tuple[_Span, _Span]]]:
        """By the input's name."""
        found: dict[str, list[tuple[_Span, _Span]]] = {}
        for target in dict.fromkeys(block.target for block in self._round.blocks if block.target.media):
            batches = dict.fromkeys(block.baseline for block in self._round.blocks if block.target is target)
            others = [(batch, media) for batch in batches for media in batch.media]
            for media in target.media:
                stretches = list(common_stretches([each for _, each in others], media))
                stretches += self._of_paired_sequences(others, target, media, stretches)
                for each in stretches or _in_order(others, target, media):
                    batch, theirs = others[each.input]
                    left = batch, theirs.shape[0], each.baseline_start, each.length
                    right = target, media.shape[0], each.target_start, each.length
                    found.setdefault(media.name, []).append((left, right))
        return found

    def _of_paired_sequences(
        self, others: list[tuple[Batch, Media]], target: Batch, media: Media, known: list[Stretch]
    ) -> list[Stretch]:
        """The rows of a request whose input is not found in the other run, which may have prepared it differently."""
        found, own = [], target.media_rows(media)
        for at, (batch, theirs) in enumerate(others):
            rows = batch.media_rows(theirs) if theirs.is_like(media) else None
            for block in (it for it in self._round.blocks if it.baseline is batch and it.target is target):
                firsts = block.firsts[target.position[block.target_tokens[block.firsts]] == 0]
                runs = zip(
                    batch.sequence[block.baseline_tokens[firsts]],
                    target.sequence[block.target_tokens[firsts]],
                    strict=True,
                )
                for left, right in ((rows[ours], own[other]) for ours, other in runs if rows and own):
                    is_found = any(
                        it.target_start < right.stop and right.start < it.target_start + it.length for it in known
                    )
                    found += [Stretch(at, left.start, right.start, len(right))] * (
                        len(left) == len(right) > 0 and not is_found
                    )
        return found


def _in_order(others: list[tuple[Batch, Media]], target: Batch, media: Media) -> Iterator[Stretch]:
    """Where no row is the same, the runs may have prepared the same images differently."""
    alike = [
        (at, each.shape[0])
        for at, (batch, each) in enumerate(others)
        if each.is_like(media) and batch.begins_a_sequence
    ]
    if target.begins_a_sequence and sum(count for _, count in alike) == media.shape[0]:
        starts = np.cumsum([0, *(count for _, count in alike)]).tolist()
        yield from (Stretch(at, 0, start, count) for (at, count), start in zip(alike, starts, strict=False))


def _pieces(bundle: Bundle, span: _Span, dim: int) -> Iterator[Layout]:
    """The span's part of the tensor under each of its layouts, likeliest first."""
    batch, count, start, length = span
    if not (held := bundle.within(batch.place.step, batch.ranks)).shards:
        return
    mesh = mesh_for(held, LayoutHints())
    for recipe in mesh.recipes[:MAX_TRIED]:
        size = recipe.shape[dim] if recipe.shape[:dim] == (1,) * dim and len(recipe.shape) > dim else 0
        if size and not (start * size % count or length * size % count):
            layout = layout_of(mesh, recipe, held)
            rows = np.arange(start * size // count, (start + length) * size // count)
            yield structs.replace(layout, copies=tuple(PickRows(copy, {dim: rows}) for copy in layout.copies))


def _fitting(lefts: Iterable[Layout], rights: Iterable[Layout]) -> list[tuple[Layout, Layout]]:
    both = itertools.product(lefts, rights)
    return [(left, right) for left, right in both if shape_of(left.copies[0]) == shape_of(right.copies[0])][:MAX_TRIED]
