"""Shards that were padded to an even size: the lengths to which a layout may cut them."""

from collections.abc import Iterator
from dataclasses import replace

from dumpd.comparator.align.layouts.folds import Fold, folded_shapes
from dumpd.comparator.align.layouts.inference import LayoutRecipe
from dumpd.comparator.align.layouts.meshes import Mesh
from dumpd.comparator.align.layouts.plans import Shape

_CUT_PENALTY = 1.5
_MAX_SPARE = 8


def cut_to(mesh: Mesh, recipe: LayoutRecipe, dim: int, length: int) -> Iterator[LayoutRecipe]:
    """Yields the ways to cut `recipe` to that length along `dim`.

    Only a dimension that was split evenly can be padded.
    """
    if recipe.shape[dim] == length:
        yield recipe
    if not 0 < length < recipe.shape[dim]:
        return
    dims, folds, shapes = mesh.dims, recipe.folds, [shard.entry.shape for shard in mesh.shards]
    joins = [at for at, fold in enumerate(folds) if fold.kind == "join" and fold.dim == dim]
    if not joins and dims and dims.is_padded(dim):
        folds, joins = (*folds, Fold(1, "join", dim)), [len(folds)]
    if not joins or len((fold := folds[at := joins[-1]]).blocks) > 1:
        return
    widths = {shape[dim] for shape in folded_shapes(shapes, folds[:at]) or ()}
    # A rank that holds only zeros is usually a bug. So a whole shard passes for padding only if the tensor has very few
    # elements for so many ranks.
    spare, width = recipe.shape[dim] - length, max(widths)
    swallows_a_shard = length <= width or (spare >= width and spare >= fold.size)
    if len(widths) > 1 or (swallows_a_shard and not (dims and dims.is_padded(dim))):
        return
    for pads_each in (False, True) if fold.is_plain and spare > 1 else (False,):
        cut = (*folds[:at], replace(fold, length=length, pads_each=pads_each), *folds[at + 1 :])
        if made := folded_shapes(shapes, cut):
            yield LayoutRecipe(cut, made[0], recipe.penalty + _CUT_PENALTY)


def lengths_to_try(left: LayoutRecipe, right: LayoutRecipe, left_dim: int, right_dim: int) -> range:
    """The lengths to cut both sides to: the shorter side's, and a little less where that side may be padded too."""
    shorter, dim = min((left, left_dim), (right, right_dim), key=lambda side: side[0].shape[side[1]])
    parts = max((fold.size for fold in shorter.folds if fold.kind == "join" and fold.dim == dim), default=1)
    return range(shorter.shape[dim], max(0, shorter.shape[dim] - min(parts, _MAX_SPARE)), -1)


def unequal_dims(left: Shape, right: Shape) -> list[tuple[int, int]]:
    """The pairs of dimensions along which cutting could make the shapes equal."""
    pairs = list(zip(reversed(range(len(left))), reversed(range(len(right))), strict=False))
    if {*left[: len(left) - len(pairs)], *right[: len(right) - len(pairs)]} - {1}:
        return []
    unequal = [(a, b) for a, b in pairs if left[a] != right[b]]
    return (unequal or pairs) if len(unequal) < 2 else []
