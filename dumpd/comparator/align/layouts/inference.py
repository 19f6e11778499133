"""Infers the ways in which shards of some shapes can make one tensor. Each way has a penalty, which orders them.

The penalty is lowest for simple layouts that fit the checksums: equal shards are likely to be replicas, and unequal
ones are likely to be parts.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from dumpd.comparator.align.layouts.folds import Fold, groups_of
from dumpd.comparator.align.layouts.plans import Shape

# Gate and up; and query, key and value, with one or more query heads to each key-value head.
_FUSED_BLOCKS = [(1, 1), *((group, 1, 1) for group in range(1, 17))]
_MAX_FOLDS = 4
_MAX_PENALTY = 6
_AGAINST_CHECKSUMS = 2
_SUM_PENALTY = 3
_FOLD_PENALTY = 0.25


@dataclass(frozen=True)
class LayoutHints:
    """What the step's batch and the kind of tensor suggest about a layout."""

    sequences: tuple[int, ...] = ()
    """The lengths of the step's packed sequences."""
    zigzag: bool | None = None
    """Whether the token ids are sharded in zigzag, where they are sharded."""
    has_padding: bool = False
    is_weight: bool = False


@dataclass(frozen=True)
class LayoutRecipe:
    """A list of folds, the shape that it gives, and a penalty that is higher the less likely it is."""

    folds: tuple[Fold, ...]
    shape: Shape
    penalty: float = 0


@functools.lru_cache(maxsize=512)
def infer(shapes: tuple[Shape, ...], contents: tuple[int, ...], hints: LayoutHints) -> list[LayoutRecipe]:
    """Returns the recipes, likeliest first. `contents` has equal numbers for pieces that are equal bit for bit."""
    return sorted(_extend(shapes, contents, (), 0, hints), key=lambda recipe: recipe.penalty)


def _extend(
    shapes: Sequence[Shape], contents: Sequence[Hashable], inner: tuple[Fold, ...], penalty: float, hints: LayoutHints
) -> Iterator[LayoutRecipe]:
    if (count := len(shapes)) == 1:
        yield LayoutRecipe(inner, shapes[0], penalty)
        return
    sizes = [count] if len(inner) == _MAX_FOLDS - 1 else [size for size in range(count, 1, -1) if count % size == 0]
    for size in sizes:
        groups = groups_of(contents, size)
        are_equal = all(len(set(group)) == 1 for group in groups)
        for fold, own_penalty in _folds(size, shapes[0], are_equal, hints):
            if (total := penalty + own_penalty + _FOLD_PENALTY) > _MAX_PENALTY or _adds_nothing(fold, inner):
                continue
            made = [shape for group in groups_of(shapes, size) if (shape := fold.shape(group)) is not None]
            if len(made) == len(groups):
                yield from _extend(made, [tuple(group) for group in groups], (*inner, fold), total, hints)


def _folds(size: int, shape: Shape, are_equal: bool, hints: LayoutHints) -> Iterator[tuple[Fold, float]]:
    yield Fold(size, "replicate"), 0 if are_equal else _AGAINST_CHECKSUMS
    for dim in reversed(range(len(shape))):
        plain = Fold(size, "join", dim)
        yield plain, _AGAINST_CHECKSUMS * are_equal
        for fold in () if are_equal else _reordered(plain, shape, hints):
            yield fold, 0 if fold.zigzag and hints.zigzag else 1
    if not are_equal:
        yield Fold(size, "sum"), _SUM_PENALTY


def _reordered(plain: Fold, shape: Shape, hints: LayoutHints) -> Iterator[Fold]:
    """The joins that also reorder elements: zigzag and packed sequences along tokens, fused blocks along features."""
    is_last = plain.dim == len(shape) - 1
    # Features come last, and only ids and positions have their tokens there.
    if not hints.is_weight and (not is_last or len(shape) <= 2):
        packed = hints.sequences if len(hints.sequences) > 1 else ()
        if hints.zigzag or (hints.zigzag is None and (not is_last or len(shape) == 1)):
            yield replace(plain, zigzag=True, sequences=packed)
        if packed:
            yield replace(plain, sequences=packed)
            yield from [replace(plain, zigzag=True)] * (hints.zigzag is not False)
    if hints.is_weight or (is_last and len(shape) > 1):
        for blocks in (blocks for blocks in _FUSED_BLOCKS if shape[plain.dim] % sum(blocks) == 0):
            for repeats in range(1, plain.size + 1) if len(blocks) == 3 else (1,):
                if plain.size % repeats == 0:
                    yield replace(plain, blocks=blocks, repeats=repeats)


def _adds_nothing(fold: Fold, inner: tuple[Fold, ...]) -> bool:
    """Whether one larger fold does the same, or an inner fold already reorders elements in this way."""
    if inner and fold.is_plain and inner[-1].is_plain and (fold.kind, fold.dim) == (inner[-1].kind, inner[-1].dim):
        return True
    return any(
        (len(fold.blocks) > 1 and len(other.blocks) > 1)
        or ((fold.zigzag or fold.sequences) and (other.zigzag or other.sequences))
        for other in inner
    )
