"""A fold merges a group of neighbouring shards into one piece.

Every layout, declared or inferred, is a list of folds.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from dumpd.comparator.align.layouts.plans import Join, Plan, Shape, Slices, Sum, shape_of

Item = TypeVar("Item")


@dataclass(frozen=True)
class Fold:
    """Merges each `size` neighbouring pieces into one, by joining them, summing them, or taking them for replicas."""

    size: int
    kind: Literal["replicate", "join", "sum"]
    dim: int = 0
    axis: str | None = None
    """The parallel axis, where this was declared and not inferred."""
    blocks: tuple[int, ...] = (1,)
    """The relative sizes of a fused projection's blocks, each of which is sharded by itself."""
    repeats: int = 1
    """How many neighbouring ranks hold each shard of the blocks after the first, as with key-value heads."""
    zigzag: bool = False
    sequences: tuple[int, ...] = ()
    """The lengths of packed sequences, each of which is sharded by itself."""
    length: int | None = None
    """The whole's size along `dim`, where the rest is padding."""
    pads_each: bool = False
    """Whether each shard was padded to the longest. Otherwise the whole was padded to a multiple."""

    @property
    def is_plain(self) -> bool:
        return self == Fold(self.size, self.kind, self.dim, self.axis)

    def slices(self, widths: Sequence[int], copy: int = 0) -> Slices | None:
        """The slices that join parts of these widths, or None for a plain concatenation.

        Raises `ValueError` if they cannot be joined by this fold.
        """
        if self.is_plain:
            return None
        if len(self.blocks) > 1:
            return tuple(self._block_slices(widths, copy))
        if self.pads_each and self.length is not None:
            kept = [self.length // self.size + (part < self.length % self.size) for part in range(self.size)]
            if kept[0] != widths[0]:
                raise ValueError
            return tuple((part, 0, width) for part, width in enumerate(kept))
        return tuple(_first(self._sequence_slices(widths), self.length))

    def padding(self, widths: Sequence[int]) -> Slices:
        """The slices that `slices` leaves out."""
        ends = {part: stop for part, _, stop in self.slices(widths) or ()}
        return tuple((part, ends.get(part, 0), width) for part, width in enumerate(widths))

    def shape(self, shapes: Sequence[Shape]) -> Shape | None:
        """The shape that pieces of these shapes are merged to, or None if this fold cannot merge them."""
        first, dim = shapes[0], self.dim
        if self.kind != "join":
            return first if len(set(shapes)) == 1 else None
        if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1 or dim >= len(first):
            return None
        widths = [shape[dim] for shape in shapes]
        try:
            slices = self.slices(widths)
        except ValueError:
            return None
        width = sum(widths if slices is None else (stop - start for _, start, stop in slices))
        return (*first[:dim], width, *first[dim + 1 :])

    def describe(self) -> str:
        if self.kind != "join":
            words = "summed" if self.kind == "sum" else "replicated"
        else:
            remarks = {
                f" in blocks of {':'.join(map(str, self.blocks))}": len(self.blocks) > 1,
                f" with keys and values held {self.repeats} times": self.repeats > 1,
                " in zigzag": self.zigzag,
                " for each sequence": self.sequences,
                f" and cut to {self.length}": self.length is not None,
            }
            words = f"concatenated along dim {self.dim}" + "".join(text for text, holds in remarks.items() if holds)
        return f"{self.axis}: {words}" if self.axis else words

    def _block_slices(self, widths: Sequence[int], copy: int) -> Iterator[tuple[int, int, int]]:
        total, edges = sum(self.blocks), [0, *itertools.accumulate(self.blocks)]
        if any(width % total for width in widths):
            raise ValueError
        for block, (start, stop) in enumerate(itertools.pairwise(edges)):
            for part in range(copy, self.size, self.repeats) if block else range(self.size):
                yield part, start * widths[part] // total, stop * widths[part] // total

    def _sequence_slices(self, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        parts, start = range(self.size), 0
        if self.zigzag or self.sequences:
            lengths = self.sequences or (sum(widths),)
            chunks = self.size * (1 + self.zigzag)
            if len(set(widths)) > 1 or sum(lengths) > sum(widths) or any(length % chunks for length in lengths):
                raise ValueError
            for length in lengths:
                chunk = length // chunks
                # Of 2n chunks, rank i holds i and 2n-1-i.
                for order in (parts, reversed(parts))[: 1 + self.zigzag]:
                    yield from ((part, start, start + chunk) for part in order)
                    start += chunk
        yield from ((part, start, widths[part]) for part in parts if start < widths[part])


def groups_of(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def folded_shapes(shapes: Sequence[Shape], folds: Sequence[Fold]) -> list[Shape] | None:
    """`folds` go from the innermost, which takes neighbours, to the outermost."""
    for fold in folds:
        made = [fold.shape(group) for group in groups_of(shapes, fold.size)]
        if None in made:
            return None
        shapes = [shape for shape in made if shape is not None]
    return list(shapes)


def apply_folds(shards: Sequence[Plan], folds: Sequence[Fold]) -> tuple[tuple[Plan, ...], list[Plan]]:
    """Returns the plans that should each give the whole tensor, and the plans of what they cut off as padding."""
    pieces: list[tuple[Plan, ...]] = [(shard,) for shard in shards]
    padding: list[Plan] = []

    def fold_group(fold: Fold, group: Sequence[tuple[Plan, ...]]) -> Iterator[Plan]:
        if fold.kind == "replicate":
            yield from (copy for piece in group for copy in piece)
            return
        for parts in zip(*group, strict=True):
            if fold.kind == "sum":
                yield Sum(parts)
                continue
            widths = [shape_of(part)[fold.dim] for part in parts]
            yield from (Join(parts, fold.dim, fold.slices(widths, copy)) for copy in range(fold.repeats))
            if fold.length is not None:
                padding.append(Join(parts, fold.dim, fold.padding(widths)))

    for fold in folds:
        pieces = [tuple(fold_group(fold, group)) for group in groups_of(pieces, fold.size)]
    return pieces[0], padding


def _first(slices: Iterator[tuple[int, int, int]], length: int | None) -> Iterator[tuple[int, int, int]]:
    for part, start, stop in slices:
        if length is None:
            yield part, start, stop
        elif length > 0:
            yield part, start, min(stop, start + length)
            length -= stop - start
