"""Lists the ways to line one pair of tensors up in a round, whether or not the runs batched its tokens alike."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np
from msgspec import structs

from dumpd.comparator.align.layouts.alignment import Alignment, ShapeError, alignments
from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.layouts.plans import AsPositions, shape_of
from dumpd.comparator.align.tokens.locating import locate, picked_rows
from dumpd.comparator.align.tokens.media_rows import MediaAligner
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.rows import NoCommonRowsError, RowAligner
from dumpd.comparator.align.tokens.whole_steps import Located, StepStacker
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.dtypes import Array, epsilon
from dumpd.store.readers.interface import Stored


class Aligner:
    """Aligns the tensors of one round. It reads none of them."""

    def __init__(self, round: Round) -> None:
        self._round, self._hints = round, round.hints
        of_step = functools.cache(Aligner)
        self._stacker = StepStacker(round, lambda step, *pair: of_step(step).alignments(*pair)) if round.steps else None

    def alignments(self, baseline: Bundle, target: Bundle) -> Iterator[Located]:
        """Yields them likeliest first. Raises `UnalignedError`, `NoCommonRowsError` or a `DumpdError`."""
        if self._stacker:
            return self._stacker.alignments(baseline, target)
        found = self._by_rows(baseline, target) if self._round.blocks else self._whole(baseline, target)
        return ((each, self._tokens_of(each, target)) for each in found)

    @functools.cached_property
    def _rows(self) -> RowAligner:
        return RowAligner(self._round.by_rows())

    @functools.cached_property
    def _sources(self) -> RowAligner:
        return RowAligner(self._round.by_rows(), of_encoder=True)

    @functools.cached_property
    def _media(self) -> MediaAligner:
        return MediaAligner(self._round)

    def _whole(self, baseline: Bundle, target: Bundle) -> Iterator[Alignment]:
        try:
            yield from alignments(baseline, target, self._hints)
        except ShapeError:
            # One run may keep only its last logits, or one row of positions for the whole batch.
            rows = self._rows.alignments(baseline, target, ["usual", "gathered"])
            if target.is_encoders or (first := next(rows, None)) is None:
                raise
            yield from (first, *rows)

    def _by_rows(self, baseline: Bundle, target: Bundle) -> Iterator[Alignment]:
        if target.entry.of == "param":  # A weight's gradient sums over the steps so far, however they were batched.
            yield from alignments(baseline.within(max(baseline.by_step)), target, self._hints)
            return
        if baseline.is_encoders or target.is_encoders:
            yield from self._sources.alignments(baseline, target, ["usual", "guessed"])
            yield from self._media.alignments(baseline, target)
            yield from self._constant(baseline, target)
            yield from self._rows.alignments(baseline, target, ["guessed"])
            return
        has_usual_rows = False
        for each in self._rows.alignments(baseline, target, ["usual", "gathered"]):
            has_usual_rows = True
            yield each
            yield from self._as_positions(each, target)
        # Where rows hold other tokens' values, another reading could come nearer, and would explain that bug away.
        may_have_no_tokens = not has_usual_rows or target.side.may_hide_an_encoder(target.entry)
        if may_have_no_tokens or target.entry.module is None or not epsilon(target.entry.dtype or ""):
            yield from self._constant(baseline, target)
        yield from self._rows.alignments(baseline, target, ["guessed"])
        if may_have_no_tokens:
            with contextlib.suppress(UnalignedError, NoCommonRowsError):
                sources = self._sources.alignments(baseline, target, ["usual"])
                for each in itertools.chain(sources, self._media.alignments(baseline, target)):
                    yield structs.replace(each, is_guess=True)

    def _as_positions(self, found: Alignment, target: Bundle) -> Iterator[Alignment]:
        """Integers may be indices of keys, as sparse attention picks them. Padding on the left shifts those."""
        entry, shape = target.entry, shape_of(found.target.copies[0])
        if not (entry.dtype or "").startswith("int") or found.mode != "rows" or found.tokens is None:
            return
        origins, positions = self._origins[:2, found.tokens], self._origins[2, found.tokens]
        if len(shape) > 1 and shape[-1] > 1 and (origins[0] != origins[1]).any():
            left, right = (
                structs.replace(
                    it,
                    copies=tuple(AsPositions(copy, own, positions) for copy in it.copies),
                    description=f"{it.description}, as positions",
                )
                for it, own in zip((found.baseline, found.target), origins, strict=True)
            )
            yield structs.replace(found, baseline=left, target=right)

    @functools.cached_property
    def _origins(self) -> Array:
        """For each of the round's tokens: where its sequence's keys begin in each run, and its position."""
        found = np.zeros((3, sum(batch.size for batch in self._round.offsets)), np.int64)
        for block in self._round.blocks:
            own = [batch.slot[tokens] - batch.position[tokens] for batch, tokens in map(block.side, (0, 1))]
            numbers = block.target_tokens + self._round.offsets[block.target]
            found[:, numbers] = [*own, block.target.position[block.target_tokens]]
        return found

    def _constant(self, baseline: Bundle, target: Bundle) -> Iterator[Alignment]:
        """A tensor that does not depend on the batch, such as a weight, is the same in every step."""
        sides = [side.within(min(side.by_step)) for side in (baseline, target)]
        checksums = (
            {tuple(it.entry.checksum for it in own) for own in side.by_step.values()} for side in (baseline, target)
        )
        if all(len(each) == 1 for each in checksums):
            with contextlib.suppress(UnalignedError):
                yield from alignments(sides[0], sides[1], self._hints)

    def _tokens_of(self, alignment: Alignment, target: Bundle) -> list[Tokens | None]:
        copies = alignment.target.copies
        if alignment.tokens is not None:
            return [picked_rows(alignment.tokens, shape_of(copies[0]))]
        if self._round.blocks:
            return [None]
        if alignment.rank_by_rank:
            return [
                locate(self._round, shape_of(it), target, it.rank if isinstance(it, Stored) else None) for it in copies
            ]
        return [locate(self._round, shape_of(copies[0]), target, None)]
